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

use passt_sandbox::{Keep, Level, Profile, Sandbox, exit_on_panic, fork_helper, restrict};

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
    (Profile::Pasta, opening_fails, true),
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
    (Profile::Repair, opening_fails, true),
    (Profile::Passt, use_each_form_of_file_io, true),
    (Profile::VhostUser, use_each_form_of_file_io, true),
    (Profile::Pasta, use_each_form_of_file_io, true),
    (Profile::Init, use_each_form_of_file_io, true),
    (
        Profile::Passt,
        || drop(thread::available_parallelism()),
        true,
    ),
    (Profile::MovingFollower, || drop(open_for_writing()), true),
    (
        Profile::MovingFollower,
        open_for_writing_after_the_move,
        false,
    ),
];

/// A C library may choose any of these for `pread`, `pwrite` or a stream.
fn use_each_form_of_file_io() {
    use libc::*;
    let reads = [SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2];
    let writes = [
        SYS_write,
        SYS_writev,
        SYS_pwrite64,
        SYS_pwritev,
        SYS_pwritev2,
    ];
    for call in reads.into_iter().chain(writes) {
        // SAFETY: without a descriptor, the call touches no memory.
        #[allow(unsafe_code)]
        let outcome = unsafe { syscall(call, -1, 0usize, 0usize, 0usize, 0usize, 0usize) };
        let error = std::io::Error::last_os_error().raw_os_error();
        assert_eq!((outcome, error), (-1, Some(EBADF)), "call {call}");
    }
}

fn opening_fails() {
    let error = File::open("/dev/null").unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EACCES));
}

fn open_for_writing() -> File {
    File::options().write(true).open("/dev/null").unwrap()
}

fn open_for_writing_after_the_move() {
    restrict(Profile::Follower).unwrap();
    open_for_writing();
}

fn main() {
    match env::var(CASE_VARIABLE) {
        Ok(case) if case == "panic" => panic_in_the_sandbox(),
        Ok(case) if case == "landlock" => fall_back_to_landlock(),
        Ok(index) => attempt(index.parse().unwrap()),
        Err(_) => {
            only_listed_calls_are_survived();
            a_panic_is_reported();
            landlock_closes_files_and_signals_without_seccomp();
            nothing_forks_beside_a_thread_even_if_unshare_is_forbidden();
        }
    }
}

fn panic_in_the_sandbox() {
    exit_on_panic(|panic| eprintln!("reported: {panic}"));
    restrict(Profile::Passt).unwrap();
    panic!("on purpose");
}

fn a_panic_is_reported() {
    let mut copy = Command::new(env::current_exe().unwrap());
    let output = copy.env(CASE_VARIABLE, "panic").output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(101), "{stderr}");
    assert!(
        stderr.starts_with("reported: ") && stderr.contains("on purpose"),
        "{stderr}"
    );
}

fn landlock_closes_files_and_signals_without_seccomp() {
    let mut copy = Command::new(env::current_exe().unwrap());
    assert!(
        copy.env(CASE_VARIABLE, "landlock")
            .status()
            .unwrap()
            .success()
    );
}

fn fall_back_to_landlock() {
    forbid_unshare();
    assert!(Sandbox::new(Level::Namespaces, false).detach().is_err());
    let mut sandbox = Sandbox::new(Level::Landlock, false);
    if let Err(error) = sandbox.detach() {
        return assert!(error.to_string().contains("needs Linux 6.12"), "{error}");
    }
    assert_eq!(sandbox.level(), Level::Landlock);
    sandbox.remove_files().unwrap();
    opening_fails();
    let signalled = nix::sys::signal::kill(nix::unistd::getppid(), None);
    assert_eq!(signalled, Err(nix::errno::Errno::EPERM));
}

fn forbid_unshare() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let (calls, denied) = (
        [(libc::SYS_unshare, vec![])],
        SeccompAction::Errno(libc::EPERM as u32),
    );
    let architecture = env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls.into(), SeccompAction::Allow, denied, architecture);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

fn nothing_forks_beside_a_thread_even_if_unshare_is_forbidden() {
    forbid_unshare();
    // SAFETY: the body uses no descriptor.
    #[allow(unsafe_code)]
    let fork = || unsafe { fork_helper(c"test", Profile::Repair, Keep::Nothing, &[], || 0) };
    fork().unwrap();
    thread::spawn(|| {
        loop {
            thread::park()
        }
    });
    assert!(fork().is_err());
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
