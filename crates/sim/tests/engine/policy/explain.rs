//! A client whose first message is denied is told why.

use passt_sim::for_each_seed;

use super::*;

/// Sends `data`, and returns all that the client then reads, and how that ends.
fn exchange(world: &mut World, client: &mut dyn Stream, mut data: &[u8]) -> (Vec<u8>, Read) {
    let (mut reply, mut end) = (Vec::new(), Read::Pending);
    world.run_until("the reply ends", 5 * SECOND, |world| {
        let written = client.write(data);
        data = &data[written..];
        end = client.read(1000);
        if let Read::Data(piece) = &end {
            reply.extend(piece);
        }
        if written > 0 || end != Read::Pending {
            world.stay_busy();
        }
        matches!(end, Read::End | Read::Reset)
    });
    (reply, end)
}

/// A ClientHello without extensions, and so without a name.
fn nameless_hello() -> Vec<u8> {
    [
        &b"\x16\x03\x01\0\x2d\x01\0\0\x29\x03\x03"[..],
        &[7; 32],
        b"\0\0\x02\x13\x01\x01\0",
    ]
    .concat()
}

#[test]
fn the_client_gets_a_403_or_an_alert_and_the_server_nothing() {
    for_each_seed(60, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy("allow good.test")
        });
        let is_tls = seed % 3 == 0;
        let address = at(
            look_up(&mut world, "good.test").0.unwrap(),
            if is_tls { 443 } else { 80 },
        );
        let mut server = world.listen(REMOTE, address).unwrap();
        let mut client = world.connect(Place::Guest, address);
        let sent = if is_tls {
            nameless_hello()
        } else {
            request(&mut world, "bad.test")
        };
        let (reply, end) = exchange(&mut world, &mut *client, &sent);
        assert_eq!(end, Read::End);
        if is_tls {
            assert_eq!(reply, [21, 3, 3, 0, 2, 2, 49]);
        } else {
            let reply = String::from_utf8(reply).unwrap();
            assert!(
                reply.starts_with("HTTP/1.1 403 ")
                    && reply.ends_with("bad.test: no rule allows it.\n"),
                "{reply}"
            );
            assert_eq!(
                denials(&mut world),
                [(Reason::NotAllowed, Some("tcp:bad.test:80".into()))]
            );
        }
        assert_eq!(carry(&mut world, &mut *client, &mut *server, b"", 1), b"");
        // A client that never closes is not waited for.
        if seed % 2 == 0 {
            client.shutdown();
        }
        world.finish();
    });
}

#[test]
fn a_later_request_gets_no_reply_that_could_pass_for_an_earlier_ones() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy("allow good.test")
        });
        let address = at(look_up(&mut world, "good.test").0.unwrap(), 80);
        let _server = world.listen(REMOTE, address).unwrap();
        let mut client = world.connect(Place::Guest, address);
        let sent =
            b"GET / HTTP/1.1\r\nHost: good.test\r\n\r\nGET / HTTP/1.1\r\nHost: bad.test\r\n\r\n";
        assert_eq!(
            exchange(&mut world, &mut *client, sent),
            (Vec::new(), Read::Reset)
        );
        world.finish();
    });
}

#[test]
fn a_proxy_that_is_allowed_by_address_leads_only_to_allowed_names() {
    for_each_seed(10, |seed| {
        let proxy = at(far(8).v4, 3128);
        let rules = policy(&format!("allow tcp:{proxy}\nallow tcp:good.test:443"));
        let mut world = World::new(seed, |_, config, _| config.policy = rules);
        let mut server = world.listen(REMOTE, proxy).unwrap();
        let mut client = world.connect(Place::Guest, proxy);
        if seed % 2 == 0 {
            let sent = b"CONNECT good.test:443 HTTP/1.1\r\nHost: good.test:443\r\n\r\n";
            assert_eq!(
                carry(&mut world, &mut *client, &mut *server, sent, sent.len()),
                sent
            );
        } else {
            let (reply, _) = exchange(
                &mut world,
                &mut *client,
                b"CONNECT bad.test:443 HTTP/1.1\r\n\r\n",
            );
            assert!(reply.starts_with(b"HTTP/1.1 403 "));
            assert_eq!(
                denials(&mut world),
                [(Reason::NotAllowed, Some("tcp:bad.test:443".into()))]
            );
        }
        client.abort();
        world.finish();
    });
}
