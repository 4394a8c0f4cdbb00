//! The main loop: a turn of the engine, then whatever else is ready or due.

mod control;
mod denials;
mod drain;
mod exit;
mod flows;
mod memory;
mod migration;
mod namespace;
mod observers;
mod scans;
mod signals;
mod stats;
mod unix_ports;

use std::iter;
use std::os::fd::AsFd;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use passt_engine::{Engine, Event};
use passt_sandbox::Pid;
use passt_tap::{Interest, LinkEvent};
use tracing::{debug, warn};

pub(crate) use self::control::{Control, Facts};
pub(crate) use self::denials::Denials;
use self::drain::Draining;
use self::exit::{Delivery, Exit};
pub(crate) use self::flows::Recorder;
pub(crate) use self::memory::Trimmer;
pub(crate) use self::migration::Migration;
pub(crate) use self::namespace::NamespaceWatch;
pub(crate) use self::observers::Observers;
pub(crate) use self::scans::Scans;
pub(crate) use self::signals::Signals;
pub(crate) use self::stats::Stats;
pub(crate) use self::unix_ports::UnixPorts;
use crate::Description;
use crate::command::Command;
use crate::error::{Context, Result};
use crate::helpers::{FollowerEnd, FollowerProcess};
use crate::log::Log;
use crate::supervisor::Supervisor;

/// How long `--one-off` keeps migrated connections silent, for the network to find the target.
const ONE_OFF_LINGER: Duration = Duration::from_secs(3);

/// Something besides traffic that needs attention. Its number is its descriptor's token.
#[derive(Clone, Copy)]
enum Duty {
    Signals,
    Namespace,
    Scans,
    Control,
    Stats,
    Migration,
    Memory,
    UnixPorts,
    Learning,
    Exit,
}

impl Duty {
    const ALL: [Self; 10] = [
        Self::Signals,
        Self::Namespace,
        Self::Scans,
        Self::Control,
        Self::Stats,
        Self::Migration,
        Self::Memory,
        Self::UnixPorts,
        Self::Learning,
        Self::Exit,
    ];
}

/// The engine, and everything that is served around it.
pub(crate) struct Service<'a> {
    pub(crate) description: &'a Description,
    pub(crate) engine: Engine,
    pub(crate) signals: Signals,
    pub(crate) command: Option<Command>,
    pub(crate) follower: Option<FollowerProcess>,
    pub(crate) watch: Option<NamespaceWatch>,
    pub(crate) scans: Option<Scans>,
    pub(crate) control: Option<Control>,
    pub(crate) stats: Option<Stats>,
    pub(crate) migration: Migration,
    pub(crate) unix_ports: UnixPorts,
    pub(crate) observers: Observers,
    pub(crate) exit_at: Option<Instant>,
    pub(crate) trimmer: Trimmer,
}

