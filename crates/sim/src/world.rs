//! The engine, what surrounds it, and the clock.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use passt_engine::autoconf::Network;
use passt_engine::{Builder, Config, Engine, Event, Socket};
use passt_inany::{Endpoint, Family, Prefix};
use passt_linux::Inbox;
use passt_rules::{HostView, Protocol};
use passt_wire::{Batch, Offload};

use crate::cable::GUEST_MAC;
use crate::guest::{Guest, GuestStream, GuestUdp, SharedGuest};
use crate::program::{KernelStream, KernelUdp};
use crate::{DNS_FORWARD, GATEWAY, HOST, Kernel, Machine, Place, Settings, Stream, Udp};

/// The most that a step takes while something is going on.
const MAX_STEP: Duration = Duration::from_micros(500);
/// With nothing going on, an engine whose deadline stays due for this many steps is spinning.
const MAX_IDLE_TURNS: u32 = 100;

/// Calls `run` with each seed of `SIMULATION_SEEDS=FIRST..END`, or of `0..default`.
///
/// # Panics
///
/// If a run does. The message says how to replay it.
pub fn for_each_seed(default: u64, run: fn(u64)) {
    let seeds = std::env::var("SIMULATION_SEEDS").unwrap_or(format!("0..{default}"));
    let (first, end) = seeds.split_once("..").expect("SIMULATION_SEEDS=FIRST..END");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let failures = seeds.filter(|&seed| std::panic::catch_unwind(|| run(seed)).is_err());
    let replays: Vec<_> = failures
        .map(|seed| format!("SIMULATION_SEEDS={seed}..{}", seed + 1))
        .take(5)
        .collect();
    assert!(replays.is_empty(), "to replay these runs: {replays:#?}");
}

/// One run.
pub struct World {
    /// For the run's own choices.
    pub rng: Rng,
    /// The kernel of the host and of all peers.
    pub kernel: Kernel,
    /// Absent once it has been killed.
    engine: Option<Engine>,
    guest: SharedGuest,
    inbox: Rc<RefCell<Inbox>>,
    start: Instant,
    elapsed: Duration,
    /// The most frames that the guest takes in a step.
    link_room: usize,
    /// The earliest time that a program waits for.
    wake_at: Option<Duration>,
    /// Flows that were reported as opened, and not yet as closed.
    open_flows: usize,
    /// The latest events that are not about those.
    events: VecDeque<Event>,
    idle_turns: u32,
}

impl World {
    /// A world with a dual-stack host. `adjust` has the last word on the engine and the kernel.
    pub fn new(seed: u64, adjust: impl FnOnce(&mut Rng, &mut Config, &mut Settings)) -> Self {
        Self::with_builder(seed, adjust, |builder| builder)
    }

