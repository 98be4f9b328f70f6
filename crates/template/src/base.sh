# The recipe of the `base` template. Its hash names the cache entry, so any edit means a new build.
#
# Usage: sh base.sh CODENAME DISK_MIB, as root, in mount and PID namespaces of its own.
# Reads `sources.list` and `apt.conf` in the current folder; writes `out/kernel`, `out/vmlinux`,
# `out/disk.ext4` and `out/modules/`. Lines that start with "I: " are shown as progress, as
# mmdebstrap's are.
set -eu
umask 022
codename=$1
disk_mib=$2
work=$PWD

# In memory, dpkg's many syncs cost nothing, and an interrupted build leaves no tree to remove.
mkdir scratch out out/modules
mount -t tmpfs -o mode=755,size=3g scratch scratch
root=$work/scratch/root
export KERNEL_DEBS="$work/scratch/debs"
mkdir "$KERNEL_DEBS"

# The kernel is only downloaded: installing it would bring in initramfs-tools.
mmdebstrap --mode=root --variant=apt --architectures=amd64 \
    --include=attr,ca-certificates,curl,git,iproute2,kmod,libnss-myhostname,netbase,passwd \
    --include=lz4,procps,python-is-python3,python3,sudo,zstd \
    --aptopt="$work/apt.conf" \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='cd "$KERNEL_DEBS" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
        apt-get download -qq -o APT::Sandbox::User=root $(
            apt-cache depends --important linux-image-cloud-amd64 |
            sed -n "s/.*Depends: \(linux-.*-cloud-amd64\)$/\1/p")' \
    "$codename" "$root" - <sources.list

echo "I: unpacking the kernel and its drivers..."
unpacked=$root/tmp/kernel
mkdir -p "$unpacked/usr/lib"
ln -s usr/lib "$unpacked/lib"
for deb in "$KERNEL_DEBS"/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$unpacked"
done
cp "$unpacked"/boot/vmlinuz-* out/kernel
# The kernel proper is compressed inside that file, where its header says, and its length follows it.
field() { od --address-radix=n --format="u$2" --skip-bytes="$1" --read-bytes="$2" out/kernel; }
tail --bytes=+$((($(field 497 1) + 1) * 512 + $(field 584 4) + 1)) out/kernel >scratch/payload
truncate --size=$(($(field 588 4) - 4)) scratch/payload
case $(od --address-radix=n --format=x1 --read-bytes=2 scratch/payload) in
" 02 21") decompressor=lz4 ;;
*) decompressor=zstd ;; # It reads xz as well.
esac
chroot "$root" "$decompressor" --decompress --stdout <scratch/payload >out/vmlinux
version=$(ls "$unpacked/lib/modules")
chroot "$root" depmod --basedir /tmp/kernel "$version"
chroot "$root" modprobe --dirname /tmp/kernel --set-version "$version" --show-depends --all \
    virtio_mmio virtio_blk virtio_net virtio_console ext4 >scratch/load-order
awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", n++, $2 }' scratch/load-order |
    while read -r number module; do
        name=${module##*/}
        xz --decompress --force --stdout "$root$module" >"out/modules/$number-${name%.xz}"
    done
rm -r "$unpacked"
chroot "$root" dpkg --purge kmod libkmod2 lz4 zstd

echo "I: setting up the guest..."
cd "$root"
chroot . useradd --uid 1000 --create-home --shell /bin/bash --groups sudo user
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user

# The hostname changes at each restore, so it is resolved by a library and not by /etc/hosts.
sed -i 's/^hosts:.*/hosts: files myhostname dns/' etc/nsswitch.conf
printf '%s\n' '127.0.0.1 localhost' '::1 localhost ip6-localhost ip6-loopback' >etc/hosts

# Every command is a login shell. Debian's profiles start `id` and `mesg`, and overwrite the PATH
# that the caller gave.
cat >etc/profile <<'PROFILE'
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
PROFILE
cp etc/skel/.profile root/.profile

# Nothing of the host stays: its name, its resolver, its mirrors and its apt settings.
rm -f etc/hostname etc/resolv.conf etc/apt/sources.list.d/* \
    etc/apt/apt.conf.d/99mmdebstrap etc/dpkg/dpkg.cfg.d/99mmdebstrap
echo sandbox >etc/hostname
: >etc/resolv.conf
cat >etc/apt/sources.list <<SOURCES
deb http://deb.debian.org/debian $codename main
deb http://deb.debian.org/debian $codename-updates main
deb http://deb.debian.org/debian-security $codename-security main
SOURCES

# The manual's folders stay, because some packages fail to install without them.
find usr/share/doc usr/share/info usr/share/locale -mindepth 1 -delete
find usr/share/man var/log ! -type d -delete
rm -f var/cache/debconf/*-old var/lib/dpkg/*-old

echo "I: writing the root disk..."
cd "$work"
truncate --size "${disk_mib}M" out/disk.ext4
# Lazy initialisation would dirty the disk in every sandbox. The 1% reserve lets root work on a
# disk that `user` has filled.
mkfs.ext4 -q -b 4096 -m 1 -L root -E lazy_itable_init=0,lazy_journal_init=0 -d "$root" out/disk.ext4
