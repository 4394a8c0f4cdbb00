//! Living with the fence: it explains, learns, asks, routes and rations.

mod asking;
mod editing;
mod explaining;
mod guests;
mod learning;
mod rationing;
mod routing;

use std::fs;
use std::io::ErrorKind;

use passt_testkit::zone::Zone;
use passt_testkit::*;
use serde_json::Value;

const FORWARDER: &str = "169.254.1.1";
/// A second distant server.
const OTHER4: &str = "198.51.100.2";

/// The host's resolver, with a name for each distant server and one in the LAN.
fn internet() -> Zone {
    REMOTE.ip(&format!("address add {OTHER4}/32 dev lo"));
    let (far, near) = (FAR4.to_string(), GATEWAY4.to_string());
    let records = [
        ("good.test", &*far),
        ("bad.test", OTHER4),
        ("nas.test", &near),
    ];
    Zone::serve(REMOTE, FAR4, &records)
}

/// A guest with a control socket called `control`.
fn steered(link: Link, options: &str) -> Guest {
    Guest::start(
        link,
        &format!("--dns-forward {FORWARDER} -c control {options}"),
    )
}

/// Runs `script` in bash, under pasta.
fn command(options: &str, script: &str) -> Ran {
    as_user(&format!("pasta {options} -- bash -c '{script}'"))
}

#[track_caller]
fn assert_refused(guest: &Net, address: impl ToString, port: u16) {
    let _listener = REMOTE.listen(("::", port));
    let error = guest
        .connect((address.to_string(), port))
        .expect_err("it connected");
    assert_ne!(error.kind(), ErrorKind::TimedOut);
}

/// The lines about `event` in the flow log `flows`, once there are `count`.
#[track_caller]
fn await_logged(event: &str, count: usize) -> Vec<Value> {
    eventually("the lines are logged", || {
        let text = fs::read_to_string("flows").unwrap();
        let lines = text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let lines: Vec<_> = lines.filter(|line| line["event"] == event).collect();
        (lines.len() >= count).then_some(lines)
    })
}
