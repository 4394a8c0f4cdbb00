//! Our client, with the C server's bytes and with our server.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread;

use passt_control::{Client, Error};
use passt_rules::Direction::{self, Inbound};
use passt_rules::{Policy, Protocol};
use tempfile::TempDir;

use crate::bytes::{HELLO, automatic, dns, greeting, ssh, update};
use crate::rig::{BUSY_PORT, EPHEMERAL, Rig, StandIn, flow, socket_path};

/// Runs `client` against a server that says `script`, takes `len` bytes, which are returned, and closes.
fn against<T>(script: &[u8], len: u64, client: impl FnOnce(&Path) -> T) -> (T, Vec<u8>) {
    let folder = TempDir::new().unwrap();
    let listener = UnixListener::bind(socket_path(&folder)).unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            let (mut socket, mut request) = (listener.accept().unwrap().0, Vec::new());
            socket.write_all(script).unwrap();
            socket.take(len).read_to_end(&mut request).unwrap();
            request
        });
        (client(&socket_path(&folder)), server.join().unwrap())
    })
}

fn add(path: &Path, spec: &str) -> Result<(), Error> {
    let mut client = Client::connect(path)?;
    client
        .tables_mut()
        .get_mut(Inbound)?
        .add_spec(Protocol::Tcp, spec, EPHEMERAL)?;
    client.apply()
}

fn status(path: &Path) -> Result<passt_control::Status, Error> {
    Client::connect(path)?.status()
}

#[test]
fn the_c_servers_tables_are_understood() {
    let client = against(&greeting(), 0, Client::connect).0.unwrap();
    assert_eq!(
        Direction::ALL.map(|way| client.tables().rules(way).to_vec()),
        StandIn::new().rules
    );
    assert!(
        client
            .tables()
            .to_string()
            .starts_with("  HOST\n    TCP [*]:2222  =>  22\n")
    );
}

#[test]
fn an_update_is_byte_exact_and_needs_no_verdict() {
    let expected = update(&[(1, &[ssh(), dns()]), (3, &[automatic()])]);
    // The server may close after the update, or wait for the client to.
    for len in [expected.len() as u64, u64::MAX] {
        let (result, sent) = against(&greeting(), len, |path| Client::connect(path)?.apply());
        result.unwrap();
        assert_eq!(sent, expected);
    }
}

#[test]
fn what_the_c_server_cannot_do_is_an_error() {
    let (result, sent) = against(&greeting(), u64::MAX, status);
    assert!(matches!(result, Err(Error::NoStatus)));
    assert_eq!(
        sent,
        [0xff],
        "a status request must never read as a complete update"
    );
    let (result, _) = against(&greeting(), u64::MAX, |path| add(path, "::/80:10.0.0.2"));
    assert!(matches!(result, Err(Error::CrossesFamilies(_))));
}

#[test]
fn other_versions_sizes_and_programs_are_rejected() {
    for (offset, value, fault) in [
        (0, b'B', "wrong greeting"),
        (11, 0, "version 0"),
        (11, 3, "version 3"),
        (15, 64, "sizes"),
        (19, 32, "sizes"),
        (20, 1, "ends early"),
    ] {
        let mut script = [HELLO, &[0]].concat();
        script[offset] = value;
        let message = against(&script, 0, Client::connect)
            .0
            .unwrap_err()
            .to_string();
        assert!(message.contains(fault), "{message}");
    }
}

#[test]
fn half_a_status_is_not_taken_for_a_whole_one() {
    for lines in ["{\"policy\":[]}\n", "{\"poli"] {
        let script = [&greeting(), lines.as_bytes()].concat();
        assert!(matches!(
            against(&script, u64::MAX, status).0,
            Err(Error::CutShort)
        ));
    }
}

#[test]
fn our_server_says_why_it_refuses() {
    let mut rig = Rig::new();
    let error = rig
        .with(|path| add(path, &format!("80,{BUSY_PORT}")))
        .unwrap_err();
    assert_eq!(error.to_string(), "nothing was changed: port 7000 is busy");
    rig.with(|path| add(path, "::/80:10.0.0.2")).unwrap();
    assert_eq!(rig.instance.rules[0].len(), 3);
}

