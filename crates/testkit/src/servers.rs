//! Debian's OpenSSH, Squid and Unbound, which are unpacked in the cache and not installed.

use std::fs;
use std::net::IpAddr;

use crate::{Net, Process, REMOTE, as_user, cache, eventually, scratch, sh, spawn_as_user};

/// Makes them look installed in this lab.
fn overlay() {
    let unpacked = cache::servers();
    sh(&format!(
        "[ ! -e /run/servers ] || exit 0; touch /run/servers
         mount -t overlay -o lowerdir='{0}/usr':/usr lab /usr
         cp -r '{0}/etc/squid' /etc",
        unpacked.display()
    ));
}

/// Starts OpenSSH on ports 22 and 2222 of `address`, on the remote machine, once in a lab.
///
/// The lab's `ssh` then logs in there as the ordinary user, with no option.
pub fn sshd(address: IpAddr) -> Process {
    overlay();
    let folder = "/run/lab/ssh";
    as_user(&format!(
        "mkdir {folder}; cd {folder}; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
         echo lab $(cat host.pub) >known"
    ))
    .success();
    let client = format!(
        "User lab\nIdentityFile {folder}/user\nHostKeyAlias lab\nGlobalKnownHostsFile {folder}/known\nBatchMode yes\n"
    );
    fs::write("/etc/ssh/ssh_config", client).expect("the lab has its own /etc");
    REMOTE.sysctl("net.ipv4.ip_unprivileged_port_start", "0");
    let server = REMOTE.enter(|| {
        spawn_as_user(&format!(
            "/usr/sbin/sshd -D -e -f /dev/null -h {folder}/host -p 22 -p 2222 -o ListenAddress={address} \
             -o PidFile=none -o StrictModes=no -o AuthorizedKeysFile={folder}/user.pub"
        ))
    });
    eventually("sshd listens", || {
        REMOTE.listens_on(22) && REMOTE.listens_on(2222)
    });
    server
}

/// Squid on the remote machine, with the configuration that it is shipped with.
#[derive(Debug)]
pub struct Squid(());

impl Squid {
    /// Where it listens, on every address.
    pub const PORT: u16 = 3128;

    /// Starts one that serves everybody, once in a lab.
    pub fn open() -> Self {
        Self::start("", "http_access allow all")
    }

    /// [`Squid::open`], with `CONNECT` allowed to `port` as well as to 443.
    pub fn with_tunnels_to(port: u16) -> Self {
        Self::start(
            &format!("acl SSL_ports port {port}"),
            "http_access allow all",
        )
    }

    /// Starts one that serves only those who log in, once in a lab.
    pub fn with_login(user: &str, password: &str) -> Self {
        sh(&format!(
            "echo {user}:$(openssl passwd -apr1 {password}) >/etc/squid-users"
        ));
        Self::start(
            "",
            "auth_param basic program /usr/lib/squid/basic_ncsa_auth /etc/squid-users
             acl known proxy_auth REQUIRED
             http_access allow known",
        )
    }

    fn start(lists: &str, access: &str) -> Self {
        overlay();
        sh("mount -t tmpfs lab /var/log; mount -t tmpfs lab /var/spool
            install -d -o proxy /var/log/squid /var/spool/squid");
        // Its helper for logs would write late.
        let settings = format!(
            "{lists}\n{access}\naccess_log stdio:/var/log/squid/access.log\npinger_enable off\n"
        );
        fs::write("/etc/squid/conf.d/lab.conf", settings).expect("the lab has its own /etc");
        // It allocates a table for as many descriptors as it may have.
        REMOTE.spawn("prlimit --nofile=1024 squid -N");
        eventually("Squid listens", || REMOTE.listens_on(Self::PORT));
        Self(())
    }

    /// Its access log. A request is there soon after it has ended.
    pub fn log(&self) -> String {
        fs::read_to_string("/var/log/squid/access.log").unwrap_or_default()
    }
}

/// Starts Unbound on 127.0.0.1 of `net`, forwarding every query to `upstream`.
pub fn unbound(net: &Net, upstream: impl ToString) -> Process {
    overlay();
    let (path, upstream) = (scratch("unbound.conf"), upstream.to_string());
    let settings = format!(
        r#"server:
             interface: 127.0.0.1
             username: ""
             chroot: ""
             directory: ""
             pidfile: ""
             use-syslog: no
           forward-zone:
             name: .
             forward-addr: {upstream}
        "#
    );
    fs::write(&path, settings).expect("the scratch folder is writable");
    let server = net.spawn(&format!("unbound -d -c {path}"));
    eventually("Unbound listens", || net.listens_on(53));
    server
}
