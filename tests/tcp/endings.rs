//! However a connection ends, acknowledged bytes arrive, and only a whole stream ends cleanly.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;

use passt_testkit::*;

on_every_path!(
    a_reset_follows_the_data_to_a_reader_that_pauses,
    a_stream_that_was_closed_before_a_reset_ends_cleanly,
    a_late_word_to_a_closed_sender_does_not_cost_its_data,
    a_side_that_is_blocked_in_writing_is_reset,
    data_and_a_reset_may_precede_the_handshake_with_the_guest,
);

fn a_reset_follows_the_data_to_a_reader_that_pauses(path: TcpPath) {
    let guest = path.start();
    let sockets = || {
        sh(&format!("ls -l {}", guest.daemon.proc("fd")))
            .matches("socket:")
            .count()
    };
    let swapped = path.connections(&guest).map(|(near, far)| (far, near));
    let mut readers = Vec::new();
    for (source, sink) in path.connections(&guest).into_iter().chain(swapped) {
        readers.push((send_acknowledged(&source), sink));
        abort(source);
    }
    let open = sockets();
    // The second of idleness that follows counts too.
    outlast("the wait for a side that writes", 2500);
    guest.daemon.assert_idle();
    for (data, sink) in readers {
        assert_reset_after(&sink, &data);
    }
    let each = if matches!(path, TcpPath::Bypass) {
        2
    } else {
        1
    };
    eventually("the sockets are closed", || sockets() <= open - 4 * each);
}

fn a_stream_that_was_closed_before_a_reset_ends_cleanly(path: TcpPath) {
    path.check_each_end(|_, source, sink| {
        let data = send_acknowledged(&source);
        source.shutdown(Shutdown::Write).unwrap();
        eventually("the end is acknowledged", || unacknowledged(&source) == 0);
        abort(source);
        assert_same(&read_all(&sink), &data);
    });
}

/// The word draws a reset, as a keep-alive does once the sender's kernel has forgotten.
fn a_late_word_to_a_closed_sender_does_not_cost_its_data(path: TcpPath) {
    path.check_each_end(|guest, source, mut sink| {
        let data = send_acknowledged(&source);
        source.shutdown(Shutdown::Write).unwrap();
        eventually("the end is acknowledged", || unacknowledged(&source) == 0);
        drop(source);
        sink.write_all(b"still there?").unwrap();
        // The word is passed on, and then the reset is taken.
        (0..2).for_each(|_| guest.await_handled());
        assert_same(&read_all(&sink), &data);
    });
}

fn a_side_that_is_blocked_in_writing_is_reset(path: TcpPath) {
    let guest = path.start();
    let swapped = path.connections(&guest).map(|(near, far)| (far, near));
    let mut writers = Vec::new();
    for (quitter, mut writer) in path.connections(&guest).into_iter().chain(swapped) {
        send_acknowledged(&quitter);
        send_acknowledged(&writer);
        abort(quitter);
        writers.push(background(move || writer.write_all(&vec![0; 64 * MIB])));
    }
    for writer in writers {
        assert_eq!(
            writer.join().unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

fn data_and_a_reset_may_precede_the_handshake_with_the_guest(path: TcpPath) {
    let guest = path.start();
    let listener = guest.listen(("0.0.0.0", 8000));
    guest.daemon.signal(Signal::SIGSTOP);
    eventually("it has stopped", || {
        guest.daemon.status("State").unwrap() == "T"
    });
    let client = match path {
        TcpPath::Link(_) => REMOTE.connect((HOST4, 8000)),
        TcpPath::Bypass => HOST.connect((LOOPBACKS[0], 8000)),
    };
    let mut client = client.unwrap();
    client.write_all(b"in haste").unwrap();
    eventually("the host has it", || unacknowledged(&client) == 0);
    abort(client);
    guest.daemon.signal(Signal::SIGCONT);
    assert_reset_after(&accept(&listener), b"in haste");
}
