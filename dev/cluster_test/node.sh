#!/bin/sh
# The first process of a node. Arguments: its Debian root, its own folder, the folder that all nodes share, the
# folder of the Kubernetes programs, and the controllers of each cgroup hierarchy (none for version 2).
set -eu
debian=$1 own=$2 shared=$3 programs=$4
shift 4

mkdir "$own/root"
mount --bind "$debian" "$own/root"
cd "$own/root"
mount -o remount,bind,ro .
for folder in run tmp dev usr/libexec; do mount -t tmpfs -o mode=755 tmpfs $folder; done
for folder in var/lib var/log etc/cni; do
    mkdir -p "$own/$folder"
    mount --bind "$own/$folder" $folder
done
mount --bind "$own/config" opt
mount --rbind "$shared" srv
mount --bind "$programs" usr/local/bin
for device in null zero full random urandom tty kmsg; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done

mount -t sysfs -o ro sysfs sys
if [ $# -eq 0 ]; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    mkdir sys/fs/cgroup/init
    echo $$ >sys/fs/cgroup/init/cgroup.procs
    sed 's/[a-z_]\+/+&/g' sys/fs/cgroup/cgroup.controllers >sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs tmpfs sys/fs/cgroup
fi
for controllers in "$@"; do
    mkdir "sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "$controllers" cgroup "sys/fs/cgroup/${controllers#name=}"
done

# Only the network's settings are the node's own. The kubelet is shown the values that it wants for the machine's.
mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    mask=run/${setting##*/}
    echo "${setting#*=}" >"$mask"
    mount --bind "$mask" "proc/sys/${setting%=*}"
done
echo 1 >proc/sys/net/ipv4/ip_forward

pivot_root . mnt
export PATH=/usr/local/bin:/usr/sbin:/usr/bin TMPDIR=/tmp
hash -r
umount --lazy /mnt
mount --make-rshared /

containerd --config /opt/containerd.toml 2>/var/log/containerd.log &
until ctr version >/dev/null 2>&1; do sleep 0.2; done
for archive in /srv/images/*; do ctr --namespace k8s.io images import "$archive"; done
kube-proxy --config /opt/kube-proxy.json 2>/var/log/kube-proxy.log &
kubelet --config /opt/kubelet.json --kubeconfig /srv/kubeconfig --node-ip "$NODE_IP" --hostname-override "$NODE" &
wait $!
