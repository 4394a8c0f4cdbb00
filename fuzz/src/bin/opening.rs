//! A guest's stream, through the inspector.
//!
//! How it is split changes neither the names that are judged nor whether it is refused. What is
//! kept is bounded, a direct stream is never changed, and our password goes only to the proxy.

#![no_main]

use std::time::Instant;

use arbitrary::Arbitrary;
use passt_fence::Reason;
use passt_fence::inspect::{Claim, Inspector, MAX_HEAD_LEN, Mode, Next};
use passt_fence::proxy::{Credentials, Scheme, Server};
use passt_fuzz::{Blob, Steps, pick, sealed_target};
use passt_inany::Port;

/// The token for `me:pw`.
const LOGIN: &[u8] = b"bWU6cHc=";
const RESPONSES: [&str; 6] = [
    "HTTP/1.1 101 A\r\n\r\n",
    "HTTP/1.1 200 A\r\n\r\n",
    "HTTP/1.1 407 A\r\nContent-Length: 0\r\n\r\n",
    "\x05\0",
    "\x05\x02",
    "",
];
const WORDS: [&str; 19] = [
    "GET ",
    "CONNECT ",
    "/",
    " HTTP/1.1\r\n",
    "Host: ",
    "\r\n",
    "\n",
    "http://",
    "a.test",
    ":80",
    "[::1]",
    " ",
    "GET / HTTP/1.1\r\nHost: a.test\r\n",
    "CONNECT a.test:443 HTTP/1.1\r\n",
    "Content-Length: 2\r\n",
    "Transfer-Encoding: chunked\r\n",
    "Upgrade: websocket\r\n",
    "0\r\n",
    "\x05\x01\0",
];

#[derive(Arbitrary, Debug)]
enum Part {
    Word(u8),
    Bytes(Blob<40>),
    /// A ClientHello with these extensions, in records of this size.
    Hello(Vec<Extension>, u8),
}

#[derive(Arbitrary, Debug)]
enum Extension {
    ServerName(Blob<20>),
    Other(u8, Blob<20>),
}

fn vector(size: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[8 - size..], content].concat()
}

fn hello(extensions: &[Extension], fragment: u8) -> Vec<u8> {
    let encode = |extension: &Extension| match extension {
        Extension::ServerName(name) => {
            let entry = [vec![0], vector(2, &name.0)].concat();
            [vec![0, 0], vector(2, &vector(2, &entry))].concat()
        }
        Extension::Other(kind, content) => [vec![0, *kind], vector(2, &content.0)].concat(),
    };
    let extensions: Vec<_> = extensions.iter().flat_map(encode).collect();
    let body = [vec![0; 34 + 1 + 2 + 1], vector(2, &extensions)].concat();
    let message = [vec![1], vector(3, &body)].concat();
    let records = message.chunks(usize::from(fragment) + 1);
    records
        .flat_map(|part| [vec![22, 3, 3], vector(2, part)].concat())
        .collect()
}

#[derive(Debug, Default)]
struct Outcome {
    delivered: Vec<u8>,
    claims: Vec<Claim>,
    refusal: Option<Reason>,
}

fn inspector(kind: u8) -> Inspector {
    let login = Credentials::from_file(b"me:pw").ok();
    let server = Server::Name("a.test".parse().unwrap());
    match kind {
        0 => Inspector::new(Mode::Record, Port(80)),
        1 => Inspector::new(Mode::BlockList, Port(80)),
        2 => Inspector::new(Mode::AllowList, Port(8080)),
        3 => Inspector::new(Mode::AllowList, Port(80)),
        4 => Inspector::through_proxy(Mode::BlockList, server, login),
        5 => Inspector::to_proxy(Scheme::Http, login),
        _ => Inspector::to_proxy(Scheme::Socks5h, login),
    }
}

fn run(kind: u8, response: &str, mut rest: &[u8], piece: usize) -> Outcome {
    let (mut inspector, mut outcome, now) = (inspector(kind), Outcome::default(), Instant::now());
    let has_login = |bytes: &[u8]| bytes.windows(LOGIN.len()).any(|part| part == LOGIN);
    let (mut is_tunnel, guest_knows_login) = (false, has_login(rest));
    loop {
        assert!(inspector.memory() <= 8 * MAX_HEAD_LEN);
        inspector.read_response(response.as_bytes(), true);
        let len = rest.len().min(piece);
        match inspector.next() {
            Next::Send(bytes) => {
                assert!(!(is_tunnel && has_login(bytes)) || guest_knows_login);
                outcome.delivered.extend(bytes);
                inspector.sent(bytes.len());
            }
            Next::Judge(claim) => {
                outcome.claims.push(claim.clone());
                inspector.allow(Mode::BlockList, None);
            }
            Next::OpenTunnel => {
                is_tunnel = true;
                inspector.tunnel_opened();
            }
            Next::Read | Next::Pass(_) if rest.is_empty() => inspector.finish(),
            Next::Read => rest = &rest[inspector.push(&rest[..len], now)..],
            Next::Pass(most) => {
                let len = most.min(len as u64);
                outcome
                    .delivered
                    .extend(rest.split_off(..len as usize).unwrap());
                inspector.passed(len);
            }
            Next::AwaitResponse => unreachable!("the server has ended its stream"),
            Next::Refuse(reason) => {
                outcome.refusal = Some(reason);
                return outcome;
            }
            Next::Done => {
                outcome.delivered.extend(rest);
                return outcome;
            }
        }
    }
}

sealed_target!(check: (u8, u8, u8, Steps<Part>));

fn check((piece, kind, response, parts): (u8, u8, u8, Steps<Part>)) {
    let bytes = parts.0.iter().flat_map(|part| match part {
        Part::Word(index) => pick(&WORDS, *index).into(),
        Part::Bytes(bytes) => bytes.0.clone(),
        Part::Hello(extensions, fragment) => hello(extensions, *fragment),
    });
    let bytes: Vec<u8> = bytes.collect();
    let (kind, response) = (kind % 7, pick(&RESPONSES, response));
    let [whole, split] =
        [usize::MAX, usize::from(piece) + 1].map(|piece| run(kind, response, &bytes, piece));
    assert_eq!(
        (&whole.claims, whole.refusal),
        (&split.claims, split.refusal)
    );
    assert!(whole.refusal.is_some() || whole.delivered == split.delivered);
    if kind < 3 {
        assert!(bytes.starts_with(&split.delivered));
        assert!(split.delivered == bytes || (kind == 2 && split.refusal.is_some()));
    }
}
