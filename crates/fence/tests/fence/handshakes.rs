//! URLs, credentials, and both handshakes against scripted proxies.

use passt_fence::proxy::{Credentials, Failure, Handshake, ParseError, Server, Url};
use passt_inany::Port;

fn credentials(user: &str, password: &str) -> Credentials {
    Credentials::new(user.into(), password.into()).unwrap()
}

/// What we sent, and what is left of `replies` for the guest, if they come `piece` bytes at a time.
fn run(url: &str, server: &str, replies: &[u8], piece: usize) -> Result<[Vec<u8>; 2], Failure> {
    let url: Url = url.parse().unwrap();
    let server = match server.parse() {
        Ok(addr) => Server::Addr(addr),
        Err(_) => Server::Name(server.parse().unwrap()),
    };
    let mut handshake = Handshake::new(url.scheme, url.credentials.as_ref(), &server, Port(443));
    let mut sent = handshake.take_output();
    let mut left = Vec::new();
    for bytes in replies.chunks(piece) {
        left.extend(&bytes[handshake.receive(bytes)?..]);
        sent.extend(handshake.take_output());
    }
    assert!(handshake.is_done());
    Ok([sent, left])
}

#[test]
fn a_tunnel_opens_however_the_replies_are_split() {
    let cases: [(&str, &str, &[u8], &[u8]); 5] = [
        ("socks5://p", "203.0.113.1", b"\x05\0\x05\0\0\x01\0\0\0\0\0\0", b"\x05\x01\0\x05\x01\0\x01\xcb\0\x71\x01\x01\xbb"),
        ("socks5h://me:pw@p", "a.test", b"\x05\x02\x01\0\x05\0\0\x03\x01p\0\0", b"\x05\x02\0\x02\x01\x02me\x02pw\x05\x01\0\x03\x06a.test\x01\xbb"),
        ("socks5://p", "::2", b"\x05\0\x05\0\0\x040123456789abcdef\0\0", b"\x05\x01\0\x05\x01\0\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\x01\xbb"),
        ("http://p", "2001:db8::1", b"HTTP/1.0 200\n\n", b"CONNECT [2001:db8::1]:443 HTTP/1.1\r\nHost: [2001:db8::1]:443\r\n\r\n"),
        (
            "http://Aladdin:open%20sesame@p",
            "a.test",
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n",
            b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\nProxy-Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==\r\n\r\n",
        ),
    ];
    for (url, server, replies, sent) in cases {
        let replies = [replies, b"220 hello\r\n\r\n"].concat();
        for piece in 1..=replies.len() {
            let outcome = run(url, server, &replies, piece).unwrap();
            assert_eq!(outcome, [sent, b"220 hello\r\n\r\n"], "{url}, {piece}");
        }
    }
}

#[test]
fn a_failure_says_why() {
    let endless = [&b"HTTP/1.1 200 OK\r\nA: "[..], &[b'a'; 20_000]].concat();
    let cases: [(&str, &[u8], &str); 10] = [
        ("socks5://p", b"\x05\xff", "--proxy-auth"),
        ("socks5://a:b@p", b"\x05\x02\x01\x01", "rejected"),
        ("socks5://p", b"\x05\0\x05\x05", "connection refused"),
        ("socks5://p", b"H", "does not speak SOCKS5"),
        ("socks5://p", b"\x05\0\x05\0\0\x09", "does not speak SOCKS5"),
        ("http://p", b"\x05", "does not speak HTTP"),
        ("http://p", &endless, "does not speak HTTP"),
        ("http://p", b"HTTP/1.1 403 No\r\n\r\n", "status 403"),
        ("http://p", b"HTTP/1.1 407 Who\r\n\r\n", "--proxy-auth"),
        ("http://a:b@p", b"HTTP/1.1 407 Who\r\n\r\n", "rejected"),
    ];
    for (url, replies, reason) in cases {
        let message = run(url, "a.test", replies, 7).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_url_is_shown_without_its_credentials() {
    for (text, shown, login) in [
        ("SOCKS5H://Proxy.test", "socks5h://proxy.test:1080", None),
        ("http://[::1]/", "http://[::1]:80", None),
        (
            "http://me:s3@r/t:@[::1]:3128/\r\n",
            "http://[::1]:3128",
            Some(("me", "s3@r/t:")),
        ),
        (
            "socks5://DOM%5Cme@10.0.0.1:9",
            "socks5://10.0.0.1:9",
            Some(("DOM\\me", "")),
        ),
    ] {
        let url: Url = text.parse().unwrap();
        assert_eq!(url.to_string(), shown);
        assert_eq!(url.name().is_some(), shown.contains("proxy.test"));
        assert_eq!(
            url.credentials,
            login.map(|(user, password)| credentials(user, password))
        );
    }
    assert_eq!(
        format!("{:?}", credentials("me", "secret")),
        "Credentials { .. }"
    );
    for (text, error) in [
        ("proxy:3128", ParseError::Scheme),
        ("https://proxy", ParseError::Scheme),
        ("http://", ParseError::Host),
        ("http://::1:80", ParseError::Host),
        ("http://proxy/wpad.dat", ParseError::Host),
        ("http://proxy:0", ParseError::Port),
        ("http://:secret@proxy", ParseError::Credentials),
    ] {
        assert_eq!(text.parse::<Url>(), Err(error), "{text}");
    }
}

#[test]
fn a_file_of_credentials_is_one_line_however_it_ends() {
    for file in ["me:a: #b", "me:a: #b\n", "\u{feff}\r\nme:a: #b\r\n \r\n"] {
        assert_eq!(
            Credentials::from_file(file.as_bytes()),
            Ok(credentials("me", "a: #b"))
        );
    }
    for file in ["", "me", "me\nsecret", "a:b\nc:d", "m\0e\0:\0"] {
        assert_eq!(
            Credentials::from_file(file.as_bytes()),
            Err(ParseError::Credentials)
        );
    }
}
