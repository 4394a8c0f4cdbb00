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

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use nix::sys::socket::SockProtocol;
use passt_inany::{Family, PerFamily, Port};
use passt_rules::PortSet;

use crate::netlink::{Netlink, address_family};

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
    /// Ports with an unconnected UDP socket.
    pub udp: PortSet,
}

/// Finds the listening ports of one network namespace.
#[derive(Debug)]
pub struct Scanner {
    source: Source,
    found: Listening,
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

impl Scanner {
    /// A scanner for the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        let source = Source::sock_diag().or_else(|_| Source::proc())?;
        Ok(Self {
            source,
            found: Listening::default(),
        })
    }

    /// The ports that have a listener now.
    pub fn scan(&mut self) -> io::Result<&Listening> {
        self.found = self.source.scan()?;
        Ok(&self.found)
    }
}

impl Source {
    fn sock_diag() -> io::Result<Self> {
        let mut netlink = Netlink::open(SockProtocol::NetlinkSockDiag)?;
        // Asking for no state finds out whether the modules exist, and walks less.
        let mut none = PortSet::default();
        dump_tcp(&mut netlink, 0, &mut none)?;
        dump_udp(&mut netlink, Family::V4, 0, &mut none)?;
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

    fn scan(&mut self) -> io::Result<Listening> {
        let mut found = Listening::default();
        match self {
            Self::SockDiag { netlink, counters } => {
                let (v4, v6) = (
                    InUse::read(counters, Family::V4)?,
                    InUse::read(counters, Family::V6)?,
                );
                if v4.tcp || v6.tcp {
                    dump_tcp(netlink, 1 << LISTEN, &mut found.tcp)?;
                }
                for (family, _) in Family::ALL
                    .into_iter()
                    .zip([v4, v6])
                    .filter(|(_, has)| has.udp)
                {
                    dump_udp(netlink, family, 1 << UNCONNECTED, &mut found.udp)?;
                }
            }
            Self::Proc { tcp, udp } => {
                for family in Family::ALL {
                    tcp.read(family, &mut |row| add_row(row, LISTEN, &mut found.tcp))?;
                    udp.read(family, &mut |row| add_row(row, UNCONNECTED, &mut found.udp))?;
                }
            }
        }
        Ok(found)
    }
}

fn dump_tcp(netlink: &mut Netlink, states: u32, ports: &mut PortSet) -> io::Result<()> {
    let request = [&[0; 4][..], &ANY_SOCKET, &states.to_ne_bytes(), &[0; 4]].concat();
    netlink.dump(TCPDIAG_GETSOCK, &request, &mut |_, entry| {
        add_entry(entry, ports)
    })
}

fn dump_udp(
    netlink: &mut Netlink,
    family: Family,
    states: u32,
    ports: &mut PortSet,
) -> io::Result<()> {
    let head = [address_family(family).into(), libc::IPPROTO_UDP as u8, 0, 0];
    let request = [&head[..], &states.to_ne_bytes(), &ANY_SOCKET].concat();
    netlink.dump(SOCK_DIAG_BY_FAMILY, &request, &mut |_, entry| {
        add_entry(entry, ports)
    })
}

/// Takes the local port of a `struct inet_diag_msg`.
fn add_entry(entry: &[u8], ports: &mut PortSet) {
    if let [_, _, _, _, high, low, ..] = *entry {
        ports.insert(Port(u16::from_be_bytes([high, low])));
    }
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
        counters.read(family, &mut |row| {
            let mut words = row.split_whitespace();
            match (words.next(), words.next(), words.next()) {
                (Some("TCP:" | "TCP6:"), Some("inuse"), Some("0")) => in_use.tcp = false,
                (Some("UDP:" | "UDP6:"), Some("inuse"), Some("0")) => in_use.udp = false,
                _ => {}
            }
        })?;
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
        let (source, found) = (Source::proc().unwrap(), Listening::default());
        finds_servers_but_not_clients(Scanner { source, found });
    }
}
