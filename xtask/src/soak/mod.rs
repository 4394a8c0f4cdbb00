//! `cargo xtask soak`: a long, gentle load that must leave nothing behind.
//!
//! Each link gets a lab and a copy of this program. A wrong byte, a reset or a lost
//! datagram ends that copy at once; what the daemon has kept is judged at the end.

mod footprint;
mod load;
mod route;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use passt_testkit::{Guest, Link, outlast, pace};

use self::footprint::{Cost, Footprint};
use self::load::Load;
use crate::run::{self, Run, cargo};

/// The connections that stay open throughout.
const STANDING: usize = 5000;
/// Enough for every buffer of a fixed size to have been used.
const WARM_UP: Duration = Duration::from_secs(3);
/// Longer than a UDP flow outlives its last datagram.
const EXPIRY: Duration = Duration::from_secs(150);
/// Longer than the daemon waits before it returns freed memory.
const TRIM_MILLISECONDS: u64 = 4500;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The links to soak, all at once, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "tap,stream,vhost-user")]
    links: Vec<LinkName>,
    /// How long the load lasts; every ten minutes bring 100,000 short connections
    #[arg(long, short, default_value = "600", value_parser = clap::value_parser!(u64).range(1..=86400))]
    seconds: u64,
    /// Take the binaries from here instead of building them
    #[arg(long, value_name = "FOLDER")]
    bin_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LinkName {
    Tap,
    Stream,
    VhostUser,
}

impl LinkName {
    fn parts(self) -> (&'static str, Link) {
        match self {
            Self::Tap => ("tap", Link::Tap),
            Self::Stream => ("stream", Link::Stream),
            Self::VhostUser => ("vhost-user", Link::VhostUser),
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    match (&options.bin_dir, &options.links[..]) {
        (Some(binaries), [link]) if run::is_root() => {
            let length = Duration::from_secs(options.seconds);
            passt_testkit::move_into_lab(binaries, 2 * length + 4 * EXPIRY);
            let (name, link) = link.parts();
            soak(name, link, length)
        }
        (Some(binaries), _) => soak_each(options, binaries),
        (None, _) => soak_each(options, &build_binaries()?),
    }
}

/// Builds optimised binaries, and returns their folder.
pub(crate) fn build_binaries() -> Result<PathBuf> {
    cargo("build --release -p pasta -p passt -p pesto").run()?;
    run::output_folder("release")
}

fn soak_each(options: &Options, binaries: &Path) -> Result<()> {
    let mut copies = Vec::new();
    for (name, _) in options.links.iter().map(|link| link.parts()) {
        let mut copy = run::as_root(std::env::current_exe()?);
        copy.args(["soak", "--links", name, "--seconds"])
            .arg(options.seconds.to_string());
        copies.push((name, copy.arg("--bin-dir").arg(binaries).spawn()?));
    }
    let mut failed = Vec::new();
    for (name, mut copy) in copies {
        if !copy.wait()?.success() {
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "failed on {}", failed.join(", "));
    Ok(())
}

fn soak(name: &str, link: Link, length: Duration) -> Result<()> {
    load::shorten_udp_timeouts();
    let guest = Guest::start(link, &load::options());
    let (daemon, load) = (&guest.daemon, Load::new(&guest));
    let fresh = Footprint::of(daemon);
    let settle = || {
        let deadline = Instant::now() + EXPIRY;
        while load::has_flows() && Instant::now() < deadline {
            pace(1000);
        }
        outlast("the time until memory is trimmed", TRIM_MILLISECONDS);
        Footprint::of(daemon)
    };

    load.run(&load.open(STANDING / 100), WARM_UP);
    let before = settle();
    println!("{name}: at the start {fresh}; warmed up {before}");

    let (few, connections) = Cost::of_opening(&load, daemon, STANDING / 10);
    connections.into_iter().for_each(route::close);
    settle();
    let (many, connections) = Cost::of_opening(&load, daemon, STANDING);
    println!("{name}: {few}; {many}");

    let (start, cpu) = (Instant::now(), daemon.cpu_time());
    let totals = load.run(&connections, length);
    let (elapsed, cpu) = (start.elapsed(), daemon.cpu_time() - cpu);
    let loaded = Footprint::of(daemon);
    println!("{name}: in {elapsed:.0?}, with {cpu:.1?} of CPU: {totals}");
    connections.into_iter().for_each(route::close);
    let after = settle();
    println!("{name}: under load {loaded}; at the end {after}");

    ensure!(!load::has_flows(), "{name}: flows were left behind");
    daemon.assert_idle();
    many.ensure_in_proportion_to(&few)?;
    after.ensure_back_at(&before, link)
}
