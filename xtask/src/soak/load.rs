//! The traffic. Each kind has a thread and a steady pace.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use passt_testkit::*;

use super::route::{self, PORTS, Pair, Route, converse};

const DNS_FORWARD: &str = "169.254.1.1";
const DNS_ANSWER: &str = "203.0.113.4";
const UDP_PORT: u16 = 7000;
/// The port whose rule comes and goes.
const CHANGING_PORT: u16 = 9000;

// How often each thing happens in a minute.
const SHORT_CONNECTIONS: u64 = 10_000;
const MESSAGES: u64 = 10_000;
const BULK_TRANSFERS: u64 = 60;
const DATAGRAMS: u64 = 1200;
const LOOKUPS: u64 = 600;
const RULES: u64 = 30;

/// Work that is due within this time is done in one go, which saves wake-ups.
const TICK: Duration = Duration::from_millis(50);

/// The options that the load needs of the daemon.
pub(super) fn options() -> String {
    let [far, near] = PORTS;
    format!("-c control -t {far},{near} -u {UDP_PORT} --dns-forward {DNS_FORWARD}")
}

/// Saves waiting for UDP flows to expire. A kernel without these settings only takes longer.
pub(super) fn shorten_udp_timeouts() {
    for name in ["timeout", "timeout_stream"] {
        let _ = fs::write(
            format!("/proc/sys/net/netfilter/nf_conntrack_udp_{name}"),
            "5",
        );
    }
}

pub(super) fn has_flows() -> bool {
    let status: serde_json::Value =
        serde_json::from_str(&pesto("--status --json")).expect("not JSON");
    !status["flows"].as_array().expect("no flows").is_empty()
}

fn pesto(arguments: &str) -> String {
    as_user(&format!("pesto {arguments} control")).success()
}

pub(super) struct Load {
    guest: Net,
    routes: [Route; 4],
    udp_servers: [UdpSocket; 3],
}

/// What a run has carried.
pub(super) struct Totals {
    standing: usize,
    short: usize,
    bytes: usize,
    datagrams: usize,
    lookups: usize,
    rule_changes: usize,
}

impl Load {
    pub(super) fn new(guest: &Net) -> Self {
        Dns::serve(REMOTE, FAR4, DNS_ANSWER);
        let servers = [(REMOTE, FAR4), (REMOTE, FAR6), (guest, HOST4)];
        Self {
            guest: guest.clone(),
            routes: Route::all(guest),
            udp_servers: servers.map(|(net, address)| net.udp((address, UDP_PORT))),
        }
    }

    /// `count` connections, spread over the routes, that have each carried a message.
    pub(super) fn open(&self, count: usize) -> Vec<Pair> {
        let routes = self.routes.iter().cycle().take(count);
        routes.map(Route::open).inspect(chat).collect()
    }

    pub(super) fn run(&self, standing: &[Pair], length: Duration) -> Totals {
        let (bulky, chatty) = standing.split_at(standing.len() / 10);
        let visit = |among: &[Pair], turn: usize, len| {
            converse(&among[turn % among.len()], len);
            2 * len
        };
        let share = SHORT_CONNECTIONS / self.routes.len() as u64;
        thread::scope(|scope| {
            let churn = self.routes.each_ref().map(|route| {
                scope.spawn(move || pace(share, length, |turn| come_and_go(route, turn)))
            });
            let others = [
                scope.spawn(|| pace(MESSAGES, length, |turn| visit(chatty, turn, size(turn)))),
                scope.spawn(|| pace(BULK_TRANSFERS, length, |turn| visit(bulky, turn, MIB))),
                scope.spawn(|| pace(DATAGRAMS, length, |turn| self.echo(turn))),
                scope.spawn(|| pace(LOOKUPS, length, |_| self.look_up())),
                scope.spawn(|| pace(RULES, length, |_| self.add_and_delete_a_rule())),
            ];
            let join = |thread: thread::ScopedJoinHandle<'_, Done>| {
                thread.join().expect("the load has failed")
            };
            let (churn, others) = (churn.map(join), others.map(join));
            let [_, _, echoes, lookups, rules] = others.map(|done| done.turns);
            Totals {
                standing: standing.len(),
                short: churn.iter().map(|done| done.turns).sum(),
                bytes: churn.iter().chain(&others).map(|done| done.bytes).sum(),
                datagrams: 2 * echoes,
                lookups,
                rule_changes: 2 * rules,
            }
        })
    }

    /// A datagram and its answer, on a flow of their own.
    fn echo(&self, turn: usize) -> usize {
        let server = &self.udp_servers[turn % self.udp_servers.len()];
        let to = server.local_addr().expect("it is bound");
        let client = if to.ip() == HOST4 {
            REMOTE
        } else {
            &self.guest
        };
        round_trip(&client.udp_to(to), server, size(turn));
        2 * size(turn)
    }

    fn look_up(&self) -> usize {
        assert_eq!(self.guest.lookup(DNS_FORWARD).as_deref(), Some(DNS_ANSWER));
        0
    }

    /// The connection made under the rule outlives it.
    fn add_and_delete_a_rule(&self) -> usize {
        let address = (HOST4, CHANGING_PORT);
        pesto(&format!("--add -t {CHANGING_PORT}"));
        let pair = REMOTE.pair(&self.guest, address);
        pesto(&format!("--delete -t {CHANGING_PORT}"));
        let refusal = REMOTE.connect(address).err().map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::ConnectionRefused));
        chat(&pair);
        route::close(pair);
        0
    }
}

/// A short connection, which its client and its server take turns to end.
fn come_and_go(route: &Route, turn: usize) -> usize {
    let (client, server) = route.open();
    let pair = match turn % 2 {
        0 => (client, server),
        _ => (server, client),
    };
    converse(&pair, size(turn));
    route::close(pair);
    2 * size(turn)
}

/// Sizes from 1 byte to 16 KiB, in no order.
fn size(turn: usize) -> usize {
    1 + turn * 7919 % (16 << 10)
}

#[derive(Clone, Copy)]
struct Done {
    turns: usize,
    bytes: usize,
}

/// Spreads turns of `work`, which returns the bytes that it has checked, over `length`.
///
/// On a busy machine that takes longer; no turn is left out.
fn pace(per_minute: u64, length: Duration, mut work: impl FnMut(usize) -> usize) -> Done {
    let turns = (per_minute * length.as_secs()).div_ceil(60) as usize;
    let (start, mut bytes) = (Instant::now(), 0);
    for turn in 0..turns {
        let due = length.mul_f64(turn as f64 / turns as f64);
        let early = due.saturating_sub(start.elapsed());
        if early > TICK {
            thread::sleep(early);
        }
        bytes += work(turn);
    }
    Done { turns, bytes }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} standing and {} short connections, {} datagrams, {} lookups, {} rule changes, {} MiB checked",
            self.standing,
            self.short,
            self.datagrams,
            self.lookups,
            self.rule_changes,
            self.bytes / MIB
        )
    }
}
