//! A command in new namespaces, held until their network is ready.

use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::{fs, process};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::sethostname;

use crate::Identity;
use crate::Pid;
use crate::descriptors::close_all_but;
use crate::error::{Error, Result, Step};
use crate::process::{end_child, ensure_one_thread};
use crate::root::{NONE, stop_propagation};

/// The first process of new PID, network, mount, IPC and UTS namespaces.
///
/// It runs its program after [`Command::release`], and from then on outlives
/// us. If this is dropped first, it exits instead.
#[derive(Debug)]
pub struct Command {
    pid: Pid,
    gate: PipeWriter,
}

impl Command {
    /// Creates the namespaces and the process.
    ///
    /// With `own_user`, they belong to a new user namespace in which we are root.
    /// The process passes what goes wrong to `report`, with only the standard streams
    /// open. If it cannot run `program`, it exits with status 1.
    pub fn hold(
        program: process::Command,
        hostname: &OsStr,
        own_user: bool,
        report: fn(&Error),
    ) -> Result<Self> {
        let mut flags = CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS;
        flags.set(CloneFlags::CLONE_NEWUSER, own_user);
        let (waiting, gate) = io::pipe().step("make a pipe")?;
        let Some(pid) = fork_into(flags).policed_step("create namespaces for the command")? else {
            run(program, hostname, waiting, report)
        };
        if own_user {
            map_to_root(pid).policed_step("map our user to root in the new user namespace")?;
        }
        Ok(Self { pid, gate })
    }

    /// The process, a child of ours.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Lets it run the program.
    pub fn release(mut self) -> Result<()> {
        self.gate.write_all(&[0]).step("start the command")
    }
}

/// Like `fork`, with new namespaces for the child, in which it returns `None`.
fn fork_into(namespaces: CloneFlags) -> nix::Result<Option<Pid>> {
    ensure_one_thread()?;
    // An inherited "ignore" would discard the child's exit status.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let flags = (namespaces.bits() | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: without a new stack this is a fork, and there is no other thread
    // whose locks the child could inherit.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0, 0, 0) })?;
    Ok((pid != 0).then_some(Pid(pid as libc::pid_t)))
}

fn map_to_root(pid: Pid) -> io::Result<()> {
    let Identity { uid, gid } = Identity::current();
    fs::write(format!("/proc/{pid}/uid_map"), format!("0 {uid} 1"))?;
    fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    fs::write(format!("/proc/{pid}/gid_map"), format!("0 {gid} 1"))
}

fn run(
    mut program: process::Command,
    hostname: &OsStr,
    mut gate: PipeReader,
    report: fn(&Error),
) -> ! {
    // What root opened for us is not for a process that its new user can trace.
    if close_all_but(Some(gate.as_raw_fd())).is_ok() && gate.read_exact(&mut [0]).is_ok() {
        // Containers often forbid some of these, and most commands do without them.
        let comforts = [
            mount_proc(),
            sethostname(hostname).step("set the host name"),
            fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").step("allow ping"),
        ];
        comforts
            .iter()
            .filter_map(|done| done.as_ref().err())
            .for_each(report);
        let step = format!("run {:?}", program.get_program());
        let _ = Err::<(), _>(program.exec()).step(step).inspect_err(report);
    }
    end_child(1)
}

fn mount_proc() -> Result<()> {
    stop_propagation(MsFlags::MS_SLAVE)?;
    let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE).step("mount a fresh /proc")
}
