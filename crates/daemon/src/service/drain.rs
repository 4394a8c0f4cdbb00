//! The end of a run: peers get what the guest was told has arrived.

use std::time::{Duration, Instant};

use passt_engine::{Engine, Event};
use tracing::{debug, error};

use super::exit::{Delivery, Exit};
use super::signals::{INTERRUPTING, QUITTING};
use super::{Observers, Signals};
use crate::error::{Context, Result};

/// A signal this soon is a copy of the one that ended the run: `timeout` signals its child, and
/// then the child's process group.
const DUPLICATE_SIGNAL_TIME: Duration = Duration::from_millis(100);

/// All that is left of the service. Its sockets and ports are free for a successor.
pub(super) struct Draining {
    pub(super) engine: Engine,
    pub(super) signals: Signals,
    pub(super) observers: Observers,
}

impl Draining {
    /// Turns the engine until it is done, or until a signal says not to wait.
    pub(super) fn deliver(&mut self, exit: Exit) -> Result<Delivery> {
        let start = Instant::now();
        match exit {
            // The guest's programs have ended, but its kernel may have more to send.
            Exit::CommandEnded(_) | Exit::NamespaceGone => self.engine.drain(),
            Exit::Signal(_) | Exit::VmmGone => self.engine.stop(),
        }
        loop {
            self.engine.turn(None).context("cannot wait for events")?;
            let mut is_signalled = false;
            while let Some(event) = self.engine.next_event() {
                match event {
                    Event::Drained { lost, .. } => return Ok(report_loss(lost)),
                    Event::Ready { .. } => is_signalled |= self.take_signals(),
                    other => self.observers.observe(&other, &self.engine),
                }
            }
            if is_signalled && start.elapsed() > DUPLICATE_SIGNAL_TIME {
                error!(
                    "interrupted: data that peers had yet to take is lost, and they see a reset"
                );
                return Ok(Delivery::Incomplete);
            }
        }
    }

    /// Says whether any asks us to quit.
    fn take_signals(&self) -> bool {
        let mut is_asked = false;
        while let Some(signal) = self.signals.next() {
            debug!("got {signal} while draining");
            is_asked |= QUITTING.contains(&signal) || INTERRUPTING.contains(&signal);
        }
        is_asked
    }
}

/// As an error, which reaches standard error even after a command has had that to itself.
fn report_loss(connections: usize) -> Delivery {
    match connections {
        0 => return Delivery::Complete,
        1 => error!("data was lost on 1 connection, which stalled"),
        _ => error!("data was lost on {connections} connections, which stalled"),
    }
    Delivery::Incomplete
}
