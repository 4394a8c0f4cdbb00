//! A VM moves to another passt, on another host, and its TCP connections go along.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use passt_testkit::vmm::BackEnd;
use passt_testkit::*;

type Ends = (TcpStream, TcpStream);

/// Transfers both ways that nobody reads yet, so that every queue on the way is full.
pub(crate) fn fill_queues((near, far): &Ends) -> [Transfer; 2] {
    [(near, far), (far, near)].map(|(source, sink)| {
        let transfer = Transfer::start(source, sink, 24 * MIB);
        await_stall(source, sink);
        transfer
    })
}

#[test]
#[ignore = "needs root, for a lab"]
fn connections_move_with_full_queues() {
    lab(|| {
        let mut vm = Move::prepare("-t 8080");
        let mut all = Vec::from(FAR.map(|far| vm.connect(far, 7000)));
        for host in [HOST4, HOST6] {
            all.push(REMOTE.pair_via((host, 8080), &vm.guest, (host, 8080)));
        }
        let transfers: Vec<_> = all.iter().flat_map(fill_queues).collect();

        vm.run();
        transfers.into_iter().for_each(Transfer::finish);
        vm.assert_no_resets();
        chat(&REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080)));
    });
}

/// Keeps checked data flowing both ways, and ends with a whole exchange.
pub(crate) fn exchange_until((near, far): Ends, is_over: &AtomicBool) {
    let data = &noise(4 * MIB);
    let round = |mut source: &TcpStream, mut sink: &TcpStream| {
        std::thread::scope(|scope| {
            scope.spawn(move || source.write_all(data).unwrap());
            let mut got = vec![0; data.len()];
            sink.read_exact(&mut got).unwrap();
            assert_same(&got, data);
        });
    };
    std::thread::scope(|scope| {
        for (source, sink) in [(&near, &far), (&far, &near)] {
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    round(source, sink);
                }
            });
        }
    });
    exchange((near, far), MIB);
}

