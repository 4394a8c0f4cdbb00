//! Which ports have a listener.
//!
//! The kernel announces no new listener, so it has to be asked, and it answers
//! by walking a hash table that is sized by the machine's memory and shared by
//! all namespaces. A scan therefore walks as few as it can:
//!
//! - never the table of established connections, which is over ten times as
//!   dear as the others, and is what reading `/proc/net/tcp` pays for;
//! - the table of TCP listeners once for both IP versions;
//! - no table in which the namespace's socket counters say that it has nothing.
//!
//! The UDP socket that carries a guest's own flows is unconnected, like a server's. The engine
//! marks it with `IP_BIND_ADDRESS_NO_PORT`, which does nothing to a socket that is bound and
//! which no server sets, so that one pasta does not take another's clients for services.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use nix::sys::socket::SockProtocol;
use passt_inany::{Family, PerFamily, Port};
use passt_rules::PortSet;

use crate::dump::SLICE;
use crate::netlink::{Netlink, address_family, attribute};

/// The original request, which alone covers both IP versions.
const TCPDIAG_GETSOCK: u16 = 18;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// A `struct inet_diag_sockid` that matches any socket.
const ANY_SOCKET: [u8; 48] = [0; 48];
/// The kernel's numbers for TCP states, which UDP borrows.
const UNCONNECTED: u8 = 7;
const LISTEN: u8 = 10;

/// The ports that are in use by servers, on any address of either IP version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listening {
    /// Ports with a TCP listener.
    pub tcp: PortSet,
    /// Ports with an unconnected UDP socket, unless that is marked as a client's.
    pub udp: PortSet,
}

/// Finds the listening ports of one network namespace.
#[derive(Debug)]
pub struct Scanner {
    source: Source,
    found: Listening,
    /// The tables that the present scan has yet to finish. The last is being read.
    unread: Vec<Table>,
}

#[derive(Debug)]
enum Source {
    SockDiag {
        netlink: Netlink,
        counters: ProcFiles,
    },
    /// For kernels without the `tcp_diag` and `udp_diag` modules.
    Proc { tcp: ProcFiles, udp: ProcFiles },
}

#[derive(Clone, Copy, Debug)]
enum Table {
    Tcp,
    Udp(Family),
}

impl Scanner {
    /// A scanner for the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        Source::sock_diag()
            .or_else(|_| Source::proc())
            .map(Self::new)
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            found: Listening::default(),
            unread: Vec::new(),
        }
    }

    /// The ports that have a listener now.
    pub fn scan(&mut self) -> io::Result<&Listening> {
        while self.advance()?.is_none() {}
        Ok(&self.found)
    }

    /// Scans for about half a millisecond, and returns the ports if that completes the scan.
    /// Otherwise the next call goes on with it.
    pub fn advance(&mut self) -> io::Result<Option<&Listening>> {
        let is_complete = self.read_slice().inspect_err(|_| self.unread.clear())?;
        Ok(is_complete.then_some(&self.found))
    }

    fn read_slice(&mut self) -> io::Result<bool> {
        let until = Instant::now() + SLICE;
        let (netlink, counters) = match &mut self.source {
            Source::SockDiag { netlink, counters } => (netlink, counters),
            Source::Proc { tcp, udp } => {
                self.found = read_proc(tcp, udp)?;
                return Ok(true);
            }
        };
        if self.unread.is_empty() {
            self.found = Listening::default();
            self.unread = tables_in_use(counters)?;
            request_next(netlink, &self.unread)?;
        }
        while let Some(table) = self.unread.last() {
            let (found, table) = (&mut self.found, *table);
            if netlink.take_replies(&mut |_, entry| table.add(entry, found))? {
                self.unread.pop();
                request_next(netlink, &self.unread)?;
            }
            if Instant::now() >= until {
                break;
            }
        }
        Ok(self.unread.is_empty())
    }
}

impl Source {
    fn sock_diag() -> io::Result<Self> {
        let mut netlink = Netlink::open(SockProtocol::NetlinkSockDiag)?;
        // Asking for no state finds out whether the modules exist, and walks less.
        for table in [Table::Tcp, Table::Udp(Family::V4)] {
            let (kind, request) = table.request(0);
            netlink.dump(kind, &request, &mut |_, _| {})?;
        }
        Ok(Self::SockDiag {
            netlink,
            counters: ProcFiles::open("sockstat"),
        })
    }

    fn proc() -> io::Result<Self> {
        let (tcp, udp) = (ProcFiles::open("tcp"), ProcFiles::open("udp"));
        if tcp.0.v4.is_none() {
            return Err(io::Error::other(
                "neither sock_diag nor /proc/net/tcp is available",
            ));
        }
        Ok(Self::Proc { tcp, udp })
    }
}

impl Table {
    /// The type and the body of a request for the sockets whose state is in the bit set `states`.
    fn request(self, states: u32) -> (u16, Vec<u8>) {
        let states = states.to_ne_bytes();
        match self {
            Self::Tcp => (
                TCPDIAG_GETSOCK,
                [&[0; 4][..], &ANY_SOCKET, &states, &[0; 4]].concat(),
            ),
            Self::Udp(family) => {
                let head = [address_family(family).into(), libc::IPPROTO_UDP as u8, 0, 0];
                (
                    SOCK_DIAG_BY_FAMILY,
                    [&head[..], &states, &ANY_SOCKET].concat(),
                )
            }
        }
    }

