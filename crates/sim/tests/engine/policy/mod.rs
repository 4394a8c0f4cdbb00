//! The gatekeeper's decisions, under every size of buffer and every split of a stream.

mod ask;
mod audit;
mod detours;
mod explain;
mod hook;
mod limits;
mod names;
mod proxy;
mod rules;

use passt_engine::{Event, Reason, Request};
use passt_inany::{Addr, Endpoint, Family};
use passt_rules::{Policy, Resolver};
use passt_sim::{Conversation, DNS_FORWARD, Machine, Place, Read, Stream, World, far};

use crate::paths::*;

const REMOTE: Place = Place::On(Machine::Remote);

fn policy(lines: &str) -> Policy {
    let mut policy = Policy::default();
    policy.push_lines(lines.as_bytes()).unwrap();
    policy
}

/// The denials since events were last taken, each with the pattern that would allow it.
fn denials(world: &mut World) -> Vec<(Reason, Option<String>)> {
    let denied = world.events().into_iter().filter_map(|event| match event {
        Event::Denied(request) => Some(request),
        _ => None,
    });
    denied
        .map(|request| (request.reason.unwrap(), remedy(&request)))
        .collect()
}

fn remedy(request: &Request) -> Option<String> {
    request.remedy.as_ref().map(ToString::to_string)
}

/// Makes `message`, a query, the answer that gives `addr`.
fn answered(mut message: Vec<u8>, addr: Addr) -> Vec<u8> {
    (message[2], message[3], message[7]) = (0x81, 0x80, 1);
    message.extend(b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04");
    message.extend(addr.to_v4().unwrap().octets());
    message
}

/// A connection from the guest to `asked`, with a server at `served`.
fn converse(world: &mut World, asked: Endpoint, served: Endpoint) -> Conversation {
    let server = world.listen(REMOTE, served).unwrap();
    let client = world.connect(Place::Guest, asked);
    Conversation::new(world, client, server)
}

/// Looks `name` up at a resolver that gives every name the address `far(1).v4`.
/// Returns the guest's answer, and whether the query left the host.
fn look_up(world: &mut World, name: &str) -> (Option<Addr>, bool) {
    let mut view = World::host_view();
    view.resolvers = vec![Resolver::new(far(53).v4, 0)];
    world.engine().set_host(view);
    let mut resolver = world.udp(REMOTE, at(far(53).v4, 53)).unwrap();
    let mut client = world
        .udp(Place::Guest, at(Addr::unspecified(Family::V4), 5300))
        .unwrap();
    let mut query = b"id\x01\0\0\x01\0\0\0\0\0\0".to_vec();
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.as_bytes());
    }
    query.extend(b"\0\0\x01\0\x01");
    client.send(at(DNS_FORWARD.v4, 53), &query);
    let (mut answer, mut has_left) = (None, false);
    world.run_until("the lookup is answered", 5 * SECOND, |world| {
        if let Some((from, message)) = resolver.receive() {
            has_left = true;
            resolver.send(from, &answered(message, far(1).v4));
            world.stay_busy();
        }
        answer = client.receive().map(|(_, answer)| answer);
        answer.is_some()
    });
    let answer = answer.unwrap();
    assert_eq!(&answer[..2], b"id");
    let address = answer.last_chunk::<4>().filter(|_| answer[7] == 1);
    (address.map(|octets| Addr::from(*octets)), has_left)
}

/// Writes `data` in pieces of any size, and returns what `to` reads until it has `expected`
/// bytes or its stream is over.
fn carry(
    world: &mut World,
    from: &mut dyn Stream,
    to: &mut dyn Stream,
    mut data: &[u8],
    expected: usize,
) -> Vec<u8> {
    let mut arrived = Vec::new();
    let longest = world.choose(&[7, 300, 100_000]).max(data.len() / 50);
    world.run_until("the data arrives", Conversation::LONGEST, |world| {
        let written = from.write(&data[..data.len().min(world.rng.usize(1..=longest))]);
        data = &data[written..];
        match to.read(100_000) {
            Read::Data(piece) => arrived.extend(piece),
            Read::End | Read::Reset => return true,
            Read::Pending if written == 0 => return false,
            Read::Pending => {}
        }
        world.stay_busy();
        arrived.len() >= expected
    });
    arrived
}

/// A request for `host`, whose body looks like a request for another.
fn request(world: &mut World, host: &str) -> Vec<u8> {
    let body = "GET / HTTP/1.1\r\nHost: bad.test\r\n\r\n".repeat(world.choose(&[1, 30, 1500]));
    let (head, len) = (
        format!("PUT /file HTTP/1.1\r\nHost: {host}\r\n"),
        body.len(),
    );
    match world.rng.u8(..3) {
        0 => format!("{head}\r\n"),
        1 => format!("{head}Content-Length: {len}\r\n\r\n{body}"),
        _ => format!("{head}Transfer-Encoding: chunked\r\n\r\n{len:x}\r\n{body}\r\n{len:x}\r\n{body}\r\n0\r\n\r\n"),
    }
    .into_bytes()
}
