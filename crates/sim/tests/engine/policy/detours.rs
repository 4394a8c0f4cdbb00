//! Rules that end in `via` or `to`, and rules about addresses that stand for others.

use passt_inany::Port;
use passt_rules::{Direction, Forward, Protocol};
use passt_sim::{GATEWAY, HOST, for_each_seed};

use super::*;

const LOOPBACK: Addr = Addr::loopback(Family::V4);

#[test]
fn only_its_own_rule_takes_a_proxy_and_its_credentials() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy(
                "allow tcp:api.test:80 via http://me:secret@proxy.test:3128\nallow good.test",
            );
            config
                .proxy_hosts
                .insert("proxy.test".into(), vec![far(8).v4]);
        });
        let direct = at(look_up(&mut world, "good.test").0.unwrap(), 7000);
        assert!(converse(&mut world, direct, direct).finish(&mut world));

        let (address, has_left) = look_up(&mut world, "api.test");
        assert!(!has_left);
        let mut proxy = world.listen(REMOTE, at(far(8).v4, 3128)).unwrap();
        let mut client = world.connect(Place::Guest, at(address.unwrap(), 80));
        let host = ["api.test", "good.test"][seed as usize % 2];
        let sent = format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n");
        let expected = "GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\nProxy-Authorization: Basic bWU6c2VjcmV0\r\n\r\n";
        let arrived = String::from_utf8(carry(
            &mut world,
            &mut *client,
            &mut *proxy,
            sent.as_bytes(),
            expected.len(),
        ))
        .unwrap();
        match host {
            "api.test" => assert!(
                arrived.starts_with("GET http://api.test/ ")
                    && arrived.contains("Basic bWU6c2VjcmV0"),
                "{arrived}"
            ),
            _ => assert_eq!(
                (&*arrived, denials(&mut world)),
                ("", vec![(Reason::WrongRoute, None)])
            ),
        }
        client.abort();
        world.finish();
    });
}

#[test]
fn a_made_up_name_leads_to_its_service_on_its_port_alone() {
    for_each_seed(20, |seed| {
        let mut world = World::new(seed, |_, config, _| {
            config.policy = policy("allow db.internal:5432 to 127.0.0.1:7000")
        });
        let (address, has_left) = look_up(&mut world, "db.internal");
        assert!(!has_left);
        for port in [5432, 7000] {
            let server = world
                .listen(Place::On(Machine::Host), at(LOOPBACK, 7000))
                .unwrap();
            let client = world.connect(Place::Guest, at(address.unwrap(), port));
            assert_eq!(
                Conversation::new(&mut world, client, server).finish(&mut world),
                port == 5432
            );
        }
        let mut server = world
            .udp(Place::On(Machine::Host), at(LOOPBACK, 7000))
            .unwrap();
        let mut client = world
            .udp(Place::Guest, at(Addr::unspecified(Family::V4), 5000))
            .unwrap();
        client.send(at(address.unwrap(), 5432), b"hello");
        world.run_until("the datagram arrives", SECOND, |_| {
            server.receive().is_some()
        });
        world.finish();
    });
}

#[test]
fn a_denial_of_the_gateway_closes_the_hosts_loopback_in_its_place_among_the_rules() {
    for_each_seed(4, |seed| {
        let rules = policy(&format!(
            "allow tcp:host:7000\ndeny {}\nallow any",
            GATEWAY.v4
        ));
        let mut world = World::new(seed, |_, config, _| config.policy = rules);
        for port in [7000, 7001] {
            let server = world
                .listen(Place::On(Machine::Host), at(LOOPBACK, port))
                .unwrap();
            let client = world.connect(Place::Guest, at(GATEWAY.v4, port));
            assert_eq!(
                Conversation::new(&mut world, client, server).finish(&mut world),
                port == 7000
            );
        }
        world.finish();
    });
}

#[test]
fn a_picked_port_takes_only_the_named_clients() {
    for_each_seed(10, |seed| {
        let clients = ["internet", "host"][seed as usize % 2];
        let mut world = World::new(seed, |_, config, _| {
            config.allow_from = vec![clients.parse().unwrap()]
        });
        let rule = Forward::mapping(Protocol::Tcp, Port::ANY, Port(80));
        world
            .engine()
            .set_forwards(&[rule.clone(), rule], &[])
            .unwrap();
        let ports: Vec<_> = world
            .engine()
            .forwards(Direction::Inbound)
            .iter()
            .map(|rule| rule.first)
            .collect();
        assert!(ports[0] != ports[1] && !ports.contains(&Port::ANY));
        let server = world.listen(Place::Guest, at(HOST.v4, 80)).unwrap();
        // An unbound client has the address of the host.
        let client = world.connect(REMOTE, Endpoint::new(HOST.v4, ports[1]));
        assert_eq!(
            Conversation::new(&mut world, client, server).finish(&mut world),
            clients == "host"
        );
        world.finish();
    });
}
