//! What a thread has of the world: sockets, the clock, counters, and the queues of what is to happen next.
//!
//! All of it can be simulated, since sockets come from a [`Network`] and the time is only ever set.

mod adopted;
mod budget;
mod counters;
mod events;
mod kernel;
mod key;
mod limits;
mod network;
mod outbox;
pub(crate) mod pacing;
mod schedule;
mod side;
mod token;

use std::time::Instant;
use std::{fmt, io};

use passt_inany::Family;
use passt_linux::Interest;
use passt_rules::Protocol;
use passt_wire::{Addressing, Mac};

pub(crate) use self::adopted::connect_unix;
pub(crate) use self::budget::{Budget, Charge, HeldDatagram};
pub use self::counters::Counter;
use self::counters::Counters;
use self::events::Events;
pub(crate) use self::kernel::Kernel;
pub(crate) use self::key::{EntryId, Key, LinkKey, ListenerId, SocketId, SocketKey};
pub(crate) use self::limits::{Limits, Quota};
pub use self::network::{GuestSockets, Network, Socket};
pub(crate) use self::network::{set_traffic_class, was_accepted, zero_if_would_block};
pub(crate) use self::outbox::{FullLink, NoLink, Outbox, Spill};
use self::pacing::{Interactive, Traffic};
pub(crate) use self::schedule::{Cause, Next, Schedule, Task};
pub(crate) use self::side::PerSide;
pub use self::side::Side;
pub use self::token::Token;
pub(crate) use self::token::{Class, Owner, Source};
use crate::api::Config;

/// The descriptors that flows leave free, so that a VMM or a control client can always connect.
pub(crate) const RESERVED_BY_FLOWS: u64 = 16;
/// The descriptors that listeners leave free.
pub(crate) const RESERVED_BY_LISTENERS: u64 = 64;
/// Idle datagram flows give way when descriptors come this near to what flows may have.
const SHORTAGE_MARGIN: u64 = 32;

/// How descriptors and ports stood when the last socket was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    None,
    Near,
    /// A flow has been refused.
    Reached,
}

/// One thread's environment.
pub(crate) struct Env {
    /// The time at which this round's events were read.
    now: Instant,
    network: Box<dyn Network>,
    /// The source of the guest's latest frame; broadcast until there is one.
    guest_mac: Mac,
    outbox: Outbox,
    schedule: Schedule,
    interactive: Interactive,
    datagram_bytes: u64,
    budget: Budget,
    limits: Limits,
    counters: Counters,
    events: Events,
    shortage: Shortage,
    /// The limit on descriptors when it last seemed near.
    descriptor_limit: u64,
    serial: u32,
}

