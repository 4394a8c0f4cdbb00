//! The engine in our own process, as an embedder runs it, with the kernel as its guest.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use passt_engine::autoconf::Network;
use passt_engine::inany::{Endpoint, Port};
use passt_engine::rules::{Action, Direction, Forward, Policy, Protocol};
use passt_engine::tap::{Batch, Bytes, Full, Interest, Link, Offload, Sink, TapLink, Watcher};
use passt_engine::*;
use passt_testkit::*;
use socket2::Type;

/// An engine that a thread of ours turns, and its guest.
struct Embedded {
    guest: Container,
    engine: Arc<Mutex<Engine>>,
    events: mpsc::Receiver<Event>,
}

fn open_tap(guest: &Container) -> TapLink {
    let tap = guest.enter(|| TapLink::open("eth0")).unwrap();
    guest.ip(&format!(
        "link set eth0 up; address add {HOST4}/24 dev eth0; route add default via {GATEWAY4}"
    ));
    tap
}

fn from_host() -> Builder {
    Builder::from_host(Config::default(), HostOptions::default()).unwrap()
}

impl Embedded {
    fn start(builder: Builder) -> Self {
        Self::behind(builder, |tap| Box::new(tap))
    }

    fn behind(builder: Builder, link: impl FnOnce(TapLink) -> Box<dyn Link>) -> Self {
        let guest = Container::start();
        let engine = builder
            .link(link(open_tap(&guest)))
            .flow_events()
            .build()
            .unwrap();
        let descriptor = engine.as_fd().try_clone_to_owned().unwrap();
        let (engine, (sender, events)) = (Arc::new(Mutex::new(engine)), mpsc::channel());
        let shared = engine.clone();
        std::thread::spawn(move || {
            loop {
                let mut engine = shared.lock().unwrap();
                engine.poll().unwrap();
                std::iter::from_fn(|| engine.next_event()).for_each(|event| _ = sender.send(event));
                let is_due = engine
                    .next_deadline()
                    .is_some_and(|due| due <= Instant::now());
                drop(engine);
                // The test's calls may leave work, so never sleep for long.
                let timeout = if is_due { 0_u8 } else { 2 };
                poll(
                    &mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)],
                    timeout,
                )
                .unwrap();
            }
        });
        Self {
            guest,
            engine,
            events,
        }
    }

    fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap()
    }

    /// The next event for which `pick` has a value.
    #[track_caller]
    fn event<T>(&self, mut pick: impl FnMut(Event) -> Option<T>) -> T {
        eventually("the event comes", || {
            self.events.try_iter().find_map(&mut pick)
        })
    }

    #[track_caller]
    fn closed(&self) -> (Box<FlowStatus>, CloseReason) {
        self.event(|event| match event {
            Event::Closed(flow, reason) => Some((flow, reason)),
            _ => None,
        })
    }

    #[track_caller]
    fn assert_refused(&self, to: (std::net::IpAddr, u16)) {
        assert_eq!(
            self.guest.connect(to).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    }
}

fn endpoint(address: impl Into<SocketAddr>) -> Endpoint {
    address.into().into()
}

fn forward(port: u16) -> Forward {
    Forward::mapping(Protocol::Tcp, Port(port), Port(port))
}

macro_rules! in_labs {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, for a lab"]
        fn $name() {
            lab(|| $body);
        }
    )*};
}

