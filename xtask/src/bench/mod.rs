//! `cargo xtask bench`.
//!
//! Each figure is taken in a fresh lab by an optimised copy of this program. Within a row
//! the contenders take turns, round after round, so that a busy spell of the machine falls
//! on all of them. Only ratios within a row mean much.

mod chart;
mod figures;
mod light;
mod load;
mod measure;
mod page;
mod row;
mod rows;
mod upstream;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::figures::Figures;
pub(crate) use self::measure::Measurement;
use self::row::{Contender, Row};
use crate::released::Release;
use crate::run::{self, Run, cargo};
use crate::setup;

const ROUNDS: usize = 5;
/// A VM takes many seconds to boot.
const ROUNDS_UNDER_QEMU: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only rows whose name contains one of these; NAME$ must end there, ^NAME start there
    filters: Vec<String>,
    /// Name the rows and their targets, and run nothing
    #[arg(long)]
    list: bool,
    /// Run the long rows, which look for a collapse, instead of the others
    #[arg(long)]
    long: bool,
    /// How often each contender runs [default: 5, under QEMU 3, and 1 with --long]
    #[arg(long, short, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// How long each run lasts [default: 1, or 50 with --long]
    #[arg(long, short, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: Option<u64>,
    /// Who runs, separated by commas [default: all]
    #[arg(long, short, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Take our binaries from here instead of building them
    #[arg(long, value_name = "FOLDER")]
    ours: Option<PathBuf>,
    /// Take the latest release's binaries from here instead of building them
    #[arg(long, value_name = "FOLDER")]
    released: Option<PathBuf>,
    /// Take upstream's binaries from here instead of Debian unstable
    #[arg(long, value_name = "FOLDER")]
    upstream: Option<PathBuf>,
    /// The Cargo profile for our binaries and the load generators
    #[arg(long, default_value = "release")]
    profile: String,

    /// Replace the table and the chart in docs/performance.md, which show one whole run
    #[arg(long, conflicts_with_all = ["filters", "long"])]
    write: bool,
}

impl Options {
    fn selects(&self, row: &Row) -> bool {
        let anchored = format!("^{}$", row.name);
        let named = self.filters.iter().any(|filter| anchored.contains(filter));
        row.is_long() == self.long && (named || self.filters.is_empty())
    }

    fn contenders_of(&self, row: &Row) -> Vec<Contender> {
        let mut all = row.contenders();
        all.retain(|contender| self.contenders.is_empty() || self.contenders.contains(contender));
        all
    }

    fn rounds_of(&self, row: &Row) -> usize {
        let default = match row.setting.path {
            _ if row.is_long() => 1,
            row::Path::Qemu(_) => ROUNDS_UNDER_QEMU,
            _ => ROUNDS,
        };
        self.rounds.map_or(default, usize::from)
    }

    fn seconds(&self) -> u64 {
        self.seconds.unwrap_or(if self.long { 50 } else { 1 })
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut rows = rows::all();
    rows.retain(|row| options.selects(row));
    ensure!(
        !rows.is_empty(),
        "no row matches {:?}: see --list and --long",
        options.filters
    );
    if options.list {
        for row in &rows {
            println!(
                "{:26} {} ({}). {}",
                row.name,
                row.title,
                row.unit(),
                row.targets()
            );
        }
        return Ok(());
    }

    let mut bench = Bench::prepare(options, &rows)?;
    let (mut short, mut results) = (Vec::new(), Vec::new());
    for row in rows {
        let figures = bench.run_row(&row);
        println!("{}", figures.summary(&row));
        if figures.meets(&row) == Some(false) {
            short.push(row.name.clone());
        }
        results.push((row, figures));
    }
    if options.write {
        page::write(&results, &bench.conditions())?;
    }
    if !short.is_empty() {
        println!("Short of the target: {}", short.join(" "));
    }

    ensure!(
        bench.our_failures == 0,
        "{} of our runs failed",
        bench.our_failures
    );
    Ok(())
}

struct Bench<'a> {
    options: &'a Options,
    worker: PathBuf,
    ours: PathBuf,
    released: PathBuf,
    upstream: PathBuf,
    runs: usize,
    done: usize,
    our_failures: usize,
}

