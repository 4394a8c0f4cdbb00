//! `--threads`: several workers serve one guest, and nobody can tell but by the speed.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use passt_testkit::*;

on_links!(every_thread_carries_its_share: tap Tap, vhost_user VhostUser);
on_links!(moved_connections_are_seen_steered_and_ended_as_any: tap Tap, vhost_user VhostUser);
on_links!(all_peers_see_one_udp_port: tap Tap, vhost_user VhostUser);

type Pair = (TcpStream, TcpStream);

/// The folders in `/proc` of the daemon's further workers.
fn workers(daemon: &Process) -> Vec<PathBuf> {
    let tasks = fs::read_dir(daemon.proc("task"))
        .unwrap()
        .map(|task| task.unwrap().path());
    tasks
        .filter(|task| {
            fs::read_to_string(task.join("comm"))
                .unwrap()
                .starts_with("worker")
        })
        .collect()
}

/// How long the daemon's first further worker has run.
fn run_time(daemon: &Process) -> Duration {
    let figures = fs::read_to_string(workers(daemon)[0].join("schedstat")).unwrap();
    Duration::from_nanos(figures.split(' ').next().unwrap().parse().unwrap())
}

#[track_caller]
fn assert_has_shared_the_work(daemon: &Process) {
    let (share, total) = (run_time(daemon), daemon.cpu_time());
    assert!(share > total / 10, "{share:?} of {total:?}");
}

/// Carries enough each way for the connection to count as bulk, and leaves it open.
fn warm_up((near, far): &Pair) {
    for (source, mut sink) in [(near, far), (far, near)] {
        let (data, source) = (noise(2 * MIB), source.try_clone().unwrap());
        let (sent, mut got) = (data.clone(), vec![0; data.len()]);
        let sender = background(move || (&source).write_all(&sent).unwrap());
        sink.read_exact(&mut got).unwrap();
        sender.join();
        assert_same(&got, &data);
    }
}

fn every_thread_carries_its_share(link: Link) {
    let guest = Guest::start(link, "--threads 2 -t 8000 --pcap capture");
    let descriptors = guest.daemon.descriptors();
    let outbound = FAR.map(|far| guest.pair(REMOTE, (far, 7000)));
    let inbound = [HOST4, HOST6].map(|host| REMOTE.pair(&guest, (host, 8000)));
    let all = outbound.into_iter().chain(inbound);
    let jobs: Vec<_> = all
        .map(|pair| background(|| exchange(pair, 8 * MIB)))
        .collect();
    jobs.into_iter().for_each(|job| job.join());

    assert_has_shared_the_work(&guest.daemon);
    eventually("all are closed", || {
        guest.daemon.descriptors() == descriptors
    });
    assert!(fs::metadata("capture").unwrap().len() > 64 * MIB as u64);
    guest.daemon.assert_idle();
}

fn moved_connections_are_seen_steered_and_ended_as_any(link: Link) {
    let guest = Guest::start(link, "--threads 3 -c control");
    let pairs = [7000, 7001, 7002, 7003].map(|port| guest.pair(REMOTE, (FAR4, port)));
    pairs.iter().for_each(warm_up);
    let status = status("control");
    assert_eq!(status["counters"]["bytes_to_guest"], 8 * MIB);
    let flows = status["flows"].as_array().unwrap();
    assert_eq!(flows.len(), 4);
    for flow in flows {
        assert_eq!(
            (&flow["state"], &flow["bytes_to_guest"]),
            (&"established".into(), &(2 * MIB).into())
        );
    }

    let [aborted, denied, closed, stays] = pairs;
    abort(aborted.1);
    assert_reset(&aborted.0);
    as_user("pesto --deny tcp:any:7001 control").success();
    assert_reset(&denied.0);
    assert_reset(&denied.1);
    exchange(closed, 4 * MIB);
    warm_up(&stays);
    guest.daemon.signal(Signal::SIGTERM);
    assert_reset(&stays.1);
}

fn all_peers_see_one_udp_port(link: Link) {
    let guest = Guest::start(link, "--threads 4");
    let client = guest.udp((HOST4, 5000));
    for peer in (0..64).map(|_| REMOTE.udp((FAR4, 0))) {
        client.send_to(b"out", peer.local_addr().unwrap()).unwrap();
        let (_, source) = receive(&peer);
        assert_eq!(source, (HOST4, 5000).into());
        peer.send_to(b"back", source).unwrap();
        assert_eq!(receive(&client).0, b"back");
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn spliced_connections_move_too() {
    lab(|| {
        let guest = Guest::pasta("--threads 2 -t 8000");

        exchange(
            HOST.pair_via("127.0.0.1:8000", &guest, (HOST4, 8000)),
            64 * MIB,
        );
        assert_has_shared_the_work(&guest.daemon);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn connections_migrate_between_different_counts() {
    lab(|| {
        let source = scratch("passt");
        fs::copy(format!("{BIN}/passt"), &source).unwrap();
        let mut rig = Move::from_other(source.as_ref(), "--threads 3", "--threads 2");
        let pairs = [7000, 7001, 7002].map(|port| rig.connect(FAR4, port));
        pairs.iter().for_each(warm_up);
        rig.run();
        pairs.into_iter().for_each(|pair| exchange(pair, 4 * MIB));
        rig.assert_no_resets();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn every_thread_is_in_the_sandbox() {
    lab(|| {
        for daemon in [
            Guest::pasta("--threads 3").daemon,
            Link::VhostUser.passt("--threads 3").0,
        ] {
            assert_eq!(workers(&daemon).len(), 2);
            for task in workers(&daemon) {
                let status = fs::read_to_string(task.join("status")).unwrap();
                assert_contains(
                    &status,
                    &["Seccomp:\t2", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1"],
                );
                assert_eq!(fs::read_dir(task.join("root")).unwrap().count(), 0);
            }
        }
    });
}
