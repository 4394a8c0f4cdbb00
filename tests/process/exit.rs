//! What becomes of data on its way when passt or pasta ends.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::socket::{setsockopt, sockopt};
use passt_testkit::*;

on_every_path!(
    being_killed_resets_every_open_stream,
    being_killed_leaves_a_finished_upload_to_the_kernel,
    a_signal_delivers_what_was_acknowledged_and_then_resets,
    a_signal_lets_a_finished_upload_end_cleanly,
    a_second_signal_ends_the_wait,
    no_connection_opens_after_a_signal,
);

fn being_killed_resets_every_open_stream(path: TcpPath) {
    let mut guest = path.start();
    let connections = path.connections(&guest);
    guest.daemon.kill();
    for (near, far) in &connections {
        assert_reset(far);
        if let TcpPath::Bypass = path {
            assert_reset(near);
        }
    }
}

/// Sends a whole stream, and waits until the host's sockets have all of it.
fn finish_uploads(connections: &[(TcpStream, TcpStream)]) -> Vec<Vec<u8>> {
    let upload = |(near, _): &(TcpStream, _)| {
        let data = send_acknowledged(near);
        near.shutdown(Shutdown::Write).unwrap();
        eventually("the end is acknowledged", || unacknowledged(near) == 0);
        data
    };
    let uploads = connections.iter().map(upload).collect();
    eventually("the end is passed on", || {
        HOST.sh("ss -Htn state fin-wait-1").lines().count() == connections.len()
    });
    uploads
}

fn being_killed_leaves_a_finished_upload_to_the_kernel(path: TcpPath) {
    let mut guest = path.start();
    let connections = path.connections(&guest);
    let uploads = finish_uploads(&connections);
    guest.daemon.kill();
    for ((_, far), data) in connections.iter().zip(uploads) {
        assert_same(&read_all(far), &data);
    }
}

fn a_signal_delivers_what_was_acknowledged_and_then_resets(path: TcpPath) {
    for signal in [Signal::SIGQUIT, Signal::SIGTERM] {
        let mut guest = path.start();
        let connections = path.connections(&guest);
        let uploads = connections
            .each_ref()
            .map(|(near, _)| send_acknowledged(near));
        guest.daemon.signal(signal);
        eventually("the port is released", || !HOST.listens_on(8000));
        for ((near, far), data) in connections.iter().zip(uploads) {
            assert_reset_after(far, &data);
            assert_reset(near);
        }
        guest.daemon.wait();
    }
}

fn a_signal_lets_a_finished_upload_end_cleanly(path: TcpPath) {
    let mut guest = path.start();
    let connections = path.connections(&guest);
    let uploads = finish_uploads(&connections);
    guest.daemon.signal(Signal::SIGTERM);
    for ((_, far), data) in connections.iter().zip(uploads) {
        assert_same(&read_all(far), &data);
    }
    guest.daemon.wait();
}