/// The connections are quiet: a source that still sends would put the target's clock behind.
#[test]
#[ignore = "needs root, for a lab"]
fn timestamps_go_on_from_where_they_were() {
    lab(|| {
        let mut vm = Move::prepare("");
        let all: Vec<_> = (0..16)
            .map(|index| vm.connect(FAR[index % 2], 7000))
            .collect();
        outlast("many ticks of the timestamp clock", 500);
        vm.run();
        all.iter().for_each(chat);
        for machine in [REMOTE, &vm.guest] {
            assert_eq!(machine.counter("TcpExtPAWSEstab"), 0);
        }
        assert_contains(&vm.guest.sh("ss -Htion"), &[" ts "]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn connections_move_in_full_flight_while_packets_still_reach_the_source() {
    lab(|| {
        let mut vm = Move::prepare("--one-off --mtu 1500");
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
        drop(vm.transfer_state());

        let resent = || REMOTE.counter("TcpRetransSegs");
        let before = resent();
        vm.guest.vmm().resume();
        eventually("the peer sends to the source again", || {
            resent() > before + 1
        });
        assert!(vm.guest.daemon.is_alive(), "--one-off ended the source");
        vm.second.take_addresses();
        IS_OVER.store(true, Relaxed);
        exchanges.into_iter().for_each(Task::join);
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn half_closed_connections_move() {
    lab(|| {
        let mut vm = Move::prepare("");
        // What the guest and the peer have sent and ended, of which nothing is read yet.
        let cases = [
            [Some(0), None],
            [Some(300_000), None],
            [None, Some(0)],
            [None, Some(300_000)],
            [Some(100), Some(300_000)],
            [Some(100), Some(24 * MIB)],
            [Some(24 * MIB), Some(100)],
        ];
        let mut streams = Vec::new();
        for (port, (lengths, far)) in
            (7000..).zip(cases.iter().flat_map(|case| FAR.map(|far| (case, far))))
        {
            let ends = Rc::new(vm.connect(far, port));
            for (len, inward) in lengths.iter().zip([false, true]) {
                let ends = ends.clone();
                let start = move |len| {
                    let (source, sink) = match inward {
                        true => (&ends.1, &ends.0),
                        false => (&ends.0, &ends.1),
                    };
                    let transfer = Transfer::start(source, sink, len);
                    match len {
                        0 => assert_eq!(sink.peek(&mut [0]).unwrap(), 0),
                        _ => await_stall(source, sink),
                    }
                    transfer
                };
                streams.push((len.map(&start), start));
            }
        }

        vm.run();
        for (started, start) in streams {
            started.unwrap_or_else(|| start(MIB)).finish();
        }
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn what_the_peer_has_yet_to_take_of_a_closed_connection_moves() {
    lab(|| {
        let mut vm = Move::prepare("");
        REMOTE.sysctl("net.ipv4.tcp_rmem", "4096 8192 8192");
        HOST.sysctl("net.ipv4.tcp_wmem", "4096 1048576 1048576");
        let data = noise(300_000);
        let ends = FAR.map(|far| vm.connect(far, 7000));
        for (near, far) in &ends {
            transfer(far, near, 100);
            send_all(near, &data);
        }
        eventually("the guest is done with them", || {
            vm.guest
                .sh("ss -Htn state connected exclude time-wait")
                .is_empty()
        });
        assert_ne!(HOST.sh("ss -Htn state last-ack"), "");
        vm.run();
        ends.iter()
            .for_each(|(_, far)| assert_same(&read_all(far), &data));
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn data_in_flight_moves_whether_or_not_it_has_arrived() {
    lab(|| {
        let mut vm = Move::prepare("");
        let all = [7000, 7001].map(|port| FAR.map(|far| vm.connect(far, port)));
        REMOTE.sh("nft 'table inet loss {
            chain data { type filter hook input priority 0; tcp dport 7000 drop; }
            chain acks { type filter hook output priority 0; tcp sport 7001 drop; }
        }'");
        // The short ones' FINs are in flight too.
        let transfers = all.each_ref().map(|[short, long]| {
            [(short, 3000), (long, MIB)].map(|((near, far), len)| Transfer::start(near, far, len))
        });
        eventually(
            "the host has sent on each, and the short ones' FINs",
            || {
                let unacknowledged =
                    |line: &&str| line.split_whitespace().nth(2).is_some_and(|len| len != "0");
                let sockets = HOST.sh("ss -Htn");
                sockets.lines().filter(unacknowledged).count() == 4
                    && sockets.matches("FIN-WAIT-1").count() >= 2
            },
        );
        drop(vm.transfer_state());
        vm.second.take_addresses();
        REMOTE.sh("nft delete table inet loss");
        vm.guest.vmm().resume();
        transfers.into_iter().flatten().for_each(Transfer::finish);
        for (near, far) in all.iter().flatten() {
            transfer(far, near, 1000);
        }
        vm.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn queued_data_that_the_targets_socket_refuses_is_held() {
    lab(|| {
        let mut vm = Move::prepare("");
        vm.second.sysctl("net.ipv4.tcp_notsent_lowat", "4096");
        let all = [7000, 7001].map(|port| vm.connect(FAR4, port));
        let lengths = all.iter().zip([300_000, 24 * MIB]);
        let transfers: Vec<_> = lengths
            .map(|((near, far), len)| Transfer::start(near, far, len))
            .collect();
        all.iter().for_each(|(near, far)| await_stall(near, far));
        vm.run();
        transfers.into_iter().for_each(Transfer::finish);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_connection_moves_before_the_guest_has_finished_opening_it() {
    lab(|| {
        let mut vm = Move::prepare("");
        vm.guest.sh("nft 'table inet loss {
            chain acks { type filter hook output priority 0; tcp flags ack / syn,ack drop; }
        }'");
        let ends = vm.guest.pair(REMOTE, (FAR4, 7000));
        vm.run();
        vm.guest.sh("nft delete table inet loss");
        exchange(ends, MIB);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn both_helpers_exit_after_a_migration() {
    lab(|| {
        let mut vm = Move::without_helpers("");
        let mut helpers = [vm.guest.socket_path(), &vm.target_socket].map(start_repair_helper);
        let ends = vm.connect(FAR4, 7000);
        vm.run();
        chat(&ends);
        assert_eq!(helpers.each_mut().map(Process::wait), [Some(0); 2]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_can_move_on_and_a_thousand_connections_with_it() {
    lab(|| {
        let mut vm = Move::prepare("--migrate-exit");
        let listener = REMOTE.listen((FAR4, 7000));
        let connect = |_| (vm.guest.connect((FAR4, 7000)).unwrap(), accept(&listener));
        let all: Vec<_> = (0..1000).map(connect).collect();
        vm.run();
        eventually("the source exits", || !vm.guest.daemon.is_alive());
        all.iter().for_each(chat);

        let (_, socket) = Link::VhostUser.passt("");
        start_repair_helper(&socket);
        start_repair_helper(&vm.target_socket);
        drop(
            vm.guest
                .vmm()
                .migrate(BackEnd::connect(&socket).unwrap())
                .unwrap(),
        );
        vm.second.return_addresses();
        vm.guest.vmm().resume();
        all.iter().for_each(chat);
        eventually("the second source exits", || !vm.target.is_alive());
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_without_connections_needs_no_helper() {
    lab(|| {
        let mut vm = Move::without_helpers("-t 8080");
        vm.run();
        assert!(!HOST.listens_on(8080));
        chat(&REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080)));
    });
}

fn assert_only_connections_are_lost(mut vm: Move) {
    let (near, mut far) = vm.connect(FAR4, 7000);
    vm.run();
    assert_reset(&near);
    assert!(
        far.write_all(b"anyone?")
            .and_then(|()| far.read(&mut [0]))
            .is_err()
    );
    assert_eq!(REMOTE.counter("TcpEstabResets"), 1);
    vm.connect(FAR4, 7001);
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_a_helper_at_the_source_connections_are_reset() {
    lab(|| {
        let vm = Move::without_helpers("");
        start_repair_helper(&vm.target_socket);
        assert_only_connections_are_lost(vm);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_a_helper_at_the_target_connections_are_reset() {
    lab(|| {
        let vm = Move::without_helpers("");
        start_repair_helper(vm.guest.socket_path());
        assert_only_connections_are_lost(vm);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_connection_that_cannot_be_restored_takes_no_other_along() {
    lab(|| {
        let mut vm = Move::prepare("");
        let all =
            [(FAR4, 7000), (FAR6, 7001), (FAR4, 7002)].map(|(far, port)| vm.connect(far, port));
        let transfers = [&all[0], &all[2]].map(fill_queues);
        vm.second.ip(&format!("address delete {HOST6}/64 dev eth0"));
        vm.run();
        assert_reset(&all[1].0);
        transfers.into_iter().flatten().for_each(Transfer::finish);
    });
}

fn assert_survives_cancelling(mut vm: Move) {
    let all = FAR.map(|far| vm.connect(far, 7000));
    let inbound = REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080));
    let transfers: Vec<_> = all.iter().flat_map(fill_queues).collect();
    let source = vm.transfer_state();
    outlast("the peer's timer for probing closed windows", 700);
    vm.guest.vmm().stop().back_end = source;
    vm.guest.vmm().resume();
    transfers.into_iter().for_each(Transfer::finish);
    chat(&inbound);
    chat(&REMOTE.pair_via((HOST4, 8080), &vm.guest, (HOST4, 8080)));
    vm.assert_no_resets();
    assert_eq!(vm.second.counter("TcpOutSegs"), 0, "the target spoke up");
}

#[test]
#[ignore = "needs root, for a lab"]
fn after_a_cancelled_migration_the_source_carries_on() {
    lab(|| assert_survives_cancelling(Move::prepare("-t 8080 --migrate-exit")));
}

#[test]
#[ignore = "needs root, for a lab"]
fn after_a_cancelled_migration_a_source_that_does_not_linger_carries_on() {
    lab(|| assert_survives_cancelling(Move::prepare("-t 8080 --migrate-no-linger")));
}

#[test]
#[ignore = "needs root, for a lab"]
fn after_a_cancelled_migration_a_source_without_a_helper_carries_on() {
    lab(|| assert_survives_cancelling(Move::without_helpers("-t 8080")));
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_lingering_the_target_can_be_on_the_same_host() {
    lab(|| {
        let mut guest = Guest::start(Link::VhostUser, "--migrate-no-linger");
        let (_, socket) = Link::VhostUser.passt("--repair-path elsewhere.repair");
        start_repair_helper(guest.socket_path());
        start_repair_helper("elsewhere");
        let ends = guest.pair(REMOTE, (FAR4, 7000));
        let card = guest.vmm().stop();
        let state = card.back_end.save().unwrap();
        // This arrives while neither passt has the connection.
        (&ends.1).write_all(b"early").unwrap();
        let target = BackEnd::connect(&socket).unwrap();
        target.load(&state).unwrap();
        card.back_end = target;
        guest.vmm().resume();
        ends.1.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_all(&ends.0), b"early");
        transfer(&ends.0, &ends.1, MIB);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn bad_state_is_refused_with_the_reason_and_costs_no_connection() {
    lab(|| {
        let mut vm = Move::prepare("");
        let ends = vm.connect(FAR4, 7000);
        let state = vm.guest.vmm().stop().back_end.save().unwrap();
        let with_byte =
            |index: usize, byte| [&state[..index], &[byte], &state[index + 1..]].concat();
        let upstream = [0xb1bb_1d1b_0bb1_d1b0_u64, 0x3_0000_0003].map(u64::to_be_bytes);
        let target = BackEnd::connect(&vm.target_socket).unwrap();
        for (bad, reason) in [
            (state[..state.len() - 1].to_vec(), "truncated"),
            (with_byte(40, !state[40]), "damaged"),
            (with_byte(11, 99), "newer"),
            (upstream.concat(), "C implementation"),
        ] {
            assert!(target.load(&bad).is_err());
            eventually(reason, || syslog().contains(reason));
        }
        vm.guest.vmm().resume();
        chat(&ends);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vmm_that_abandons_the_state_halfway_costs_no_connection() {
    lab(|| {
        let mut vm = Move::prepare("");
        let ends = vm.connect(FAR4, 7000);
        let transfers = fill_queues(&ends);
        eventually("more is queued than a pipe holds", || {
            let socket = HOST.sh("ss -Htn dport = 7000");
            socket
                .split_whitespace()
                .flat_map(str::parse::<usize>)
                .sum::<usize>()
                > 200_000
        });
        let back_end = &vm.guest.vmm().stop().back_end;
        let mut pipe = back_end.begin_save().unwrap();
        // The first byte comes when the work of saving is done.
        pipe.read_exact(&mut [0]).unwrap();
        vm.guest.daemon.assert_idle();
        drop(pipe);
        assert!(vm.guest.vmm().stop().back_end.check().is_err());
        vm.guest.vmm().resume();
        transfers.into_iter().for_each(Transfer::finish);
    });
}

#[test]
#[ignore = "needs root and QEMU, for a lab"]
fn qemu_moves_a_vm_during_a_transfer_in_both_directions() {
    lab_within(Duration::from_secs(240), || {
        let second = SecondHost::build();
        let listener = REMOTE.listen((FAR4, 7000));
        let script = format!("socat -t 60 TCP:{FAR4}:7000 EXEC:cat");
        let start = |host: &Net, arguments: &str| {
            let (passt, socket) = host.enter(|| Link::VhostUser.passt("--one-off"));
            start_repair_helper(&socket);
            let network = Qemu::network(Link::VhostUser, &socket);
            (
                passt,
                Qemu::start(&format!("{network} {arguments}"), &script),
            )
        };
        let (mut source_passt, source) = start(HOST, "");
        let (_, target) = start(&second, "-incoming unix:incoming");
        source.wait_for("JOB-START");
        let peer = accept(&listener);
        peer.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();

        let (echoed, progress) = std::sync::mpsc::channel();
        let echo = background(move || {
            while echoed.send(()).is_ok() {
                echo_once(&peer);
            }
        });
        assert_eq!(progress.iter().take(2).count(), 2);
        source.monitor("migrate_set_parameter max-bandwidth 2G");
        source.monitor("migrate -d unix:incoming");
        within(Duration::from_secs(100), "the migration completes", || {
            source.monitor("info migrate").contains("completed")
        });
        second.take_addresses();
        progress.try_iter().count();
        assert_eq!(progress.iter().take(3).count(), 3);
        source_passt.kill();
        drop(progress);
        echo.join();
        target.wait_for("JOB-END");
        assert_eq!(REMOTE.counter("TcpEstabResets"), 0);
    });
}

/// Sends a megabyte while reading it back.
fn echo_once(mut stream: &TcpStream) {
    let (sent, mut got) = (noise(MIB), vec![0; MIB]);
    std::thread::scope(|scope| {
        let (mut writer, sent) = (stream, &sent);
        scope.spawn(move || writer.write_all(sent).unwrap());
        stream.read_exact(&mut got).unwrap();
    });
    assert_same(&got, &sent);
}
