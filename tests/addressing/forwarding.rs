//! `-t` and `-u`: which ports are bound, and where their traffic arrives.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use passt_testkit::*;

on_every_link!(
    forwarded_flows_keep_the_clients_address,
    udp_is_answered_from_the_address_that_was_asked,
    a_target_may_be_of_the_other_ip_version,
    a_dual_stack_forward_reaches_a_server_of_either_version,
);
on_links!(a_udp_server_that_starts_late_is_found_on_either_version: tap Tap, stream Stream);
on_links!(a_target_address_is_used_whatever_the_guest_sends_from: tap Tap, stream Stream);
on_links!(forwards_follow_the_guests_address_unless_it_was_given: tap Tap, stream Stream);
on_links!(all_ports_fit_in_the_budget_and_spare_busy_and_ephemeral_ones: tap Tap, vhost_user VhostUser);

#[track_caller]
fn assert_refused(net: &Net, address: IpAddr, port: u16) {
    let error = net.connect((address, port)).expect_err("it connected");
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

/// pasta must fail, with a message that holds `facts`.
#[track_caller]
fn assert_fatal(options: &str, facts: &[&str]) {
    let ran = as_user(&format!("pasta -q {options} -- true"));
    assert_eq!(ran.status, 1, "{options}: {}", ran.stderr);
    assert_contains(&ran.stderr, facts);
}

/// Forwards `port` of the host's `address`, in TCP and UDP, to the guest's `server`.
#[track_caller]
fn assert_forwards(address: IpAddr, port: u16, guest: &Net, server: (IpAddr, u16)) {
    chat(&REMOTE.pair_via((address, port), guest, server));
    round_trip(&REMOTE.udp_to((address, port)), &guest.udp(server), 100);
}

fn ip(text: &str) -> IpAddr {
    text.parse().expect("not an address")
}

fn forwarded_flows_keep_the_clients_address(link: Link) {
    let spec = "8000-8002:9000-9002,~8001";
    let guest = Guest::start(link, &format!("-t {spec} -u {spec}"));
    for host in [HOST4, HOST6] {
        let (near, far) = REMOTE.pair_via((host, 8002), &guest, (host, 9002));
        assert_eq!(far.peer_addr().unwrap(), near.local_addr().unwrap());
        exchange((near, far), MIB);

        let client = REMOTE.udp_to((host, 8000));
        let seen = round_trip(&client, &guest.udp((host, 9000)), 1000);
        assert_eq!(seen, client.local_addr().unwrap());
        assert_refused(REMOTE, host, 8001);
    }
}

fn udp_is_answered_from_the_address_that_was_asked(link: Link) {
    let guest = Guest::start(link, "--freebind -u 8000:9000");
    HOST.ip("address add 192.0.2.3/24 dev eth0; address add 2001:db8:1::3/64 dev eth0");
    for (first, second) in [(HOST4, ip("192.0.2.3")), (HOST6, ip("2001:db8:1::3"))] {
        let server = guest.udp((first, 9000));
        let clients = [first, second].map(|host| REMOTE.udp_to((host, 8000)));
        for client in clients.iter().cycle().take(4) {
            round_trip(client, &server, 100);
        }
    }
}

fn a_target_may_be_of_the_other_ip_version(link: Link) {
    let (to_v4, to_v6) = (
        format!("::/8000:{HOST4}/80"),
        format!("0.0.0.0/8000:{HOST6}/81"),
    );
    let guest = Guest::start(
        link,
        &format!("-t {to_v4} -u {to_v4} -t {to_v6} -u {to_v6}"),
    );
    assert_forwards(HOST6, 8000, &guest, (HOST4, 80));
    assert_forwards(HOST4, 8000, &guest, (HOST6, 81));
}

fn a_dual_stack_forward_reaches_a_server_of_either_version(link: Link) {
    let guest = Guest::start(link, "-t 8000,8001 -u 8000,8001");
    for (client, server, port) in [("::1", HOST4, 8000), ("127.0.0.1", HOST6, 8001)] {
        exchange(HOST.pair_via((client, port), &guest, (server, port)), 1000);
        round_trip(
            &HOST.udp_to((client, port)),
            &guest.udp((server, port)),
            100,
        );
    }
}

fn a_udp_server_that_starts_late_is_found_on_either_version(link: Link) {
    let guest = Guest::start(link, "-u 8000,8001");
    for (server, port) in [(HOST4, 8000), (HOST6, 8001)] {
        let client = HOST.udp_to(("127.0.0.1", port));
        let refusals = || guest.counter("UdpNoPorts") + guest.counter("Udp6NoPorts");
        let before = refusals();
        client.send(b"too early").unwrap();
        eventually("both versions are tried", || refusals() == before + 2);
        assert_silent(&client);
        round_trip(&client, &guest.udp((server, port)), 100);
    }
}

fn a_target_address_is_used_whatever_the_guest_sends_from(link: Link) {
    let spec = "0.0.0.0/8000:192.0.2.9/80";
    let guest = Guest::start(link, &format!("-t {spec} -u {spec}"));
    guest.ip("address add 192.0.2.9/24 dev eth0");
    chat(&guest.pair(REMOTE, (FAR4, 7000)));
    assert_forwards(HOST4, 8000, &guest, (ip("192.0.2.9"), 80));
    chat(&HOST.pair_via(("127.0.0.1", 8000), &guest, ("192.0.2.9", 80)));
}

fn forwards_follow_the_guests_address_unless_it_was_given(link: Link) {
    let other = ip("192.0.2.9");
    for (port, options, expected) in [(8000, "", other), (8001, "-a 192.0.2.2", HOST4)] {
        let guest = Guest::start(link, &format!("-t {port} -u {port} {options}"));
        guest.ip(&format!("address add {other}/24 dev eth0"));
        let from_other = guest.udp((other, 0));
        from_other.connect((FAR4, port)).unwrap();
        round_trip(&from_other, &REMOTE.udp((FAR4, port)), 10);
        assert_forwards(HOST4, port, &guest, (expected, port));
    }
}

/// A wide ephemeral range keeps the number of sockets within common descriptor limits.
fn all_ports_fit_in_the_budget_and_spare_busy_and_ephemeral_ones(link: Link) {
    HOST.sysctl("net.ipv4.ip_local_port_range", "2500 65000");
    let _busy = (HOST.listen((HOST4, 2000)), HOST.udp((HOST4, 2000)));
    let guest = Guest::start(link, "-t all -u all --threads 1");
    for port in [1999, 2001, 2499, 65001, 65535] {
        assert_forwards(HOST4, port, &guest, (HOST4, port));
    }
    assert!(!HOST.listens_on(2500) && !HOST.listens_on(65000));

    // About 4,000 sockets here. The default range makes it 75,000, and so at most 37 MiB.
    let sockets = guest.daemon.descriptors();
    // Pages of code are left out, since the kernel maps them in large pieces and by chance.
    let own_bytes = |guest: &Guest| {
        let kib: usize = guest.daemon.status("RssAnon").unwrap().parse().unwrap();
        kib << 10
    };
    let growth = own_bytes(&guest).saturating_sub(own_bytes(&Guest::start(link, "--threads 1")));
    assert!(
        growth / sockets < 512,
        "{growth} bytes for {sockets} sockets"
    );
}

#[test]
#[ignore = "needs root, for a lab"]
fn too_few_descriptors_are_fatal_and_the_need_is_stated() {
    lab(|| {
        for (options, least) in [("-t 10000-11999", 2000), ("-t all -u all", 70_000)] {
            let ran = as_user(&format!("ulimit -n 1000; passt -q -s socket {options}"));
            assert_eq!(ran.status, 1, "{}", ran.stderr);
            assert_contains(&ran.stderr, &["descriptors", "1000"]);
            let mut numbers = ran
                .stderr
                .split(|c: char| !c.is_ascii_digit())
                .flat_map(str::parse::<u32>);
            assert!(
                numbers.any(|need| (least..least * 11 / 10 + 200).contains(&need)),
                "{}",
                ran.stderr
            );
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_named_port_that_cannot_be_bound_is_fatal() {
    lab(|| {
        let _busy = (HOST.listen((HOST4, 8001)), HOST.udp((HOST6, 8002)));
        assert_fatal("-t 8000-8002", &["8001", "in use"]);
        assert_fatal("-u 8000-8002", &["8002", "in use"]);
        assert_fatal("-t 80", &["80", "ip_unprivileged_port_start"]);
        assert_fatal("-t 192.0.2.99/8000", &["192.0.2.99", "--freebind"]);
        assert_fatal("-t %nosuch0/8000", &["nosuch0"]);
        assert_fatal("-t 8000 -t 7990-8000", &["overlaps"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_port_that_is_about_to_be_released_is_waited_for() {
    lab(|| {
        let old = (HOST.listen((HOST4, 8000)), HOST.udp((HOST4, 8000)));
        let exiting = background(move || {
            outlast("the first attempts to bind", 700);
            drop(old);
        });
        assert_forwards(HOST4, 8000, &Guest::pasta("-t 8000 -u 8000"), (HOST4, 8000));
        exiting.join();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_rule_listens_only_on_its_protocol_address_and_interface() {
    lab(|| {
        let guest = Guest::pasta(&format!(
            "-t {HOST4}/8000 -t ::/8001 -t 0.0.0.0/8002 -t %lo/8003"
        ));
        let _servers = [8000, 8001, 8002, 8003].map(|port| guest.listen(("::", port)));
        for (port, net, reached, refused) in [
            (8000, HOST, HOST4, ip("127.0.0.1")),
            (8001, REMOTE, HOST6, HOST4),
            (8002, REMOTE, HOST4, HOST6),
        ] {
            net.connect((reached, port)).unwrap();
            assert_refused(net, refused, port);
        }
        HOST.connect(("127.0.0.1", 8003)).unwrap();
        assert_refused(REMOTE, HOST4, 8003);
        assert_eq!(sh("ss -Hlun 'sport >= 8000 and sport <= 8003'"), "");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn freebind_listens_on_an_address_that_comes_later() {
    lab(|| {
        let (v4, v6) = (ip("192.0.2.99"), ip("2001:db8:1::99"));
        let guest = Guest::pasta(&format!(
            "--freebind -t {v4}/8000 -u {v4}/8000 -t {v6}/8000 -u {v6}/8000"
        ));
        HOST.ip(&format!(
            "address add {v4}/24 dev eth0; address add {v6}/64 dev eth0"
        ));
        assert_forwards(v4, 8000, &guest, (HOST4, 8000));
        assert_forwards(v6, 8000, &guest, (HOST6, 8000));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn with_one_ip_version_off_forwards_use_the_other() {
    lab(|| {
        for (option, port, on, off) in [("-4", 8000, HOST4, HOST6), ("-6", 8001, HOST6, HOST4)] {
            let guest = Guest::pasta(&format!("{option} -t {port} -u {port}"));
            assert_forwards(on, port, &guest, (on, port));
            assert_refused(REMOTE, off, port);
            assert_fatal(&format!("{option} -t {off}/9000"), &[&off.to_string()]);
        }
        let guest = without_ipv6(|| Guest::pasta("-t 8003 -u 8003"));
        assert_forwards(HOST4, 8003, &guest, (HOST4, 8003));
        without_ipv6(|| assert_fatal("-t ::1/9000", &["::1"]));
        HOST.sysctl("net.ipv6.conf.all.disable_ipv6", "1");
        assert_forwards(HOST4, 8002, &Guest::pasta("-t 8002 -u 8002"), (HOST4, 8002));
        assert_fatal("-t ::1/9000", &["::1"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_hosts_binding_sysctls_make_no_difference() {
    lab(|| {
        for name in [
            "ipv6.bindv6only",
            "ipv4.ip_nonlocal_bind",
            "ipv6.ip_nonlocal_bind",
        ] {
            HOST.sysctl(&format!("net.{name}"), "1");
        }
        let guest = Guest::pasta("-t 8000 -u 8000");
        for (host, far) in [(HOST4, FAR4), (HOST6, FAR6)] {
            assert_forwards(host, 8000, &guest, (host, 8000));
            chat(&guest.pair(REMOTE, (far, 7000)));
            round_trip(&guest.udp_to((far, 7000)), &REMOTE.udp((far, 7000)), 100);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn many_clients_of_one_udp_port_each_get_their_own_datagrams_in_order() {
    lab(|| {
        // The first clients' flows expire while the later ones come.
        set_udp_timeouts(2);
        let guest = Guest::pasta("-c control -u 8000");
        let server = guest.udp((HOST4, 8000));
        // Half of them take the loopback bypass.
        let sides = [(REMOTE, HOST4), (HOST, ip("127.0.0.1"))]
            .into_iter()
            .cycle();
        let clients: Vec<_> = sides
            .take(200)
            .map(|(net, host)| net.udp_to((host, 8000)))
            .collect();
        for group in clients.chunks(20) {
            for turn in 0..3 {
                for (number, client) in (0..).zip(group) {
                    client.send(&[number, turn]).unwrap();
                }
            }
            for _ in 0..3 * group.len() {
                let (datagram, source) = receive(&server);
                server.send_to(&datagram, source).unwrap();
            }
            for (number, client) in (0..).zip(group) {
                (0..3).for_each(|turn| assert_eq!(receive(client).0, [number, turn]));
            }
            pace(400);
        }
        assert!(status("control")["flows"].as_array().unwrap().len() < clients.len());
    });
}

/// Whether anything is bound to `port`, in TCP or UDP.
fn is_bound(net: &Net, port: u16) -> bool {
    !net.sh(&format!("ss -Hltun sport = {port}")).is_empty()
}

#[test]
#[ignore = "needs root, for a lab"]
fn automatic_forwards_follow_services_both_ways_without_looping() {
    lab(|| {
        let guest = Guest::pasta("-t auto -u auto -T auto -U auto");
        let (inner, outer) = (
            guest.listen((HOST4, 8000)),
            HOST.listen(("127.0.0.1", 8001)),
        );
        let (inner_udp, outer_udp) = (guest.udp((HOST4, 8002)), HOST.udp(("127.0.0.1", 8003)));
        let ports = [(HOST, 8000), (&*guest, 8001), (HOST, 8002), (&*guest, 8003)];
        let all_bound = || ports.iter().all(|(net, port)| is_bound(net, *port));
        within(Duration::from_secs(5), "the ports are forwarded", all_bound);
        // Several scans, in which our own listeners must not pass for services.
        outlast("two scans", 2500);
        chat(&(REMOTE.connect((HOST4, 8000)).unwrap(), accept(&inner)));
        chat(&(guest.connect(("127.0.0.1", 8001)).unwrap(), accept(&outer)));
        round_trip(&REMOTE.udp_to((HOST4, 8002)), &inner_udp, 100);
        round_trip(&guest.udp_to(("127.0.0.1", 8003)), &outer_udp, 100);
        assert!(!HOST.listens_on(8002), "a UDP service opened a TCP port");
        guest.daemon.assert_idle();

        drop((inner, outer, inner_udp, outer_udp));
        let is_free = |port| !is_bound(HOST, port) && !is_bound(&guest, port);
        within(Duration::from_secs(5), "the ports are released", || {
            (8000..8004).all(is_free)
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn automatic_forwards_are_the_default_and_are_ready_at_once() {
    lab(|| {
        let container = Container::start();
        let (inner, outer) = (
            container.listen(("::", 8000)),
            HOST.listen(("127.0.0.1", 8001)),
        );
        daemon("pasta", &format!("--config-net {}", container.holder.pid));
        chat(&(REMOTE.connect((HOST6, 8000)).unwrap(), accept(&inner)));
        chat(&(
            container.connect(("127.0.0.1", 8001)).unwrap(),
            accept(&outer),
        ));
        // A TCP service gets its UDP port as well.
        round_trip(
            &REMOTE.udp_to((HOST4, 8000)),
            &container.udp((HOST4, 8000)),
            100,
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_port_that_auto_cannot_have_does_not_cost_the_guest_its_flows_again_and_again() {
    lab(|| {
        let _rival = HOST.udp(("::1", 5000));
        let guest = Guest::pasta("-u auto");
        let (inner, outer) = (guest.udp((HOST4, 5000)), REMOTE.udp((FAR4, 7000)));
        eventually("a flow outlasts two scans", || {
            inner.send_to(b"question", (FAR4, 7000)).unwrap();
            let source = receive(&outer).1;
            outlast("two scans", 2000);
            outer.send_to(b"answer", source).unwrap();
            inner.recv(&mut [0])
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn automatic_forwards_keep_to_their_range_and_retry_a_busy_port() {
    lab(|| {
        let busy = HOST.listen((HOST4, 8001));
        let guest = Guest::pasta("-t auto,8000-8009,~8002");
        let servers = [8001, 8002, 8010, 8000].map(|port| guest.listen((HOST4, port)));
        eventually("the free port is forwarded", || HOST.listens_on(8000));
        assert!(!HOST.listens_on(8002) && !HOST.listens_on(8010));
        drop(busy);
        let near = eventually("the busy port is retried", || REMOTE.connect((HOST4, 8001)));
        chat(&(near, accept(&servers[0])));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vm_that_has_given_up_ipv6_still_answers_localhost() {
    lab(|| {
        let guest = Guest::start(Link::Stream, "-t 2222:22 -t 8080:80");
        for far in FAR {
            chat(&guest.pair(REMOTE, (far, 7000)));
        }
        guest.sysctl("net.ipv6.conf.eth0.disable_ipv6", "1");
        for loopback in ["127.0.0.1", "::1"] {
            assert_reset(&HOST.connect((loopback, 2222)).unwrap());
            chat(&HOST.pair_via((loopback, 8080), &guest, (HOST4, 80)));
        }
    });
}