fn a_second_signal_ends_the_wait(path: TcpPath) {
    let guest = path.start();
    let [(near, mut far), _other] = path.connections(&guest);
    let data = send_acknowledged(&near);
    guest.daemon.signal(Signal::SIGTERM);
    eventually("the port is released", || !HOST.listens_on(8000));
    // At this pace, the first signal alone would let everything arrive.
    let mut count = 0;
    let error = loop {
        if guest.daemon.is_alive() {
            guest.daemon.signal(Signal::SIGTERM);
        }
        match far.read(&mut [0; 2000]) {
            Ok(len) => count += len,
            Err(error) => break error,
        }
        assert!(count < data.len(), "the wait went on");
        pace(50);
    };
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

fn no_connection_opens_after_a_signal(path: TcpPath) {
    let mut guest = path.start();
    let [(near, far), _other] = path.connections(&guest);
    let data = send_acknowledged(&near);
    let listener = REMOTE.listen((FAR4, 7100));
    guest.daemon.signal(Signal::SIGTERM);
    eventually("the port is released", || !HOST.listens_on(8000));
    let _attempts = guest.try_sh(&format!(
        "for _ in 1 2 3 4; do timeout 0.2 socat /dev/null TCP:{FAR4}:7100; done"
    ));
    assert_reset_after(&far, &data);
    guest.daemon.wait();
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_signal_closes_every_queue_of_the_tap() {
    lab(|| {
        let mut guest = Guest::pasta("--threads 3");
        let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
        let data = send_acknowledged(&near);
        guest.daemon.signal(Signal::SIGTERM);
        eventually("the tap is gone", || !guest.ip("link").contains("eth0"));
        assert_reset_after(&far, &data);
        guest.daemon.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_commands_kernel_may_send_the_rest_slowly() {
    lab(|| {
        let (listener, errors) = (REMOTE.listen((FAR4, 8001)), scratch("errors"));
        let script = format!(
            "echo 4096 16000000 16000000 >/proc/sys/net/ipv4/tcp_wmem
             head -c 300000 /dev/zero | socat -u - TCP:{FAR4}:8001,setsockopt-int={}:{}:100000",
            libc::SOL_SOCKET,
            libc::SO_MAX_PACING_RATE,
        );
        let mut pasta = spawn_as_user(&format!(
            "pasta -q --config-net -- sh -c '{script}' 2>{errors}"
        ));
        assert_eq!(read_all(&accept(&listener)).len(), 300_000);
        assert_eq!(pasta.wait(), Some(0));
        assert_eq!(fs::read_to_string(errors).unwrap(), "");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_commands_last_datagrams_survive_a_shaped_uplink() {
    lab(|| {
        HOST.sh("tc qdisc add dev eth0 root tbf rate 10mbit burst 10k limit 10m");
        let server = REMOTE.udp((FAR4, 7000));
        setsockopt(&server, sockopt::RcvBufForce, &(16 * MIB)).unwrap();
        let script = format!("dd if=/dev/zero bs=1400 count=400 >/dev/udp/{FAR4}/7000");
        as_user(&format!("pasta -q --config-net -- bash -c '{script}'")).success();
        (0..400).for_each(|_| assert_eq!(receive(&server).0.len(), 1400));
    });
}

/// pasta with a command that sends `len` zeros and exits while its kernel has most of them.
fn upload_by_command(path: TcpPath, len: usize, errors: &str) -> (Process, TcpStream) {
    HOST.sysctl("net.ipv4.tcp_wmem", "4096 65536 65536");
    HOST.sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    REMOTE.sysctl("net.ipv4.tcp_rmem", "4096 65536 65536");
    let (peer, address) = match path {
        TcpPath::Link(_) => (REMOTE, FAR4),
        TcpPath::Bypass => (HOST, LOOPBACKS[0]),
    };
    let listener = peer.listen((address, 8001));
    let done = scratch("done");
    let script = format!(
        "echo 4096 16000000 16000000 >/proc/sys/net/ipv4/tcp_wmem
         head -c {len} /dev/zero >/dev/tcp/{address}/8001 && touch {done}"
    );
    let pasta = spawn_as_user(&format!(
        "pasta -q --config-net -t 8000 -u none -T 8001 -U none -- bash -c '{script}' 2>{errors}"
    ));
    let far = accept(&listener);
    eventually("the command is done", || fs::exists(&done).unwrap());
    eventually("the port is released", || !HOST.listens_on(8000));
    (pasta, far)
}

fn a_slow_peer_gets_what_the_commands_kernel_still_had(path: TcpPath) {
    let errors = scratch("errors");
    let (mut pasta, mut far) = upload_by_command(path, 6 * MIB, &errors);
    // Too little to make room for one of our writes, but it is progress.
    let mut start = vec![0; 30_000];
    for piece in start.chunks_mut(1000) {
        far.read_exact(piece).unwrap();
        pace(100);
    }
    assert_eq!(start.len() + read_all(&far).len(), 6 * MIB);
    assert_eq!(pasta.wait(), Some(0));
    assert_eq!(fs::read_to_string(errors).unwrap(), "");
}

fn a_peer_that_never_reads_is_reset_and_the_loss_reported(path: TcpPath) {
    let errors = scratch("errors");
    let (mut pasta, mut far) = upload_by_command(path, 6 * MIB, &errors);
    within(std::time::Duration::from_secs(40), "pasta gives up", || {
        !pasta.is_alive()
    });
    let end = far.read_to_end(&mut Vec::new());
    assert_eq!(end.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_contains(&fs::read_to_string(errors).unwrap(), &["1 connection"]);
    assert_eq!(pasta.wait(), Some(1));
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_slow_peer_gets_a_commands_upload() {
    lab(|| a_slow_peer_gets_what_the_commands_kernel_still_had(TcpPath::Link(Link::Tap)));
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_slow_peer_gets_a_commands_upload_in_the_bypass() {
    lab(|| a_slow_peer_gets_what_the_commands_kernel_still_had(TcpPath::Bypass));
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_commands_lost_upload_is_reported() {
    lab(|| a_peer_that_never_reads_is_reset_and_the_loss_reported(TcpPath::Link(Link::Tap)));
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_commands_lost_upload_is_reported_in_the_bypass() {
    lab(|| a_peer_that_never_reads_is_reset_and_the_loss_reported(TcpPath::Bypass));
}

/// Something outside the container still has the socket, and reads.
#[test]
#[ignore = "needs root, for a lab"]
fn an_endless_download_does_not_delay_the_exit() {
    lab(|| {
        let mut guest = Guest::pasta("");
        let (mut near, mut far) = guest.pair(REMOTE, (FAR4, 7000));
        let sender = background(move || {
            std::iter::repeat_with(|| far.write_all(&[0; 4096])).find_map(Result::err)
        });
        near.read_exact(&mut [0; 100_000]).unwrap();
        let reader = background(move || std::io::copy(&mut near, &mut std::io::sink()));
        guest.container.holder.kill();
        guest.daemon.wait();
        assert_eq!(sender.join().unwrap().kind(), ErrorKind::ConnectionReset);
        assert_eq!(
            reader.join().unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_interrupted_wait_is_a_failure_and_closes_its_flows_in_the_log() {
    lab(|| {
        REMOTE.sysctl("net.ipv4.tcp_rmem", "4096 4096 4096");
        let listener = REMOTE.listen((FAR4, 8001));
        let script = format!(
            "echo 4096 16000000 16000000 >/proc/sys/net/ipv4/tcp_wmem
             head -c 6000000 /dev/zero >/dev/tcp/{FAR4}/8001"
        );
        let options = "-q --config-net -t 8000 --flow-log flows";
        let mut pasta = spawn_as_user(&format!("pasta {options} -- bash -c '{script}' 2>errors"));
        let _far = accept(&listener);
        eventually("the port is released", || !HOST.listens_on(8000));
        eventually("a signal ends it", || {
            pasta.signal(Signal::SIGTERM);
            !pasta.is_alive()
        });
        assert_eq!(pasta.wait(), Some(1));
        assert_contains(&fs::read_to_string("errors").unwrap(), &["interrupted"]);
        assert_contains(
            &fs::read_to_string("flows").unwrap(),
            &[r#""reason":"ended""#],
        );
    });
}
