//! What waits in a socket's queues.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::{eventually, noise};

#[allow(unsafe_code, reason = "socket2 lacks these requests")]
fn queue_len(socket: impl AsFd, request: libc::Ioctl) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: each of these requests writes an `int`.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut count) };
    assert_eq!(result, 0);
    count as usize
}

/// The bytes that were written, and that the other end has not taken.
pub fn unacknowledged(socket: impl AsFd) -> usize {
    queue_len(socket, libc::TIOCOUTQ)
}

/// The bytes that wait to be read.
pub fn unread(socket: impl AsFd) -> usize {
    queue_len(socket, libc::FIONREAD)
}

/// Sends far more than the other end has room for, and waits until all is acknowledged.
#[track_caller]
pub fn send_acknowledged(mut stream: &TcpStream) -> Vec<u8> {
    let data = noise(200_000);
    stream.write_all(&data).expect("cannot send");
    eventually("all is acknowledged", || unacknowledged(stream) == 0);
    data
}

/// Waits until data has reached `sink`, which nobody reads, and no more leaves `source`.
#[track_caller]
pub fn await_stall(source: &TcpStream, sink: &TcpStream) {
    /// Queues that stand still for less may only wait for a busy process.
    const STILL_FOR: Duration = Duration::from_millis(50);
    let (mut last, mut since) = ((0, 0), Instant::now());
    eventually("the stream stalls", || {
        let queues = (unacknowledged(source), unread(sink));
        if queues != last || queues.1 == 0 {
            (last, since) = (queues, Instant::now());
        }
        since.elapsed() >= STILL_FOR
    });
}

/// No datagram, connection or byte may wait on `socket`. Show first that it would have come
/// by now, as [`Net::await_handled`](crate::Net::await_handled) does.
#[track_caller]
pub fn assert_nothing_came(socket: impl AsFd) {
    assert_silent_for(socket, 0);
}

/// No datagram, connection or byte may arrive on `socket` for a third of a second. This is
/// for when nothing else can pass, to serve as a marker.
#[track_caller]
pub fn assert_silent(socket: impl AsFd) {
    assert_silent_for(socket, 333);
}

#[track_caller]
fn assert_silent_for(socket: impl AsFd, milliseconds: u16) {
    let ready = poll(
        &mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)],
        milliseconds,
    );
    assert_eq!(ready, Ok(0), "something arrived");
}
