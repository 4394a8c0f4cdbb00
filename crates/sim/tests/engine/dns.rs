//! The guest gets the answer that the host's own resolver library would get.

use std::time::Duration;

use passt_inany::{Addr, Endpoint, Family};
use passt_rules::Resolver;
use passt_sim::{Conversation, DNS_FORWARD, Machine, Place, Udp, World, far, for_each_seed};

use crate::paths::*;

const QUERY: &[u8] = b"\0\0\x01\0\0\x01\0\0\0\0\0\0\x04name\x04test\0\0\x01\0\x01";
const NO_ERROR: u8 = 0;
const SERVFAIL: u8 = 2;
const NXDOMAIN: u8 = 3;
const REFUSED: u8 = 5;
/// How long the engine waits for a silent resolver before it asks the next.
const FAILOVER_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Behaviour {
    /// With this code, after this time.
    Replies(u8, Duration),
    Silent,
    /// Nothing listens.
    Closed,
    Unroutable,
}

struct Server {
    behaviour: Behaviour,
    place: Place,
    at: Endpoint,
    socket: Option<Box<dyn Udp>>,
    /// Replies, with when and where they are to go.
    due: Vec<(Duration, Endpoint, Vec<u8>)>,
}

impl Server {
    fn new(world: &mut World, number: u8, behaviour: Behaviour) -> Self {
        let (place, addr) = match world.rng.u32(..3) {
            0 => (Machine::Host, Addr::from([127, 0, 0, 50 + number])),
            _ => (Machine::Remote, far(number)[world.choose(&Family::ALL)]),
        };
        world.kernel.configure(|kernel| match behaviour {
            Behaviour::Silent => _ = kernel.black_holes.insert(addr),
            Behaviour::Unroutable => _ = kernel.unroutable.insert(addr),
            _ => {}
        });
        let (place, at) = (Place::On(place), at(addr, 53));
        let socket = world
            .udp(place, at)
            .filter(|_| behaviour != Behaviour::Closed);
        Self {
            behaviour,
            place,
            at,
            socket,
            due: Vec::new(),
        }
    }

