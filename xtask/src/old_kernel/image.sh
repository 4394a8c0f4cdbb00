# Follows images.sh, which has built the small VM, and turns that into one that can hold labs.
#   $2  the test executable    $3  a folder with the binaries    $4  the tests' arguments
root=$root/usr populate sh bash env timeout unshare nsenter setpriv prlimit mount umount cp ls cat sleep \
    sed grep id ip ss nstat getent ping traceroute tcpdump socat nft pgrep dash seq
for module in tun veth dummy overlay bridge stp llc nf_tables nfnetlink libcrc32c crc32c_generic {inet,tcp,udp}_diag; do
    find "$work/kernel" -name "$module.ko*" -exec cp {} "$root/lib/modules/$release" \;
done
busybox depmod -b "$root" "$release"
mkdir -p "$root"/{run,tested,var}
ln -s /run "$root/var/run"
ln -s /usr/bin/dash "$root/bin/dash"
printf 'nobody:x:65534:65534::/:/bin/false\ntcpdump:x:100:65534::/:/bin/false\n' >>"$root/etc/passwd"
printf 'root:x:0:\nnogroup:x:65534:\n' >"$root/etc/group"
strip -o "$root/tested/e2e" "$2"
for name in passt pasta pesto; do strip -o "$root/tested/$name" "$3/$name"; done
# For the libraries that Rust programs need.
PATH=$root/tested:$PATH root=$root/usr populate pesto

# pasta cannot pivot away from the initial root, so everything moves to a tmpfs.
cat >"$root/init" <<'END'
#!/bin/sh
mkdir /new
mount -t tmpfs -o mode=755 root /new
for entry in /*; do [ "$entry" = /new ] || cp -a "$entry" /new; done
exec switch_root /new /job
END
cat >"$root/job" <<END
#!/bin/sh
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 groups /sys/fs/cgroup
modprobe -qa tun veth dummy overlay bridge tcp_diag udp_diag crc32c_generic nf_tables
ulimit -n 20000
echo "Linux \$(uname -r)"
PASST_LAB_EMULATED=1 PASST_BIN_DIR=/tested /tested/e2e $4 </dev/null 2>&1 | cat
poweroff -f
END
chmod +x "$root/job"
(cd "$root" && find . | cpio --quiet --create --format=newc) >initrd
