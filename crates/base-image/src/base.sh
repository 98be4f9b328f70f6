# The recipe of the `base` template. Its hash names the cache entry, so any edit means a new build.
#
# Usage: sh base.sh CODENAME DISK_MIB, as root, in mount and PID namespaces of its own.
# Writes `out/kernel`, `out/vmlinux`, `out/disk.ext4` and `out/modules/`.
export codename="$1"
disk_mib=$2
. ./debian.sh
: "${root:?}"

mkdir out out/modules
export KERNEL_DEBS="$PWD/scratch/debs"
mkdir "$KERNEL_DEBS"

# The kernel is only downloaded: installing it would bring in initramfs-tools.
bootstrap --include=kmod,lz4,zstd \
    --customize-hook='cd "$KERNEL_DEBS" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
        apt-get download -qq -o APT::Sandbox::User=root $(
            apt-cache depends --important linux-image-cloud-amd64 |
            sed -n "s/.*Depends: \(linux-.*-cloud-amd64\)$/\1/p")'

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
needs() {
    chroot "$root" modprobe --dirname /tmp/kernel --set-version "$version" --show-depends --all "$@"
}
{
    needs virtio_mmio virtio_blk virtio_net virtio_console virtio_balloon ext4 fuse
    # The rest are for systemd and containers, and are loaded only under a disk's own init.
    echo init
    needs autofs4 overlay veth bridge br_netfilter nf_tables nft_compat nft_chain_nat nft_ct \
        xt_addrtype xt_comment xt_conntrack xt_mark xt_MASQUERADE xt_nat xt_tcpudp \
        nf_conntrack_netlink xfrm_user
} >scratch/load-order
awk '$1 == "init" { set = "init-" }
    $1 == "insmod" && !seen[$2]++ { printf "%s%02d %s\n", set, n++, $2 }' scratch/load-order |
    while read -r number module; do
        name=${module##*/}
        xz --decompress --force --stdout "$root$module" >"out/modules/$number-${name%.xz}"
    done
rm -r "$unpacked"
chroot "$root" dpkg --purge kmod libkmod2 lz4 zstd

set_up_guest

echo "I: writing the root disk..."
truncate --size "${disk_mib}M" out/disk.ext4
# Lazy initialisation would dirty the disk in every sandbox. The 1% reserve lets root work on a
# disk that `user` has filled.
mkfs.ext4 -q -b 4096 -m 1 -L root -E lazy_itable_init=0,lazy_journal_init=0 -d "$root" out/disk.ext4
