//! `upload`, `--max-rate`, `--max-flows` and `--allow-from`, and what the status shows of them.

use std::time::{Duration, Instant};

use serde_json::json;

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn the_status_shows_resolvers_and_what_is_left_of_a_quota() {
    lab(|| {
        internet();
        let guest = steered(Link::Tap, &format!("--allow 'tcp:{FAR4}:7000 upload 1M'"));
        let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
        transfer(&near, &far, 1000);
        // Another rule does not fill it up again.
        as_user("pesto -A --allow good.test control").success();
        let status = status("control");
        assert_eq!(status["quotas"][0]["bytes_left"], MIB - 1000);
        assert_eq!(status["resolvers"], json!([FAR4]));
        assert_contains(
            &as_user("pesto --status control").success(),
            &["1047576 B left", "resolvers"],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_rate_limit_slows_a_transfer() {
    lab(|| {
        let (guest, start) = (Guest::pasta("--max-rate 1M"), Instant::now());
        exchange(guest.pair(REMOTE, (FAR4, 7000)), 2 * MIB);
        assert!(start.elapsed() > Duration::from_secs(1));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn flows_beyond_the_limit_are_refused() {
    lab(|| {
        let guest = Guest::pasta("--max-flows 8");
        let held: Vec<_> = (7000..7008)
            .map(|port| guest.pair(REMOTE, (FAR4, port)))
            .collect();
        assert_refused(&guest, FAR4, 7008);
        held.iter().for_each(chat);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_the_named_clients_reach_a_port() {
    lab(|| {
        let guest = steered(
            Link::Tap,
            &format!("-t 8000 --allow-from {GATEWAY4} --flow-log flows"),
        );
        chat(&REMOTE.pair_via((HOST4, 8000), &guest, ("0.0.0.0", 8000)));
        let listener = guest.listen(("0.0.0.0", 8000));
        let _stranger = REMOTE.connect((HOST6, 8000));
        assert_eq!(await_logged("deny", 1)[0]["direction"], "inbound");
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err());
    });
}
