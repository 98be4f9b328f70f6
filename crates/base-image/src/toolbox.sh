#!/bin/sh
# Stands in for `mmdebstrap` and `dpkg-deb` on a host that has no apt. It runs the program of its own
# name in a small Debian system, which debootstrap makes at the first call, and which goes with the
# recipe's mount namespace.
set -eu
work=${0%/*/*}
box=$work/toolbox
PATH=${PATH#*:}

if [ ! -d "$box" ]; then
    echo "I: getting Debian's tools..." >&2
    mkdir "$box"
    mount -t tmpfs -o mode=755,size=2g toolbox "$box"
    debootstrap --arch=amd64 --variant=minbase --include=ca-certificates,mmdebstrap \
        --keyring="$DEBIAN_KEYRING" "$DEBIAN_SUITE" "$box" "$DEBIAN_MIRROR" </dev/null >"$box.log" 2>&1 ||
        { tail "$box.log" >&2; exit 1; }
    for file in /etc/hosts /etc/resolv.conf "$DEBIAN_KEYRING"; do
        [ ! -e "$file" ] || install -D --mode=644 "$file" "$box$file"
    done
fi

exec unshare --mount sh -euc '
    box=$1 work=$2
    shift 2
    for folder in /dev /proc /sys "$work"; do
        mkdir -p "$box$folder"
        mount --rbind "$folder" "$box$folder"
    done
    exec chroot "$box" env --chdir="$PWD" "$@"' toolbox "$box" "$work" "${0##*/}" "$@"
