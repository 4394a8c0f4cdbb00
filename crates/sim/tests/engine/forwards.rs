//! Forwarding rules change while traffic flows, wholly or not at all.

use passt_inany::{Addr, Family, Port};
use passt_rules::{Forward, Protocol};
use passt_sim::{Conversation, HOST, Machine, Place, World, for_each_seed};

use crate::paths::*;

const PORTS: std::ops::Range<u16> = 7000..7005;
/// Another process has this one.
const TAKEN: u16 = 7004;

/// At most one rule for each protocol and port.
fn random_rules(world: &mut World) -> Vec<Forward> {
    let mut rules = Vec::new();
    for (protocol, port) in PORTS.flat_map(|port| [(Protocol::Tcp, port), (Protocol::Udp, port)]) {
        if world.rng.u32(..if port == TAKEN { 8 } else { 2 }) == 0 {
            let mut rule = Forward::mapping(protocol, Port(port), Port(port));
            rule.listen = world.choose(&[
                None,
                None,
                Some(HOST.v4),
                Some(HOST.v6),
                Some(Addr::unspecified(Family::V4)),
            ]);
            rule.to = Port(port + world.choose(&[0, 100]));
            rules.push(rule);
        }
    }
    rules
}

fn assert_listens_for(world: &World, rules: &[Forward]) {
    let sockets = world.kernel.engine_sockets().into_iter();
    let bound = sockets.filter_map(|(protocol, local)| Some((protocol, local?.port)));
    let bound: Vec<_> = bound.collect();
    for rule in rules {
        assert!(
            bound.contains(&(rule.protocol, rule.first)),
            "nothing listens for {rule}"
        );
    }
}

/// The way to a port from outside, and whether `rules` forward it.
fn path_to(world: &mut World, protocol: Protocol, rules: &[Forward]) -> (Path, bool) {
    let (family, port) = (
        world.choose(&Family::ALL),
        world.rng.u16(PORTS.start..TAKEN),
    );
    let is_for_it = |rule: &&Forward| {
        (rule.protocol, rule.first.0) == (protocol, port)
            && rule.listen.is_none_or(|addr| addr.family() == family)
    };
    let rule = rules.iter().find(is_for_it);
    let path = Path {
        client: Place::On(Machine::Remote),
        asked: at(HOST[family], port),
        server: Place::Guest,
        bound: at(HOST[family], rule.map_or(port, |rule| rule.to.0)),
    };
    (path, rule.is_some())
}

#[test]
fn ports_follow_the_rules_and_connections_outlive_them() {
    for_each_seed(200, |seed| {
        let mut world = World::new(seed, |_, _, _| {});
        let (host, taken) = (
            Place::On(Machine::Host),
            at(Addr::unspecified(Family::V6), TAKEN),
        );
        let _rival = (world.listen(host, taken), world.udp(host, taken));
        let (mut rules, mut open) = (Vec::new(), Vec::<Conversation>::new());
        for round in 0..8 {
            let wanted = random_rules(&mut world);
            let is_possible = wanted.iter().all(|rule| rule.first.0 != TAKEN);
            assert_eq!(
                world.engine().set_forwards(&wanted, &[]).is_ok(),
                is_possible
            );
            if is_possible {
                rules = wanted;
            }
            assert_listens_for(&world, &rules);

            let (path, is_forwarded) = path_to(&mut world, Protocol::Udp, &rules);
            assert_eq!(
                path.answers(&mut world, 5000 + round),
                is_forwarded,
                "{path:?} under {rules:?}"
            );

            let (path, is_forwarded) = path_to(&mut world, Protocol::Tcp, &rules);
            let mut conversation = path.converse(&mut world);
            if is_forwarded {
                conversation.may_end = false;
                world.run_until("the guest accepts", SECOND, |_| conversation.is_accepted());
                open.push(conversation);
            } else {
                assert!(!conversation.finish(&mut world), "{path:?} under {rules:?}");
            }
            world.runs_until(SECOND / 100, |world| {
                open.iter_mut().any(|conversation| conversation.step(world))
            });

            // The guest's own flows may hold a port that the next rules want.
            let mut outward = Path::random(&mut world, false, round);
            outward.asked.port = Port(9000 + round);
            outward.bound.port = outward.asked.port;
            let port = world.rng.u16(PORTS.start..TAKEN);
            assert!(
                outward.client != Place::Guest || outward.answers(&mut world, port),
                "{outward:?} from {port} under {rules:?}"
            );
        }
        open.into_iter()
            .for_each(|conversation| assert!(conversation.finish(&mut world)));
        world.finish();
    });
}
