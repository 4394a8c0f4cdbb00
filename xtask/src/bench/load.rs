//! The loads: iperf3 for bulk, and our own for round trips and connections.
//!
//! Ours return how many seconds each repetition took.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use passt_testkit::{Net, accept, eventually};
use serde_json::Value;

use super::measure::Route;
use super::row::Direction;

pub(super) const IPERF_PORT: u16 = 5201;
const ECHO_PORT: u16 = 7000;
const STREAM_PORT: u16 = 7001;
const MESSAGE_LEN: usize = 64;

/// An iperf3 server.
pub(super) struct Iperf(IpAddr);

impl Iperf {
    /// Starts one in `net`, which clients reach as `address`.
    pub(super) fn serve(net: &Net, address: IpAddr) -> Self {
        // A bound server answers UDP from the address that was asked. Spliced
        // connections, though, may arrive on any of the namespace's addresses.
        let bind = if address.is_loopback() {
            String::new()
        } else {
            format!("--bind {address}")
        };
        net.spawn(&format!(
            "iperf3 --server --port {IPERF_PORT} --interval 0 {bind} >&2"
        ));
        eventually("iperf3 listens", || net.listens_on(IPERF_PORT));
        Self(address)
    }

    /// The command of a client that prints a [`Report`].
    pub(super) fn command(&self, way: Direction, options: &str, length: Duration) -> String {
        let reverse = if way == Direction::Down {
            "--reverse"
        } else {
            ""
        };
        let (address, seconds) = (self.0, length.as_secs());
        format!(
            "iperf3 --client {address} --port {IPERF_PORT} --json --time {seconds} {reverse} {options}"
        )
    }
}

/// What an iperf3 client printed.
pub(super) struct Report(Value);

impl Report {
    pub(super) fn parse(json: &str) -> Result<Self> {
        let report: Value =
            serde_json::from_str(json).with_context(|| format!("iperf3 printed: {json}"))?;
        if let Some(error) = report.get("error") {
            bail!("iperf3: {error}");
        }
        Ok(Self(report))
    }

    /// The gigabits a second that arrived.
    pub(super) fn rate(&self) -> Result<f64> {
        Ok(number(&self.0, "/end/sum_received/bits_per_second")? / 1e9)
    }

    /// The gigabits that arrived.
    pub(super) fn gigabits(&self) -> Result<f64> {
        Ok(number(&self.0, "/end/sum_received/bytes")? * 8.0 / 1e9)
    }

    /// The rate of each second.
    pub(super) fn seconds(&self) -> Result<Vec<f64>> {
        let intervals = self.0["intervals"]
            .as_array()
            .context("iperf3 gave no intervals")?;
        let whole = intervals
            .iter()
            .filter(|interval| interval["sum"]["seconds"].as_f64() > Some(0.5));
        whole
            .map(|interval| number(interval, "/sum/bits_per_second"))
            .collect()
    }
}

fn number(json: &Value, pointer: &str) -> Result<f64> {
    let number = json.pointer(pointer).and_then(Value::as_f64);
    number.with_context(|| format!("iperf3 gave no {pointer}: it must be version 3.11 or later"))
}

pub(super) fn round_trips(route: &Route, length: Duration) -> io::Result<Vec<f64>> {
    let client = echo_connection(route)?;
    repeat(length, Duration::ZERO, || ask(&client))
}

/// With a pause after each, so that good spells do not outweigh bad ones by their number.
pub(super) fn paced_round_trips(
    route: &Route,
    length: Duration,
    pause: Duration,
) -> io::Result<Vec<f64>> {
    let client = echo_connection(route)?;
    repeat(length, pause, || ask(&client))
}

fn echo_connection(route: &Route) -> io::Result<TcpStream> {
    let (client, server) = route.client.pair(&route.server, (route.address, ECHO_PORT));
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    thread::spawn(move || while answer(&server).is_ok() {});
    Ok(client)
}

/// One after the other, each with one round trip. The server closes first, so ports last.
pub(super) fn connections(route: &Route, length: Duration) -> io::Result<Vec<f64>> {
    let listener = route.server.listen((route.address, ECHO_PORT));
    thread::spawn(move || while answer(&accept(&listener)).is_ok() {});
    route.client.enter(|| {
        repeat(length, Duration::ZERO, || {
            let mut client = TcpStream::connect((route.address, ECHO_PORT))?;
            ask(&client)?;
            client.read(&mut [0]).map(drop)
        })
    })
}

/// Starts a download of 32 KiB each millisecond, which ends with the process.
pub(super) fn start_paced_download(route: &Route) {
    let (mut client, mut server) = route
        .client
        .pair(&route.server, (route.address, STREAM_PORT));
    let (piece, mut room) = (vec![0; 32 << 10], vec![0; 1 << 20]);
    thread::spawn(move || {
        while server.write_all(&piece).is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
    });
    thread::spawn(move || while let Ok(1..) = client.read(&mut room) {});
}

fn ask(mut stream: &TcpStream) -> io::Result<()> {
    let mut message = [0; MESSAGE_LEN];
    stream.write_all(&message)?;
    stream.read_exact(&mut message)
}

fn answer(mut stream: &TcpStream) -> io::Result<()> {
    let mut message = [0; MESSAGE_LEN];
    stream.read_exact(&mut message)?;
    stream.write_all(&message)
}

fn repeat(
    length: Duration,
    pause: Duration,
    mut once: impl FnMut() -> io::Result<()>,
) -> io::Result<Vec<f64>> {
    // The first time resolves neighbours and sets the flow up.
    once()?;
    let start = Instant::now();
    let (mut last, mut seconds) = (start, Vec::new());
    while last - start < length {
        once()?;
        let now = Instant::now();
        seconds.push((now - last).as_secs_f64());
        last = if pause.is_zero() {
            now
        } else {
            thread::sleep(pause);
            Instant::now()
        };
    }
    Ok(seconds)
}
