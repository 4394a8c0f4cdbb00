//! The fence: rules by name, the proxy, the flow log, and changes while it runs.

mod changes;
mod defaults;
mod names;
mod pressure;
mod proxy;
mod real_clients;
mod recipes;
mod record;
mod rules;
mod server_names;

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use passt_testkit::zone::Zone;
use passt_testkit::*;
use serde_json::Value;

const FORWARDER: &str = "169.254.1.1";
/// A second distant server.
const OTHER4: &str = "198.51.100.2";
/// What a query without EDNS gets when it is denied.
const REFUSED: &str = "NameError";

/// The host's resolver, with `good.test` and its relatives at the distant server.
fn internet() -> Zone {
    REMOTE.ip(&format!("address add {OTHER4}/32 dev lo"));
    let (both, far) = (format!("{FAR4},{FAR6}"), FAR4.to_string());
    let records = [
        ("good.test", &*far),
        ("files.good.test", "edge.cdn.test"),
        ("edge.cdn.test", &both),
        ("loopback.good.test", "127.0.0.1"),
        ("lan.good.test", &GATEWAY4.to_string()),
        ("bad.test", OTHER4),
    ];
    Zone::serve(REMOTE, FAR4, &records)
}

fn fenced(link: Link, options: &str) -> Guest {
    Guest::start(link, &format!("--dns-forward {FORWARDER} {options}"))
}

/// A guest that has looked up `good.test`.
fn informed(link: Link, options: &str) -> Guest {
    let guest = fenced(link, options);
    assert_eq!(guest.ask(FORWARDER, "good.test"), FAR4.to_string());
    guest
}

/// A connection fails by an error, not by a timeout, though `server` listens.
#[track_caller]
fn assert_refused(guest: &Net, server: &Net, address: impl ToString, port: u16) {
    let listener = server.listen(("::", port));
    let error = guest
        .connect((address.to_string(), port))
        .expect_err("it connected");
    assert_ne!(error.kind(), ErrorKind::TimedOut);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[track_caller]
fn assert_passes(mut source: &TcpStream, mut sink: &TcpStream, data: &[u8]) {
    let mut got = vec![0; data.len()];
    std::thread::scope(|scope| {
        scope.spawn(move || source.write_all(data).unwrap());
        sink.read_exact(&mut got).unwrap();
    });
    assert_same(&got, data);
}

fn request(host: &str) -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").into()
}

/// The whole lines of a flow log that are about `event`.
fn logged(path: &str, event: &str) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    let whole = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    let lines = whole.map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["event"] == event).collect()
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes()[..], message].concat()
}

/// `request`, with `len` random bytes as its body.
fn with_body(request: &[u8], len: usize) -> Vec<u8> {
    let head = request.strip_suffix(b"\r\n").unwrap();
    [
        head,
        format!("Content-Length: {len}\r\n\r\n").as_bytes(),
        &noise(len),
    ]
    .concat()
}

/// Sends `request` again with a body of `len` bytes, gets as many back, and closes.
fn exchange_bodies(near: &TcpStream, far: &TcpStream, request: &[u8], len: usize) {
    assert_passes(near, far, &with_body(request, len));
    transfer(far, near, len);
    transfer(near, far, 0);
}
