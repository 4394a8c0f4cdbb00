//! The name in a ClientHello or an HTTP request, on an address that serves many.

use super::*;

on_links!(only_an_allowed_name_is_passed_on: tap Tap, stream Stream, vhost_user VhostUser);

const RULES: &str = "--allow good.test --deny any";

/// What curl says first to `host`, or to an address, which gives no name.
fn hello(host: &str) -> Vec<u8> {
    let listener = HOST.listen("127.0.0.1:4443");
    let mut curl = spawn(&format!(
        "curl -sk --connect-to ::127.0.0.1:4443 https://{host}/"
    ));
    let (mut client, mut record) = (accept(&listener), vec![0; 5]);
    client.read_exact(&mut record).unwrap();
    record.resize(
        5 + usize::from(u16::from_be_bytes([record[3], record[4]])),
        0,
    );
    client.read_exact(&mut record[5..]).unwrap();
    drop(client);
    curl.wait();
    record
}

/// Sends `message` in segments of `piece` bytes, and says whether all or none of it arrives.
#[track_caller]
fn is_passed_on(guest: &Net, port: u16, message: &[u8], piece: usize) -> bool {
    let (mut near, mut far) = guest.pair(REMOTE, (FAR4, port));
    near.set_nodelay(true).unwrap();
    let _ = message
        .chunks(piece)
        .try_for_each(|piece| near.write_all(piece));
    let mut got = vec![0; message.len()];
    match far.peek(&mut got) {
        Ok(_) => {
            far.read_exact(&mut got).unwrap();
            assert_same(&got, message);
            match message.starts_with(b"GET ") {
                true => exchange_bodies(&near, &far, message, 300_000),
                false => exchange((near, far), 300_000),
            }
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            assert!(
                !matches!(near.read(&mut got), Err(error) if error.kind() == ErrorKind::WouldBlock)
            );
            false
        }
    }
}

fn only_an_allowed_name_is_passed_on(link: Link) {
    internet();
    let guest = informed(link, &format!("--mtu 1280 {RULES}"));
    let padded = |host| request(&format!("{host}\r\nCookie: {}", "a".repeat(20_000)));
    for (host, expected) in [("good.test", true), ("bad.test", false)] {
        for (port, message) in [(443, hello(host)), (80, request(host))] {
            for (port, piece) in [(port, usize::MAX), (port, 1), (8000, 3)] {
                assert_eq!(
                    is_passed_on(&guest, port, &message, piece),
                    expected,
                    "{host}:{port}"
                );
            }
        }
        assert_eq!(
            is_passed_on(&guest, 80, &padded(host), usize::MAX),
            expected
        );
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_the_web_ports_need_a_name() {
    lab(|| {
        internet();
        let guest = informed(Link::Tap, RULES);
        let by_address = informed(Link::Tap, &format!("--allow {FAR4} {RULES}"));
        let address = FAR4.to_string();
        for message in [hello(&address), request(&address), b"\0\0\0\0".into()] {
            assert!(!is_passed_on(&guest, 443, &message, usize::MAX));
            assert!(!is_passed_on(&guest, 80, &message, usize::MAX));
            assert!(is_passed_on(&guest, 8000, &message, usize::MAX));
            assert!(is_passed_on(&by_address, 443, &message, usize::MAX));
        }
        assert!(is_passed_on(&guest, 443, b"SSH-2.0-lab\r\n", usize::MAX));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_server_may_speak_first_and_a_word_is_not_kept_waiting() {
    lab(|| {
        internet();
        let guest = informed(Link::Tap, RULES);
        let (mut near, far) = guest.pair(REMOTE, (FAR4, 8000));
        assert_passes(&far, &near, &noise(MIB));
        assert_passes(&near, &far, b"MKCOL");
        near.write_all(b" / HTTP/1.1\r\nHost: bad.test\r\n\r\n")
            .unwrap();
        assert_reset(&far);
        assert_reset(&near);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_request_with_a_large_body_and_its_end_arrives_whole() {
    lab(|| {
        internet();
        let guest = informed(Link::Tap, RULES);
        let (near, far) = guest.pair(REMOTE, (FAR4, 80));
        let data = with_body(&request("good.test"), 4 * MIB);
        let reader = background(move || read_all(&far));
        send_all(&near, &data);
        assert_same(&reader.join(), &data);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_denied_name_is_stopped_where_all_else_is_allowed() {
    lab(|| {
        let guest = Guest::pasta("--deny bad.test");
        assert!(!is_passed_on(&guest, 443, &hello("bad.test"), usize::MAX));
        assert!(is_passed_on(&guest, 443, &hello("good.test"), usize::MAX));
        assert!(is_passed_on(&guest, 443, b"SSH-2.0\r\n", usize::MAX));
    });
}
