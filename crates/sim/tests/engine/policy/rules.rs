//! Rules about addresses, at the start of a flow and when they change.

use passt_sim::{Ending, for_each_seed};

use super::*;

#[test]
fn an_allow_list_opens_what_it_names_and_nothing_else() {
    for_each_seed(60, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy("allow tcp:198.51.100.1:7000\nallow tcp:[2001:db8:2::1]:7000")
        });
        let family = world.choose(&Family::ALL);
        for (machine, port) in [(1, 7000), (1, 7001), (2, 7000)] {
            let server = at(far(machine)[family], port);
            let is_carried = converse(&mut world, server, server).finish(&mut world);
            assert_eq!(is_carried, (machine, port) == (1, 7000), "{server}");
        }
        assert_eq!(look_up(&mut world, "good.test"), (None, false));
        world.finish();
    });
}

#[test]
fn new_rules_end_exactly_the_flows_that_they_deny_and_keep_isolation() {
    for_each_seed(60, |seed| {
        let mut world = World::new(seed, |_, config, _| config.policy.isolate());
        let [mut stays, mut goes] =
            [7000, 7001].map(|port| converse(&mut world, at(far(1).v4, port), at(far(1).v4, port)));
        (stays.may_end, goes.may_end) = (false, false);
        world.run_until("both connect", 10 * SECOND, |world| {
            stays.step(world);
            goes.step(world);
            stays.is_accepted() && goes.is_accepted()
        });
        world.engine().set_policy(policy("deny tcp:any:7001"));
        world.run_until("the denied one ends", Conversation::LONGEST, |world| {
            goes.step(world)
        });
        assert_eq!(goes.endings(), [Some(Ending::Reset); 2]);
        assert!(stays.finish(&mut world));

        let neighbour = at(Addr::from([192, 0, 2, 77]), 7000);
        assert!(!converse(&mut world, neighbour, neighbour).finish(&mut world));
        world.finish();
    });
}
