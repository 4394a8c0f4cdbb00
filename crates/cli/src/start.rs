//! The order of start-up: open everything, give up the means to open more, report ready.

use std::process::ExitCode;

use nix::sys::signal::{Signal, kill};
use nix::unistd::geteuid;
use passt_sandbox::Pid;
use passt_sandbox::{self as sandbox, Daemon, Identity, Keep, Launcher, Profile, Role};
use tracing::warn;

use crate::assemble::assemble;
use crate::config::Settings;
use crate::container::Container;
use crate::error::Result;
use crate::files::{Files, Made, PidFile};
use crate::log::Log;
use crate::options::{Mode, Options};
use crate::service::Signals;

pub(crate) fn run(options: &Options, log: &Log) -> Result<ExitCode> {
    let handed = sandbox::close_inherited(options.vm.fd)?;
    log.open(&options.log)?;
    let settings = Settings::gather(options)?;
    let mut made = Made::default();
    let files = Files::open(options, handed, &mut made)?;
    let pid_file = PidFile::open(options, &mut made)?;

    let has_roots_rights = leave_root(options)?;
    let mut container = match options.mode {
        Mode::Pasta => Some(Container::find(options, has_roots_rights)?),
        Mode::Passt => sandbox::become_namespace_admin().map(|()| None)?,
    };
    let command = container
        .as_mut()
        .and_then(|container| container.command.take());
    let keep = container
        .as_ref()
        .map_or(Keep::Nothing, |container| container.keep);
    let readiness = match (!options.process.foreground)
        .then(sandbox::daemonise)
        .transpose()?
    {
        Some(Role::Launcher(launcher)) => return await_daemon(launcher, pid_file, made),
        Some(Role::Daemon(daemon)) => {
            // The launcher looks after these.
            made.keep();
            drop(pid_file);
            Readiness::Daemon(daemon)
        }
        None => Readiness::Foreground(pid_file, Pid::this()),
    };

    let signals = Signals::block(command.as_ref().map(sandbox::Command::pid))?;
    let service = assemble(options, settings, files, container, signals)?;
    sandbox::prefer_short_turns();
    sandbox::empty_root(options.process.chroot_fallback)?;
    made.keep();
    sandbox::drop_capabilities(keep)?;
    sandbox::restrict(profile(options))?;

    match readiness {
        Readiness::Daemon(daemon) => daemon.ready()?,
        Readiness::Foreground(pid_file, pid) => pid_file.write(pid)?,
    }
    if let Some(command) = command {
        log.yield_stderr();
        command.release()?;
    }
    service.run()
}

/// How the caller learns that we are ready.
enum Readiness {
    Daemon(Daemon),
    Foreground(PidFile, Pid),
}

/// Changes user, and returns whether that user has root's capabilities for the moment.
fn leave_root(options: &Options) -> Result<bool> {
    let was_root = sandbox::is_real_root();
    let identity = match options.process.run_as {
        Some(chosen) => chosen,
        None if was_root => {
            warn!("started as root, continuing as nobody; --runas chooses another user");
            Identity::NOBODY
        }
        None => Identity::current(),
    };
    identity.assume()?;
    Ok(was_root && !geteuid().is_root() && sandbox::is_namespace_admin())
}

fn await_daemon(launcher: Launcher, pid_file: PidFile, mut made: Made) -> Result<ExitCode> {
    let Some(pid) = launcher.wait()? else {
        return Ok(ExitCode::FAILURE);
    };
    // A daemon that its caller cannot find could never be stopped.
    pid_file
        .write(pid)
        .inspect_err(|_| _ = kill(nix::unistd::Pid::from_raw(pid.0), Signal::SIGKILL))?;
    made.keep();
    Ok(ExitCode::SUCCESS)
}

fn profile(options: &Options) -> Profile {
    match options.mode {
        Mode::Pasta => Profile::Pasta,
        Mode::Passt if options.vm.vhost_user => Profile::VhostUser,
        Mode::Passt => Profile::Passt,
    }
}
