#!/bin/busybox sh
# The outer guest's first process. It makes a root of the host's files, with its own changes kept in
# memory, and runs `/job` there.
set -eu
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done

mkdir /host /changes /new
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/files /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work root /new
cp /job /new/job
mkdir -p /new/var/cache/forkyard
mount -t ext4 /dev/vda /new/var/cache/forkyard
mount --move /dev /new/dev
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup /new/sys/fs/cgroup
ip link set lo up
exec switch_root /new /bin/sh /job
