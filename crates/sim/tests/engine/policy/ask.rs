//! `ask` rules: questions, answers, and names that are resolved only once they are allowed.

use passt_engine::{Answer, RequestId};
use passt_sim::{HOST, Udp, for_each_seed};

use super::*;

/// Returns the resolver, and the synthetic address of `good.test` with port 7000.
fn asking_world(seed: u64) -> (World, Box<dyn Udp>, Endpoint) {
    let mut world = World::new(seed, |_, config, _| config.policy = policy("ask any"));
    world.engine().set_asking(true);
    let (address, has_left) = look_up(&mut world, "good.test");
    assert!(!has_left);
    let resolver = world.udp(REMOTE, at(far(53).v4, 53)).unwrap();
    (world, resolver, at(address.unwrap(), 7000))
}

fn next_question(world: &mut World) -> RequestId {
    world.run_until("the user is asked", SECOND, |world| {
        world.engine().questions().next().is_some()
    });
    let request = world.engine().questions().next().unwrap().clone();
    assert_eq!(remedy(&request).unwrap(), "tcp:good.test:7000");
    request.id
}

/// Waits for the engine's own query, and gives it `addr`.
fn resolve(world: &mut World, resolver: &mut dyn Udp, addr: Addr) {
    world.run_until("the name is looked up", 5 * SECOND, |world| {
        let Some((from, query)) = resolver.receive() else {
            return false;
        };
        assert!(query.ends_with(b"\x04good\x04test\0\0\x01\0\x01"));
        resolver.send(from, &answered(query, addr));
        world.stay_busy();
        true
    });
}

#[test]
fn a_name_leaves_only_once_it_is_allowed_and_only_once_is_forgotten() {
    for_each_seed(45, |seed| {
        let answer = [Answer::Allow, Answer::Once, Answer::Deny][seed as usize % 3];
        let (mut world, mut resolver, asked) = asking_world(seed);
        for round in 0..2 {
            let conversation = converse(&mut world, asked, at(far(1).v4, 7000));
            if round == 0 || answer == Answer::Once {
                let question = next_question(&mut world);
                world.wait(5 * SECOND);
                assert_eq!(resolver.receive(), None);
                assert!(world.engine().answer(question, answer));
                assert!(!world.engine().answer(question, answer));
            }
            if answer != Answer::Deny {
                resolve(&mut world, &mut *resolver, far(1).v4);
            }
            assert_eq!(conversation.finish(&mut world), answer != Answer::Deny);
            assert_eq!(resolver.receive(), None);
        }
        let asked = world
            .events()
            .iter()
            .filter(|event| matches!(event, Event::Asked(_)))
            .count();
        assert_eq!(asked, if answer == Answer::Once { 2 } else { 1 });
        drop(resolver);
        assert_eq!(look_up(&mut world, "good.test").1, answer == Answer::Allow);
        world.finish();
    });
}

#[test]
fn an_allowed_name_opens_neither_the_host_nor_the_lan() {
    for_each_seed(10, |seed| {
        let (addr, reason) = [
            (HOST.v4, Reason::NameLedToHost),
            (Addr::from([10, 0, 0, 9]), Reason::NameLedIntoLan),
        ][seed as usize % 2];
        let (mut world, mut resolver, asked) = asking_world(seed);
        let mut client = world.connect(Place::Guest, asked);
        let question = next_question(&mut world);
        world.engine().answer(question, Answer::Allow);
        resolve(&mut world, &mut *resolver, addr);
        world.run_until("it is refused", SECOND, |_| client.read(1) == Read::Reset);
        assert_eq!(denials(&mut world)[0].0, reason);
        world.finish();
    });
}

#[test]
fn a_silent_resolver_costs_only_the_connection() {
    for_each_seed(5, |seed| {
        let (mut world, _resolver, asked) = asking_world(seed);
        let mut client = world.connect(Place::Guest, asked);
        let question = next_question(&mut world);
        world.engine().answer(question, Answer::Allow);
        world.run_until("it is refused", 13 * SECOND, |_| {
            client.read(1) == Read::Reset
        });
        world.finish();
    });
}

#[test]
fn without_an_answer_it_is_denied() {
    for_each_seed(10, |seed| {
        let (mut world, _resolver, asked) = asking_world(seed);
        let mut client = world.connect(Place::Guest, asked);
        let question = next_question(&mut world);
        match seed % 2 {
            0 => world.engine().set_asking(false),
            _ => world.wait(60 * SECOND),
        }
        world.run_until("it is refused", SECOND, |_| client.read(1) == Read::Reset);
        let events = world.events();
        assert!(
            events
                .iter()
                .any(|event| matches!(event, Event::Withdrawn(id) if *id == question))
        );
        assert!(events.iter().any(|event| matches!(event, Event::Denied(request) if request.reason == Some(Reason::Unanswered))));
        world.finish();
    });
}

#[test]
fn questions_are_bounded_and_one_answer_settles_their_like() {
    let (mut world, _resolver, asked) = asking_world(1);
    let mut clients: Vec<_> = (0..300)
        .map(|_| world.connect(Place::Guest, asked))
        .collect();
    world.wait(5 * SECOND);
    assert_eq!(world.engine().questions().count(), 256);
    let question = next_question(&mut world);
    world.engine().answer(question, Answer::Deny);
    world.run_until("all are refused", 10 * SECOND, |_| {
        clients.retain_mut(|client| client.read(1) != Read::Reset);
        clients.is_empty()
    });
    world.finish();
}
