//! What `pesto --status` shows, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use passt_rules::{Direction, Protocol};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Protocol", rename_all = "lowercase")]
pub(crate) enum ProtocolName {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Direction", rename_all = "lowercase")]
enum DirectionName {
    Inbound,
    Outbound,
}

/// One live flow. For ICMP, ports are echo identifiers.
// A new field needs `serde(default)`: the server may be older than pesto.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flow {
    /// Its protocol.
    #[serde(with = "ProtocolName")]
    pub protocol: Protocol,
    /// Outbound if the guest started it.
    #[serde(with = "DirectionName")]
    pub direction: Direction,
    /// The guest's end.
    pub guest: SocketAddr,
    /// The other end, as the guest sees it.
    pub guest_peer: SocketAddr,
    /// Our socket on the host, if its address is known.
    pub host: Option<SocketAddr>,
    /// The other end, as the host sees it, if there is one yet.
    pub host_peer: Option<SocketAddr>,
    /// It joins two loopback sockets, past the link.
    pub spliced: bool,
    /// A word such as `established`.
    pub state: String,
    /// Whole seconds since it began.
    pub age_seconds: u64,
    /// Payload that the guest has sent.
    pub bytes_from_guest: u64,
    /// Payload that the guest was sent.
    pub bytes_to_guest: u64,
    /// The name of the other end, if the guest looked it up or said it in its opening.
    #[serde(default)]
    pub name: Option<String>,
}

impl Flow {
    /// A new flow that has no socket yet.
    pub fn new(
        protocol: Protocol,
        direction: Direction,
        guest: SocketAddr,
        peer: SocketAddr,
    ) -> Self {
        Self {
            protocol,
            direction,
            guest,
            guest_peer: peer,
            host: None,
            host_peer: None,
            spliced: false,
            state: String::new(),
            age_seconds: 0,
            bytes_from_guest: 0,
            bytes_to_guest: 0,
            name: None,
        }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arrow = match self.direction {
            Direction::Inbound => "<-",
            Direction::Outbound => "->",
        };
        let [host, host_peer] =
            [self.host, self.host_peer].map(|end| end.map_or("*".into(), |addr| addr.to_string()));
        write!(
            f,
            "{:4} guest {} {arrow} {}",
            self.protocol, self.guest, self.guest_peer
        )?;
        if let Some(name) = &self.name {
            write!(f, " ({name})")?;
        }
        write!(f, "  host {host} {arrow} {host_peer}")?;
        write!(f, "  {}, {} s, ", self.state, self.age_seconds)?;
        write!(
            f,
            "{} B from guest, {} B to guest",
            self.bytes_from_guest, self.bytes_to_guest
        )
    }
}

/// The link to the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkStatus {
    /// Whether a guest is at its other end.
    pub attached: bool,
}

/// The `upload` quota of one rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// The rule.
    pub rule: String,
    /// The bytes that its flows may still send.
    pub bytes_left: u64,
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  {} B left", self.rule, self.bytes_left)
    }
}

/// What a server has found or chosen by itself. Older servers say none of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runtime {
    /// The link to the guest.
    pub link: Option<LinkStatus>,
    /// The sandbox's level: `namespaces` or `landlock`.
    pub sandbox: Option<String>,
    /// The host's resolvers that answer the guest's lookups, in order.
    pub resolvers: Vec<String>,
}

impl Runtime {
    fn lines(&self) -> Vec<String> {
        let state = |link: &LinkStatus| if link.attached { "attached" } else { "waiting" };
        let values = [
            ("link", self.link.as_ref().map(state).map(String::from)),
            ("sandbox", self.sandbox.clone()),
            (
                "resolvers",
                (!self.resolvers.is_empty()).then(|| self.resolvers.join(", ")),
            ),
        ];
        let known = values
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?)));
        columns(&known.collect())
    }
}

/// What a server is doing. Serialises as the object that `pesto --status --json` prints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Settings by name.
    pub configuration: BTreeMap<String, String>,
    /// The link, the sandbox and the resolvers.
    #[serde(flatten)]
    pub runtime: Runtime,
    /// The forwarding rules from the host to the guest, as pesto lists them.
    pub inbound: Vec<String>,
    /// The forwarding rules from the guest's loopback to the host's.
    pub outbound: Vec<String>,
    /// The rules for flows that the guest starts, in order.
    pub policy: Vec<String>,
    /// For each of those rules, the flows and lookups that it decided. Older servers give none.
    pub policy_counts: Vec<u64>,
    /// What is left to each of those rules that has a quota.
    pub quotas: Vec<Quota>,
    /// The live flows. Those that began or ended during the listing may be missing.
    pub flows: Vec<Flow>,
    /// Event counts by name.
    pub counters: BTreeMap<String, u64>,
}

impl Status {
    fn counted_policy(&self) -> Vec<String> {
        let line = |(place, rule): (usize, &String)| match self.policy_counts.get(place) {
            None | Some(0) => rule.clone(),
            Some(count) => format!("{rule}  ({count})"),
        };
        self.policy.iter().enumerate().map(line).collect()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Configuration", &columns(&self.configuration))?;
        section(f, "State", &self.runtime.lines())?;
        section(f, "Inbound forwarding", &self.inbound)?;
        section(f, "Outbound forwarding", &self.outbound)?;
        section(f, "Outbound policy", &self.counted_policy())?;
        section(f, "Quotas", &self.quotas)?;
        section(f, "Flows", &self.flows)?;
        section(f, "Counters", &columns(&self.counters))
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "{title}:{}", if lines.is_empty() { " none" } else { "" })?;
    lines.iter().try_for_each(|line| writeln!(f, "  {line}"))
}

fn columns(values: &BTreeMap<String, impl fmt::Display>) -> Vec<String> {
    let width = values.keys().map(String::len).max().unwrap_or(0);
    values
        .iter()
        .map(|(name, value)| format!("{name:width$}  {value}").trim_end().into())
        .collect()
}
