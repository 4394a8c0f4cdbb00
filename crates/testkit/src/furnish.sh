# Gives a lab its own /proc, /run, /tmp, /dev and /etc. Runs as root in the lab's mount namespace.
mount -t proc -o nosuid,nodev,noexec proc /proc
mount -t tmpfs -o mode=755 lab /run
mount -t tmpfs -o mode=1777 lab /tmp
mkdir -p /run/lab/bin /run/etc/changes /run/etc/work /run/dev/net /run/dev/pts /run/dev/shm
chmod 1777 /run/lab /run/dev/shm

cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/dev
ln -s /proc/self/fd /run/dev/fd
ln -s fd/0 /run/dev/stdin
ln -s fd/1 /run/dev/stdout
ln -s fd/2 /run/dev/stderr
ln -s pts/ptmx /run/dev/ptmx
mknod -m 666 /run/dev/net/tun c 10 200
mount --bind /run/dev /dev
mount -t devpts -o newinstance,ptmxmode=666 lab /dev/pts

mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/changes,workdir=/run/etc/work lab /etc
rm -f /etc/resolv.conf
printf 'nameserver 198.51.100.1\nsearch lab.test\n' >/etc/resolv.conf
printf '127.0.0.1 localhost lab\n::1 localhost\n' >/etc/hosts
sed -i '/^lab:/d; /^[^:]*:[^:]*:1000:/d' /etc/passwd /etc/group
echo lab:x:1000:1000::/run/lab:/bin/sh >>/etc/passwd
echo lab:x:1000: >>/etc/group
echo lab:100000:65536 | tee /etc/subuid >/etc/subgid
echo lab >/proc/sys/kernel/hostname
