//! Our server, with the C client's bytes and with clients that misbehave.

use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use passt_control::{Client, listen};
use tempfile::TempDir;

use crate::bytes::{automatic, dns, greeting, ssh, update};
use crate::rig::{Rig, StandIn, socket_path};

/// Sends `request` as a new client, and returns the answer.
fn ask(rig: &mut Rig, request: &[u8]) -> String {
    let mut client = rig.connect();
    rig.received(&client);
    client.write_all(request).unwrap();
    String::from_utf8(rig.received(&client)).unwrap()
}

fn with_byte(mut rule: Vec<u8>, offset: usize, value: u8) -> Vec<u8> {
    rule[offset] = value;
    rule
}

#[test]
fn the_greeting_is_byte_exact_and_looking_changes_nothing() {
    let mut rig = Rig::new();
    assert_eq!(rig.received(&rig.connect()), greeting());
    rig.settle();
    assert_eq!(rig.instance.rules, StandIn::new().rules);
    assert_eq!(rig.server.deadline(), None);
}

#[test]
fn an_update_holds_though_its_client_closes_at_once_and_omitted_tables_are_emptied() {
    let mut rig = Rig::new();
    let mut client = rig.connect();
    rig.received(&client);
    client.write_all(&update(&[(1, &[dns()])])).unwrap();
    drop(client);
    rig.settle();
    assert_eq!(
        rig.instance.rules,
        [StandIn::new().rules[0][1..].to_vec(), vec![]]
    );
}

#[test]
fn an_update_may_trickle_in() {
    let mut rig = Rig::new();
    rig.instance.rules = Default::default();
    let mut client = rig.connect();
    rig.received(&client);
    for byte in update(&[(3, &[automatic()]), (1, &[ssh(), dns()])]) {
        assert_eq!(rig.received(&client), b"");
        client.write_all(&[byte]).unwrap();
    }
    assert_eq!(rig.received(&client), b"\"done\"\n");
    assert_eq!(rig.instance.rules, StandIn::new().rules);
}

#[test]
fn one_fault_discards_the_whole_update() {
    let mut rig = Rig::new();
    let after_dns = |rule| update(&[(1, &[dns(), rule])]);
    for (request, fault) in [
        (after_dns(dns()), "overlaps"),
        (after_dns(with_byte(ssh(), 53, 0)), "ports from 1"),
        (after_dns(with_byte(ssh(), 54, 1)), "neither TCP nor UDP"),
        (after_dns(with_byte(ssh(), 55, 9)), "flags"),
        (after_dns(with_byte(ssh(), 0, 1)), "dual-stack"),
        (after_dns(with_byte(ssh(), 32, b'\n')), "interface"),
        (update(&[(3, &[dns()])]), "loopback"),
        (update(&[(2, &[])]), "unknown or repeated table"),
        (update(&[(1, &[]), (1, &[])]), "unknown or repeated table"),
        (vec![1, 0xff, 0xff, 0xff, 0xff], "more than 1024 rules"),
    ] {
        let answer = ask(&mut rig, &request);
        assert!(
            answer.starts_with("{\"refused\":") && answer.contains(fault),
            "{fault}: {answer}"
        );
    }
    assert_eq!(
        ask(&mut rig, update(&[(1, &[ssh()])]).split_last().unwrap().1),
        ""
    );
    rig.instance.is_passt = true;
    assert!(ask(&mut rig, &update(&[(3, &[])])).contains("only pasta"));
    assert_eq!(rig.instance.rules, StandIn::new().rules);
}

#[test]
fn damaged_updates_leave_tables_that_a_client_accepts() {
    let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    for _ in 0..200 {
        let request = update(&[(1, &[ssh(), dns()]), (3, &[automatic()])]);
        let offset = rng.usize(..request.len());
        ask(&mut rig, &with_byte(request, offset, rng.u8(..)));
        let client = rig.with(Client::connect).unwrap();
        assert_eq!(
            passt_rules::Direction::ALL.map(|way| client.tables().rules(way).to_vec()),
            rig.instance.rules
        );
    }
}

#[test]
fn a_silent_client_delays_nobody_and_its_late_update_undoes_nothing() {
    let mut rig = Rig::new();
    let mut slow = rig.connect();
    assert_eq!(rig.received(&slow), greeting());
    let without_ssh = update(&[(1, &[dns()]), (3, &[automatic()])]);
    assert_eq!(ask(&mut rig, &without_ssh), "\"done\"\n");

    slow.write_all(&update(&[(1, &[ssh(), dns()])])).unwrap();
    assert_eq!(rig.received(&slow), b"\"done\"\n");
    let only_dns = StandIn::new().rules[0][1..].to_vec();
    assert_eq!(rig.instance.rules, [only_dns, vec![]]);
}

#[test]
fn clients_that_stop_reading_are_limited_and_make_room() {
    let mut rig = Rig::new();
    rig.instance.flows = 100_000;
    let stalled = [(); 32].map(|()| {
        let mut client = rig.connect();
        assert_eq!(rig.received(&client), greeting());
        client.write_all(&[0xff]).unwrap();
        rig.settle();
        client
    });
    let next = rig.connect();
    assert_eq!(rig.received(&next), b"");
    rig.now += Duration::from_secs(1);
    assert_eq!(rig.received(&next), greeting());
    let dropped = stalled.each_ref().map(passt_linux::has_hung_up);
    assert_eq!(dropped, std::array::from_fn(|index| index == 0));
    assert_eq!(rig.server.deadline(), None);
}

fn rules(text: &str) -> Vec<u8> {
    [
        &[0xfe][..],
        &(text.len() as u32).to_be_bytes(),
        text.as_bytes(),
    ]
    .concat()
}

#[test]
fn rules_that_stall_halfway_change_nothing_and_give_way_to_newer_ones() {
    let mut rig = Rig::new();
    let mut stalled = rig.connect();
    rig.received(&stalled);
    stalled
        .write_all(&rules("allow any\ndeny any\n")[..16])
        .unwrap();
    rig.settle();
    assert!(rig.instance.policy.is_empty());
    assert_eq!(ask(&mut rig, &rules("deny lan")), "\"done\"\n");
    let answer = String::from_utf8(rig.received(&stalled)).unwrap();
    assert!(answer.contains("newer rules"), "{answer}");
    assert_eq!(rig.instance.policy.to_string(), "deny lan\n");
}

#[test]
fn an_allow_list_is_opened_only_on_purpose() {
    let mut rig = Rig::new();
    for (text, is_taken) in [
        ("allow a.test", true),
        ("deny b.test", false),
        ("allow 10.0.0.1\ndeny lan", false),
        ("", false),
        ("deny any", true),
        ("deny b.test", false),
        ("deny b.test\nallow any", true),
        ("deny c.test", true),
    ] {
        let before = rig.instance.policy.clone();
        let answer = ask(&mut rig, &rules(text));
        assert_eq!(
            answer.contains("--allow any"),
            !is_taken,
            "{text}: {answer}"
        );
        assert_eq!(rig.instance.policy != before, is_taken, "{text}");
    }
}

#[test]
fn the_socket_is_its_owners_alone_and_replaces_only_a_stale_one() {
    let folder = TempDir::new().unwrap();
    let path = socket_path(&folder);
    let live = listen(&path).unwrap();
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(listen(&path).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(live.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(live);
    listen(&path).unwrap();

    fs::remove_file(&path).unwrap();
    fs::write(&path, "precious").unwrap();
    assert_eq!(listen(&path).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(fs::read(&path).unwrap(), b"precious");
}