impl<'a> Bench<'a> {
    fn prepare(options: &'a Options, rows: &[Row]) -> Result<Self> {
        let built = run::output_folder(&options.profile)?;
        let runs: Vec<Contender> = rows
            .iter()
            .flat_map(|row| options.contenders_of(row).repeat(options.rounds_of(row)))
            .collect();
        let [.., latest] = Release::ALL;
        let released = match &options.released {
            None if runs.contains(&Contender::Released) => latest.build(&options.profile)?,
            folder => folder.clone().unwrap_or_default(),
        };
        let upstream = match &options.upstream {
            None if runs.contains(&Contender::Upstream) => upstream::fetch(options.write)?,
            folder => folder.clone().unwrap_or_default(),
        };
        let bench = Self {
            released,
            upstream,
            options,
            worker: built.join("examples/xtask"),
            ours: options.ours.clone().unwrap_or(built),

            runs: runs.len(),
            done: 0,
            our_failures: 0,
        };
        setup::ensure()?;
        // Apart, so that our binaries get no features that only the tools ask for.
        let build = format!("build --profile {}", options.profile);
        cargo(&format!("{build} --package xtask --example xtask")).run()?;
        if options.ours.is_none() {
            cargo(&format!("{build} --package pasta --package passt")).run()?;
        }
        for (contender, option) in [
            (Contender::Ours, "--ours"),
            (Contender::Released, "--released"),
            (Contender::Upstream, "--upstream"),
        ] {
            let folder = bench.binaries_of(contender);
            ensure!(
                !runs.contains(&contender) || folder.join("pasta").exists(),
                "no pasta in {}: name a folder with {option}, or choose --contenders",
                folder.display()
            );
        }
        Ok(bench)
    }

    fn run_row(&mut self, row: &Row) -> Figures {
        let mut contenders = self.options.contenders_of(row);
        let mut figures = Figures::default();
        for _ in 0..self.options.rounds_of(row) {
            for &contender in &contenders {
                self.done += 1;
                eprint!("[{}/{}] {} {contender}: ", self.done, self.runs, row.name);
                match self.measure(row, contender) {
                    Ok(figure) => {
                        eprintln!("{} {}", figures::rounded(figure), row.unit());
                        figures.add(contender, figure);
                    }
                    Err(error) => {
                        eprintln!("{error:#}");
                        self.our_failures += usize::from(contender.is_ours());
                    }
                }
            }
            // Nobody is always first.
            contenders.reverse();
        }
        figures
    }

    fn measure(&self, row: &Row, contender: Contender) -> Result<f64> {
        let output = run::as_root(&self.worker)
            .args([
                "measure",
                &row.name,
                &contender.to_string(),
                &self.options.seconds().to_string(),
            ])
            .arg(self.binaries_of(contender))
            .output()?;
        let [printed, log] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let figure = printed.lines().last().and_then(|line| line.parse().ok());
        figure.with_context(|| format!("failed ({})\n{log}", output.status))
    }

    fn binaries_of(&self, contender: Contender) -> &Path {
        match contender {
            Contender::Upstream => &self.upstream,
            Contender::Released => &self.released,
            _ => &self.ours,
        }
    }

    /// The machine, the upstream and the number of runs, as a sentence for the page.
    fn conditions(&self) -> String {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let processors = read("/proc/cpuinfo");
        let mut models = processors
            .lines()
            .filter(|line| line.starts_with("model name"));
        let model = models
            .find_map(|line| line.split_once(": "))
            .map_or(std::env::consts::ARCH, |(_, model)| model);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let kernel = read("/proc/sys/kernel/osrelease");
        let kernel = kernel.trim().split('-').next().unwrap_or_default();
        let version = std::process::Command::new(self.upstream.join("pasta"))
            .arg("--version")
            .read()
            .unwrap_or_default();
        let version = version.lines().next().unwrap_or_default();
        let avx2 = if self.upstream.join("pasta.avx2").exists() {
            "with"
        } else {
            "without"
        };
        let rounds = self.options.rounds.map_or(
            format!("{ROUNDS} (under QEMU, {ROUNDS_UNDER_QEMU})"),
            |rounds| rounds.to_string(),
        );
        format!(
            "{cores} cores of {model}, Linux {kernel}. Upstream is `{version}`, {avx2} its AVX2 variant.\n\
             Each figure is the median of {rounds} runs of {} s, with the lowest and the highest.",
            self.options.seconds()
        )
    }
}
