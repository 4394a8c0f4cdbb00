//! Recognising our own broadcast and multicast datagrams, which the host loops back to us.
//!
//! The source does not give them away: on a shared port, the host's responder and other
//! guests have the same address and port. So we remember what we sent, and drop one copy of each.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use passt_inany::{Endpoint, Port};

/// The most datagrams from one port whose copies are awaited.
const MAX_AWAITED: usize = 256;
/// How long a copy is awaited. There is none if no socket of ours listens for it.
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);

/// By the port that they were sent from.
#[derive(Debug, Default)]
pub(crate) struct Echoes(BTreeMap<Port, Awaited>);

#[derive(Debug, Default)]
struct Awaited {
    /// Each datagram's digest, and when it is given up.
    digests: VecDeque<(u64, Instant)>,
    /// Some did not fit, so until then all that the host sends from this port counts as ours.
    overflowed_until: Option<Instant>,
}

impl Awaited {
    fn expire(&mut self, now: Instant) {
        let expired = self.digests.partition_point(|(_, until)| *until <= now);
        self.digests.drain(..expired);
        self.overflowed_until.take_if(|until| *until <= now);
    }
}

fn digest(to: Endpoint, payload: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    (to, payload).hash(&mut hasher);
    hasher.finish()
}

impl Echoes {
    pub(crate) fn on_sent(&mut self, from: Port, to: Endpoint, payload: &[u8], now: Instant) {
        let awaited = self.0.entry(from).or_default();
        awaited.expire(now);
        if awaited.digests.len() < MAX_AWAITED {
            let entry = (digest(to, payload), now + ECHO_TIMEOUT);
            awaited.digests.push_back(entry);
        } else {
            awaited.overflowed_until = Some(now + ECHO_TIMEOUT);
        }
    }

    /// Whether a datagram that the host itself has sent from the port `from` is one of ours.
    pub(crate) fn take(&mut self, from: Port, to: Endpoint, payload: &[u8], now: Instant) -> bool {
        let Some(awaited) = self.0.get_mut(&from) else {
            return false;
        };
        awaited.expire(now);
        let wanted = digest(to, payload);
        let index = awaited.digests.iter().position(|(sent, _)| *sent == wanted);
        let found = index.and_then(|index| awaited.digests.remove(index));
        found.is_some() || awaited.overflowed_until.is_some()
    }

    /// The socket on `port` has closed.
    pub(crate) fn forget(&mut self, port: Port) {
        self.0.remove(&port);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MDNS: Port = Port(5353);

    fn group() -> Endpoint {
        Endpoint::new([224, 0, 0, 251].into(), MDNS)
    }

    #[test]
    fn one_copy_of_each_datagram_is_ours_and_only_for_a_while() {
        let (mut echoes, now) = (Echoes::default(), Instant::now());
        for payload in [b"first", b"first", b"later"] {
            echoes.on_sent(MDNS, group(), payload, now);
        }
        assert!(!echoes.take(MDNS, group(), b"other", now));
        assert!(!echoes.take(Port(5354), group(), b"first", now));
        let copies = [(); 3].map(|()| echoes.take(MDNS, group(), b"first", now));
        assert_eq!(copies, [true, true, false]);
        assert!(!echoes.take(MDNS, group(), b"later", now + ECHO_TIMEOUT));
    }

    #[test]
    fn past_the_limit_nothing_loops() {
        let (mut echoes, now) = (Echoes::default(), Instant::now());
        let payloads = || (0..2 * MAX_AWAITED).map(usize::to_be_bytes);
        payloads().for_each(|payload| echoes.on_sent(MDNS, group(), &payload, now));
        assert!(payloads().all(|payload| echoes.take(MDNS, group(), &payload, now)));
        assert!(!echoes.take(MDNS, group(), b"other", now + ECHO_TIMEOUT));
    }
}
