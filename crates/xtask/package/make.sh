# Packs a binary and all that goes with it, as a Debian package and as a tarball of the same tree.
#
# Usage: sh make.sh BINARY FOLDER, in the checkout.
set -eu
umask 022
binary=$1
mkdir -p "$2"
folder=$(realpath "$2")
here=$(dirname "$0")
version=$("$binary" --version | sed -n 's/^forkyard //p')
: "${version:?$binary is not Forkyard}"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
root=$work/root
prefix=$root/usr

put() {
    install -D --mode=644 "$1" "$prefix/$2"
}

install -D --strip "$binary" "$prefix/bin/forkyard"
for unit in "$here"/systemd/forkyard*; do
    put "$unit" "lib/systemd/system/${unit##*/}"
done
for role in control gateway; do
    put "$here/systemd/unprivileged.conf" "lib/systemd/system/forkyard-$role.service.d/unprivileged.conf"
done
put "$here/systemd/sysusers.conf" lib/sysusers.d/forkyard.conf

complete_in() {
    "$binary" completions "$1" >"$work/script"
    put "$work/script" "share/$2"
}
complete_in bash bash-completion/completions/forkyard
complete_in zsh zsh/vendor-completions/_forkyard
complete_in fish fish/vendor_completions.d/forkyard.fish

mkdir -p "$prefix/share/man/man1" "$prefix/share/doc/forkyard" "$prefix/share/forkyard"
"$binary" man-pages "$prefix/share/man/man1"
gzip --no-name "$prefix"/share/man/man1/*
put LICENSE share/doc/forkyard/copyright
cp -r --no-preserve=mode LICENSE README.md docs cluster-configs "$prefix/share/doc/forkyard"
cp -r --no-preserve=mode cluster-configs/prometheus cluster-configs/grafana "$prefix/share/forkyard"

name=forkyard-$version
tar --create --gzip --file="$folder/$name-amd64.tar.gz" --owner=0 --group=0 --sort=name \
    --transform="s/^usr/$name/" -C "$root" usr

# dpkg-shlibdeps works only in a source package.
mkdir "$work/debian"
echo "Source: forkyard" >"$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O root/usr/bin/forkyard 2>shlibdeps.log) ||
    { cat "$work/shlibdeps.log" >&2 && exit 1; }
mkdir -p "$root/DEBIAN" "$root/etc/forkyard"
sed -e "s/@VERSION@/$version/" -e "s/@KIB@/$(du -sk "$prefix" | cut -f1)/" \
    -e "s/@LIBRARIES@/${libraries#shlibs:Depends=}/" "$here/debian/control" >"$root/DEBIAN/control"
for script in postinst prerm; do
    install "$here/debian/$script.sh" "$root/DEBIAN/$script"
done
(cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$folder/forkyard_${version}_amd64.deb" >/dev/null

cd "$folder"
sha256sum "$name-amd64.tar.gz" "forkyard_${version}_amd64.deb" >SHA256SUMS
ls "$folder/$name-amd64.tar.gz" "$folder/forkyard_${version}_amd64.deb"
