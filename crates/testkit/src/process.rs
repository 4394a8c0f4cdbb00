//! Looking at a running process from outside.

use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::eventually;

/// What an idle process may use in a second.
const IDLE_CPU_TIME: Duration = Duration::from_millis(50);

/// A process in the lab. It runs on when this is dropped.
#[derive(Debug)]
pub struct Process {
    /// Its ID in the lab.
    pub pid: i32,
    child: Option<Child>,
}

impl Process {
    /// The process with this ID.
    pub fn new(pid: i32) -> Self {
        Self { pid, child: None }
    }

    /// The process that a PID file names.
    #[track_caller]
    pub fn from_pid_file(path: &str) -> Self {
        let text = fs::read_to_string(path).expect("no PID file");
        Self::new(text.trim().parse().expect("no number in the PID file"))
    }

    /// The process that a PID file names, once one in the foreground has written it.
    #[track_caller]
    pub fn await_pid_file(path: &str) -> Self {
        eventually("the PID is written", || {
            fs::read_to_string(path).is_ok_and(|text| text.ends_with('\n'))
        });
        Self::from_pid_file(path)
    }

    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.spawn().expect("cannot start a process");
        Self {
            pid: child.id().cast_signed(),
            child: Some(child),
        }
    }

    /// The path of an entry in its `/proc` folder.
    pub fn proc(&self, entry: &str) -> String {
        format!("/proc/{}/{entry}", self.pid)
    }

    /// The first word of a field in its `status` file, such as `Seccomp`, while it exists.
    pub fn status(&self, field: &str) -> Option<String> {
        let status = fs::read_to_string(self.proc("status")).ok()?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
        value.split_whitespace().next().map(String::from)
    }

    /// Whether it still runs.
    pub fn is_alive(&self) -> bool {
        self.status("State")
            .is_some_and(|state| state != "Z" && state != "X")
    }

    /// How many descriptors it has open.
    #[track_caller]
    pub fn descriptors(&self) -> usize {
        fs::read_dir(self.proc("fd"))
            .expect("the process is gone")
            .count()
    }

    /// Its resident memory in bytes.
    #[track_caller]
    pub fn resident(&self) -> usize {
        let kib = self.status("VmRSS").expect("the process is gone");
        kib.parse::<usize>().expect("a number") * 1024
    }

    /// How often its main thread has gone to sleep.
    #[track_caller]
    pub fn sleeps(&self) -> usize {
        let count = self
            .status("voluntary_ctxt_switches")
            .expect("the process is gone");
        count.parse().expect("a number")
    }

    /// The CPU time that all its threads have used.
    #[track_caller]
    pub fn cpu_time(&self) -> Duration {
        let time = clock_getcpuclockid(Pid::from_raw(self.pid)).and_then(|clock| clock.now());
        time.expect("the process is gone").into()
    }

    fn cpu_time_in_a_second(&self) -> Duration {
        let before = self.cpu_time();
        thread::sleep(Duration::from_secs(1));
        self.cpu_time() - before
    }

    /// Watches it for a second, and says whether it has used next to no CPU.
    pub fn is_idle(&self) -> bool {
        self.cpu_time_in_a_second() < IDLE_CPU_TIME
    }

    /// Watches it for a second, in which it must use next to no CPU.
    #[track_caller]
    pub fn assert_idle(&self) {
        let used = self.cpu_time_in_a_second();
        assert!(
            used < IDLE_CPU_TIME,
            "used {used:?} of CPU in a second with nothing to do"
        );
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid), signal).expect("the process is gone");
    }

    /// Kills it, and waits until it is gone.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Waits some seconds for it to end. Returns the exit status, unless it is a daemon.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        eventually("the process ends", || !self.is_alive());
        let status = self.child.as_mut()?.wait().expect("it is our child");
        Some(crate::shell::exit_status(status))
    }
}