    /// Takes the local port of a `struct inet_diag_msg`.
    fn add(self, entry: &[u8], found: &mut Listening) {
        let [_, _, _, _, high, low, ..] = *entry else {
            return;
        };
        let port = Port(u16::from_be_bytes([high, low]));
        match self {
            _ if is_marked_as_no_service(entry) => {}
            Self::Tcp => _ = found.tcp.insert(port),
            Self::Udp(_) => _ = found.udp.insert(port),
        }
    }
}

/// Whether the socket has `IP_BIND_ADDRESS_NO_PORT`, which Linux tells since 5.10.
fn is_marked_as_no_service(entry: &[u8]) -> bool {
    const MESSAGE_LEN: usize = 72;
    const INET_DIAG_SOCKOPT: u16 = 22;
    /// The first bit field in the second byte of `struct inet_diag_sockopt`.
    const BIND_ADDRESS_NO_PORT: u8 = if cfg!(target_endian = "little") {
        1
    } else {
        0x80
    };
    let options = attribute(entry, MESSAGE_LEN, INET_DIAG_SOCKOPT);
    matches!(options, Some([_, flags, ..]) if flags & BIND_ADDRESS_NO_PORT != 0)
}

fn request_next(netlink: &mut Netlink, unread: &[Table]) -> io::Result<()> {
    let (kind, request) = match unread.last() {
        Some(table @ Table::Tcp) => table.request(1 << LISTEN),
        Some(table @ Table::Udp(_)) => table.request(1 << UNCONNECTED),
        None => return Ok(()),
    };
    netlink.start_dump(kind, &request)
}

fn tables_in_use(counters: &ProcFiles) -> io::Result<Vec<Table>> {
    let v4 = InUse::read(counters, Family::V4)?;
    let v6 = InUse::read(counters, Family::V6)?;
    let tables = [
        (v4.tcp || v6.tcp).then_some(Table::Tcp),
        v4.udp.then_some(Table::Udp(Family::V4)),
        v6.udp.then_some(Table::Udp(Family::V6)),
    ];
    Ok(tables.into_iter().flatten().collect())
}

fn read_proc(tcp: &ProcFiles, udp: &ProcFiles) -> io::Result<Listening> {
    let mut found = Listening::default();
    for family in Family::ALL {
        tcp.read(family, &mut |row| add_row(row, LISTEN, &mut found.tcp))?;
        udp.read(family, &mut |row| add_row(row, UNCONNECTED, &mut found.udp))?;
    }
    Ok(found)
}

/// Takes the local port of a row such as `0: 0100007F:0050 00000000:0000 0A ...`.
fn add_row(row: &str, wanted_state: u8, ports: &mut PortSet) {
    let mut fields = row.split_whitespace();
    if let (Some(local), Some(state)) = (fields.nth(1), fields.nth(1))
        && u8::from_str_radix(state, 16) == Ok(wanted_state)
        && let Some(Ok(port)) = local
            .rsplit(':')
            .next()
            .map(|port| u16::from_str_radix(port, 16))
    {
        ports.insert(Port(port));
    }
}

/// Whether a namespace may have sockets of one IP version.
#[derive(Clone, Copy)]
struct InUse {
    tcp: bool,
    udp: bool,
}

impl InUse {
    fn read(counters: &ProcFiles, family: Family) -> io::Result<Self> {
        let mut in_use = Self {
            tcp: true,
            udp: true,
        };
        // The file has about 150 bytes. One call reads it, which is most of what an idle scan costs.
        let mut text = [0; 512];
        let file = counters.0[family].as_ref();
        let len = file.map_or(Ok(0), |file| file.read_at(&mut text, 0))?;
        for row in text[..len].split(|byte| *byte == b'\n') {
            let mut words = row.split(|byte| *byte == b' ');
            match (words.next(), words.next(), words.next()) {
                (Some(b"TCP:" | b"TCP6:"), Some(b"inuse"), Some(b"0")) => in_use.tcp = false,
                (Some(b"UDP:" | b"UDP6:"), Some(b"inuse"), Some(b"0")) => in_use.udp = false,
                _ => {}
            }
        }
        Ok(in_use)
    }
}

/// A file of `/proc/net` and its IPv6 twin, as far as they exist.
#[derive(Debug)]
struct ProcFiles(PerFamily<Option<File>>);

impl ProcFiles {
    fn open(name: &str) -> Self {
        let open = |suffix| File::open(format!("/proc/thread-self/net/{name}{suffix}")).ok();
        Self(PerFamily {
            v4: open(""),
            v6: open("6"),
        })
    }

    fn read(&self, family: Family, visit: &mut dyn FnMut(&str)) -> io::Result<()> {
        let Some(mut file) = self.0[family].as_ref() else {
            return Ok(());
        };
        file.rewind()?;
        BufReader::new(file)
            .lines()
            .try_for_each(|row| row.map(|row| visit(&row)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, UdpSocket};

    fn finds_servers_but_not_clients(mut scanner: Scanner) {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let [server, client] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        client.connect(server.local_addr().unwrap()).unwrap();
        let [listener, server, client] =
            [tcp.local_addr(), server.local_addr(), client.local_addr()]
                .map(|at| Port(at.unwrap().port()));

        let found = scanner.scan().unwrap();
        assert!(found.tcp.contains(listener));
        assert!(found.udp.contains(server) && !found.udp.contains(client));
        drop(tcp);
        assert!(!scanner.scan().unwrap().tcp.contains(listener));
    }

    #[test]
    fn a_scan_finds_servers_but_not_clients() {
        finds_servers_but_not_clients(Scanner::open().unwrap());
    }

    #[test]
    fn so_does_the_fallback() {
        finds_servers_but_not_clients(Scanner::new(Source::proc().unwrap()));
    }
}