impl Env {
    pub(crate) fn new(
        config: &Config,
        network: Box<dyn Network>,
        serial: u32,
        now: Instant,
    ) -> Self {
        Self {
            now,
            network,
            guest_mac: config.guest_mac.unwrap_or(Mac::BROADCAST),
            outbox: Outbox::default(),
            schedule: Schedule::default(),
            interactive: Interactive::default(),
            datagram_bytes: 0,
            budget: Budget::new(config.max_held / 8),
            limits: Limits::new(config.max_rate, now),
            counters: Counters::new(),
            events: Events::default(),
            shortage: Shortage::None,
            descriptor_limit: 0,
            serial,
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    /// The clock never goes back.
    #[inline]
    pub(crate) fn advance_to(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// The first of `count` numbers that come round again only after 2³².
    pub(crate) fn take_serials(&mut self, count: u32) -> u32 {
        let next = self.serial.wrapping_add(count);
        std::mem::replace(&mut self.serial, next)
    }

    /// A key for a flow that no frame and no datagram leads to.
    pub(crate) fn unique_key(&mut self) -> Key {
        Key::Serial(self.take_serials(1))
    }

    #[inline]
    pub(crate) fn guest_mac(&self) -> Mac {
        self.guest_mac
    }

    pub(crate) fn set_guest_mac(&mut self, mac: Mac) {
        self.guest_mac = mac;
    }

    /// The addresses on frames for the flow of `key`, whose peer has `peer_mac`.
    #[inline]
    pub(crate) fn addressing(&self, key: &LinkKey, peer_mac: Mac) -> Addressing {
        Addressing::new((peer_mac, key.peer), (self.guest_mac, key.guest))
    }

    #[inline]
    pub(crate) fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    #[inline]
    pub(crate) fn schedule(&mut self) -> &mut Schedule {
        &mut self.schedule
    }

    /// Whether a task or a frame waits for room on the link.
    #[inline]
    pub(crate) fn waits_for_link(&self) -> bool {
        !self.outbox.is_empty() || self.schedule.blocked() > 0
    }

    /// Whether a task waits for nothing but its turn.
    #[inline]
    pub(crate) fn has_runnable_task(&self) -> bool {
        self.schedule.has_work()
    }

    #[inline]
    pub(crate) fn interactive(&mut self) -> &mut Interactive {
        &mut self.interactive
    }

    /// The memory for datagrams and stream bytes that wait for a decision or for room.
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    #[inline]
    pub(crate) fn limits(&mut self) -> &mut Limits {
        &mut self.limits
    }

    /// When connections that the rate limit holds back may go on.
    #[inline]
    pub(crate) fn limits_due(&self) -> Option<Instant> {
        self.limits.next_tick()
    }

    pub(crate) fn events(&mut self) -> &mut Events {
        &mut self.events
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.outbox.shrink_to_fit();
        self.events.shrink_to_fit();
        self.schedule.shrink_to_fit();
    }
}

/// Sockets.
impl Env {
    #[inline]
    pub(crate) fn network(&mut self) -> &mut dyn Network {
        &mut *self.network
    }

    /// A socket for a flow, unless it would take one of the reserved descriptors.
    pub(crate) fn socket(
        &mut self,
        side: Side,
        family: Family,
        protocol: Protocol,
    ) -> io::Result<Box<dyn Socket>> {
        let socket = self.network.socket(side, family, protocol)?;
        self.check_headroom(&*socket, RESERVED_BY_FLOWS)?;
        Ok(socket)
    }

    pub(crate) fn watch(
        &mut self,
        socket: &dyn Socket,
        owner: Owner,
        interest: Interest,
    ) -> io::Result<()> {
        self.network.watch(socket, Token(owner), interest)
    }

    pub(crate) fn rewatch(&mut self, socket: &dyn Socket, owner: Owner, interest: Interest) {
        self.network.rewatch(socket, Token(owner), interest);
    }

    /// Fails with `EMFILE` if `new` is one of the last `reserved` descriptors.
    pub(crate) fn check_headroom(&mut self, new: &dyn Socket, reserved: u64) -> io::Result<()> {
        let needed = new.number() as u64 + reserved;
        if needed + SHORTAGE_MARGIN >= self.descriptor_limit {
            self.descriptor_limit = self.network.descriptor_limit();
        }
        if self.shortage != Shortage::Reached {
            self.shortage = match needed + SHORTAGE_MARGIN >= self.descriptor_limit {
                true => Shortage::Near,
                false => Shortage::None,
            };
        }
        match needed < self.descriptor_limit {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }

    /// The limit on descriptors, as [`Self::check_headroom`] last read it.
    pub(crate) fn descriptor_limit(&self) -> u64 {
        self.descriptor_limit
    }

    #[inline]
    pub(crate) fn shortage(&self) -> Shortage {
        self.shortage
    }

    /// Room has been made.
    #[inline]
    pub(crate) fn clear_shortage(&mut self) {
        self.shortage = Shortage::None;
    }
}

/// Counters.
impl Env {
    #[inline]
    pub(crate) fn count(&mut self, counter: Counter, count: u64) {
        self.counters.add(counter, count);
    }

    /// Counts payload that came from `side`.
    #[inline]
    pub(crate) fn count_traffic(&mut self, side: Side, bytes: u64) {
        self.counters.add_traffic(side, bytes);
    }

    /// As [`Self::count_traffic`], for the payload of datagrams.
    #[inline]
    pub(crate) fn count_datagrams(&mut self, side: Side, bytes: u64) {
        self.count_traffic(side, bytes);
        self.datagram_bytes += bytes;
    }

    /// Counts one event, and logs it at a bounded rate.
    pub(crate) fn note(&mut self, counter: Counter, message: fmt::Arguments<'_>) {
        self.counters.note(counter, self.now, message);
    }

    pub(crate) fn note_no_socket(&mut self, error: &io::Error) {
        if network::is_shortage(error) {
            self.shortage = Shortage::Reached;
        }
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
            _ => "",
        };
        self.note(
            Counter::NoSocket,
            format_args!("refused a flow: {error}{remedy}"),
        );
    }

    pub(crate) fn traffic(&self) -> Traffic {
        Traffic {
            from: self.counters.traffic(),
            in_datagrams: self.datagram_bytes,
        }
    }

    pub(crate) fn counter(&self, counter: Counter) -> u64 {
        match counter {
            Counter::LinkFull => self.outbox.dropped(),
            Counter::EventsDropped => self.events.dropped(),
            _ => self.counters.get(counter),
        }
    }
}
