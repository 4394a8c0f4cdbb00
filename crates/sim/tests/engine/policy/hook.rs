//! The embedder's verdicts, given at once, late, or never.

use std::sync::mpsc;

use passt_engine::{Request, Verdict};
use passt_sim::for_each_seed;

use super::*;

#[test]
fn each_verdict_has_its_effect_whenever_it_comes() {
    for_each_seed(150, |seed| {
        let (asked, elsewhere) = (at(far(1).v4, 7000), at(far(2).v6, 7001));
        let verdict = move || match seed % 3 {
            0 => Verdict::Allow,
            1 => Verdict::Redirect(elsewhere),
            _ => Verdict::Deny,
        };
        let delay = [
            None,
            Some(SECOND / 1000),
            Some(5 * SECOND),
            Some(40 * SECOND),
        ][seed as usize / 3 % 4];
        let (sender, requests) = mpsc::channel();
        let hook = move |request: &Request| {
            sender.send(request.id).unwrap();
            delay.map_or_else(verdict, |_| Verdict::Later)
        };
        let mut world = World::with_builder(seed, |_, _, _| {}, |builder| builder.hook(hook));
        let served = if seed % 3 == 1 { elsewhere } else { asked };
        let is_in_time = delay.is_none_or(|delay| delay < 30 * SECOND);
        let is_allowed = is_in_time && seed % 3 != 2;

        let conversation = converse(&mut world, asked, served);
        let mut server = world.udp(REMOTE, served).unwrap();
        let mut client = world
            .udp(Place::Guest, at(Addr::unspecified(Family::V4), 5000))
            .unwrap();
        client.send(asked, b"first");
        let mut ids = Vec::new();
        world.run_until("both are asked about", SECOND, |_| {
            ids.extend(requests.try_iter());
            ids.len() == 2
        });
        if let Some(delay) = delay {
            world.wait(delay);
            for id in ids {
                assert_eq!(world.engine().decide(id, verdict()), is_in_time);
            }
        }
        assert_eq!(conversation.finish(&mut world), is_allowed);
        assert_eq!(
            world.runs_until(SECOND, |_| server.receive().is_some()),
            is_allowed
        );
        world.finish();
    });
}
