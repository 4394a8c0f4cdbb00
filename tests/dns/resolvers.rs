//! `--dns-forward`: which resolver answers, as the host's resolvers fail and change.

use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use passt_testkit::*;

const FORWARD: &str = "--dns-forward 169.254.1.1 --dns-forward 2001:db8:53::53";
const FORWARD_ADDRESSES: [&str; 2] = ["169.254.1.1", "2001:db8:53::53"];
const FIRST: &str = "203.0.113.1";
const SECOND: &str = "203.0.113.2";

fn resolv_conf(servers: &[&dyn ToString]) -> String {
    servers
        .iter()
        .map(|server| format!("nameserver {}\n", server.to_string()))
        .collect()
}

fn use_resolvers(servers: &[&dyn ToString]) {
    fs::write("/etc/resolv.conf", resolv_conf(servers)).unwrap();
}

/// `server` gives `answer`, over UDP and over TCP.
#[track_caller]
fn assert_answer(guest: &Net, server: impl ToString + Copy, answer: &str) {
    assert_eq!(guest.lookup(server).as_deref(), Some(answer), "over UDP");
    assert_eq!(
        guest.lookup_over_tcp(server).as_deref(),
        Some(answer),
        "over TCP"
    );
}

#[track_caller]
fn assert_forwarded(guest: &Net, answer: &str) {
    for server in FORWARD_ADDRESSES {
        assert_answer(guest, server, answer);
    }
}

#[track_caller]
fn assert_follows(guest: &Net, answer: &str) {
    within(Duration::from_secs(5), "the new resolver answers", || {
        guest.lookup(FORWARD_ADDRESSES[0]).as_deref() == Some(answer)
    });
    assert_forwarded(guest, answer);
}

/// A guest whose host uses the first of two resolvers, [`FAR4`] and [`FAR6`].
fn guest_with_a_spare_resolver(link: Link) -> Guest {
    Dns::serve(REMOTE, FAR4, FIRST);
    Dns::serve(REMOTE, FAR6, SECOND);
    let guest = Guest::start(link, FORWARD);
    assert_forwarded(&guest, FIRST);
    guest
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_resolver_of_a_lease_answers_after_the_host_has_moved() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, FIRST);
        Dns::serve(REMOTE, GATEWAY4, SECOND);
        let guest = Guest::start(Link::Stream, "--no-map-gw");
        assert_answer(&guest, FAR4, FIRST);
        use_resolvers(&[&GATEWAY4]);
        eventually("the new resolver answers", || {
            guest.lookup(FAR4).as_deref() == Some(SECOND)
        });
        assert_answer(&guest, FAR4, SECOND);

        use_resolvers(&[&FAR4]);
        eventually("the old one is itself again", || {
            guest.lookup(FAR4).as_deref() == Some(FIRST)
        });
    });
}

fn a_resolver_on_the_hosts_loopback_is_reached_at_its_exact_address(link: Link) {
    fs::write(
        "/etc/resolv.conf",
        "# stub\r\noptions edns0\r\nnameserver\t127.0.0.53\r\n",
    )
    .unwrap();
    Dns::serve(HOST, "127.0.0.53", FIRST);
    Dns::serve(HOST, "127.0.0.1", SECOND);
    assert_forwarded(
        &Guest::start(link, &format!("--no-map-gw {FORWARD}")),
        FIRST,
    );
}

fn a_gateway_that_is_the_resolver_answers_although_its_address_is_mapped(link: Link) {
    for gateway in [GATEWAY4, GATEWAY6] {
        use_resolvers(&[&gateway]);
        Dns::serve(REMOTE, gateway, FIRST);
        assert_answer(&Guest::start(link, ""), gateway, FIRST);
    }
}

fn a_resolver_that_is_asked_directly_answers_for_itself(link: Link) {
    let guest = guest_with_a_spare_resolver(link);
    assert_answer(&guest, FAR4, FIRST);
    assert_answer(&guest, FAR6, SECOND);
}

fn dns_host_pins_one_resolver(link: Link) {
    Dns::serve(REMOTE, FAR4, FIRST);
    Dns::serve(HOST, "127.0.0.9", SECOND);
    Dns::refuse(REMOTE, FAR6);
    let guest = Guest::start(
        link,
        &format!("{FORWARD} --dns-host 127.0.0.9 --dns-host {FAR6}"),
    );
    assert_answer(&guest, FORWARD_ADDRESSES[0], SECOND);
    assert_eq!(
        guest.lookup(FORWARD_ADDRESSES[1]),
        None,
        "no other resolver steps in"
    );
}

