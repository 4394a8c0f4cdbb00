//! The embedder's verdicts, given at once, late, or never.

use std::sync::mpsc;

use passt_engine::{Hook, RequestKind, Verdict};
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

#[test]
fn a_flow_waits_for_the_time_that_was_set_or_until_the_engine_stops() {
    for_each_seed(10, |seed| {
        let mut world = World::with_builder(
            seed,
            |_, config, _| config.verdict_timeout = 100 * SECOND,
            |builder| builder.hook(|_: &Request| Verdict::Later),
        );
        let mut client = world.connect(Place::Guest, at(far(1).v4, 7000));
        world.wait(99 * SECOND);
        assert_eq!(client.read(1), Read::Pending);
        if seed % 2 == 0 {
            world.engine().stop();
            assert_eq!(world.engine().flows(None).count(), 0);
        }
        world.run_until("it is refused", 2 * SECOND, |_| {
            client.read(1) == Read::Reset
        });
        assert_eq!(denials(&mut world), [(Reason::Hook, None)]);
        world.finish();
    });
}

struct DeniesBadNames;

impl Hook for DeniesBadNames {
    fn on_request(&mut self, _: &Request) -> Verdict {
        Verdict::Allow
    }

    fn judges_names(&self) -> bool {
        true
    }

    fn allows_name(&mut self, request: &Request) -> bool {
        assert_ne!(request.kind, RequestKind::Flow);
        request.name.as_ref().unwrap().as_str() != "bad.test"
    }
}

#[test]
fn a_hook_judges_lookups_and_server_names_without_any_rule() {
    for_each_seed(10, |seed| {
        let mut world =
            World::with_builder(seed, |_, _, _| {}, |builder| builder.hook(DeniesBadNames));
        assert_eq!(look_up(&mut world, "bad.test"), (None, false));
        let address = at(look_up(&mut world, "good.test").0.unwrap(), 80);
        let mut server = world.listen(REMOTE, address).unwrap();
        let mut client = world.connect(Place::Guest, address);
        let requests = b"GET / HTTP/1.1\r\nHost: good.test\r\n\r\n";
        assert_eq!(
            carry(
                &mut world,
                &mut *client,
                &mut *server,
                requests,
                requests.len()
            ),
            requests
        );
        let denied = b"GET / HTTP/1.1\r\nHost: bad.test\r\n\r\n";
        assert!(
            carry(&mut world, &mut *client, &mut *server, denied, denied.len()).len()
                < denied.len()
        );
        assert_eq!(
            denials(&mut world),
            [(Reason::Hook, None), (Reason::Hook, None)]
        );
        world.finish();
    });
}