    /// The same, where `build` may also give the engine a hook.
    pub fn with_builder(
        seed: u64,
        adjust: impl FnOnce(&mut Rng, &mut Config, &mut Settings),
        build: impl FnOnce(Builder) -> Builder,
    ) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (kernel, start) = (Kernel::new(rng.fork()), Instant::now());
        let mtu = [1280, 1500, 65520][rng.usize(..3)];
        let mut config = config(mtu);
        kernel.configure(|settings| adjust(&mut rng, &mut config, settings));
        let builder = Engine::builder(config).network(
            Box::new(kernel.clone()),
            rng.u128(..).to_le_bytes(),
            start,
        );
        let mut engine = build(builder).flow_events().build().expect("no epoll");
        engine.set_host(Self::host_view());
        Self {
            guest: Rc::new(Guest::new(mtu, [3000, 65_000][rng.usize(..2)]).into()),
            link_room: [3, 50, 10_000][rng.usize(..3)],
            rng,
            kernel,
            engine: Some(engine),
            inbox: Rc::default(),
            start,
            elapsed: Duration::ZERO,
            wake_at: None,
            open_flows: 0,
            events: VecDeque::new(),
            idle_turns: 0,
        }
    }

    /// The host, without resolvers.
    pub fn host_view() -> HostView {
        let mut view = HostView::default();
        for family in Family::ALL {
            view.addresses.push(subnet(family));
            view.on_link.push(subnet(family));
            view.primary[family] = Some(HOST[family]);
        }
        view
    }

    /// The engine. Its clock is brought up to date, as by the turn in which a caller acts.
    pub fn engine(&mut self) -> &mut Engine {
        let engine = self.engine.as_mut().expect("the engine was killed");
        engine.receive(&Batch::new(), self.start + self.elapsed);
        engine
    }

    /// Ends the engine as `SIGKILL` would: its sockets are closed, and it says nothing.
    pub fn kill_engine(&mut self) {
        self.engine = None;
    }

    /// Takes the latest events, but for those of flows that open or close.
    pub fn events(&mut self) -> Vec<Event> {
        if let Some(engine) = &mut self.engine {
            take_events(engine, &mut self.open_flows, &mut self.events);
        }
        self.events.drain(..).collect()
    }

    /// One of `options`.
    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    /// The time since the start.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// Whether it is `time` yet. If not, the next step comes by then.
    pub fn has_come(&mut self, time: Duration) -> bool {
        if time > self.elapsed {
            self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
        }
        time <= self.elapsed
    }

    /// Says that a program has more to do at once.
    pub fn stay_busy(&mut self) {
        self.wake_at = Some(self.elapsed);
    }

    fn bound_socket(
        &self,
        machine: Machine,
        protocol: Protocol,
        at: Endpoint,
    ) -> Option<Box<dyn Socket>> {
        let socket = self.kernel.peer_socket(machine, at.addr.family(), protocol);
        socket.bind(at, 0).ok().map(|()| socket)
    }

    /// A UDP socket, unless the port is taken. One on the unspecified IPv6 address is dual-stack.
    pub fn udp(&self, place: Place, at: Endpoint) -> Option<Box<dyn Udp>> {
        Some(match place {
            Place::Guest => Box::new(GuestUdp::bind(&self.guest, at)),
            Place::On(machine) => Box::new(KernelUdp {
                socket: self.bound_socket(machine, Protocol::Udp, at)?,
                inbox: self.inbox.clone(),
                waiting: Vec::new(),
            }),
        })
    }

    /// A server for one connection, unless the port is taken.
    pub fn listen(&self, place: Place, at: Endpoint) -> Option<Box<dyn Stream>> {
        let Place::On(machine) = place else {
            return Some(Box::new(GuestStream::listen(&self.guest, at)));
        };
        let socket = self.bound_socket(machine, Protocol::Tcp, at)?;
        socket.listen().ok()?;
        Some(Box::new(KernelStream::Listening(socket)))
    }

    /// A client that has started to connect.
    pub fn connect(&self, place: Place, to: Endpoint) -> Box<dyn Stream> {
        let Place::On(machine) = place else {
            return Box::new(GuestStream::connect(&self.guest, to));
        };
        let socket = self
            .kernel
            .peer_socket(machine, to.addr.family(), Protocol::Tcp);
        Box::new(
            socket
                .connect(to, 0)
                .map_or(KernelStream::Failed, |()| KernelStream::Open(socket)),
        )
    }

    /// Calls `programs` between steps until it returns true. Returns whether it did within `limit`.
    pub fn runs_until(
        &mut self,
        limit: Duration,
        mut programs: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = self.elapsed + limit;
        while !programs(self) {
            if self.has_come(end) {
                return false;
            }
            self.step();
        }
        true
    }

    /// Like [`World::runs_until`], but panics at the limit.
    #[track_caller]
    pub fn run_until(
        &mut self,
        what: &str,
        limit: Duration,
        programs: impl FnMut(&mut Self) -> bool,
    ) {
        if !self.runs_until(limit, programs) {
            let flows = self
                .engine
                .as_ref()
                .map(|engine| engine.flows(None).collect::<Vec<_>>());
            panic!("not within {limit:?}: {what}; the flows: {flows:?}");
        }
    }

    /// Lets `time` pass, in which no program acts.
    pub fn wait(&mut self, time: Duration) {
        self.runs_until(time, |_| false);
    }

    fn step(&mut self) {
        let activity = self.kernel.activity();
        let has_frames = self.guest.borrow_mut().poll(self.elapsed);
        self.kernel.step(self.elapsed);
        if self.run_engine() {
            // Its calls take effect in the kernel's next step.
            self.stay_busy();
        }
        let is_busy =
            has_frames || self.guest.borrow().cable.is_busy() || self.kernel.activity() != activity;

        let engine_due = self
            .engine
            .as_ref()
            .and_then(Engine::next_deadline)
            .map(|at| at - self.start);
        let is_spinning = !is_busy && engine_due.is_some_and(|due| due <= self.elapsed);
        self.idle_turns = if is_spinning { self.idle_turns + 1 } else { 0 };
        assert!(self.idle_turns < MAX_IDLE_TURNS, "the engine spins");

        let guest_due = self
            .guest
            .borrow_mut()
            .delay(self.elapsed)
            .map(|delay| self.elapsed + delay);
        let next = [
            engine_due,
            guest_due,
            self.kernel.next_deadline(),
            self.wake_at.take(),
        ]
        .into_iter()
        .flatten()
        .min();
        let soon = self.elapsed + MAX_STEP.mul_f32(self.rng.f32()) + Duration::from_micros(1);
        self.elapsed = next.filter(|_| !is_busy).unwrap_or(soon).max(soon);
    }

    /// Gives the engine a turn, but only if an event loop would. Returns whether it did.
    fn run_engine(&mut self) -> bool {
        let (cable, now) = (
            &mut self.guest.borrow_mut().cable,
            self.start + self.elapsed,
        );
        let frames = std::mem::take(&mut cable.from_guest);
        let has_new_room = std::mem::take(&mut cable.has_refused);
        let Some(engine) = &mut self.engine else {
            return false;
        };
        let events = self.kernel.events();
        let is_due = engine
            .next_deadline()
            .is_some_and(|deadline| deadline <= now);
        if events.is_empty() && frames.is_empty() && !has_new_room && !is_due {
            return false;
        }
        events
            .into_iter()
            .for_each(|(token, ready)| engine.on_ready(token, ready, now));
        for frames in frames.chunks(self.rng.usize(1..=Batch::MAX_FRAMES)) {
            let mut batch = Batch::new();
            frames
                .iter()
                .for_each(|frame| batch.push(Offload::default(), [frame[..].into()]).unwrap());
            engine.receive(&batch, now);
        }
        cable.room = self.rng.usize(..=self.link_room);
        engine.transmit(cable, now);
        take_events(engine, &mut self.open_flows, &mut self.events);
        true
    }

    /// Removes the forwards, waits for the flows to end, and asserts that nothing is left.
    #[track_caller]
    pub fn finish(mut self) {
        if self.engine.is_some() {
            self.engine().set_forwards(&[], &[]).unwrap();
            self.run_until("every flow ends", Duration::from_secs(600), |world| {
                world.engine().flows(None).next().is_none()
            });
            let engine = self.engine.as_mut().unwrap();
            take_events(engine, &mut self.open_flows, &mut self.events);
            assert_eq!(
                self.open_flows, 0,
                "flows were opened and never reported as closed"
            );
            assert_eq!(engine.memory_in_use(), 0, "bytes are still held");
        }
        assert_eq!(self.kernel.engine_sockets(), [], "sockets are still open");
    }
}

fn take_events(engine: &mut Engine, open_flows: &mut usize, others: &mut VecDeque<Event>) {
    const MAX_KEPT: usize = 1024;
    while let Some(event) = engine.next_event() {
        match event {
            Event::Opened(_) => *open_flows += 1,
            Event::Closed(..) => {
                *open_flows = open_flows.checked_sub(1).expect("closed, but never opened")
            }
            other => {
                others.drain(..usize::from(others.len() == MAX_KEPT));
                others.push_back(other);
            }
        }
    }
}

fn subnet(family: Family) -> Prefix {
    let len = if family == Family::V4 { 24 } else { 64 };
    Prefix::new(HOST[family], len).unwrap()
}

fn config(mtu: u16) -> Config {
    let mut config = Config::default();
    config.guest.mtu = Some(mtu);
    config.guest_mac = Some(GUEST_MAC);
    for family in Family::ALL {
        config.guest.families[family] = Some(Network::new(subnet(family), Some(GATEWAY[family])));
        let aliases = &mut config.translation.aliases[family];
        aliases.host_loopback = Some(GATEWAY[family]);
        aliases.dns_forward = Some(DNS_FORWARD[family]);
    }
    config
}
