//! Guests and peers that flood, stall or stop half-way, while the fence reads their streams.

use std::time::Duration;

use passt_testkit::zone::{next_outcome, query};

use super::*;

const RULES: &str = "--allow good.test --deny any";

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_that_reads_no_replies_is_held_back_and_then_gets_them_all() {
    lab(|| {
        let guest = fenced(Link::Tap, "--proxy socks5h://127.0.0.1:9");
        guest.sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
        let (stream, count) = (guest.connect((FORWARDER, 53)).unwrap(), 20_000);
        let writer = stream.try_clone().unwrap();
        let sending =
            background(move || send_all(&writer, &framed(&query("good.test")).repeat(count)));
        let address = guest.ask_over_tcp(FORWARDER, "good.test");
        (0..count).for_each(|_| assert_eq!(next_outcome(&stream), address));
        assert_eq!(read_all(&stream), b"");
        sending.join();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_resolvers_stream_arrives_whole_and_ends_as_it_did() {
    lab(|| {
        // An allow-list would let only answers to our own queries through.
        let guest = fenced(Link::Tap, "--deny bad.test");
        let lengths = [65_535, 0, 1, 4094, 65_535, 300].repeat(8);
        let answers: Vec<_> = lengths
            .into_iter()
            .flat_map(|len| framed(&noise(len)))
            .collect();
        let pair = || guest.pair_via((FORWARDER, 53), REMOTE, (FAR4, 53));

        let (near, far) = pair();
        assert_passes(&far, &near, &answers);
        let question = framed(&query("good.test"));
        send_all(&near, &[&question[..], &question[..20]].concat());
        assert_eq!(read_all(&far), question);
        send_all(&far, b"\x01\0cut short");
        assert_eq!(read_all(&near), b"\x01\0cut short");

        let (near, far) = pair();
        assert_passes(&far, &near, &framed(b"last"));
        abort(far);
        assert_reset(&near);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn unfinished_first_messages_are_bounded_and_give_their_memory_back() {
    lab(|| {
        internet();
        let control = scratch("control");
        let guest = informed(Link::Tap, &format!("{RULES} -c {control}"));
        let listener = REMOTE.listen((FAR4, 80));
        let start = format!("GET / HTTP/1.1\r\nCookie: {}", "a".repeat(100_000));
        let open = |_| {
            let mut near = guest.connect((FAR4, 80)).unwrap();
            let far = accept(&listener);
            let _ = near.write_all(start.as_bytes());
            (near, far)
        };
        let mut pairs: Vec<_> = (0..300).map(open).collect();
        eventually("some are reset", || {
            status(&control)["counters"]["tcp_resets"] != 0
        });
        let end = b"\r\nHost: good.test\r\n\r\n";
        let finish = |(mut near, mut far): (TcpStream, TcpStream)| {
            near.write_all(end).unwrap();
            far.read_exact(&mut vec![0; start.len() + end.len()])
                .unwrap();
        };
        finish(pairs.remove(0));
        pairs.into_iter().for_each(|(near, _)| abort(near));
        eventually("they are gone", || {
            status(&control)["flows"].as_array().unwrap().len() <= 1
        });
        (0..100)
            .map(open)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(finish);
    });
}

/// Both take 30 seconds, so they share a test.
#[test]
#[ignore = "needs root, for a lab"]
fn a_stalled_first_message_and_a_stalled_proxy_are_given_up() {
    lab(|| {
        internet();
        let (log, _proxy) = (scratch("log"), REMOTE.listen((GATEWAY4, 1080)));
        let proxy = format!("--proxy socks5://{GATEWAY4} --no-proxy any:8000 -l {log}");
        let guest = informed(Link::Tap, &format!("{proxy} {RULES}"));
        let [stalled, short] = [&b"GET / HTTP/1.1\r\n"[..], b"G"].map(|start| {
            let (mut near, far) = guest.pair(REMOTE, (FAR4, 8000));
            near.write_all(start).unwrap();
            (near, far)
        });
        let error = guest
            .connect_within((FAR4, 80), Duration::from_secs(90))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert_contains(&fs::read_to_string(log).unwrap(), &["within 30 seconds"]);
        assert_reset(&stalled.0);
        assert_reset(&stalled.1);
        let mut byte = [0];
        (&short.1).read_exact(&mut byte).unwrap();
        assert_eq!(&byte, b"G");
        guest.daemon.assert_idle();
    });
}
