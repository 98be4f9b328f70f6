# What the recipes that make a whole Debian system share. It is sourced, with `codename` set, as root
# in mount and PID namespaces of its own, in a folder that has `sources.list` and `apt.conf`.
# Lines that start with "I: " are shown as progress, as mmdebstrap's are.
set -eu
umask 022
work=$PWD
root=$work/scratch/root

# In memory, dpkg's many syncs cost nothing, and an interrupted build leaves no tree to remove.
mkdir scratch
mount -t tmpfs -o mode=755,size=4g scratch scratch

# Makes `root`. Its arguments are more of mmdebstrap's.
bootstrap() {
    mmdebstrap --mode=root --variant=apt --architectures=amd64 \
        --include=attr,ca-certificates,curl,git,iproute2,libnss-myhostname,netbase,passwd \
        --include=procps,python-is-python3,python3,sudo \
        --aptopt="$work/apt.conf" \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        "$@" "${codename:?}" "$root" - <sources.list
}

set_up_guest() {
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
    cd "$work"
}

# Writes `root` as the archive that a stock template's Dockerfile unpacks.
pack() {
    echo "I: packing..."
    rm -f "$root/etc/resolv.conf"
    tar --create --file=out/layer.tar --numeric-owner --xattrs --one-file-system -C "$root" .
}
