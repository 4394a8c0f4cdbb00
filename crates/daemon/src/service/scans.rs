//! Looking for listeners, for rules that say `auto`.

use std::io;
use std::time::{Duration, Instant};

use passt_engine::Engine;
use passt_host::Scanner;
use passt_rules::Direction;
use passt_sandbox::NamespaceThread;
use tracing::debug;

/// The kernel announces no new listener. This finds one, and binds its port, within a second.
const INTERVAL: Duration = Duration::from_millis(900);

/// The time between two slices of a scan.
const PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct Scans([Scan; 2]);

/// The scans of the side that one direction leads to.
struct Scan {
    direction: Direction,
    scanner: Scanner,
    /// `None` while no rule says `auto`.
    next: Option<Instant>,
}

impl Scans {
    pub(crate) fn open(thread: &NamespaceThread) -> io::Result<Self> {
        let scan = |direction, scanner| Scan {
            direction,
            scanner,
            next: None,
        };
        Ok(Self([
            scan(Direction::Inbound, thread.run(Scanner::open)??),
            scan(Direction::Outbound, Scanner::open()?),
        ]))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.iter().filter_map(|scan| scan.next).min()
    }

    /// Follows the rules in force. A direction's first scan is made in one go, so that its
    /// ports are forwarded before we report ready.
    pub(super) fn restart(&mut self, engine: &mut Engine, now: Instant) {
        for scan in &mut self.0 {
            let is_wanted = engine.forwards(scan.direction).iter().any(|rule| rule.auto);
            let is_new = scan.next.is_none();
            scan.next = is_wanted.then_some(now);
            while is_wanted && !scan.advance(engine, now) && is_new {}
        }
    }

    pub(super) fn serve(&mut self, engine: &mut Engine, now: Instant) {
        for scan in &mut self.0 {
            if scan.next.is_some_and(|next| next <= now) {
                scan.advance(engine, now);
            }
        }
    }
}

impl Scan {
    /// Says whether the scan is over.
    fn advance(&mut self, engine: &mut Engine, now: Instant) -> bool {
        let direction = self.direction;
        match self.scanner.advance() {
            Ok(None) => {
                self.next = Some(now + PAUSE);
                return false;
            }
            Ok(Some(listening)) => engine.set_listening(direction, &listening.tcp, &listening.udp),
            Err(error) => debug!("cannot look for listeners to forward {direction}: {error}"),
        }
        self.next = Some(now + INTERVAL);
        true
    }
}
