//! Connections that the embedder opens to its guest, and what becomes of them when the VMM dies.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use passt_engine::autoconf::Network;
use passt_engine::inany::{Family, Port};
use passt_engine::linux::{Socket, SocketKind};
use passt_engine::rules::Protocol;
use passt_engine::tap::{Batch, StreamLink, Vmm};
use passt_engine::{Config, Engine, GuestSockets};

fn config() -> Config {
    let mut config = Config::default();
    config.guest.families.v4 = Some(Network::new(
        "192.0.2.2/24".parse().unwrap(),
        "192.0.2.1".parse().ok(),
    ));
    config
}

fn turn_until(engine: &mut Engine, mut is_done: impl FnMut(&Engine) -> bool) {
    let limit = Instant::now() + Duration::from_secs(30);
    while !is_done(engine) {
        assert!(
            Instant::now() < limit,
            "{:?}",
            Vec::from_iter(engine.flows(None))
        );
        engine
            .turn(Some(Instant::now() + Duration::from_millis(10)))
            .unwrap();
    }
}

/// Takes our own namespace for the guest's.
struct SameNamespace;

impl GuestSockets for SameNamespace {
    fn socket(&mut self, family: Family, _: Protocol) -> io::Result<OwnedFd> {
        std::os::fd::AsFd::as_fd(&Socket::new(family, SocketKind::Stream)?).try_clone_to_owned()
    }
}

#[test]
fn one_end_of_a_socket_pair_reaches_the_guest_whoever_may_use_forwarded_ports() {
    let mut config = config();
    (config.host_lo_to_ns_lo, config.allow_from) = (true, vec!["203.0.113.1".parse().unwrap()]);
    let mut engine = Engine::builder(config)
        .without_link()
        .guest_sockets(Box::new(SameNamespace))
        .build()
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut ours, engines) = UnixStream::pair().unwrap();
    engine
        .connect_to_guest(engines.into(), Port(listener.local_addr().unwrap().port()))
        .unwrap();
    let data: Vec<u8> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    let expected = data.clone();
    thread::spawn(move || {
        let (mut server, mut got) = (listener.accept().unwrap().0, Vec::new());
        server.read_to_end(&mut got).unwrap();
        server.write_all(&got).unwrap();
    });
    let client = thread::spawn(move || {
        let mut echo = Vec::new();
        ours.write_all(&data).unwrap();
        ours.shutdown(Shutdown::Write).unwrap();
        ours.read_to_end(&mut echo).unwrap();
        echo
    });
    turn_until(&mut engine, |engine| {
        client.is_finished() && engine.flows(None).next().is_none()
    });
    assert!(client.join().unwrap() == expected);
}

#[test]
fn the_connections_of_a_vmm_that_has_died_end_after_thirty_seconds() {
    let (link, vmms) = UnixStream::pair().unwrap();
    let mut engine = Engine::builder(config())
        .link(Box::new(StreamLink::new(Vmm::connected(link))))
        .build()
        .unwrap();
    turn_until(&mut engine, Engine::is_link_attached);
    let (mut ours, engines) = UnixStream::pair().unwrap();
    engine.connect_to_guest(engines.into(), Port(80)).unwrap();
    let before = Instant::now();
    drop(vmms);
    turn_until(&mut engine, |engine| !engine.is_link_attached());

    for (time, flows) in [
        (before + Duration::from_secs(29), 1),
        (Instant::now() + Duration::from_secs(30), 0),
    ] {
        engine.receive(&Batch::new(), time);
        engine.poll().unwrap();
        assert_eq!(engine.flows(None).count(), flows);
    }
    assert_eq!(ours.read(&mut [0]).unwrap(), 0);
}