fn a_scoped_resolver_is_reached_on_its_interface(link: Link) {
    HOST.ip("link add eth1 index 30 up type veth peer name eth1 index 31 netns remote");
    REMOTE.ip("link set eth1 up; address add fe80::53/64 dev eth1 nodad");
    Dns::serve(REMOTE, "fe80::53%eth1", FIRST);
    eventually("the link is ready", || HOST.connect("[fe80::53%30]:53"));
    for scope in ["eth1", "30"] {
        use_resolvers(&[&format!("fe80::53%{scope}")]);
        assert_forwarded(&Guest::start(link, FORWARD), FIRST);
    }
}

fn a_silent_resolver_is_passed_over_and_not_waited_for_again(link: Link) {
    use_resolvers(&[&FAR4, &FAR6]);
    let silent = REMOTE.udp((FAR4, 53));
    Dns::serve(REMOTE, FAR6, SECOND);
    let guest = Guest::start(link, FORWARD);
    silent.set_nonblocking(true).unwrap();
    eventually("it is no longer asked", || {
        assert_eq!(guest.lookup(FORWARD_ADDRESSES[0]).as_deref(), Some(SECOND));
        silent.recv(&mut [0]).is_err()
    });
    drop(silent);
    Dns::serve(REMOTE, FAR4, FIRST);
    eventually("it is heard again", || {
        guest.lookup(FORWARD_ADDRESSES[0]).as_deref() == Some(FIRST)
    });
    assert_forwarded(&guest, FIRST);
}

fn a_resolver_that_drops_connections_is_passed_over(link: Link) {
    // The remote machine does not forward, so this address swallows everything.
    use_resolvers(&[&"198.51.100.99", &FAR4]);
    Dns::serve(REMOTE, FAR4, FIRST);
    let guest = Guest::start(link, FORWARD);
    assert_eq!(
        guest.lookup_over_tcp(FORWARD_ADDRESSES[0]).as_deref(),
        Some(FIRST)
    );
}

fn absent_unreachable_and_refusing_resolvers_are_passed_over(link: Link) {
    HOST.ip("route add unreachable 10.0.0.53");
    Dns::refuse(REMOTE, FAR6);
    Dns::serve(REMOTE, FAR4, FIRST);
    use_resolvers(&[&"127.0.0.1", &"10.0.0.53", &FAR6, &FAR4]);
    assert_forwarded(&Guest::start(link, FORWARD), FIRST);
    use_resolvers(&[&"127.0.0.1", &"10.0.0.53", &FAR4]);
    let guest = Guest::start(link, FORWARD);
    assert_eq!(
        guest.lookup_over_tcp(FORWARD_ADDRESSES[1]).as_deref(),
        Some(FIRST)
    );
}