in_labs! {
    fn events_tell_of_each_flow_with_its_totals() {
        let rig = Embedded::start(from_host());
        exchange(rig.guest.pair(REMOTE, (FAR4, 7000)), 12345);
        let opened = rig.event(|event| match event {
            Event::Opened(flow) => Some(flow),
            _ => None,
        });
        assert_eq!(opened.state, FlowState::Tcp(ConnectionState::Connecting));
        let (closed, reason) = rig.closed();
        assert_eq!((closed.id, reason), (opened.id, CloseReason::Finished));
        assert_eq!((closed.bytes_from_guest, closed.bytes_to_guest), (12345, 12345));
        assert_eq!(closed.host_peer, Some(endpoint((FAR4, 7000))));

        rig.assert_refused((FAR4, 7001));
        assert_eq!(rig.closed().1, CloseReason::Refused);
        assert_eq!(rig.engine().counter(Counter::TcpFlows), 2);
    }

    fn a_hook_denies_and_redirects_both_ways() {
        let hook = |request: &Request| match (request.direction, request.destination.port.0) {
            (_, 1 | 8001) => Verdict::Deny,
            (Direction::Outbound, 2) => Verdict::Redirect(endpoint((FAR6, 7000))),
            (Direction::Inbound, 8002) => Verdict::Redirect(endpoint((HOST4, 80))),
            _ => Verdict::Allow,
        };
        let rig = Embedded::start(from_host().hook(hook));
        rig.engine().set_forwards(&[forward(8001), forward(8002)], &[]).unwrap();

        let _listener = REMOTE.listen((FAR4, 1));
        rig.assert_refused((FAR4, 1));
        let denied = rig.event(|event| match event {
            Event::Denied(request) => Some(request),
            _ => None,
        });
        assert_eq!(denied.translated, Some(endpoint((FAR4, 1))));
        let _listener = rig.guest.listen((HOST4, 8001));
        if let Ok(client) = REMOTE.connect((HOST4, 8001)) {
            assert_reset(&client);
        }

        exchange(rig.guest.pair_via((FAR4, 2), REMOTE, (FAR6, 7000)), MIB);
        round_trip(&rig.guest.udp_to((FAR4, 2)), &REMOTE.udp((FAR6, 7000)), 100);
        exchange(REMOTE.pair_via((HOST4, 8002), &rig.guest, (HOST4, 80)), MIB);
    }

    fn a_hook_leads_to_a_service_in_the_process() {
        let hook = |request: &Request| {
            if request.protocol == Protocol::Tcp {
                let (ours, engines) = UnixStream::pair().unwrap();
                background(move || io::copy(&mut &ours, &mut &ours));
                return Verdict::Socket(engines.into());
            }
            let (ours, engines) = UnixDatagram::pair().unwrap();
            background(move || {
                let mut buffer = [0; 100];
                while let Ok(len) = ours.recv(&mut buffer) {
                    ours.send(&buffer[..len].to_ascii_uppercase()).unwrap();
                }
            });
            Verdict::Socket(engines.into())
        };
        let rig = Embedded::start(from_host().hook(hook));
        rig.engine().set_forwards(&[forward(8000)], &[]).unwrap();
        for echo in [rig.guest.connect("203.0.113.9:7"), REMOTE.connect((HOST4, 8000))] {
            let echo = echo.unwrap();
            transfer(&echo, &echo, 8 * MIB);
            assert_eq!(rig.closed().1, CloseReason::Finished);
        }
        let client = rig.guest.udp_to("203.0.113.9:7");
        client.send(b"hello").unwrap();
        assert_eq!(receive(&client).0, b"HELLO");
    }

    fn a_hook_leads_to_another_namespace() {
        let hook = |request: &Request| {
            let kind = if request.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
            Verdict::Socket(REMOTE.socket(FAR4, kind).into())
        };
        let rig = Embedded::start(from_host().hook(hook));
        // The gateway's address stands for loopback, which is now the remote machine's.
        exchange(rig.guest.pair_via((GATEWAY4, 7000), REMOTE, "127.0.0.1:7000"), MIB);
        round_trip(&rig.guest.udp_to((GATEWAY4, 7)), &REMOTE.udp("127.0.0.1:7"), 100);
    }

    fn a_verdict_can_come_later() {
        let (sender, requests) = mpsc::channel();
        let hook = move |request: &Request| {
            sender.send(request.id).unwrap();
            Verdict::Later
        };
        let rig = Embedded::start(from_host().hook(hook));
        let (listener, guest) = (REMOTE.listen((FAR4, 7000)), rig.guest.clone());
        let connect = move || guest.connect((FAR4, 7000));

        let client = background(connect.clone());
        let request = requests.recv().unwrap();
        eventually("it waits", || rig.engine().flows(None).any(|flow| flow.state == FlowState::Undecided));
        assert_silent(&listener);
        assert!(rig.engine().decide(request, Verdict::Allow));
        assert!(!rig.engine().decide(request, Verdict::Deny), "it was decided");
        chat(&(client.join().unwrap(), accept(&listener)));

        let client = background(connect);
        let request = requests.recv().unwrap();
        rig.engine().decide(request, Verdict::Deny);
        assert_eq!(client.join().unwrap_err().kind(), ErrorKind::ConnectionRefused);

        let (client, server) = (rig.guest.udp_to((FAR4, 7)), REMOTE.udp((FAR4, 7)));
        for datagram in [b"1", b"2"] {
            client.send(datagram).unwrap();
        }
        let request = requests.recv().unwrap();
        rig.engine().decide(request, Verdict::Allow);
        assert_eq!([receive(&server).0, receive(&server).0], [b"1", b"2"]);
    }

    fn flows_end_by_call_and_by_new_rules() {
        let rig = Embedded::start(from_host());
        let [stays, denied, ended] = [7000, 7001, 7002].map(|port| rig.guest.pair(REMOTE, (FAR4, port)));
        let mut policy = Policy::default();
        policy.push(Action::Deny, "tcp:any:7001".parse().unwrap());
        rig.engine().set_policy(policy);
        assert_eq!(rig.closed().1, CloseReason::Denied);
        let flow = rig.engine().flows(None).find(|flow| flow.guest_peer.port == Port(7002));
        assert!(rig.engine().close_flow(flow.unwrap().id));
        assert_eq!(rig.closed().1, CloseReason::Ended);
        for (near, far) in [denied, ended] {
            assert_reset(&near);
            assert_reset(&far);
        }
        chat(&stays);
    }

    fn draining_returns_at_once_and_reports_its_end() {
        let rig = Embedded::start(from_host());
        rig.engine().set_forwards(&[forward(8000)], &[]).unwrap();
        let (near, far) = rig.guest.pair(REMOTE, (FAR4, 7000));
        send_all(&near, b"last words");
        eventually("they are taken", || rig.engine().counter(Counter::BytesFromGuest) == 10);
        rig.engine().drain();
        assert!(!HOST.listens_on(8000));
        let lost = rig.event(|event| match event {
            Event::Drained { lost, .. } => Some(lost),
            _ => None,
        });
        assert_eq!((lost, read_all(&far)), (0, b"last words".into()));
    }

    fn a_fence_without_a_view_of_the_host_is_closed() {
        let mut config = Config::default();
        let (address, gateway) = (format!("{HOST4}/24").parse().unwrap(), GATEWAY4.into());
        config.guest.families.v4 = Some(Network::new(address, Some(gateway)));
        config.policy.isolate();
        HOST.ip("address add 203.0.113.2/32 dev eth0");
        let (rig, _listener) = (Embedded::start(Engine::builder(config)), HOST.listen("203.0.113.2:7000"));
        rig.assert_refused(([203, 0, 113, 2].into(), 7000));
    }

    fn forwards_are_checked_as_in_a_table() {
        let mut engine = from_host().build().unwrap();
        let mut to_loopback = forward(8000);
        to_loopback.target = "127.0.0.1".parse().ok();
        let backwards = Forward::same_ports(Protocol::Tcp, Port(9)..=Port(8));
        let ping = Forward::mapping(Protocol::Icmp, Port(8), Port(8));
        for rules in [vec![forward(8000); 2], vec![to_loopback], vec![backwards], vec![ping]] {
            let refusal = engine.set_forwards(&rules, &[]);
            assert!(matches!(refusal, Err(ForwardError::Invalid(_))), "{rules:?}");
        }
    }

    fn the_simplest_link_is_greeted_and_loses_nothing_to_back_pressure() {
        let rig = Embedded::behind(from_host(), |tap| Box::new(Simplest { tap, sent: 0, watcher: None }));
        rig.engine().set_forwards(&[forward(8000)], &[]).unwrap();
        // The guest has not spoken, so only a greeting finds its MAC address.
        let (mut client, server): (TcpStream, _) = REMOTE.pair(&rig.guest, (HOST4, 8000));
        let data = noise(2 * MIB);
        let sent = data.clone();
        background(move || client.write_all(&sent).map(|()| client));
        let mut got = vec![0; data.len()];
        (&server).read_exact(&mut got).unwrap();
        assert_same(&got, &data);
        assert_eq!(rig.guest.counter("TcpExtTCPOFOQueue"), 0, "frames were lost");
    }
}

/// Has only the methods that it must, and refuses every third frame.
struct Simplest {
    tap: TapLink,
    sent: usize,
    watcher: Option<(Watcher, UnixStream)>,
}

impl Link for Simplest {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        // It is always writable, so watching it anew says that there is room again.
        let (always_ready, _) = UnixStream::pair()?;
        watcher.add(&always_ready, 1, Interest::WRITE | Interest::EDGE)?;
        self.watcher = Some((watcher.clone(), always_ready));
        self.tap.attach(watcher)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        self.tap.receive(deliver)
    }
}

impl Sink for Simplest {
    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        self.sent += 1;
        if let Some((watcher, always_ready)) = self
            .watcher
            .as_ref()
            .filter(|_| self.sent.is_multiple_of(3))
        {
            watcher
                .modify(always_ready, 1, Interest::WRITE | Interest::EDGE)
                .unwrap();
            return Err(Full);
        }
        self.tap.send(frame, offload)
    }
}
