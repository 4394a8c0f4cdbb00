//! Source ports that our own closed connections hold in `TIME-WAIT`.
//!
//! The side that closes first keeps its port for a minute. Once half of the ports are taken
//! for one destination, `connect` searches for milliseconds, and every other flow waits.
//! But Linux lets a socket that names its port take over a `TIME-WAIT` that had timestamps,
//! so a busy destination gets the same few thousand ports in turn.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use passt_inany::{Endpoint, Port};

use crate::io::{Side, Socket};

/// How long Linux keeps a `TIME-WAIT`.
const LIFETIME: Duration = Duration::from_secs(60);
/// With this many ports waiting for one destination, the oldest is used again.
const MAX_PORTS: usize = 4096;
/// Past this, the destination with the fewest ports is forgotten.
const MAX_DESTINATIONS: usize = 32;

#[derive(Debug)]
struct Destination {
    place: (Side, Endpoint),
    /// Each with the second since `epoch` in which it was closed, the oldest first. Instants
    /// would take three times the memory, which is held after a burst has ended.
    ports: VecDeque<(Port, u32)>,
    epoch: Instant,
}

impl Destination {
    fn second(&self, time: Instant) -> u32 {
        time.duration_since(self.epoch).as_secs() as u32
    }

    fn expire(&mut self, now: Instant) {
        let now = self.second(now);
        let has_ended = |(_, closed): &(Port, u32)| closed + LIFETIME.as_secs() as u32 <= now;
        while self.ports.front().is_some_and(has_ended) {
            self.ports.pop_front();
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct TimeWaits(Vec<Destination>);

/// Lets a later socket of ours bind the port of `socket`, which is about to close first.
pub(super) fn allow_reuse(socket: &dyn Socket) {
    // Without it, that socket gets another port.
    let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1);
}

impl TimeWaits {
    /// Notes that a connection from `port` to `peer` has finished, and that we closed first.
    pub(super) fn add(&mut self, side: Side, peer: Endpoint, port: Port, now: Instant) {
        let index = self.find(side, peer).unwrap_or_else(|| {
            self.make_room(now);
            self.0.push(Destination {
                place: (side, peer),
                ports: VecDeque::new(),
                epoch: now,
            });
            self.0.len() - 1
        });
        let destination = &mut self.0[index];
        destination.expire(now);
        // Connections that were open together may end together.
        if destination.ports.len() < 2 * MAX_PORTS {
            destination.ports.push_back((port, destination.second(now)));
        }
    }

    /// The port for a new connection to `peer`, unless the kernel still finds one quickly.
    pub(super) fn take(&mut self, side: Side, peer: Endpoint, now: Instant) -> Option<Port> {
        let index = self.find(side, peer)?;
        let destination = &mut self.0[index];
        destination.expire(now);
        if destination.ports.len() < MAX_PORTS {
            return None;
        }
        destination.ports.pop_front().map(|(port, _)| port)
    }

    pub(super) fn shrink_to_fit(&mut self, now: Instant) {
        self.expire(now);
        self.0
            .iter_mut()
            .for_each(|each| each.ports.shrink_to_fit());
    }

    fn expire(&mut self, now: Instant) {
        self.0.iter_mut().for_each(|each| each.expire(now));
        self.0.retain(|each| !each.ports.is_empty());
    }

    fn find(&self, side: Side, peer: Endpoint) -> Option<usize> {
        self.0.iter().position(|each| each.place == (side, peer))
    }

    fn make_room(&mut self, now: Instant) {
        self.expire(now);
        let fewest = (0..self.0.len()).min_by_key(|&index| self.0[index].ports.len());
        if let Some(index) = fewest.filter(|_| self.0.len() >= MAX_DESTINATIONS) {
            self.0.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(port: u16) -> Endpoint {
        Endpoint::new("192.0.2.1".parse().unwrap(), Port(port))
    }

    #[test]
    fn a_busy_destination_gets_its_oldest_port_whatever_else_goes_on() {
        let (mut waits, now) = (TimeWaits::default(), Instant::now());
        waits.add(Side::Host, server(80), Port(1), now);
        for port in 2..=MAX_PORTS as u16 {
            assert_eq!(waits.take(Side::Host, server(80), now), None);
            waits.add(Side::Host, server(80), Port(port), now);
            waits.add(Side::Host, server(1000 + port), Port(port), now);
        }
        assert_eq!(waits.0.len(), MAX_DESTINATIONS);
        assert_eq!(waits.take(Side::Guest, server(80), now), None);
        assert_eq!(waits.take(Side::Host, server(80), now), Some(Port(1)));
        waits.add(Side::Host, server(80), Port(1), now);
        assert_eq!(waits.take(Side::Host, server(80), now + LIFETIME), None);
    }

    #[test]
    fn shrinking_keeps_only_the_ports_that_still_wait() {
        let (mut waits, now) = (TimeWaits::default(), Instant::now());
        for port in 1..1000 {
            waits.add(Side::Host, server(80 + port % 2), Port(port), now);
        }
        waits.add(Side::Host, server(80), Port(1000), now + LIFETIME / 2);
        waits.shrink_to_fit(now + LIFETIME);
        assert_eq!(waits.0.len(), 1);
        assert_eq!(waits.0[0].ports, [(Port(1000), 30)]);
        assert!(waits.0[0].ports.capacity() < 10);
    }
}