fn the_guest_hears_at_once_when_every_resolver_has_failed(link: Link) {
    use_resolvers(&[&FAR6, &FAR4]);
    let guest = Guest::start(link, FORWARD);
    for server in FORWARD_ADDRESSES {
        let client = guest.udp_to((server, 53));
        client.send(b"query").unwrap();
        let error = client.recv(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        let error = guest.connect((server, 53)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }
}

fn a_slow_resolver_is_still_heard_when_the_others_fail(link: Link) {
    HOST.ip("route add unreachable 10.0.0.53");
    Dns::refuse(REMOTE, FAR6);
    let slow = REMOTE.udp((FAR4, 53));
    let query = [&[0; 13][..], &[0, 1, 0, 1]].concat();
    for other in ["10.0.0.53", "127.0.0.1", "2001:db8:2::1"] {
        use_resolvers(&[&FAR4, &other]);
        let client = Guest::start(link, FORWARD).udp_to((FORWARD_ADDRESSES[0], 53));
        client.send(&query).unwrap();
        let (_, asker) = receive(&slow);
        outlast("the wait for the first resolver", 1000);
        slow.send_to(b"answer", asker).unwrap();
        assert_eq!(receive(&client).0, b"answer");
    }
}

fn a_query_under_way_is_answered_although_its_resolver_was_replaced(link: Link) {
    let old = REMOTE.udp((FAR4, 53));
    let guest = Guest::start(link, FORWARD);
    let client = guest.udp_to((FORWARD_ADDRESSES[0], 53));
    client.send(b"query").unwrap();
    let (_, asker) = receive(&old);
    Dns::serve(REMOTE, FAR6, SECOND);
    use_resolvers(&[&FAR6]);
    // The old resolver refuses TCP at once, where it would leave a datagram unanswered.
    eventually("the change is seen", || {
        guest.lookup_over_tcp(FORWARD_ADDRESSES[0])
    });
    assert_follows(&guest, SECOND);
    old.send_to(b"answer", asker).unwrap();
    assert_eq!(receive(&client).0, b"answer");
}

fn resolv_conf_is_followed_when_rewritten_replaced_or_linked(link: Link) {
    let guest = guest_with_a_spare_resolver(link);
    use_resolvers(&[&FAR6]);
    assert_follows(&guest, SECOND);

    fs::write("/etc/resolv.new", resolv_conf(&[&FAR4])).unwrap();
    fs::rename("/etc/resolv.new", "/etc/resolv.conf").unwrap();
    assert_follows(&guest, FIRST);

    sh("ln -sf ../run/resolver/conf /etc/resolv.conf; mkdir /run/resolver");
    for (server, answer) in [(FAR6, SECOND), (FAR4, FIRST)] {
        fs::write("/run/resolver/new", resolv_conf(&[&server])).unwrap();
        fs::rename("/run/resolver/new", "/run/resolver/conf").unwrap();
        assert_follows(&guest, answer);
    }
    assert_eq!(
        fs::read_dir(guest.daemon.proc("root")).unwrap().count(),
        0,
        "sees a file system"
    );
}

fn resolv_conf_is_followed_through_a_bind_mount(link: Link) {
    sh("cp /etc/resolv.conf /run/source; mount --bind /run/source /etc/resolv.conf");
    let guest = guest_with_a_spare_resolver(link);
    fs::write("/run/source", resolv_conf(&[&FAR6])).unwrap();
    assert_follows(&guest, SECOND);
    sh("umount /etc/resolv.conf");
    assert_follows(&guest, FIRST);
}

fn resolv_conf_may_be_missing_at_first(link: Link) {
    fs::remove_file("/etc/resolv.conf").unwrap();
    Dns::serve(HOST, "127.0.0.1", SECOND);
    Dns::serve(REMOTE, FAR4, FIRST);
    let guest = Guest::start(link, FORWARD);
    assert_forwarded(&guest, SECOND);
    use_resolvers(&[&FAR4]);
    assert_follows(&guest, FIRST);
}

on_every_link!(a_resolver_on_the_hosts_loopback_is_reached_at_its_exact_address);
on_links!(a_gateway_that_is_the_resolver_answers_although_its_address_is_mapped: stream Stream);
on_links!(a_resolver_that_is_asked_directly_answers_for_itself: tap Tap, stream Stream);
on_links!(dns_host_pins_one_resolver: tap Tap, stream Stream);
on_links!(a_scoped_resolver_is_reached_on_its_interface: tap Tap, stream Stream);
on_links!(a_silent_resolver_is_passed_over_and_not_waited_for_again: tap Tap, stream Stream);
on_links!(a_resolver_that_drops_connections_is_passed_over: tap Tap, stream Stream);
on_links!(absent_unreachable_and_refusing_resolvers_are_passed_over: tap Tap, stream Stream);
on_links!(resolv_conf_is_followed_when_rewritten_replaced_or_linked: tap Tap, stream Stream);
on_links!(resolv_conf_is_followed_through_a_bind_mount: tap Tap, stream Stream);
on_links!(the_guest_hears_at_once_when_every_resolver_has_failed: tap Tap, stream Stream);
on_links!(a_query_under_way_is_answered_although_its_resolver_was_replaced: tap Tap, stream Stream);
on_links!(a_slow_resolver_is_still_heard_when_the_others_fail: tap Tap, stream Stream);
on_links!(resolv_conf_may_be_missing_at_first: tap Tap, stream Stream);

#[test]
#[ignore = "needs root, for a lab"]
fn dns_over_tls_is_forwarded_too_and_other_ports_are_not() {
    lab(|| {
        let guest = Guest::pasta(FORWARD);
        exchange(
            guest.pair_via((FORWARD_ADDRESSES[0], 853), REMOTE, (FAR4, 853)),
            1000,
        );
        let other = REMOTE.udp((FAR4, 54));
        guest.udp_to((FORWARD_ADDRESSES[0], 54)).send(b"?").unwrap();
        assert_silent(&other);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn resolv_conf_is_followed_even_when_inotify_is_used_up() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, FIRST);
        Dns::serve(REMOTE, FAR6, SECOND);
        // The limit belongs to the container's user namespace, so it ends with the lab.
        let container = Container::start();
        let pid = container.holder.pid;
        as_user(&format!(
            "nsenter --preserve-credentials --user --target {pid} sh -ec '
             echo 0 >/proc/sys/user/max_inotify_instances
             pasta -q --config-net {FORWARD} --netns /proc/{pid}/ns/net'"
        ))
        .success();
        use_resolvers(&[&FAR6]);
        assert_follows(&container, SECOND);
    });
}
