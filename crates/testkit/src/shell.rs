//! Shell commands, as root or as the ordinary user. A script stops at its first failure.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Process, SCRATCH, USER};

/// A script that has ended and released its output.
#[derive(Debug)]
#[must_use]
pub struct Ran {
    script: String,
    /// The exit status, or 128 plus the signal that ended it.
    pub status: i32,
    /// What it wrote to standard output.
    pub stdout: String,
    /// What it wrote to standard error.
    pub stderr: String,
}

impl Ran {
    /// The standard output of a script that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        let Self {
            script,
            status,
            stdout,
            stderr,
        } = self;
        assert!(
            status == 0,
            "`{script}` exited with {status}:\n{stdout}{stderr}"
        );
        stdout
    }

    /// The script must have failed with status 1, and have told every one of `facts`.
    #[track_caller]
    pub fn failure(self, facts: &[&str]) {
        assert_eq!(self.status, 1, "`{}`: {}", self.script, self.stderr);
        crate::assert_contains(&self.stderr, facts);
    }
}

/// Runs a script as root, which must succeed, and returns its standard output.
#[track_caller]
pub fn sh(script: &str) -> String {
    try_sh(script).success()
}

/// Runs a script as root.
pub fn try_sh(script: &str) -> Ran {
    run(&mut shell(script), script)
}

/// Runs a script as the ordinary user: `as_user("pasta --config-net ip address").success()`.
pub fn as_user(script: &str) -> Ran {
    run(&mut user_shell(script), script)
}

/// Starts one command as root, in the background. Its output joins the test's.
pub fn spawn(command: &str) -> Process {
    Process::spawn(&mut shell(&format!("exec {command}")))
}

/// Starts one command as the ordinary user, in the background.
pub fn spawn_as_user(command: &str) -> Process {
    Process::spawn(&mut user_shell(&format!("exec {command}")))
}

/// Starts `passt` or `pasta`, quietly and as the ordinary user, and returns the daemon once ready.
#[track_caller]
pub fn daemon(program: &str, arguments: &str) -> Process {
    let (pid_file, threads) = (scratch("pid"), threads_option(program, arguments));
    let ran = as_user(&format!(
        "exec {program} -q --pid {pid_file} {threads} {arguments}"
    ));
    eprint!("{}", ran.stderr);
    ran.success();
    let daemon = Process::from_pid_file(&pid_file);
    // Until it first waits, it may still hold the descriptors by which it reported.
    crate::eventually("the daemon waits", || {
        !matches!(daemon.status("State").as_deref(), Some("R" | "D"))
    });
    daemon
}

/// `$PASST_LAB_THREADS`, for a link that can have several queues. A test's own choice comes later, and stands.
fn threads_option(program: &str, arguments: &str) -> String {
    let has_no_tap = ["--splice-only", "--fd", "-F "]
        .iter()
        .any(|option| arguments.contains(option));
    let has_queues = arguments.contains("--vhost-user") || (program == "pasta" && !has_no_tap);
    let is_another_build = std::path::Path::new(crate::BIN).join(program).is_symlink();
    let count = std::env::var("PASST_LAB_THREADS")
        .ok()
        .filter(|_| has_queues && !is_another_build);
    count.map_or(String::new(), |count| format!("--threads {count}"))
}

/// What `pesto --status --json` says of the daemon with this control socket.
#[track_caller]
pub fn status(socket: &str) -> serde_json::Value {
    let printed = as_user(&format!("pesto --status --json {socket}")).success();
    serde_json::from_str(&printed).expect("not JSON")
}

/// A new path in the scratch folder that ends in `name`.
pub fn scratch(name: &str) -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("{SCRATCH}/{}-{name}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// The command behind [`sh`], for a test that wires it up itself.
pub fn shell(script: &str) -> Command {
    crate::lab::assert_inside();
    let mut command = Command::new("sh");
    command.args(["-ec", script]).stdin(Stdio::null());
    command
}

/// The command behind [`as_user`].
pub fn user_shell(script: &str) -> Command {
    let mut command = shell(script);
    command.uid(USER).gid(USER);
    command.envs([("HOME", SCRATCH), ("USER", "lab"), ("SHELL", "/bin/sh")]);
    command
}

pub(crate) fn run(command: &mut Command, script: &str) -> Ran {
    let output = command.output().expect("cannot start a shell");
    Ran {
        script: script.into(),
        status: exit_status(output.status),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

pub(crate) fn exit_status(status: std::process::ExitStatus) -> i32 {
    let signalled = || status.signal().map(|signal| 128 + signal);
    status.code().or_else(signalled).expect("it has ended")
}
