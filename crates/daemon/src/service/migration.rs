//! Live migration: the engine's state passes through the VMM's pipe, and passt-repair helps.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use passt_control::{Repair, RepairMode};
use passt_engine::{Engine, MAX_STATE, TcpRepair};
use passt_rules::Protocol;
use passt_tap::{Interest, LinkEvent, Watcher};
use tracing::{error, info};

use super::Duty;
use crate::Description;

/// How long the guest stays paused for a helper that is late.
const HELPER_WAIT: Duration = Duration::from_millis(10);

/// passt-repair, if there is a socket for it.
struct Helper(Option<Repair>);

impl TcpRepair for Helper {
    fn set(&mut self, on: bool, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        let no_socket = || io::Error::other("passt-repair has no socket; see --repair-path");
        let repair = self.0.as_mut().ok_or_else(no_socket)?;
        if !repair.connect(HELPER_WAIT) {
            return Err(io::Error::other("passt-repair is not running"));
        }
        repair.set(if on { RepairMode::On } else { RepairMode::Off }, sockets)
    }
}

impl Helper {
    /// Lets the helper exit, also one that was never needed.
    fn dismiss(&mut self) {
        if let Some(repair) = &mut self.0 {
            repair.connect(Duration::ZERO);
            repair.release();
        }
    }
}

/// State on its way through the VMM's pipe.
struct Transfer {
    pipe: File,
    state: Vec<u8>,
    /// How much is written, or `None` if the state is being read.
    written: Option<usize>,
    watcher: Watcher,
}

impl Transfer {
    fn start(pipe: OwnedFd, saved: Option<Vec<u8>>, watcher: Watcher) -> io::Result<Self> {
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let interest = Interest::READ | Interest::WRITE | Interest::EDGE;
        match watcher.add(&pipe, Duty::Migration as u64, interest) {
            // A plain file cannot be watched, and never makes us wait.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => Err(error),
            _ => Ok(Self {
                pipe: pipe.into(),
                written: saved.is_some().then_some(0),
                state: saved.unwrap_or_default(),
                watcher,
            }),
        }
    }

    /// Goes on to the end, or until the pipe would block.
    fn advance(&mut self, max_state: usize) -> io::Result<()> {
        let Some(written) = &mut self.written else {
            let room = max_state + 1 - self.state.len();
            (&self.pipe)
                .take(room as u64)
                .read_to_end(&mut self.state)?;
            return match self.state.len() <= max_state {
                true => Ok(()),
                false => Err(io::Error::other(format!(
                    "the saved state exceeds {max_state} bytes, the limit with the memory allowed here"
                ))),
            };
        };
        while *written < self.state.len() {
            match self.pipe.write(&self.state[*written..])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                len => *written += len,
            }
        }
        Ok(())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // The VMM may have kept a copy, which would keep it in the set.
        let _ = self.watcher.remove(&self.pipe);
    }
}

/// Our end of the VM's migrations.
pub(crate) struct Migration {
    helper: Helper,
    linger: bool,
    /// There were connections when the state was last saved.
    has_saved_connections: bool,
    max_state: usize,
    transfer: Option<Transfer>,
    /// A state is loaded, and its guest has yet to run.
    arriving: bool,
}

impl Migration {
    pub(crate) fn new(
        description: &Description,
        repair: Option<UnixListener>,
        memory_limit: Option<usize>,
    ) -> Self {
        // A state is held twice while it is loaded, in buffers that grow by doubling.
        let affordable = memory_limit.map_or(MAX_STATE, |bytes| bytes / 4);
        Self {
            max_state: affordable.min(MAX_STATE),
            helper: Helper(repair.map(Repair::new)),
            linger: !(description.vm.migrate_no_linger || description.vm.migrate_exit),
            has_saved_connections: false,
            transfer: None,
            arriving: false,
        }
    }

    /// Whether the last saved state has left sockets here, open and silent.
    pub(super) const fn has_lingering_sockets(&self) -> bool {
        self.linger && self.has_saved_connections
    }

    pub(super) fn on_link(&mut self, event: LinkEvent, engine: &mut Engine) {
        // Whatever the VMM does next, it has given up on a transfer that is under way.
        let was_under_way = self.transfer.take().is_some();
        match event {
            LinkEvent::SaveState(pipe) => {
                self.has_saved_connections = engine
                    .flows(None)
                    .any(|flow| flow.protocol == Protocol::Tcp);
                let state = engine.save_state(&mut self.helper, self.linger);
                self.begin(pipe, Some(state), engine);
            }
            LinkEvent::LoadState(pipe) => self.begin(pipe, None, engine),
            LinkEvent::Up => {
                if was_under_way {
                    engine.state_transferred(false);
                }
                engine.resume(&mut self.helper);
                // After a cancelled migration, the helper stays for the next attempt.
                if std::mem::take(&mut self.arriving) {
                    self.helper.dismiss();
                }
            }
            LinkEvent::Disconnected => {
                engine.abandon();
                if std::mem::take(&mut self.arriving) || engine.has_saved_state() {
                    self.helper.dismiss();
                }
            }
            _ => {}
        }
    }

    fn begin(&mut self, pipe: OwnedFd, saved: Option<Vec<u8>>, engine: &mut Engine) {
        match Transfer::start(pipe, saved, engine.watcher()) {
            Ok(transfer) => {
                self.transfer = Some(transfer);
                self.serve(engine);
            }
            Err(error) => conclude(Err(error), engine),
        }
    }

    /// The pipe is ready.
    pub(super) fn serve(&mut self, engine: &mut Engine) {
        let Some(mut transfer) = self.transfer.take() else {
            return;
        };
        match transfer.advance(self.max_state) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.transfer = Some(transfer),
            Ok(()) if transfer.written.is_none() => {
                let loaded = engine.load_state(&transfer.state, &mut self.helper);
                self.arriving |= loaded.is_ok();
                conclude(loaded.map_err(io::Error::other), engine);
            }
            result => conclude(result, engine),
        }
    }
}

fn conclude(result: io::Result<()>, engine: &mut Engine) {
    match &result {
        Ok(()) => info!("Transferred the state for a migration"),
        Err(error) => error!("The migration failed: {error}"),
    }
    engine.state_transferred(result.is_ok());
}
