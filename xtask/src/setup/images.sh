# Builds an image in the working directory from this machine's programs.
#   vm          vmlinuz and initrd, for QEMU; the kernel is Debian's
#   container   image.tar, for Podman
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d -p "$PWD")
trap 'rm -rf "$work"' EXIT
root=$work/root

# A root file system with busybox, the programs named and their libraries.
populate() {
    mkdir -p "$root"/{bin,dev,etc,proc,sys,tmp}
    echo root:x:0:0::/:/bin/sh >"$root/etc/passwd"
    for name in busybox "$@"; do
        program=$(command -v "$name")
        cp "$program" "$root/bin"
        { ldd "$program" 2>/dev/null || true; } | awk '{ for (i = 1; i <= NF; i++) if ($i ~ "^/") print $i }' |
            xargs -r cp --parents -t "$root"
    done
    for applet in $(busybox --list); do
        [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"
    done
}

container() {
    populate socat ip ss
    tar -C "$root" -cf "$work/image.tar" .
    mv "$work/image.tar" .
}

vm() {
    populate socat iperf3
    package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-[0-9].*\)/\1/p')
    (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download "$package")
    dpkg-deb --extract "$work"/*.deb "$work/kernel"

    release=${package#linux-image-}
    mkdir -p "$root/lib/modules/$release"
    for module in virtio{,_ring,_pci,_pci_legacy_dev,_pci_modern_dev,_net} {,net_}failover; do
        find "$work/kernel" -name "$module.ko*" -exec cp {} "$root/lib/modules/$release" \;
    done
    busybox depmod -b "$root" "$release"

    cat >"$root/bin/use-lease" <<'END'
#!/bin/sh
if [ "$1" = bound ]; then
    ip link set eth0 mtu "${mtu:-1500}"
    ip address add "$ip/$mask" dev eth0
    ip route add default via "$router"
    for server in $dns; do echo "nameserver $server"; done >/etc/resolv.conf
    echo "ip=$ip/$mask router=$router mtu=$mtu dns=$dns search=$search hostname=$hostname" >/tmp/lease
fi
END
    # The kernel hands its `job=` parameter to init as a variable.
    cat >"$root/init" <<'END'
#!/bin/sh
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
modprobe -qa virtio_pci virtio_net
ip link set lo up
ip link set eth0 up
udhcpc -q -n -t 10 -T 1 -O mtu -O search -s /bin/use-lease >/dev/null 2>&1
echo "$job" | base64 -d >/job
printf '\nJOB-START\n'
sh /job
echo JOB-END
poweroff -f
END
    chmod +x "$root/init" "$root/bin/use-lease"
    (cd "$root" && find . | cpio --quiet --create --format=newc) >"$work/initrd"
    mv "$work"/kernel/boot/vmlinuz-* vmlinuz
    mv "$work/initrd" .
}

"$1"
