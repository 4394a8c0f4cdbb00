//! A server on a virtual clock, in front of a stand-in for pasta.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::ops::{Range, RangeInclusive};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use passt_control::{
    Answer, Flow, Instance, LinkStatus, NewRules, Question, Quota, Runtime, Server,
};
use passt_inany::Port;
use passt_linux::Poller;
use passt_rules::Direction::{self, Inbound, Outbound};
use passt_rules::{Capabilities, Forward, ForwardTable, HostView, Policy, Protocol, Translation};
use tempfile::TempDir;

pub(crate) const EPHEMERAL: &RangeInclusive<Port> = &(Port(32768)..=Port(60999));
pub(crate) const BUSY_PORT: Port = Port(7000);

#[derive(Default)]
pub(crate) struct StandIn {
    pub(crate) rules: [Vec<Forward>; 2],
    pub(crate) is_passt: bool,
    pub(crate) policy: Policy,
    host: HostView,
    translation: Translation,
    pub(crate) questions: Vec<Question>,
    pub(crate) answers: Vec<Answer>,
    pub(crate) flows: u64,
    pub(crate) flows_listed: Cell<u64>,
}

impl StandIn {
    /// With the rules of [`crate::bytes::greeting`].
    pub(crate) fn new() -> Self {
        let [mut inbound, mut outbound] =
            Direction::ALL.map(|way| ForwardTable::new(way, Capabilities::all()));
        let dns = "192.0.2.1%eth0/53-54:10.0.0.2/5353-5354";
        inbound
            .add_spec(Protocol::Tcp, "2222:22", EPHEMERAL)
            .unwrap();
        inbound.add_spec(Protocol::Udp, dns, EPHEMERAL).unwrap();
        outbound
            .add_spec(Protocol::Tcp, "auto,~256-65535", EPHEMERAL)
            .unwrap();
        Self {
            rules: [inbound.rules().into(), outbound.rules().into()],
            ..Self::default()
        }
    }
}

impl Instance for StandIn {
    fn capabilities(&self, direction: Direction) -> Option<Capabilities> {
        match direction {
            Inbound => Some(Capabilities::all()),
            Outbound => (!self.is_passt).then_some(!Capabilities::INTERFACE),
        }
    }

    fn forwards(&self, direction: Direction) -> &[Forward] {
        &self.rules[direction as usize]
    }

    fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), impl Display> {
        if inbound.iter().any(|rule| rule.contains(BUSY_PORT)) {
            return Err(format!("port {BUSY_PORT} is busy"));
        }
        self.rules = [inbound.into(), outbound.into()];
        Ok(())
    }

    fn configuration(&self) -> Vec<(&'static str, String)> {
        vec![("hostname", "a \"quoted\"\nname".into())]
    }

    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn policy_counts(&self, places: Range<usize>) -> Vec<u64> {
        places.map(|place| place as u64).collect()
    }

    fn host(&self) -> &HostView {
        &self.host
    }

    fn translation(&self) -> &Translation {
        &self.translation
    }

    fn memory_for_rules(&self) -> usize {
        1 << 20
    }

    fn set_policy(&mut self, rules: NewRules) -> Result<(), String> {
        self.policy = rules.policy;
        Ok(())
    }

    fn runtime(&self) -> Runtime {
        Runtime {
            link: Some(LinkStatus { attached: true }),
            sandbox: Some("landlock".into()),
            resolvers: vec!["192.0.2.53".into()],
        }
    }

    fn quotas(&self) -> Vec<Quota> {
        vec![Quota {
            rule: "allow example.org upload 1K".into(),
            bytes_left: 24,
        }]
    }

    fn questions(&self) -> Vec<Question> {
        self.questions.clone()
    }

    fn answer(&mut self, answer: Answer) -> bool {
        let waits = self.questions.iter().any(|asked| asked.id == answer.id);
        self.questions.retain(|asked| asked.id != answer.id);
        self.answers.extend(waits.then_some(answer));
        waits
    }

    fn refuses_other_namespaces(&self) -> bool {
        false
    }

    fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [("denied", u64::MAX)].into_iter()
    }

    fn flows(&self, after: Option<u64>) -> impl Iterator<Item = (u64, Flow)> {
        let numbers = after.map_or(0, |last| last + 1)..self.flows;
        let numbers = numbers.inspect(|_| self.flows_listed.update(|count| count + 1));
        numbers.map(|number| (number, flow(number)))
    }
}

pub(crate) fn flow(number: u64) -> Flow {
    let mut flow = Flow::new(
        Protocol::Tcp,
        Outbound,
        ([192, 0, 2, 2], 4000).into(),
        ([192, 0, 2, 1], 80).into(),
    );
    flow.host_peer = Some(([127, 0, 0, 1], 80).into());
    flow.state = "established".into();
    flow.age_seconds = 3;
    flow.bytes_from_guest = number;
    flow.bytes_to_guest = 9;
    flow
}

pub(crate) fn socket_path(folder: &TempDir) -> PathBuf {
    folder.path().join("control")
}

pub(crate) struct Rig {
    pub(crate) instance: StandIn,
    pub(crate) server: Server,
    pub(crate) now: Instant,
    poller: Poller,
    folder: TempDir,
}

impl Rig {
    pub(crate) fn new() -> Self {
        let (folder, poller) = (TempDir::new().unwrap(), Poller::new().unwrap());
        let listener = passt_control::listen(&socket_path(&folder)).unwrap();
        let server = Server::new(listener, &poller.watcher(0), 0).unwrap();
        Self {
            instance: StandIn::new(),
            server,
            now: Instant::now(),
            poller,
            folder,
        }
    }

    /// Serves once if the token is ready within `patience`, or the deadline has passed.
    fn turn(&mut self, patience: Duration) -> bool {
        let is_due = self
            .server
            .deadline()
            .is_some_and(|deadline| deadline <= self.now);
        let has_work = is_due || self.poller.wait(Some(patience)).unwrap().len() > 0;
        if has_work {
            self.instance.flows_listed.set(0);
            self.server.serve(&mut self.instance, self.now);
            assert!(
                self.instance.flows_listed.get() <= 1024,
                "one call does too much"
            );
        }
        has_work
    }

    /// Serves until there is nothing to do.
    pub(crate) fn settle(&mut self) {
        assert!(
            (0..10_000).any(|_| !self.turn(Duration::ZERO)),
            "the server spins"
        );
    }

    /// A client that the test speaks for.
    pub(crate) fn connect(&self) -> UnixStream {
        let client = UnixStream::connect(socket_path(&self.folder)).unwrap();
        client.set_nonblocking(true).unwrap();
        client
    }

    /// What the server has for `client`.
    pub(crate) fn received(&mut self, mut client: &UnixStream) -> Vec<u8> {
        self.settle();
        let mut bytes = Vec::new();
        if let Err(error) = client.read_to_end(&mut bytes) {
            assert!(matches!(
                error.kind(),
                ErrorKind::WouldBlock | ErrorKind::ConnectionReset
            ));
        }
        bytes
    }

    /// Serves while `client` runs on another thread.
    pub(crate) fn with<T: Send>(&mut self, client: impl FnOnce(&Path) -> T + Send) -> T {
        let path = socket_path(&self.folder);
        thread::scope(|scope| {
            let client = scope.spawn(|| client(&path));
            while !client.is_finished() {
                self.turn(Duration::from_millis(1));
            }
            client.join().unwrap()
        })
    }
}
