//! Putting an engine together.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Instant;

use passt_inany::Endpoint;
use passt_linux::random_bytes;
use passt_tap::Link;
use siphasher::sip128::SipHasher13;

use super::{Config, Engine, Hook, Host, HostOptions};
use crate::forward::{Binder, Forwards};
use crate::io::{Env, GuestSockets, Network, connect_unix};
use crate::link::GuestLink;
use crate::policy::{Gatekeeper, Reports, UnixConnector};
use crate::tcp::Streams;
use crate::udp::Datagrams;
use crate::worker::{Driver, Primary, Worker};

/// Describes an [`Engine`]. Unless it is given a link, frames are passed by
/// [`Engine::receive`] and [`Engine::transmit`].
#[must_use]
pub struct Builder {
    config: Config,
    link: Option<Box<dyn Link>>,
    has_link: bool,
    guest_sockets: Option<Box<dyn GuestSockets>>,
    hook: Option<Box<dyn Hook>>,
    host: Option<Host>,
    binder: Option<Binder>,
    unix_connector: UnixConnector,
    reports: Reports,
    world: Option<World>,
}

/// All that an engine takes from outside but frames.
struct World {
    network: Box<dyn Network>,
    secret: [u8; 16],
    now: Instant,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            link: None,
            has_link: true,
            guest_sockets: None,
            hook: None,
            host: None,
            binder: None,
            unix_connector: Box::new(connect_unix),
            reports: Reports::Nothing,
            world: None,
        }
    }

    /// Completes `config` from the calling thread's network namespace, as [`Host::open`] does,
    /// for an engine that follows that host.
    ///
    /// ```
    /// use passt_engine::{Builder, Config, HostOptions};
    ///
    /// let mut config = Config::default();
    /// config.policy.isolate();
    /// let engine = Builder::from_host(config, HostOptions::default())?.build()?;
    /// assert!(engine.config().guest.families.v4.is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_host(mut config: Config, options: HostOptions) -> Result<Self, crate::HostError> {
        let host = Host::open(options, &mut config)?;
        Ok(Self::new(config).host(host))
    }

    /// The engine's turns and polls keep its view of `host`, and its resolvers, up to date.
    pub fn host(mut self, host: Host) -> Self {
        self.host = Some(host);
        self
    }

    /// Has `bind` try the host's forwarded ports that we are not allowed to bind ourselves. It
    /// gets the socket, the address, and the interface of an IPv6 link-local one.
    pub fn privileged_bind(
        mut self,
        bind: impl FnMut(BorrowedFd<'_>, Endpoint, u32) -> io::Result<()> + Send + 'static,
    ) -> Self {
        self.binder = Some(Box::new(bind));
        self
    }

    /// Has `connect` make the stream sockets for rules that end in `to unix:PATH`, as a process
    /// without a file system needs. It must not block. Otherwise the engine connects to the path itself.
    pub fn unix_connector(
        mut self,
        connect: impl FnMut(&Path) -> io::Result<OwnedFd> + Send + 'static,
    ) -> Self {
        self.unix_connector = Box::new(connect);
        self
    }

    /// The engine's turns move the frames, through `link`.
    pub fn link(mut self, link: Box<dyn Link>) -> Self {
        self.link = Some(link);
        self.has_link = true;
        self
    }

    /// There are no frames at all: only what bypasses the link flows.
    pub fn without_link(mut self) -> Self {
        self.link = None;
        self.has_link = false;
        self
    }

    /// Lets loopback traffic bypass the link.
    pub fn guest_sockets(mut self, sockets: Box<dyn GuestSockets>) -> Self {
        self.guest_sockets = Some(sockets);
        self
    }

    /// Asks `hook` about every new flow.
    pub fn hook(mut self, hook: impl Hook + 'static) -> Self {
        self.hook = Some(Box::new(hook));
        self
    }

    /// Reports flows that open, close or are denied, as [`Event`](crate::Event)s.
    pub fn flow_events(mut self) -> Self {
        self.reports = Reports::Flows;
        self
    }

    /// Reports only [`Event::Denied`](crate::Event::Denied) and [`Event::Audited`](crate::Event::Audited),
    /// which costs an allowed flow nothing. [`flow_events`](Self::flow_events) includes them.
    pub fn denial_events(mut self) -> Self {
        self.reports = self.reports.max(Reports::Denials);
        self
    }

    /// Replaces the kernel's sockets, randomness and clock, which then starts at `now`.
    ///
    /// Drive the engine by [`Engine::on_ready`], [`Engine::receive`] and [`Engine::transmit`],
    /// not by turns. A real guest must not be able to guess `secret`.
    pub fn network(mut self, network: Box<dyn Network>, secret: [u8; 16], now: Instant) -> Self {
        self.world = Some(World {
            network,
            secret,
            now,
        });
        self
    }

    /// Makes the engine. It forwards no port yet.
    pub fn build(mut self) -> io::Result<Engine> {
        let queues = self
            .link
            .as_mut()
            .map_or(Vec::new(), |link| link.take_queues());
        let driver = Driver::new(self.link)?;
        let World {
            network,
            secret,
            now,
        } = match self.world {
            Some(world) => world,
            None => World {
                network: driver.network(self.guest_sockets),
                secret: random_bytes()?,
                now: Instant::now(),
            },
        };
        let derive = |purpose: &str| SipHasher13::new_with_key(&secret).hash(purpose.as_bytes());
        let config = self.config.completed();
        // The first thread has half of the pool, if there are others to share the rest.
        let max_held = config.max_held / if queues.is_empty() { 1 } else { 2 };
        let share = max_held / queues.len().max(1);
        let per_thread = |network, max_held| {
            let secrets = ["table", "sequence"].map(|purpose| derive(purpose).as_bytes());
            (
                Streams::new(config.max_flows, max_held, secrets, now),
                Env::new(&config, network, derive("serial").h1 as u32, now),
            )
        };
        let primary = Primary::new(
            Gatekeeper::new(
                config.clone(),
                network.reaches_guest(),
                self.hook,
                self.unix_connector,
                self.reports,
                derive("names").as_u128(),
            ),
            GuestLink::new(&config, self.has_link, derive("timers").h1),
            Datagrams::new(&config, derive("table").as_bytes()),
            Forwards::new(self.binder),
        );
        let (streams, env) = per_thread(network, max_held);
        let mut worker = Worker::new(primary, streams, env);
        let drivers = queues
            .into_iter()
            .map(|queue| Driver::new(Some(queue)))
            .collect::<io::Result<_>>()?;
        let queue_workers =
            worker.add_threads(&driver, drivers, |network| per_thread(network, share))?;
        let mut engine = Engine {
            worker,
            driver,
            host: None,
            queue_workers,
        };
        if let Some(host) = self.host {
            engine.start_following(host)?;
        }
        Ok(engine)
    }
}
