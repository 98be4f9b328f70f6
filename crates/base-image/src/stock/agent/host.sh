# Debian with build tools, Node, Python, systemd and Docker.
export codename="$1"
. ./debian.sh

bootstrap --include=apparmor,build-essential,dbus,docker.io,iptables,jq,less,nodejs,npm \
    --include=openssh-client,pkg-config,python3-dev,python3-pip,python3-venv,ripgrep \
    --include=systemd-sysv,unzip,xz-utils
set_up_guest
chroot "${root:?}" usermod --append --groups docker user
# The agent has the console and names the machine. A timer would wake every idle sandbox.
chroot "$root" systemctl mask getty.target apt-daily.timer apt-daily-upgrade.timer \
    dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service fstrim.timer
# The guest's kernel has no binfmt_misc.
chroot "$root" systemctl mask proc-sys-fs-binfmt_misc.automount systemd-binfmt.service
rm "$root/etc/hostname"
pack