impl Service<'_> {
    /// Watches the descriptors, and forwards the ports that have a listener already.
    pub(crate) fn prepare(&mut self) -> Result {
        let descriptors = [
            (Duty::Signals, Some(self.signals.as_fd())),
            (
                Duty::Namespace,
                self.watch.as_ref().and_then(NamespaceWatch::descriptor),
            ),
        ];
        let watcher = self.engine.watcher();
        for (duty, fd) in descriptors {
            let added = fd.map(|fd| watcher.add(fd, duty as u64, Interest::READ));
            added.transpose().context("cannot watch a descriptor")?;
        }
        if let Some(scans) = &mut self.scans {
            scans.restart(&mut self.engine, Instant::now());
        }
        Ok(())
    }

    /// Serves until it is time to exit, and returns the status to exit with.
    pub(crate) fn run(mut self, supervisor: &Supervisor, log: &Log) -> Result<ExitCode> {
        let fails_on_deny = self.description.fail_on_deny;
        let exit = self.serve_all()?;
        exit.log();
        supervisor.stopping();
        let mut draining = self.into_draining();
        let delivery = draining.deliver(exit);
        log.reclaim_stderr();
        let has_failed = draining.observers.finish(draining.engine, fails_on_deny);
        Ok(exit.status(delivery? == Delivery::Incomplete || has_failed))
    }

    /// Closes all else.
    fn into_draining(self) -> Draining {
        Draining {
            engine: self.engine,
            signals: self.signals,
            observers: self.observers,
        }
    }

    fn serve_all(&mut self) -> Result<Exit> {
        // A command may have died before we took its signal.
        let mut exit = self.take_signals();
        loop {
            if let Some(exit) = exit {
                return Ok(exit);
            }
            self.trimmer.observe(&self.engine);
            let deadline = Duty::ALL
                .into_iter()
                .filter_map(|duty| self.deadline(duty))
                .min();
            self.engine
                .turn(deadline)
                .context("cannot wait for events")?;
            exit = self.take_events().or_else(|| self.serve_due(deadline?));
        }
    }

    fn take_events(&mut self) -> Option<Exit> {
        loop {
            let exit = match self.engine.next_event()? {
                Event::Ready { token, .. } => self.on_ready(token),
                Event::Link(event) => self.on_link(event),
                Event::ResolvConf(conf) => {
                    self.command
                        .iter_mut()
                        .for_each(|command| command.follow(&conf));
                    None
                }
                Event::Asked(request) => {
                    self.control
                        .iter_mut()
                        .for_each(|control| control.ask(&request, &mut self.engine));
                    None
                }
                Event::Withdrawn(id) => {
                    self.control
                        .iter_mut()
                        .for_each(|control| control.withdraw(id, &mut self.engine));
                    None
                }
                other => {
                    self.observers.observe(&other, &self.engine);
                    None
                }
            };
            if exit.is_some() {
                return exit;
            }
        }
    }

    fn on_ready(&mut self, token: u64) -> Option<Exit> {
        let duty = Duty::ALL.into_iter().find(|duty| *duty as u64 == token)?;
        self.serve(duty, Instant::now())
    }

    fn on_link(&mut self, event: LinkEvent) -> Option<Exit> {
        debug!("the link reports {event:?}");
        let is_gone = matches!(event, LinkEvent::Disconnected);
        self.migration.on_link(event, &mut self.engine);
        let vm = &self.description.vm;
        let quits = vm.one_off || (vm.migrate_exit && self.engine.has_saved_state());
        // While sockets linger, the peers' late packets meet no reset.
        let lingers = self.engine.has_saved_state() && self.migration.has_lingering_sockets();
        self.exit_at = (is_gone && quits && lingers).then(|| Instant::now() + ONE_OFF_LINGER);
        (is_gone && quits && !lingers).then_some(Exit::VmmGone)
    }

    fn take_signals(&mut self) -> Option<Exit> {
        while let Some(signal) = self.signals.next() {
            match &self.command {
                Some(command) => command.signal(signal),
                None => return Some(Exit::Signal(signal)),
            }
        }
        iter::from_fn(passt_sandbox::reap).find_map(|(pid, status)| self.on_child_exit(pid, status))
    }

    fn on_child_exit(&mut self, pid: Pid, status: ExitStatus) -> Option<Exit> {
        if self
            .command
            .as_ref()
            .is_some_and(|command| command.pid() == pid)
        {
            return Some(Exit::CommandEnded(status));
        }
        let FollowerEnd::Lost(status) = self.follower.as_ref()?.on_exit(pid, status)? else {
            return Some(Exit::NamespaceGone);
        };
        warn!(
            "the helper that follows resolv.conf has ended ({status}), so the present resolvers \
             stay until {} is restarted. If it was stopped with a systemd unit, start us outside \
             that unit, or name a lasting resolver with --dns-host",
            self.description.mode
        );
        let descriptor = self.watch.as_mut()?.take_back()?;
        let added = (self.engine.watcher()).add(descriptor, Duty::Namespace as u64, Interest::READ);
        added.unwrap_or_else(|error| warn!("cannot watch the namespace any longer: {error}"));
        None
    }

    fn serve_due(&mut self, earliest: Instant) -> Option<Exit> {
        let now = Some(Instant::now()).filter(|now| *now >= earliest)?;
        Duty::ALL.into_iter().find_map(|duty| {
            self.deadline(duty).filter(|deadline| *deadline <= now)?;
            self.serve(duty, now)
        })
    }

    fn deadline(&self, duty: Duty) -> Option<Instant> {
        match duty {
            Duty::Signals | Duty::Migration => None,
            Duty::Namespace => self.watch.as_ref()?.deadline(),
            Duty::Scans => self.scans.as_ref()?.deadline(),
            Duty::Control => self.control.as_ref()?.deadline(),
            Duty::Memory => self.trimmer.deadline(),
            Duty::UnixPorts => self.unix_ports.deadline(),
            Duty::Learning => self.observers.learner.as_ref()?.deadline(),
            Duty::Exit => self.exit_at,
            Duty::Stats => self.stats.as_ref().map(Stats::deadline),
        }
    }

    /// Returns the reason to exit, if there is one.
    fn serve(&mut self, duty: Duty, now: Instant) -> Option<Exit> {
        let engine = &mut self.engine;
        match duty {
            Duty::Signals => return self.take_signals(),
            Duty::Namespace => {
                return self
                    .watch
                    .as_mut()?
                    .is_gone(now)
                    .then_some(Exit::NamespaceGone);
            }
            Duty::Scans => self.scans.as_mut()?.serve(engine, now),
            Duty::Control => {
                let rules_changed =
                    self.control
                        .as_mut()?
                        .serve(engine, self.observers.flow_log.as_ref(), now);
                if rules_changed {
                    self.scans.as_mut()?.restart(engine, now);
                }
            }
            Duty::Migration => self.migration.serve(engine),
            Duty::Memory => self.trimmer.serve(engine),
            Duty::UnixPorts => self.unix_ports.serve(engine, now),
            Duty::Learning => self.observers.learner.as_mut()?.serve(),
            Duty::Exit => return Some(Exit::VmmGone),
            Duty::Stats => self.stats.as_mut()?.serve(engine, now),
        }
        None
    }
}
