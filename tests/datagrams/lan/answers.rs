//! Searches, mDNS, and answers that come from elsewhere than was asked.

use super::*;

on_every_link!(a_search_is_answered_in_both_directions);

fn a_search_is_answered_in_both_directions(link: Link) {
    let guest = Guest::start(link, "--no-map-gw -u 1900");
    let search = |asker: &Net, group, device: &UdpSocket| {
        let client = open(asker, group, 0);
        let seen = assert_heard_once(&client, (group, 1900), &[device])[0];
        device.send_to(b"200 OK", seen).unwrap();
        let (answer, source) = receive(&client);
        assert_eq!((&answer[..], source.port()), (&b"200 OK"[..], 1900));
        client.send_to(b"tell me more", source).unwrap();
        assert_eq!(receive(device).0, b"tell me more");
    };
    for group in SSDP {
        search(&guest, group, &member(REMOTE, group, 1900));
        search(REMOTE, group, &forwarded_member(&guest, group, 1900));
    }
    search(&guest, SUBNET, &open(REMOTE, SUBNET, 1900));
    search(REMOTE, SUBNET, &open(&guest, SUBNET, 1900));
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_neighbours_may_answer_a_search() {
    lab(|| {
        let guest = Guest::pasta("--no-map-gw");
        for (group, far, host) in [(SSDP[0], FAR4, HOST4), (SSDP[1], FAR6, HOST6)] {
            let client = open(&guest, group, 0);
            let [device, own] = [REMOTE, HOST].map(|net| member(net, group, 1900));
            let seen = assert_heard_once(&client, (group, 1900), &[&device, &own]);
            REMOTE
                .udp((far, 1901))
                .send_to(b"from afar", (host, seen[0].port()))
                .unwrap();
            for (answerer, asker) in [device, own].iter().zip(seen) {
                answerer.send_to(b"from the link", asker).unwrap();
                assert_eq!(receive(&client).0, b"from the link");
            }
        }
    });
}

on_every_link!(host_and_guests_share_the_port_of_mdns);

fn host_and_guests_share_the_port_of_mdns(link: Link) {
    // The host's responder is there first.
    let own = MDNS.map(|group| member(HOST, group, 5353));
    let guests = [
        Guest::start(link, "-u 5353"),
        Guest::pasta("--no-map-gw -u 5353"),
    ];
    for (group, own) in MDNS.into_iter().zip(own) {
        let [first, second] = guests.each_ref().map(|guest| member(guest, group, 5353));
        eventually("both have joined", || {
            HOST.ip("maddress show dev eth0")
                .contains(&format!("{group} users 3"))
        });
        let everybody = [&own, &first, &second, &member(REMOTE, group, 5353)];
        for sender in everybody {
            let sources = assert_heard_once(sender, (group, 5353), &everybody);
            assert!(
                sources.iter().all(|source| source.port() == 5353),
                "{sources:?}"
            );
        }
        // The same bytes from another responder are no echo.
        for sender in [&first, &second, &own] {
            sender.send_to(b"the same question", (group, 5353)).unwrap();
        }
        for hearer in everybody {
            for _ in 0..3 {
                assert_eq!(receive(hearer).0, b"the same question");
            }
        }
        guests.iter().for_each(|guest| guest.await_handled());
        assert_nothing_came(&first);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn mdns_needs_no_options_even_beside_the_hosts_responder() {
    lab(|| {
        let own = member(HOST, MDNS[0], 5353);
        let container = Container::start();
        daemon("pasta", &format!("--config-net {}", container.holder.pid));
        let inside = member(&container, MDNS[0], 5353);
        // It speaks before its port is forwarded.
        assert_eq!(
            assert_heard_once(&inside, (MDNS[0], 5353), &[&own, &inside])[0].port(),
            5353
        );
        eventually("it has joined", || {
            HOST.ip("maddress show dev eth0")
                .contains("224.0.0.251 users 2")
        });
        assert_heard_once(
            &open(REMOTE, MDNS[0], 5353),
            (MDNS[0], 5353),
            &[&own, &inside],
        );
    });
}

on_every_link!(a_server_may_answer_from_another_port);

fn a_server_may_answer_from_another_port(link: Link) {
    let guest = Guest::start(link, "");
    let loopback = "127.0.0.1".parse().unwrap();
    for (asked, machine, real, stranger) in [
        (FAR4, REMOTE, FAR4, GATEWAY4),
        (FAR6, REMOTE, FAR6, GATEWAY6),
        (GATEWAY4, HOST, loopback, HOST4),
    ] {
        let (client, server) = (guest.udp((any(asked), 0)), machine.udp((real, 69)));
        client.send_to(b"read", (asked, 69)).unwrap();
        let asker = receive(&server).1;
        machine
            .udp((stranger, 69))
            .send_to(b"from a stranger", asker)
            .unwrap();
        let transfer = machine.udp((real, 0));
        transfer.send_to(b"data", asker).unwrap();
        let (data, source) = receive(&client);
        assert_eq!(data, b"data");
        assert_eq!(
            source,
            (asked, transfer.local_addr().unwrap().port()).into()
        );
        client.send_to(b"thanks", source).unwrap();
        assert_eq!(receive(&transfer), (b"thanks".into(), asker));
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_answer_to_the_hosts_responder_does_not_come_back() {
    lab(|| {
        let own = member(HOST, MDNS[0], 5353);
        let guest = Guest::pasta("-u 0.0.0.0/5353");
        let inside = member(&guest, MDNS[0], 5353);
        let asker = assert_heard_once(&own, (MDNS[0], 5353), &[&own, &inside])[1];
        inside.send_to(b"answer", asker).unwrap();
        guest.await_handled();
        assert_nothing_came(&inside);
    });
}
