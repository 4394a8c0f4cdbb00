//! A VM arrives from the C implementation, and its TCP connections come along.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use passt_testkit::vmm::BackEnd;
use passt_testkit::*;

use crate::migration::handover::{exchange_until, fill_queues};

fn prepare(options: &str) -> Move {
    Move::from_other(&cache::tools().join("passt"), options, options)
}

/// Makes `machine` ignore the incoming TCP segments that `matching` selects.
fn ignore(machine: &Net, matching: &str) {
    machine.sh(&format!(
        "nft 'table inet loss {{
            chain incoming {{ type filter hook input priority 0; {matching} drop; }}
        }}'"
    ));
}

fn hear_again(machine: &Net) {
    machine.sh("nft delete table inet loss");
}

/// Upstream goes on acknowledging data while it saves, and answers late packets with resets.
/// So the network must keep them from it, as it would have to for a move to another upstream.
fn migrate(vm: &mut Move) {
    ignore(HOST, "meta l4proto tcp");
    vm.run();
}

fn await_socket(machine: &Net, state: &str, port: u16) {
    eventually(&format!("the socket to port {port} is in {state}"), || {
        !machine
            .sh(&format!("ss -Htn state {state} dport = {port}"))
            .is_empty()
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn idle_connections_arrive() {
    lab(|| {
        let mut vm = prepare("-t 8080");
        let mut all = Vec::from(FAR.map(|far| vm.connect(far, 7000)));
        for host in [HOST4, HOST6] {
            all.push(REMOTE.pair_via((host, 8080), &vm.guest, (host, 8080)));
        }
        all.iter().for_each(chat);
        migrate(&mut vm);
        all.into_iter().for_each(|ends| exchange(ends, MIB));
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn a_guest_without_connections_arrives() {
    lab(|| {
        let mut vm = prepare("-t 8080");
        round_trip(&vm.guest.udp_to((FAR4, 7)), &REMOTE.udp((FAR4, 7)), 10);
        migrate(&mut vm);
        chat(&REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080)));
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn connections_arrive_with_full_queues() {
    lab(|| {
        let mut vm = prepare("-t 8080");
        let mut all = Vec::from(FAR.map(|far| vm.connect(far, 7000)));
        all.push(REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080)));
        let transfers: Vec<_> = all.iter().flat_map(fill_queues).collect();
        eventually("the peers' windows are full", || {
            REMOTE.counter("TcpExtTCPToZeroWindowAdv") >= 3
        });
        migrate(&mut vm);
        transfers.into_iter().for_each(Transfer::finish);
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn connections_arrive_in_full_flight() {
    lab(|| {
        let mut vm = prepare("--mtu 1500");
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        let exchanges = FAR.map(|far| {
            let ends = vm.connect(far, 7000);
            background(|| exchange_until(ends, &IS_OVER))
        });
        eventually("data flows both ways", || {
            [REMOTE, &vm.guest]
                .iter()
                .all(|net| net.counter("IpExtInOctets") > MIB as u64)
        });
        migrate(&mut vm);
        IS_OVER.store(true, Relaxed);
        exchanges.into_iter().for_each(Task::join);
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn half_closed_connections_arrive() {
    lab(|| {
        let mut vm = prepare("");
        let [by_guest, by_peer] =
            [(FAR4, 7000), (FAR6, 7001)].map(|(far, port)| vm.connect(far, port));
        for (source, sink) in [(&by_guest.0, &by_guest.1), (&by_peer.1, &by_peer.0)] {
            transfer(source, sink, 1000);
        }
        // An answer that fits the host's first window and not the guest's waits in a closed socket.
        vm.guest.sysctl("net.ipv4.tcp_rmem", "4096 16384 16384");
        let by_both = vm.connect(FAR4, 7002);
        transfer(&by_both.0, &by_both.1, 1000);
        await_socket(&vm.guest, "fin-wait-2", 7002);
        // If the guest acknowledged the first part, upstream would drop the rest, move or no move.
        ignore(&vm.guest, "tcp sport 7002");
        let answer = Transfer::start(&by_both.1, &by_both.0, 40_000);
        await_socket(HOST, "fin-wait-2", 7000);
        eventually("the peer's last socket has closed", || {
            REMOTE.sh("ss -Htn sport = 7002").is_empty()
        });
        migrate(&mut vm);
        hear_again(&vm.guest);
        transfer(&by_guest.1, &by_guest.0, MIB);
        transfer(&by_peer.0, &by_peer.1, MIB);
        answer.finish();
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn fins_that_are_on_their_way_arrive() {
    lab(|| {
        let mut vm = prepare("");
        let [to_peer, to_guest, queued] = [7000, 7001, 7002].map(|port| vm.connect(FAR4, port));
        ignore(REMOTE, "tcp dport { 7000, 7002 }");
        ignore(&vm.guest, "tcp sport 7001 tcp flags fin counter");
        send_all(&to_peer.0, b"last words");
        send_all(&to_guest.1, b"");
        // This is more than a new connection may have in flight, so its FIN has to wait.
        let long = Transfer::start(&queued.0, &queued.1, 30_000);
        await_socket(HOST, "fin-wait-1", 7000);
        await_socket(HOST, "fin-wait-1", 7002);
        eventually("the guest has ignored a FIN", || {
            !vm.guest.sh("nft list ruleset").contains("packets 0")
        });
        migrate(&mut vm);
        [REMOTE, &vm.guest].into_iter().for_each(hear_again);
        assert_eq!(read_all(&to_peer.1), b"last words");
        assert_eq!(read_all(&to_guest.0), b"");
        long.finish();
        transfer(&to_peer.1, &to_peer.0, MIB);
        transfer(&to_guest.0, &to_guest.1, MIB);
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn a_stream_whose_last_byte_was_not_saved_ends_in_a_reset() {
    lab(|| {
        let mut vm = prepare("");
        let [cut, other] = [7000, 7001].map(|port| vm.connect(FAR4, port));
        ignore(&vm.guest, "tcp sport 7000 tcp flags ! rst");
        send_all(&cut.1, b"the whole answer");
        await_socket(HOST, "close-wait", 7000);
        migrate(&mut vm);
        hear_again(&vm.guest);
        assert_told_of_loss(&cut.0);
        eventually("the log says why", || syslog().contains("did not save all"));
        chat(&other);
    });
}

fn assert_told_of_loss(mut stream: &TcpStream) {
    // Writing makes a guest that has missed the reset ask again.
    if stream.write_all(b"?").is_ok() {
        assert_reset(stream);
    }
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn arriving_connections_obey_the_targets_rules() {
    lab(|| {
        let upstream = cache::tools().join("passt");
        let mut vm = Move::from_other(&upstream, "", &format!("--deny {FAR4}"));
        let [denied, allowed] = FAR.map(|far| vm.connect(far, 7000));
        migrate(&mut vm);
        assert_told_of_loss(&denied.0);
        chat(&allowed);
    });
}

#[test]
#[ignore = "needs root and upstream, for a lab"]
fn a_bad_state_is_refused_with_the_reason_and_a_good_one_can_follow() {
    lab(|| {
        let mut vm = prepare("");
        let ends = vm.connect(FAR4, 7000);
        ignore(HOST, "meta l4proto tcp");
        let card = vm.guest.vmm().stop();
        let state = card.back_end.save().unwrap();
        let target = BackEnd::connect(&vm.target_socket).unwrap();
        for (bad, reason) in [
            (state[..state.len() - 1].to_vec(), "truncated"),
            ([&state[..], &[0]].concat(), "damaged"),
        ] {
            assert!(target.load(&bad).is_err());
            eventually(reason, || syslog().contains(reason));
        }
        target.load(&state).unwrap();
        card.back_end = target;
        vm.finish();
        exchange(ends, MIB);
    });
}
