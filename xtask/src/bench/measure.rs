//! Taking one figure, in a lab of its own.

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use passt_testkit::{
    Container, Dns, FAR4, Guest, HOST, Impairment, Link, MIB, Net, Process, Qemu, REMOTE, USER,
    eventually, impair_uplink, move_into_lab, outlast, spawn_as_user,
};

use super::figures::percentile;
use super::light;
use super::load::{self, IPERF_PORT, Iperf, Report};
use super::row::{Congestion, Contender, Direction, Path, Setting, Work};
use super::rows;
use crate::run::{Run, command};

/// What a run may take beyond its length.
const GRACE: Duration = Duration::from_secs(45);
const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);
const STARTS: usize = 21;
const CONGESTION: &str = "net.ipv4.tcp_congestion_control";
const REQUEST_PAUSE: Duration = Duration::from_millis(1);
const OCCASIONAL_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(crate) struct Measurement {
    row: String,
    contender: Contender,
    seconds: u64,
    binaries: PathBuf,
}

impl Measurement {
    /// Prints the figure.
    pub(crate) fn take(&self) -> Result<()> {
        let row = rows::all()
            .into_iter()
            .find(|row| row.name == self.row)
            .context("no such row")?;
        let setting = row
            .control
            .filter(|_| self.contender == Contender::Control)
            .unwrap_or(row.setting);
        let length = Duration::from_secs(self.seconds);
        move_into_lab(&self.binaries, length + GRACE);
        for machine in [HOST, REMOTE] {
            machine.sysctl(CONGESTION, setting.congestion.name());
        }
        if setting.large_send_buffers {
            HOST.sysctl(
                "net.ipv4.tcp_wmem",
                &format!("{} {} {}", 16 * MIB, 32 * MIB, 64 * MIB),
            );
        }
        if setting.round_trip_ms > 0 {
            impair_uplink(Impairment::round_trip(Duration::from_millis(
                setting.round_trip_ms,
            )));
        }
        let figure = match (row.work, setting.path) {
            (Work::StartUp, _) => start_up()?,
            (Work::Efficiency(way, options), Path::Qemu(link)) => under_qemu(
                link,
                setting,
                &Iperf::serve(REMOTE, FAR4).command(way, options, length),
            )?,
            (work, _) => run(work, &Route::lay(self.contender, setting), length)?,
        };
        println!("{figure}");
        Ok(())
    }
}

/// Where the client and the server are, with the contender running between them.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) client: Net,
    pub(super) server: Net,
    pub(super) address: IpAddr,
}

/// Starts passt or pasta as `setting` says, and returns its guest.
fn start_guest(link: Link, options: &str, setting: Setting) -> Net {
    let mut options = format!("--mtu {} {options}", setting.mtu);
    if setting.threads > 1 {
        options += &format!(" --threads {}", setting.threads);
    }
    if setting.fenced {
        options += " --allow '*.lab.test' --deny any --flow-log flows.json";
    }
    let guest = Net::clone(&Guest::start(link, &options));
    if setting.fenced {
        // The answer is what opens the server's address.
        Dns::serve(REMOTE, FAR4, &FAR4.to_string());
        assert_eq!(guest.lookup(FAR4), Some(FAR4.to_string()));
    }
    guest
}

impl Route {
    fn lay(contender: Contender, setting: Setting) -> Self {
        let guest = |link, options: &str| {
            let guest = match contender {
                Contender::Native => HOST.clone(),
                Contender::Slirp4netns => slirp4netns(setting.mtu),
                _ => start_guest(link, options, setting),
            };
            pin_congestion(&guest, setting.congestion);
            guest
        };
        let (client, server, address) = match setting.path {
            Path::Splice(Direction::Up) => (
                guest(Link::Tap, &format!("-T {IPERF_PORT}")),
                HOST.clone(),
                LOOPBACK,
            ),
            Path::Splice(Direction::Down) => (
                HOST.clone(),
                guest(Link::Tap, &format!("-t {IPERF_PORT}")),
                LOOPBACK,
            ),
            // These are pasta's defaults, which the lab would turn off.
            Path::Link(Link::Tap) => (
                guest(Link::Tap, "-t auto -u auto -T auto -U auto"),
                REMOTE.clone(),
                FAR4,
            ),
            Path::Link(link) | Path::Qemu(link) => (guest(link, ""), REMOTE.clone(), FAR4),
        };
        Self {
            client,
            server,
            address,
        }
    }

    fn iperf(&self, way: Direction, options: &str, length: Duration) -> Result<Report> {
        let command = Iperf::serve(&self.server, self.address).command(way, options, length);
        Report::parse(&self.client.try_sh(&command).stdout)
    }
}

