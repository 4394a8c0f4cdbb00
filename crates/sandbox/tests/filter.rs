//! A call outside the list ends the process. Each case runs in a copy of this program.

use std::fs::File;
use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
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

#[test]
#[expect(clippy::exit, reason = "the copy must not return to the test harness")]
fn only_listed_calls_are_survived() {
    if let Ok(index) = env::var(CASE_VARIABLE) {
        let (profile, attempt, _) = CASES[index.parse::<usize>().unwrap()];
        restrict(profile).unwrap();
        attempt();
        process::exit(0);
    }
    for (index, (.., is_allowed)) in CASES.iter().enumerate() {
        let mut copy = Command::new(env::current_exe().unwrap());
        // On one thread, the harness makes no call of its own meanwhile.
        copy.arg("--test-threads=1")
            .env(CASE_VARIABLE, index.to_string());
        let status = copy.output().unwrap().status;
        let expected = if *is_allowed {
            (Some(0), None)
        } else {
            (None, Some(libc::SIGSYS))
        };
        assert_eq!((status.code(), status.signal()), expected, "case {index}");
    }
}
