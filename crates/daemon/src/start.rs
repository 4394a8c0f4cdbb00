//! The order of start-up: open everything, give up the means to open more, report ready.

use std::process::ExitCode;

use nix::sys::signal::{Signal, kill};
use nix::unistd::geteuid;
use passt_sandbox::Pid;
use passt_sandbox::{
    self as sandbox, Daemon, Identity, Keep, Launcher, Level, Profile, Role, Sandbox,
};
use passt_tap::Capture;
use tracing::warn;

use crate::assemble::{Helpers, assemble};
use crate::confinement::{self, OwnFiles};
use crate::container::Container;
use crate::error::{Context, Result};
use crate::files::{Files, Inherited, Made, PidFile};
use crate::helpers::{Binder, RuleWriter, SocketBroker};
use crate::log::Log;
use crate::service::{Recorder, Signals};
use crate::settings::Settings;
use crate::supervisor::Supervisor;
use crate::workers::Waiting;
use crate::{Description, Mode};

pub(crate) fn run(
    mut description: Description,
    mut inherited: Inherited,
    own_files: &OwnFiles,
    log: &Log,
) -> Result<ExitCode> {
    description.process.foreground |= description.spawns();
    description.vm.one_off |= inherited.has_connected_vmm();
    description.check()?;
    let description = &description;
    if description.has_credentials_in_args {
        confinement::mask_credentials_in_arguments()?;
    }
    let mut made = Made::default();
    log.open(&description.log, &inherited, &mut made)?;
    for warning in &description.warnings {
        warn!("{warning}");
    }
    let settings = Settings::gather(description)?;
    let mut files = Files::open(description, &mut inherited, &mut made)?;
    let mut supervisor = Supervisor::connect(description, inherited.take_ready());
    let pid_file = PidFile::open(description, inherited, &mut made)?;
    // Like the other files, this one is written with the caller's rights.
    let rule_writer = description
        .learn
        .as_deref()
        .map(RuleWriter::start)
        .transpose()?;

    let has_roots_rights = leave_root(description)?;
    let helpers = Helpers {
        rule_writer,
        binder: Binder::start_if_needed()?,
        socket_broker: SocketBroker::start_if_needed(&description.config.policy)?,
    };
    let mut sandbox = Sandbox::new(
        weakest_level(description),
        description.process.chroot_fallback,
    );
    let container = match description.mode {
        Mode::Pasta => Some(Container::find(description, own_files, has_roots_rights)?),
        Mode::Passt => sandbox.become_namespace_admin().map(|()| None)?,
    };
    let keep = container
        .as_ref()
        .map_or(Keep::Nothing, |container| container.keep);
    let readiness = match (!description.process.foreground)
        .then(|| sandbox.daemonise())
        .transpose()?
    {
        Some(Role::Launcher(launcher)) => {
            return await_daemon(launcher, pid_file, supervisor, made);
        }
        Some(Role::Daemon(daemon)) => {
            // The launcher looks after these.
            made.keep();
            drop(pid_file);
            supervisor.close_ready_fd();
            Readiness::Daemon(daemon)
        }
        None => Readiness::Foreground(pid_file, Pid::this()),
    };

    let signals = Signals::block(description)?;
    let (flow_log, capture) = (files.flow_log.take(), files.capture.clone());
    let flow_log_memory = description.budget.for_flow_log();
    let mut service = assemble(
        description,
        settings,
        files,
        container,
        helpers,
        signals,
        &mut sandbox,
    )?;
    sandbox.remove_files()?;
    made.keep();
    sandbox::drop_capabilities(keep)?;
    sandbox::share_heap();
    // A thread has the capabilities of its maker, and cannot be made under the filter.
    let flow_log = flow_log.map(|file| Recorder::start(file, flow_log_memory));
    service.observers.flow_log = flow_log.transpose().context("cannot start the flow log")?;
    let workers = Waiting::start(service.engine.take_workers())?;
    sandbox::restrict(profile(description))?;
    workers.release();

    log.begin();
    capture.inspect(Capture::begin);
    match readiness {
        Readiness::Daemon(daemon) => daemon.ready()?,
        Readiness::Foreground(pid_file, pid) => {
            pid_file.write(pid)?;
            supervisor.ready(None);
        }
    }
    if let Some(command) = &service.command {
        log.yield_stderr();
        command.release()?;
    }
    service.run(&supervisor, log)
}

/// How the caller learns that we are ready.
enum Readiness {
    Daemon(Daemon),
    Foreground(PidFile, Pid),
}

/// Changes user, and returns whether that user has root's capabilities for the moment.
fn leave_root(description: &Description) -> Result<bool> {
    let was_root = sandbox::is_real_root();
    let identity = match description.process.run_as {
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

fn await_daemon(
    launcher: Launcher,
    pid_file: PidFile,
    mut supervisor: Supervisor,
    mut made: Made,
) -> Result<ExitCode> {
    let Some(pid) = launcher.wait()? else {
        return Ok(ExitCode::FAILURE);
    };
    // A daemon that its caller cannot find could never be stopped.
    pid_file
        .write(pid)
        .inspect_err(|_| _ = kill(nix::unistd::Pid::from_raw(pid.0), Signal::SIGKILL))?;
    made.keep();
    supervisor.ready(Some(pid));
    Ok(ExitCode::SUCCESS)
}

fn weakest_level(description: &Description) -> Level {
    match description.process.needs_namespaces || description.mode == Mode::Pasta {
        true => Level::Namespaces,
        false => Level::Landlock,
    }
}

fn profile(description: &Description) -> Profile {
    match description.mode {
        Mode::Pasta => Profile::Pasta,
        Mode::Passt if description.vm.vhost_user => Profile::VhostUser,
        Mode::Passt => Profile::Passt,
    }
}
