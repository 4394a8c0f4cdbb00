//! `--flow-log`.

use serde_json::json;

use super::*;

on_links!(every_event_has_a_line: tap Tap, vhost_user VhostUser);

/// The values of `keys` in each line about `event` on a flow to `port`.
fn picked(path: &str, event: &str, port: &str, keys: &[&str]) -> Value {
    let lines = logged(path, event).into_iter();
    let lines = lines.filter(|line| line["guest_peer"].as_str().unwrap().ends_with(port));
    lines
        .map(|line| keys.iter().map(|key| line[key].clone()).collect::<Value>())
        .collect()
}

fn every_event_has_a_line(link: Link) {
    internet();
    let path = scratch("flows");
    let guest = informed(
        link,
        &format!("--allow tcp:good.test:80 --deny any --flow-log {path}"),
    );
    assert_eq!(guest.ask_over_tcp(FORWARDER, "bad.test"), REFUSED);
    assert_eq!(guest.ask(FORWARDER, "a\"\n}.test"), REFUSED);
    let (near, far) = guest.pair(REMOTE, (FAR4, 80));
    assert_passes(&near, &far, &request("good.test"));
    exchange_bodies(&near, &far, &request("good.test"), 1000);
    eventually("it closes", || {
        picked(&path, "close", ":80", &[]) != json!([])
    });
    let (mut near, far) = guest.pair(REMOTE, (FAR4, 80));
    near.write_all(&request("bad.test")).unwrap();
    assert_reset(&far);
    let refusal = read_all(&near);
    drop(near);
    for port in 8000..8300 {
        guest.connect((OTHER4, port)).unwrap_err();
    }
    eventually("every denial is logged", || {
        logged(&path, "deny").len() == 303
    });

    let (allow, deny, keys) = ("allow tcp:good.test:80", "deny any", ["name", "rule"]);
    let lookups = json!([
        ["good.test", allow],
        ["bad.test", deny],
        ["a___.test", deny]
    ]);
    assert_eq!(picked(&path, "lookup", ":53", &keys), lookups);
    assert_eq!(
        picked(&path, "deny", ":53", &keys),
        json!([["bad.test", deny], ["a___.test", deny]])
    );
    assert_eq!(
        picked(&path, "open", ":80", &keys),
        json!([["good.test", allow], ["good.test", allow]])
    );
    assert_eq!(
        picked(&path, "deny", ":80", &keys),
        json!([["bad.test", deny]])
    );
    assert_eq!(picked(&path, "deny", ":8299", &keys), json!([[null, deny]]));
    let totals = picked(
        &path,
        "close",
        ":80",
        &["bytes_from_guest", "bytes_to_guest"],
    );
    assert_eq!(
        totals,
        json!([
            [
                request("good.test").len() + with_body(&request("good.test"), 1000).len(),
                1000
            ],
            [request("bad.test").len(), refusal.len()]
        ])
    );
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_rules_it_names_flows_changes_nothing_and_is_complete_at_exit() {
    lab(|| {
        internet();
        let path = scratch("flows");
        let mut guest = informed(Link::Tap, &format!("--flow-log {path} -t 2222:22"));
        assert_eq!(guest.ask_over_tcp(FORWARDER, "bad.test"), OTHER4);
        round_trip(&guest.udp_to((OTHER4, 53)), &REMOTE.udp((OTHER4, 53)), 5);
        exchange(guest.pair(REMOTE, (OTHER4, 53)), MIB);
        let open = [
            guest.pair(REMOTE, (FAR4, 7000)),
            REMOTE.pair_via((HOST4, 2222), &guest, (HOST4, 22)),
        ];
        open.iter().for_each(chat);
        guest.daemon.signal(Signal::SIGTERM);
        guest.daemon.wait();
        assert_eq!(
            picked(&path, "close", ":7000", &["name", "rule"]),
            json!([["good.test", null]])
        );
        assert_eq!(logged(&path, "open").len(), logged(&path, "close").len());
        assert!(
            logged(&path, "open")
                .iter()
                .any(|line| line["direction"] == "inbound")
        );
        assert_eq!(logged(&path, "lookup")[1]["name"], "bad.test");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn neither_a_stalled_pipe_nor_the_size_limit_holds_up_traffic() {
    lab(|| {
        let (pipe, file) = (scratch("pipe"), scratch("flows"));
        as_user(&format!("mkfifo {pipe}")).success();
        for log in [&pipe, &file] {
            let options = format!("--deny any:8000-9999 --flow-log {log} --flow-log-size 65536");
            let mut guest = Guest::pasta(&options);
            (8000..9000).for_each(|port| _ = guest.connect((FAR4, port)).unwrap_err());
            chat(&guest.pair(REMOTE, (FAR4, 7000)));
            guest.daemon.signal(Signal::SIGTERM);
            guest.daemon.wait();
        }
        assert!(fs::metadata(&file).unwrap().len() <= 65536);
        let dropped = logged(&file, "dropped")[0]["count"].as_u64().unwrap();
        assert_eq!(dropped + logged(&file, "deny").len() as u64, 1000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_close_says_why() {
    lab(|| {
        let mut guest = Guest::pasta("--flow-log flows");
        let reason = |port: &str| {
            eventually("it closes", || {
                picked("flows", "close", port, &["reason"]).get(0).cloned()
            })
        };
        exchange(guest.pair(REMOTE, (FAR4, 7000)), 10);
        assert_eq!(reason(":7000"), json!(["finished"]));
        guest.connect((FAR4, 7001)).unwrap_err();
        assert_eq!(reason(":7001"), json!(["refused"]));
        abort(guest.pair(REMOTE, (FAR4, 7002)).1);
        assert_eq!(reason(":7002"), json!(["reset"]));
        round_trip(&guest.udp_to((FAR4, 7003)), &REMOTE.udp((FAR4, 7003)), 5);
        guest.daemon.signal(Signal::SIGTERM);
        guest.daemon.wait();
        assert_eq!(reason(":7003"), json!(["ended"]));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn two_guests_share_a_log() {
    lab(|| {
        let mut guests =
            [(); 2].map(|()| Guest::pasta("--deny any --flow-log flows --flow-log-size 65536"));
        for port in 8000..8300 {
            guests
                .iter()
                .for_each(|guest| _ = guest.connect((FAR4, port)).unwrap_err());
        }
        for guest in &mut guests {
            guest.daemon.signal(Signal::SIGTERM);
            guest.daemon.wait();
        }
        let dropped = logged("flows", "dropped")[0]["count"].as_u64().unwrap();
        assert_eq!(dropped + logged("flows", "deny").len() as u64, 600);
        assert_eq!(picked("flows", "deny", ":8000", &[]), json!([[]]));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_full_disk_is_reported_and_loses_nothing_if_it_has_room_again() {
    lab(|| {
        sh("mkdir d; mount -t tmpfs -o size=4k,mode=777 small d");
        let mut guest = Guest::pasta("--deny any --flow-log d/flows");
        let deny = |guest: &Guest, count| {
            (0..count).for_each(|_| _ = guest.connect((FAR4, 7000)).unwrap_err());
        };
        deny(&guest, 50);
        eventually("it is reported", || {
            syslog().contains("cannot write the flow log")
        });
        sh("mount -o remount,size=64k d");
        eventually("all are written", || logged("d/flows", "deny").len() == 50);

        deny(&guest, 450);
        guest.daemon.signal(Signal::SIGTERM);
        guest.daemon.wait();
        assert!(fs::read_to_string("d/flows").unwrap().ends_with('\n'));
        let missing = 500 - logged("d/flows", "deny").len();
        let report = format!("{missing} events are missing from the flow log");
        eventually("the loss is reported", || syslog().contains(&report));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_flood_into_a_stalled_log_stays_within_a_cap_on_memory() {
    lab(|| {
        as_user("mkfifo pipe").success();
        let guest = limited(Link::Tap, 200, 16, "--deny any --flow-log pipe");
        let flood = guest.udp((HOST4, 0));
        for round in 0..200 {
            for last in 0..200 {
                let address = std::net::Ipv4Addr::new(198, 18, round, last);
                flood.send_to(b"x", (address, 9)).unwrap();
            }
            // Its denial shows that the datagrams before it were taken.
            let refusal = guest.connect((FAR4, 7000)).unwrap_err();
            assert_ne!(refusal.kind(), ErrorKind::TimedOut);
        }
        fs::write("flows", "").unwrap();
        spawn("cat pipe >flows");
        eventually("every event is accounted for", || {
            let lines = [logged("flows", "deny"), logged("flows", "dropped")].concat();
            let counts = lines.iter().map(|line| line["count"].as_u64().unwrap_or(1));
            counts.sum::<u64>() == 200 * 201
        });
        assert!(fs::metadata("flows").unwrap().len() < MIB as u64);
    });
}
