//! Upload quotas, and the limit on the rate.

use std::num::NonZeroU64;

use passt_engine::Counter;
use passt_sim::for_each_seed;

use super::*;

#[test]
fn a_quota_counts_all_flows_of_its_rule_and_outlasts_a_reload() {
    for_each_seed(30, |seed| {
        let (address, other) = (at(far(1).v4, 7000), at(far(1).v4, 7001));
        let rules = policy(&format!("allow {address} upload 100K\nallow {other}"));
        let mut world = World::new(seed, |_, config, _| config.policy = rules.clone());
        let mut receiver = world.udp(REMOTE, address).unwrap();
        let mut sender = world
            .udp(Place::Guest, at(Addr::unspecified(Family::V4), 5000))
            .unwrap();
        sender.send(address, &[0; 1000]);
        world.run_until("the datagram arrives", SECOND, |_| {
            receiver.receive().is_some()
        });
        let mut arrived = Vec::new();
        for _ in 0..4 {
            let mut server = world.listen(REMOTE, address).unwrap();
            let mut client = world.connect(Place::Guest, address);
            if world.engine().quotas().next().unwrap().left == 0 {
                world.run_until("it is refused", SECOND, |_| client.read(1) == Read::Reset);
            } else {
                arrived.push(
                    carry(&mut world, &mut *client, &mut *server, &[0; 40_000], 40_000).len(),
                );
            }
            client.abort();
            world.engine().set_policy(rules.clone());
        }
        assert!(
            matches!(arrived[..], [40_000, 40_000, ..=21_400]),
            "{arrived:?}"
        );
        sender.send(address, b"x");
        assert!(!world.runs_until(SECOND, |_| receiver.receive().is_some()));
        assert_eq!(denials(&mut world), vec![(Reason::Quota, None); 3]);
        assert!(converse(&mut world, other, other).finish(&mut world));
        world.finish();
    });
}

#[test]
fn the_rate_holds_in_each_direction_for_all_connections_together() {
    for_each_seed(40, |seed| {
        let rate = [3000, 100_000][seed as usize / 2 % 2];
        let mut world = World::new(seed, |_, config, _| config.max_rate = NonZeroU64::new(rate));
        let data: Vec<_> = (0..rate * 2).map(|_| world.rng.u8(..)).collect();
        let mut transfers: Vec<_> = (7000..7003)
            .map(|port| {
                let server = world.listen(REMOTE, at(far(1).v4, port)).unwrap();
                let client = world.connect(Place::Guest, at(far(1).v4, port));
                let (from, to) = if seed % 2 == 0 {
                    (client, server)
                } else {
                    (server, client)
                };
                (from, to, &data[..], Vec::new())
            })
            .collect();
        world.run_until("everything arrives", Conversation::LONGEST, |world| {
            for (from, to, rest, arrived) in &mut transfers {
                let written = from.write(rest);
                *rest = &rest[written..];
                match to.read(1 << 20) {
                    Read::Data(piece) => arrived.extend(piece),
                    Read::Pending if written == 0 => continue,
                    other => assert_eq!(other, Read::Pending),
                }
                world.stay_busy();
            }
            let total: usize = transfers.iter().map(|transfer| transfer.3.len()).sum();
            assert!(total as f64 <= rate as f64 * (world.elapsed().as_secs_f64() + 0.5));
            total == 3 * data.len()
        });
        for (mut from, mut to, _, arrived) in transfers {
            assert!(arrived == data);
            from.abort();
            to.abort();
        }
        world.finish();
    });
}

#[test]
fn connections_end_cleanly_on_every_path_under_a_rate_limit() {
    const RATE: u64 = 50_000;
    for_each_seed(80, |seed| {
        let mut world = World::new(seed, |_, config, kernel| {
            (config.max_rate, kernel.reaches_namespace) = (NonZeroU64::new(RATE), true)
        });
        forward_all(&mut world, true);
        let path = Path::random(&mut world, true, 0);
        assert!(path.converse(&mut world).finish(&mut world));
        let most = RATE as f64 * (world.elapsed().as_secs_f64() + 0.1);
        for counter in [Counter::BytesFromGuest, Counter::BytesToGuest] {
            assert!(world.engine().counter(counter) as f64 <= most, "{path:?}");
        }
        world.finish();
    });
}

#[test]
fn a_quota_holds_past_the_link() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, |_, config, kernel| {
            (config.policy, kernel.reaches_namespace) = (policy("allow host upload 10K"), true)
        });
        forward_all(&mut world, true);
        let address = at(Addr::loopback(Family::V4), 7000 + PORTS);
        let mut server = world.listen(Place::On(Machine::Host), address).unwrap();
        let mut client = world.connect(Place::On(Machine::Namespace), address);
        assert_eq!(
            carry(&mut world, &mut *client, &mut *server, &[0; 40_000], 40_000).len(),
            10 << 10
        );
        world.run_until("it is reset", 60 * SECOND, |_| {
            client.read(1) == Read::Reset
        });
        assert_eq!(denials(&mut world), [(Reason::Quota, None)]);
        world.finish();
    });
}

#[test]
fn datagrams_beyond_the_rate_are_dropped() {
    let mut world = World::new(1, |_, config, _| config.max_rate = NonZeroU64::new(10_000));
    let mut client = world
        .udp(Place::Guest, at(Addr::unspecified(Family::V4), 5000))
        .unwrap();
    for _ in 0..500 {
        client.send(at(far(1).v4, 7000), &[0; 1000]);
        world.wait(SECOND / 100);
    }
    let passed = world.engine().counter(Counter::BytesFromGuest);
    assert!((45_000..=60_000).contains(&passed), "{passed}");
    assert_eq!(
        world.engine().counter(Counter::RateLimited),
        500 - passed / 1000
    );
    world.finish();
}