/// A new namespace has the machine's default, whatever the lab's host has. What the
/// translator has put in its place stays: that is part of what is measured.
fn pin_congestion(guest: &Net, congestion: Congestion) {
    let default = |net: &Net| net.sh(&format!("sysctl -n {CONGESTION}"));
    let is_untouched = guest.sh(&format!("unshare --net sysctl -n {CONGESTION}")) == default(guest);
    if is_untouched {
        guest.sysctl(CONGESTION, congestion.name());
    }
}

fn run(work: Work, route: &Route, length: Duration) -> Result<f64> {
    Ok(match work {
        Work::Rate(way, options) => route.iperf(way, options, length)?.rate()?,
        Work::Efficiency(way, options) => {
            let before = cpu_time();
            let report = route.iperf(way, options, length)?;
            report.gigabits()? / (cpu_time() - before).as_secs_f64()
        }
        Work::Light(way, flows) => light::rate(route, way, flows, length)?,
        Work::Steadiness => {
            let seconds = route.iperf(Direction::Up, "", length)?.seconds()?;
            percentile(&seconds, 0) / percentile(&seconds, 50)
        }
        Work::RoundTrips => thousands_a_second(&load::round_trips(route, length)?),
        Work::Connections => thousands_a_second(&load::connections(route, length)?),
        Work::RequestBesideDownload(rank) => {
            percentile(&requests_beside_download(route, length)?, rank) * 1e6
        }
        Work::DownloadBesideRequests => download_beside_requests(route, length)?,
        Work::OccasionalRequest => {
            load::start_paced_download(route);
            // Longer than other runs, for there are only four requests in a second.
            percentile(
                &load::paced_round_trips(route, 3 * length, OCCASIONAL_PAUSE)?,
                50,
            ) * 1e6
        }
        Work::StartUp => start_up()?,
        Work::Memory => {
            outlast("the work of starting up", 300);
            translator().iter().map(Process::resident).sum::<usize>() as f64 / MIB as f64
        }
    })
}

fn thousands_a_second(seconds: &[f64]) -> f64 {
    seconds.len() as f64 / seconds.iter().sum::<f64>() / 1e3
}

fn requests_beside_download(route: &Route, length: Duration) -> Result<Vec<f64>> {
    let iperf = Iperf::serve(&route.server, route.address);
    let bulk = route
        .client
        .spawn(&iperf.command(Direction::Down, "", length + GRACE));
    outlast("the download's slow start", 300);
    let seconds = load::paced_round_trips(route, length, REQUEST_PAUSE)?;
    anyhow::ensure!(bulk.is_alive(), "the download ended early");
    Ok(seconds)
}

fn download_beside_requests(route: &Route, length: Duration) -> Result<f64> {
    let same_route = route.clone();
    let requests =
        thread::spawn(move || load::paced_round_trips(&same_route, length + GRACE, REQUEST_PAUSE));
    let report = route.iperf(Direction::Down, "", length)?;
    anyhow::ensure!(!requests.is_finished(), "the requests ended early");
    report.rate()
}

fn under_qemu(link: Link, setting: Setting, iperf: &str) -> Result<f64> {
    let (_, socket) = link.passt(&format!("--mtu {}", setting.mtu));
    let script = format!(
        "sysctl -qw {CONGESTION}={} && {iperf}",
        setting.congestion.name()
    );
    let vm = Qemu::start(&Qemu::network(link, &socket), &script);
    vm.wait_for("JOB-START");
    let before = cpu_time();
    let report = Report::parse(&vm.finish())?;
    Ok(report.gigabits()? / (cpu_time() - before).as_secs_f64())
}

/// The median time, in milliseconds, until pasta has exited and released its output.
fn start_up() -> Result<f64> {
    let start_once = |_| {
        let holder = Container::start().holder;
        let mut pasta = command(&format!(
            "pasta --config-net --dns-forward 169.254.1.1 -t none -u none -T none -U none --no-map-gw --quiet \
             --userns {} --netns {} --map-guest-addr 169.254.1.2",
            holder.proc("ns/user"),
            holder.proc("ns/net"),
        ));
        let start = Instant::now();
        pasta.uid(USER).gid(USER).read()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    Ok(percentile(
        &(0..STARTS).map(start_once).collect::<Result<Vec<f64>>>()?,
        50,
    ))
}

fn slirp4netns(mtu: u16) -> Net {
    let container = Container::start();
    spawn_as_user(&format!(
        "slirp4netns --configure --mtu {mtu} {} eth0",
        container.holder.pid
    ));
    eventually("slirp4netns is ready", || {
        container.try_sh("ip route").stdout.contains("default")
    });
    container.clone()
}

/// Every process of the contender, helpers included.
fn translator() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Process::new));
    let belongs = |name: String| {
        ["pasta", "passt", "slirp4netns"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let all: Vec<Process> = processes
        .filter(|process| process.is_alive() && process.status("Name").is_some_and(belongs))
        .collect();
    assert!(!all.is_empty(), "the contender has exited");
    all
}

fn cpu_time() -> Duration {
    translator().iter().map(Process::cpu_time).sum()
}