#[test]
fn concurrent_clients_lose_no_update() {
    let mut rig = Rig::new();
    rig.with(|path| {
        thread::scope(|scope| {
            for port in 100..120 {
                scope.spawn(move || add(path, &port.to_string()).unwrap());
            }
        });
    });
    assert_eq!(rig.instance.rules[0].len(), 22);
}

#[test]
fn a_long_status_arrives_whole() {
    let mut rig = Rig::new();
    rig.instance.flows = 100_000;
    let flows = rig.with(status).unwrap().flows;
    assert!(flows.into_iter().eq((0..100_000).map(flow)));
}

#[test]
fn the_status_reads_as_text_and_as_json() {
    let mut rig = Rig::new();
    rig.instance.flows = 1;
    rig.instance.policy.isolate();
    let status = rig.with(status).unwrap();
    let line = "  TCP  guest 192.0.2.2:4000 -> 192.0.2.1:80  host * -> 127.0.0.1:80  \
                established, 3 s, 0 B from guest, 9 B to guest\n";
    assert!(status.to_string().contains(line), "{status}");
    let expected = serde_json::json!({
        "configuration": { "hostname": "a \"quoted\"\nname" },
        "inbound": ["TCP [*]:2222  =>  22", "UDP [192.0.2.1]%eth0:53-54  =>  [10.0.0.2]:5353-5354"],
        "outbound": ["TCP [*]%lo:1-255  =>  1-255 (best effort) (auto)"],
        "policy": ["deny host", "deny lan"],
        "policy_counts": [0, 1],
        "link": { "attached": true }, "sandbox": "landlock", "resolvers": ["192.0.2.53"],
        "quotas": [{ "rule": "allow example.org upload 1K", "bytes_left": 24 }],
        "flows": [{
            "protocol": "tcp", "direction": "outbound", "state": "established", "age_seconds": 3,
            "guest": "192.0.2.2:4000", "guest_peer": "192.0.2.1:80",
            "host": null, "host_peer": "127.0.0.1:80", "spliced": false,
            "bytes_from_guest": 0, "bytes_to_guest": 9, "name": null,
        }],
        "counters": { "denied": u64::MAX },
    });
    assert_eq!(serde_json::to_value(status).unwrap(), expected);
}

#[test]
fn lines_that_a_later_server_adds_are_passed_over() {
    let lines = b"{\"queues\":[1]}\n{\"counters\":{\"denied\":2}}\n\"done\"\n";
    let status = against(&[&greeting()[..], lines].concat(), 1, status)
        .0
        .unwrap();
    assert_eq!(status.counters["denied"], 2);
}

#[test]
fn outbound_rules_are_replaced_whole_however_many() {
    let lines = (0..10_000).map(|number| format!("allow tcp:*.n{number}.test:443\n"));
    let mut rules = Policy::default();
    rules
        .push_lines(lines.collect::<String>().as_bytes())
        .unwrap();
    let mut rig = Rig::new();
    let warnings = rig.with(|path| Client::connect(path)?.set_policy(&rules));
    assert_eq!(warnings.unwrap(), [""; 0]);
    assert_eq!(rig.instance.policy, rules);
    let listed = rig.with(status).unwrap();
    assert!(
        listed
            .policy
            .into_iter()
            .eq(rules.rules().map(|rule| rule.to_string()))
    );
    assert!(listed.policy_counts.into_iter().eq(0..10_000));
    assert_eq!(rig.instance.rules, StandIn::new().rules);
}

#[test]
fn a_server_that_knows_no_outbound_rules_is_named_as_the_cause() {
    let released = b"{\"refused\":\"not the pesto protocol (an unknown or repeated table)\"}\n";
    for reply in [&released[..], b""] {
        let script = [&greeting()[..], reply].concat();
        let set = |path: &Path| Client::connect(path)?.set_policy(&Policy::default());
        let (outcome, request) = against(&script, 5, set);
        assert!(matches!(outcome, Err(Error::FixedPolicy)), "{outcome:?}");
        assert_eq!(request, [0xfe, 0, 0, 0, 0]);
    }
}
