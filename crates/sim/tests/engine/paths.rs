//! The ways from a client to a server, and traffic that proves one.

use std::time::Duration;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Forward, Protocol};
use passt_sim::Machine::{Host, Namespace, Remote};
use passt_sim::{Conversation, GATEWAY, HOST, Place, Udp, World, far};

pub(crate) const SECOND: Duration = Duration::from_secs(1);
/// The ports that [`forward_all`] forwards inward. The next as many go outward.
const FIRST_PORT: u16 = 7000;
pub(crate) const PORTS: u16 = 24;

pub(crate) fn at(addr: Addr, port: u16) -> Endpoint {
    Endpoint::new(addr, Port(port))
}

/// A client, what it asks for, and the server that this leads to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub(crate) client: Place,
    pub(crate) asked: Endpoint,
    pub(crate) server: Place,
    pub(crate) bound: Endpoint,
}

/// Forwards what [`Path::random`] needs.
pub(crate) fn forward_all(world: &mut World, splices: bool) {
    let rules = |first| {
        [Protocol::Tcp, Protocol::Udp]
            .map(|protocol| Forward::same_ports(protocol, Port(first)..=Port(first + PORTS - 1)))
    };
    let outbound = rules(FIRST_PORT + PORTS);
    let outbound = if splices { &outbound[..] } else { &[] };
    world
        .engine()
        .set_forwards(&rules(FIRST_PORT), outbound)
        .unwrap();
}

impl Path {
    /// Any way through the engine. Paths with different `index`es, below [`PORTS`], share no port.
    pub(crate) fn random(world: &mut World, splices: bool, index: u16) -> Self {
        let family = world.choose(&Family::ALL);
        let (loopback, host, far) = (Addr::loopback(family), HOST[family], far(1)[family]);
        let (inward, outward, plain) =
            (FIRST_PORT + index, FIRST_PORT + PORTS + index, 9000 + index);
        let [on_host, in_namespace, remote] = [Host, Namespace, Remote].map(Place::On);
        let (client, asked, server, bound, port) = match world.rng.u32(..5) {
            0 => (Place::Guest, GATEWAY[family], on_host, loopback, plain),
            1 => (remote, host, Place::Guest, host, inward),
            2 if splices => (on_host, loopback, in_namespace, host, inward),
            2 => (on_host, loopback, Place::Guest, host, inward),
            3 if splices => (in_namespace, loopback, on_host, loopback, outward),
            _ => (Place::Guest, far, remote, far, plain),
        };
        Self {
            client,
            asked: at(asked, port),
            server,
            bound: at(bound, port),
        }
    }

    pub(crate) fn converse(&self, world: &mut World) -> Conversation {
        let server = world.listen(self.server, self.bound).unwrap();
        let client = world.connect(self.client, self.asked);
        Conversation::new(world, client, server)
    }

    /// A client on `port`, and the server.
    pub(crate) fn udp(&self, world: &World, port: u16) -> [Box<dyn Udp>; 2] {
        let family = self.asked.addr.family();
        let source = match self.client {
            Place::On(Remote) => far(2)[family],
            _ => Addr::unspecified(family),
        };
        [(self.client, at(source, port)), (self.server, self.bound)]
            .map(|(place, at)| world.udp(place, at).unwrap())
    }

    /// Whether a datagram from the client's `port` arrives, and its answer too.
    pub(crate) fn answers(&self, world: &mut World, port: u16) -> bool {
        let [mut client, mut server] = self.udp(world, port);
        let Some(seen) = carries(world, &mut *client, self.asked, &mut *server) else {
            return false;
        };
        let answerer = carries(world, &mut *server, seen, &mut *client);
        answerer
            .inspect(|from| assert_eq!(*from, self.asked, "{self:?}"))
            .is_some()
    }
}

/// Sends a datagram. If it arrives within a second, returns who it seems to come from.
pub(crate) fn carries(
    world: &mut World,
    sender: &mut dyn Udp,
    to: Endpoint,
    receiver: &mut dyn Udp,
) -> Option<Endpoint> {
    let payload = world
        .rng
        .u64(..)
        .to_le_bytes()
        .repeat(world.rng.usize(1..100));
    sender.send(to, &payload);
    let mut arrived = None;
    world.runs_until(SECOND, |_| {
        arrived = receiver.receive();
        arrived.is_some()
    });
    let (from, copy) = arrived?;
    assert_eq!(copy, payload, "another datagram arrived");
    Some(from)
}
