//! What rules and a proxy leave of the LAN.

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn answers_from_elsewhere_pass_through_the_rules() {
    lab(|| {
        let log = scratch("flows");
        let guest = Guest::pasta(&format!(
            "--no-map-gw --allow udp:{FAR4}:69 --allow {} --allow udp:{GATEWAY4}:1900 --deny any \
             --flow-log {log}",
            SSDP[0]
        ));
        for (asked, server, other) in [
            (FAR4, REMOTE.udp((FAR4, 69)), REMOTE.udp((FAR4, 0))),
            (
                SSDP[0],
                member(REMOTE, SSDP[0], 1900),
                REMOTE.udp((GATEWAY4, 0)),
            ),
        ] {
            let client = open(&guest, asked, 0);
            let port = server.local_addr().unwrap().port();
            let asker = assert_heard_once(&client, (asked, port), &[&server])[0];
            other.send_to(b"denied", asker).unwrap();
            server.send_to(b"allowed", asker).unwrap();
            assert_eq!(receive(&client).0, b"allowed");
            let denied = format!("\"guest_peer\":\"{}\"", other.local_addr().unwrap());
            eventually("the denial is logged", || {
                let lines = std::fs::read_to_string(&log).unwrap();
                lines
                    .lines()
                    .any(|line| line.contains("\"deny\"") && line.contains(&denied))
            });
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_isolated_guest_has_no_part_in_the_lan() {
    lab(|| {
        let guest = Guest::pasta("--isolate -u 7000");
        for to in [SUBNET, SSDP[0], SSDP[1]] {
            let listen = |net, port| {
                if to.is_multicast() {
                    member(net, to, port)
                } else {
                    open(net, to, port)
                }
            };
            let [inside, outside] = [&guest, REMOTE].map(|net| listen(net, 7000));
            assert_heard_once(&inside, (to, 7000), &[&inside]);
            guest.await_handled();
            assert_nothing_came(&outside);
            assert!(!host_is_in(to));
            // Not even if the host is a member for its own sake.
            let _own = listen(HOST, 7001);
            assert_heard_once(&outside, (to, 7000), &[&outside]);
            guest.await_handled();
            assert_nothing_came(&inside);
        }
        assert_eq!(errors_heard_by(&guest), 0);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_fenced_guest_cannot_take_the_unicast_of_the_hosts_responder() {
    lab(|| {
        let (own, control) = (member(HOST, MDNS[0], 5353), scratch("control"));
        let assert_undisturbed = || {
            assert_heard_once(&REMOTE.udp((GATEWAY4, 0)), (HOST4, 5353), &[&own]);
            assert_eq!(HOST.sh("ss -Huan sport = :5353").lines().count(), 1);
        };
        let container = Container::start();
        let inside = container.udp(("0.0.0.0", 5353));
        let options = format!(
            "--config-net -c {control} --deny host -u auto {}",
            container.holder.pid
        );
        daemon("pasta", &options);
        let far = member(REMOTE, MDNS[0], 5353);
        assert_heard_once(&inside, (MDNS[0], 5353), &[&far]);
        container.await_handled();
        assert_nothing_came(&own);
        assert_undisturbed();

        as_user(&format!("pesto --deny 10.0.0.0/8 {control}")).success();
        eventually("the port is shared", || {
            HOST.sh("ss -Huan sport = :5353").lines().count() == 2
        });
        as_user(&format!("pesto --deny host {control}")).success();
        assert_undisturbed();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_group_is_no_way_to_a_host_that_the_rules_deny() {
    lab(|| {
        let control = scratch("control");
        let guest = Guest::pasta(&format!("--no-map-gw -u 1900 -c {control}"));
        let inside = forwarded_member(&guest, SSDP[0], 1900);
        let [own, far] = [HOST, REMOTE].map(|net| member(net, SSDP[0], 1900));
        let to = (SSDP[0], 1900);
        assert_heard_once(&inside, to, &[&inside, &own, &far]);

        as_user(&format!("pesto --deny host {control}")).success();
        assert_heard_once(&inside, to, &[&inside, &far]);
        assert_heard_once(&own, to, &[&own, &far]);
        assert_heard_once(&far, to, &[&inside, &own, &far]);

        as_user(&format!("pesto --deny 10.0.0.0/8 {control}")).success();
        assert_heard_once(&inside, to, &[&inside, &own, &far]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn behind_a_proxy_no_group_is_joined_or_heard() {
    lab(|| {
        let guest = Guest::pasta(&format!("--proxy socks5://{FAR4}:1080 -u 7000"));
        let inside = member(&guest, SSDP[0], 7000);
        assert_heard_once(&inside, (SSDP[0], 7000), &[&inside]);
        assert_silent(&inside);
        assert!(!host_is_in(SSDP[0]));
        let _own = member(HOST, SSDP[0], 7001);
        open(REMOTE, SSDP[0], 0)
            .send_to(b"hello", (SSDP[0], 7000))
            .unwrap();
        assert_silent(&inside);
    });
}
