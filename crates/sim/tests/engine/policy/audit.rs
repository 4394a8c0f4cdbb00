//! An audit stops nothing, and says which rules would allow the run.

use passt_sim::for_each_seed;

use super::*;

#[test]
fn what_the_rules_deny_goes_on_and_is_reported_until_the_audit_ends() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            (config.policy, config.audit) = (policy("deny any"), true)
        });
        assert_eq!(look_up(&mut world, "good.test"), (Some(far(1).v4), true));
        for server in [at(far(1).v4, 7000), at(far(2).v4, 7001)] {
            assert!(converse(&mut world, server, server).finish(&mut world));
        }
        let remedies = world.events().into_iter().filter_map(|event| match event {
            Event::Audited(request) => remedy(&request),
            Event::Denied(request) => panic!("{request:?}"),
            _ => None,
        });
        assert_eq!(
            Vec::from_iter(remedies),
            [
                "good.test",
                "tcp:good.test:7000",
                &format!("tcp:{}:7001", far(2).v4)
            ]
        );

        let mut server = world.listen(REMOTE, at(far(1).v4, 7000)).unwrap();
        let mut client = world.connect(Place::Guest, at(far(1).v4, 7000));
        assert_eq!(
            carry(&mut world, &mut *server, &mut *client, b"hello", 5),
            b"hello"
        );
        world.engine().set_audit(false);
        world.run_until("it is reset", SECOND, |_| client.read(1) == Read::Reset);
        world.finish();
    });
}
