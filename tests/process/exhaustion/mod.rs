//! Running out: new work is refused, old work carries on, nothing spins, and all recovers.
//!
//! Every daemon here runs under a cap on its memory.

mod descriptors;
mod floods;
mod memory;

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use passt_testkit::*;
use socket2::{SockRef, Socket, Type};

type Pair = (TcpStream, TcpStream);

/// The remote machine drops what is sent here, without a word.
const SILENT: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1));

fn counter(name: &str) -> u64 {
    let status = status("control");
    status["counters"][name].as_u64().expect("no such counter")
}

fn bystander(guest: &Guest) -> Pair {
    let pair = guest.pair(REMOTE, (FAR4, 7100));
    chat(&pair);
    pair
}

/// Opens connections until one is refused.
fn fill_with_connections(guest: &Guest) -> Vec<Pair> {
    let (listener, mut pairs) = (REMOTE.listen((FAR4, 7000)), Vec::new());
    loop {
        match guest.connect((FAR4, 7000)) {
            Ok(near) => pairs.push((near, accept(&listener))),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return pairs,
            Err(error) => panic!("after {} connections: {error}", pairs.len()),
        }
    }
}

#[track_caller]
fn assert_client_is_reset(port: u16) {
    match REMOTE.connect((HOST4, port)) {
        Ok(stream) => assert_reset(&stream),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}