    fn serve(&mut self, world: &mut World) {
        let (Some(socket), Behaviour::Replies(code, delay)) = (&mut self.socket, self.behaviour)
        else {
            return;
        };
        while let Some((client, mut message)) = socket.receive() {
            message[2..4].copy_from_slice(&[0x81, 0x80 | code]);
            if code == NO_ERROR {
                message[7] = 1;
                message.extend(b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xcb\0\x71\x04");
            }
            self.due.push((world.elapsed() + delay, client, message));
        }
        for (_, client, reply) in self.due.extract_if(.., |(time, ..)| world.has_come(*time)) {
            socket.send(client, &reply);
        }
    }
}

fn start(seed: u64, behaviours: &[Behaviour]) -> (World, Vec<Server>) {
    let mut world = World::new(seed, |_, _, _| {});
    let servers: Vec<_> = (1..=world.rng.u8(1..=3))
        .map(|number| {
            let behaviour = world.choose(behaviours);
            Server::new(&mut world, number, behaviour)
        })
        .collect();
    let mut view = World::host_view();
    view.resolvers = servers
        .iter()
        .map(|server| Resolver::new(server.at.addr, 0))
        .collect();
    world.engine().set_host(view);
    (world, servers)
}

/// The code of each reply that one query gets within six seconds, and how long that took.
fn look_up(world: &mut World, servers: &mut [Server], port: u16) -> Vec<(u8, Duration)> {
    let forwarder = at(DNS_FORWARD[world.choose(&Family::ALL)], 53);
    let mut client = world
        .udp(Place::Guest, at(Addr::unspecified(Family::V4), port))
        .unwrap();
    client.send(forwarder, &[&port.to_be_bytes(), &QUERY[2..]].concat());
    let (asked, mut replies) = (world.elapsed(), Vec::new());
    world.runs_until(6 * SECOND, |world| {
        servers.iter_mut().for_each(|server| server.serve(world));
        while let Some((from, reply)) = client.receive() {
            assert_eq!((from, &reply[..2]), (forwarder, &port.to_be_bytes()[..]));
            replies.push((reply[3] & 0xf, world.elapsed() - asked));
        }
        false
    });
    replies
}

#[test]
fn a_query_gets_the_best_reply_once() {
    use Behaviour::*;
    for_each_seed(300, |seed| {
        let (quick, slow) = (SECOND / 100, 2 * SECOND);
        let replies = [
            (NO_ERROR, quick),
            (NO_ERROR, slow),
            (NXDOMAIN, quick),
            (SERVFAIL, quick),
            (REFUSED, quick),
        ];
        let behaviours = [
            &replies.map(|(code, delay)| Replies(code, delay))[..],
            &[Silent, Closed, Unroutable],
        ]
        .concat();
        let (mut world, mut servers) = start(seed, &behaviours);
        let behaviours: Vec<_> = servers.iter().map(|server| server.behaviour).collect();
        let code_of = |behaviour: &Behaviour| match behaviour {
            Replies(code, _) => Some(*code),
            _ => None,
        };
        let codes: Vec<_> = behaviours.iter().filter_map(code_of).collect();
        let decisive = codes
            .iter()
            .find(|code| [NO_ERROR, NXDOMAIN].contains(code));
        for port in 5000..5005 {
            let replies = look_up(&mut world, &mut servers, port);
            match (&replies[..], decisive) {
                ([(code, _)], Some(decisive)) => assert_eq!(code, decisive, "{behaviours:?}"),
                ([(code, _)], None) => assert!(codes.contains(code), "{behaviours:?}"),
                _ => assert!(
                    replies.is_empty() && codes.is_empty(),
                    "{replies:?} from {behaviours:?}"
                ),
            }
            if let Some(place) = behaviours
                .iter()
                .position(|behaviour| *behaviour == Replies(NO_ERROR, quick))
                && decisive == Some(&NO_ERROR)
                && !behaviours[..place].contains(&Replies(NXDOMAIN, quick))
            {
                assert!(
                    replies[0].1 < FAILOVER_DELAY * place as u32 + SECOND / 10,
                    "{replies:?} from {behaviours:?}"
                );
            }
            let flows = world.engine().flows(None).count();
            assert!(
                codes.is_empty() || flows == 0,
                "an answered lookup holds a flow: {behaviours:?}"
            );
        }
        world.finish();
    });
}

#[test]
fn a_connection_reaches_the_first_resolver_that_accepts() {
    use Behaviour::*;
    const WORKS: Behaviour = Replies(NO_ERROR, Duration::ZERO);
    for_each_seed(200, |seed| {
        let (mut world, servers) = start(seed, &[WORKS, WORKS, Silent, Closed, Unroutable]);
        let behaviours: Vec<_> = servers.iter().map(|server| server.behaviour).collect();
        let Some(first) = servers.iter().position(|server| server.behaviour == WORKS) else {
            let client = world.connect(Place::Guest, at(DNS_FORWARD.v4, 53));
            let nobody = world
                .listen(Place::On(Machine::Remote), at(far(9).v4, 53))
                .unwrap();
            assert!(
                !Conversation::new(&mut world, client, nobody).finish(&mut world),
                "{behaviours:?}"
            );
            return world.finish();
        };
        let silent = behaviours[..first]
            .iter()
            .filter(|behaviour| **behaviour == Silent)
            .count();
        for _ in 0..5 {
            let server = world
                .listen(servers[first].place, servers[first].at)
                .unwrap();
            let family = world.choose(&Family::ALL);
            let client = world.connect(Place::Guest, at(DNS_FORWARD[family], 53));
            let mut conversation = Conversation::new(&mut world, client, server);
            let limit = FAILOVER_DELAY * silent as u32 + SECOND / 10;
            world.run_until(
                &format!("a resolver of {behaviours:?} accepts"),
                limit,
                |_| conversation.is_accepted(),
            );
            assert!(conversation.finish(&mut world), "{behaviours:?}");
        }
        world.finish();
    });
}
