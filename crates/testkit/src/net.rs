//! Sockets and commands in a chosen network namespace.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io;
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::{Process, Ran};

/// How long a TCP socket waits in any one call.
pub(crate) const TCP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a UDP socket waits for a datagram.
const UDP_TIMEOUT: Duration = Duration::from_secs(5);

/// The machine that passt and pasta run on. A test's threads start here.
pub const HOST: &Net = &Net(Cow::Borrowed("/proc/1/ns/net"));
/// The other machine: the host's gateway, and a distant server.
pub const REMOTE: &Net = &Net(Cow::Borrowed("/run/netns/remote"));

/// A network namespace. Its sockets give up waiting after some seconds, so no test hangs.
///
/// An address is `(FAR4, 80)`, `("::1", 80)` or `"127.0.0.1:80"`.
#[derive(Clone, Debug)]
pub struct Net(Cow<'static, str>);

impl Net {
    /// The namespace that a file such as `/proc/PID/ns/net` stands for.
    pub fn at(path: impl Into<String>) -> Self {
        Self(Cow::Owned(path.into()))
    }

    /// That file.
    pub fn path(&self) -> &str {
        &self.0
    }

    /// Runs `work` in this namespace. Sockets, threads and processes made by it stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        crate::lab::assert_inside();
        let open = |path| File::open(path).unwrap_or_else(|error| panic!("{path}: {error}"));
        let home = open("/proc/thread-self/ns/net");
        setns(open(self.path()), CloneFlags::CLONE_NEWNET).expect("root may enter");
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET).expect("root may return");
        result
    }

    /// [`sh`](crate::sh) in this namespace.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).success()
    }

    /// [`try_sh`](crate::try_sh) in this namespace.
    pub fn try_sh(&self, script: &str) -> Ran {
        self.enter(|| crate::try_sh(script))
    }

    /// [`spawn`](crate::spawn) in this namespace.
    pub fn spawn(&self, command: &str) -> Process {
        self.enter(|| crate::spawn(command))
    }

    /// Runs `ip` commands, separated by semicolons or lines, and returns what they print.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.sh(&format!(
            "ip -batch - <<END\n{}\nEND",
            commands.replace(';', "\n")
        ))
    }

    /// Sets a parameter such as `net.ipv6.bindv6only`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value))
            .unwrap_or_else(|error| panic!("cannot set {name} to {value}: {error}"));
    }

    /// A kernel counter by its `nstat` name, such as `TcpRetransSegs`.
    pub fn counter(&self, name: &str) -> u64 {
        let table = self.sh(&format!("nstat -asz {name}"));
        let value = table.split_whitespace().rev().nth(1);
        value
            .and_then(|value| value.parse().ok())
            .expect("no such counter")
    }

    /// Whether a TCP socket listens on `port`.
    pub fn listens_on(&self, port: u16) -> bool {
        !self.sh(&format!("ss -Hltn sport = {port}")).is_empty()
    }

    /// An unbound socket of the same IP version as `like`.
    pub fn socket(&self, like: IpAddr, kind: Type) -> Socket {
        let domain = Domain::for_address((like, 0).into());
        let timeout = Some(if kind == Type::STREAM {
            TCP_TIMEOUT
        } else {
            UDP_TIMEOUT
        });
        let socket = self
            .enter(|| Socket::new(domain, kind, None))
            .expect("no socket");
        socket.set_read_timeout(timeout).expect("a valid time");
        socket.set_write_timeout(timeout).expect("a valid time");
        socket
    }

    /// A TCP listener.
    #[track_caller]
    pub fn listen(&self, at: impl ToSocketAddrs) -> TcpListener {
        let at = resolve(at);
        let socket = self.socket(at.ip(), Type::STREAM);
        socket.set_reuse_address(true).expect("a TCP socket");
        bind(&socket, at);
        socket.listen(4096).expect("cannot listen");
        socket.into()
    }

    /// A TCP connection.
    pub fn connect(&self, to: impl ToSocketAddrs) -> io::Result<TcpStream> {
        self.connect_within(to, TCP_TIMEOUT)
    }

    /// A TCP connection that must be made within `limit`.
    pub fn connect_within(&self, to: impl ToSocketAddrs, limit: Duration) -> io::Result<TcpStream> {
        let to = resolve(to);
        let socket = self.socket(to.ip(), Type::STREAM);
        socket.connect_timeout(&to.into(), limit)?;
        Ok(socket.into())
    }

    /// Both ends, ours first, of a connection to `server` at `address`.
    #[track_caller]
    pub fn pair(&self, server: &Net, address: impl ToSocketAddrs) -> (TcpStream, TcpStream) {
        let address = resolve(address);
        self.pair_via(address, server, address)
    }

    /// Both ends, ours first, of a connection to `to` that `server` accepts on `at`.
    #[track_caller]
    pub fn pair_via(
        &self,
        to: impl ToSocketAddrs,
        server: &Net,
        at: impl ToSocketAddrs,
    ) -> (TcpStream, TcpStream) {
        let listener = server.listen(at);
        let near = self.connect(to).expect("cannot connect");
        (near, crate::accept(&listener))
    }

    /// A UDP socket bound to `at`.
    #[track_caller]
    pub fn udp(&self, at: impl ToSocketAddrs) -> UdpSocket {
        let at = resolve(at);
        let socket = self.socket(at.ip(), Type::DGRAM);
        bind(&socket, at);
        socket.into()
    }

    /// Waits until this guest's daemon has handled all that was sent before, from either side.
    ///
    /// The marker is a datagram to the remote machine and back. A second one follows whatever
    /// the daemon's own work on the first has made ready, such as an echo on the host.
    #[track_caller]
    pub fn await_handled(&self) {
        let server = REMOTE.udp((crate::FAR4, 0));
        let client = self.udp_to(server.local_addr().expect("it is bound"));
        for _ in 0..2 {
            crate::round_trip(&client, &server, 1);
        }
    }

    /// A UDP socket connected to `to`.
    #[track_caller]
    pub fn udp_to(&self, to: impl ToSocketAddrs) -> UdpSocket {
        let to = resolve(to);
        let socket = self.udp((any(to.ip()), 0));
        socket.connect(to).expect("no route");
        socket
    }
}

/// The wildcard address of the same IP version as `like`.
pub fn any(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

pub(crate) fn resolve(address: impl ToSocketAddrs) -> SocketAddr {
    let mut all = address.to_socket_addrs().expect("not an address");
    all.next().expect("not an address")
}

#[track_caller]
fn bind(socket: &Socket, at: SocketAddr) {
    if let Err(error) = socket.bind(&at.into()) {
        panic!("cannot bind {at}: {error}");
    }
}
