//! A call outside the list ends the process. Each case runs in a copy of this program.
//!
//! There is no test harness: the filter covers every thread, and the harness's own
//! thread makes calls that are not listed.

use std::fs::File;
use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::{env, thread};

use passt_sandbox::{Profile, restrict};

const CASE_VARIABLE: &str = "PASST_SANDBOX_CASE";

/// A profile, something to try under it, and whether that is allowed.
type Case = (Profile, fn(), bool);

const CASES: &[Case] = &[
    (
        Profile::Passt,
        || drop(UdpSocket::bind("127.0.0.1:0")),
        true,
    ),
    (Profile::Passt, || drop(vec![1u8; 8 << 20]), true),
    (Profile::Passt, || drop(UnixDatagram::unbound()), false),
    (Profile::Passt, || drop(std::io::pipe()), false),
    (Profile::Pasta, || drop(std::io::pipe()), true),
    (Profile::Pasta, || drop(File::open("/dev/null")), false),
    (Profile::Pasta, || drop(thread::spawn(|| ())), false),
    (
        Profile::VhostUser,
        || drop(Command::new("true").status()),
        false,
    ),
    (Profile::Follower, || drop(File::open("/dev/null")), true),
    (Profile::Follower, || drop(File::create("/dev/null")), false),
    (
        Profile::Follower,
        || drop(UdpSocket::bind("127.0.0.1:0")),
        false,
    ),
    (Profile::Repair, || drop(File::open("/dev/null")), false),
];

fn main() {
    match env::var(CASE_VARIABLE) {
        Ok(index) => attempt(index.parse().unwrap()),
        Err(_) => only_listed_calls_are_survived(),
    }
}

fn attempt(index: usize) {
    let (profile, attempt, _) = CASES[index];
    restrict(profile).unwrap();
    attempt();
}

fn only_listed_calls_are_survived() {
    for (index, (.., is_allowed)) in CASES.iter().enumerate() {
        let mut copy = Command::new(env::current_exe().unwrap());
        copy.env(CASE_VARIABLE, index.to_string());
        let status = copy.status().unwrap();
        let expected = if *is_allowed {
            (Some(0), None)
        } else {
            (None, Some(libc::SIGSYS))
        };
        assert_eq!((status.code(), status.signal()), expected, "case {index}");
    }
}
