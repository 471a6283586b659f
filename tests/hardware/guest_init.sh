#!/bin/busybox sh
# The guest's first process. If anything here fails, the kernel panics and QEMU exits.
set -e
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin:/sbin:/usr/sbin
mount -t devtmpfs devices /dev
for module in /modules/*; do
    insmod "$module"
done

# The host's files, with whatever the guest writes kept in memory.
plan9=trans=virtio,version=9p2000.L,msize=512000
mkdir /host /job /memory /system /dev/shm
mount -t 9p -o "$plan9,ro,cache=loose" host /host
mount -t 9p -o "$plan9" job /job
mount -t tmpfs memory /memory
mkdir /memory/changes /memory/scratch
mount -t overlay -o lowerdir=/host,upperdir=/memory/changes,workdir=/memory/scratch system /system
mount -t proc proc /system/proc
mount -t sysfs sys /system/sys
mount -o bind /dev /system/dev
mount -t tmpfs shm /system/dev/shm

inside() {
    chroot /system /usr/bin/env "$@"
}
set_kernel() {
    echo "$2" >"/system/proc/sys/net/$1"
}

# Both ends of the cable are this host's, which by default would not answer its own ARP requests.
set_kernel ipv4/conf/all/accept_local 1
set_kernel ipv6/conf/default/accept_dad 0
set_kernel core/netdev_max_backlog 1000000
inside ip link set lo up
inside ip link add veth0 mtu 9000 type veth peer name veth1 mtu 9000
for end in 0 1; do
    inside ip address add "192.0.2.$((end + 1))/24" dev "veth$end"
    inside ip link set "veth$end" up
    # Packets that two processors handle can overtake each other, which UC takes for loss.
    for queue in "/system/sys/class/net/veth$end"/queues/rx-*; do
        echo 1 >"$queue/rps_cpus"
    done
done
inside rdma link add rxe0 type rxe netdev veth0
inside rdma link add rxe1 type rxe netdev veth1

ulimit -l unlimited
status=0
inside sh -c "$(cat /job/command)" </dev/null >/job/output 2>&1 || status=$?
echo "$status" >/job/status
sync
reboot -f
