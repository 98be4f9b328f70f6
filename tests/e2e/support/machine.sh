# Boots systemd as the first process of new namespaces, on a copy of a blank host.
#
# Usage: sh machine.sh BLANK_HOST FOLDER CACHE CGROUP..., as that first process.
# Each CGROUP is NAME=FOLDER: one that it is in already, and its name under /sys/fs/cgroup.
set -eu
blank=$1
folder=$2
cache=$3
shift 3

overlay() {
    mkdir -p "$2" "$folder/$3/upper" "$folder/$3/work"
    mount -t overlay -o "lowerdir=$1,upperdir=$folder/$3/upper,workdir=$folder/$3/work" overlay "$2"
}
overlay "$blank/root" "$folder/root" system
cd "$folder/root"
mount --bind -o ro "$blank/mirror" srv/mirror
# With no route to Debian's archive, it cannot build the guests' image.
overlay "$cache" var/cache/forkyard cache

# What is not in a namespace is the real machine's, and must stay as it is.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 cgroups sys/fs/cgroup
for cgroup in "$@"; do
    mkdir -p "sys/fs/cgroup/${cgroup%%=*}"
    mount --bind "${cgroup#*=}" "sys/fs/cgroup/${cgroup%%=*}"
done
[ -e sys/fs/cgroup/cgroup.controllers ] || mount -o remount,ro sys/fs/cgroup

mount -t tmpfs -o mode=755 dev dev
mkdir dev/net dev/pts
for device in null zero full random urandom tty fuse net/tun userfaultfd kvm; do
    [ ! -e "/dev/$device" ] || cp -a "/dev/$device" "dev/$device"
done
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

pivot_root . mnt
cd /
umount --lazy /mnt
echo booting
exec env -i container=other setpriv \
    --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog,-audit_read,-audit_control \
    /lib/systemd/systemd </dev/null >/dev/null 2>&1
