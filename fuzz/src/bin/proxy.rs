//! A proxy's URL, a file of credentials, and a proxy's replies.
//!
//! A URL reads back from how it is shown, without credentials. How replies are split makes no
//! difference, nothing is taken after the handshake's end, and what we send stays short.

#![no_main]

use passt_fence::proxy::{Credentials, Failure, Handshake, Server, Url};
use passt_fuzz::{Blob, pick, sealed_target};
use passt_inany::Port;

const STARTS: [&str; 3] = ["", "\x05\0\x05\0\0", "HTTP/1.1 200 OK\r\n"];

/// What we sent, how much was taken, and whether the tunnel is open.
fn run(url: &Url, replies: &[u8], piece: usize) -> Result<(Vec<u8>, usize, bool), Failure> {
    let server = Server::Name("a.test".parse().unwrap());
    let mut handshake = Handshake::new(url.scheme, url.credentials.as_ref(), &server, Port(443));
    let mut taken = 0;
    for bytes in replies.chunks(piece) {
        let was_done = handshake.is_done();
        let len = handshake.receive(bytes)?;
        assert!(if was_done {
            len == 0
        } else {
            handshake.is_done() || len == bytes.len()
        });
        taken += len;
    }
    let sent = handshake.take_output();
    assert!(sent.len() < 2048);
    Ok((sent, taken, handshake.is_done()))
}

sealed_target!(check: (u8, u8, Blob<40>, Blob<600>, &[u8]));

fn check((scheme, start, authority, file, replies): (u8, u8, Blob<40>, Blob<600>, &[u8])) {
    let scheme = pick(&["socks5", "socks5h", "http"], scheme);
    let text = format!("{scheme}://{}", String::from_utf8_lossy(&authority.0));
    let Ok(mut url) = text.parse::<Url>() else {
        return;
    };
    let credentials = url.credentials.take();
    assert_eq!(url.to_string().parse().as_ref(), Ok(&url));
    url.credentials = Credentials::from_file(&file.0).ok().or(credentials);
    let replies = [pick(&STARTS, start).as_bytes(), replies].concat();
    assert_eq!(run(&url, &replies, 1), run(&url, &replies, usize::MAX));
}
