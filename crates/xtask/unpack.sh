# Unpacks Debian packages into a folder, without installing them.
#
# Usage: sh unpack.sh qemu|kernel|registry|prometheus|etcd-server FOLDER, as root.
#   qemu         the one in this release's backports, whose libraries are installed
#   kernel       the general one, which unlike a sandbox's has KVM and 9p
#   registry     a server of OCI images, which installing would start
#   prometheus   with promtool; installing would start it too
#   etcd-server  the benchmarks' baseline for commits; installing would start it too
set -eu
what=$1
folder=$2
work=$folder.partial
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/root"
cd "$work"
export DEBIAN_FRONTEND=noninteractive
# A broken third-party source fails the update, though Debian's own were fetched.
apt-get update -qq || true

case $what in
qemu)
    . /etc/os-release
    # shellcheck disable=SC2016
    archive=$(apt-get indextargets --format '$(REPO_URI)' "Origin: Debian" "Codename: $VERSION_CODENAME")
    keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    suite=$VERSION_CODENAME-backports
    echo "deb [signed-by=$keyring] $(echo "$archive" | head -n 1) $suite main" >sources.list
    set -- -qq -oAPT::Sandbox::User=root -oDir::State::Lists="$work/lists" -oDir::Cache="$work" \
        -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts=-
    apt-get "$@" update
    apt-get "$@" download "qemu-system-x86/$suite"
    libraries=$(dpkg-deb --field ./*.deb Depends | tr , '\n' | grep '^ *lib' | paste -s -d ,)
    apt-get satisfy -qq --no-install-recommends "$libraries"
    ;;
registry)
    apt-get -qq -oAPT::Sandbox::User=root download docker-registry
    ;;
etcd-server)
    apt-get -qq -oAPT::Sandbox::User=root download etcd-server
    ;;
prometheus)
    # From Debian 13, promtool is a package of its own.
    # shellcheck disable=SC2046
    apt-get -qq -oAPT::Sandbox::User=root download prometheus $(apt-cache pkgnames promtool)
    ;;
kernel)
    package=$(apt-cache depends --important linux-image-amd64 | sed -n 's/.*Depends: //p')
    # shellcheck disable=SC2086
    apt-get -qq -oAPT::Sandbox::User=root download $package
    mkdir -p root/usr/lib
    ln -s usr/lib root/lib
    ;;
esac

for deb in ./*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C root
done
if [ "$what" = kernel ]; then
    depmod --basedir root "$(ls root/lib/modules)"
fi
chown -R --reference="$work/.." root
mv root "$folder"
rm -r "$work"
