//! What a row of the table is made of.

use std::fmt;

use clap::ValueEnum;
use passt_testkit::Link;

use self::Contender::{Control, Ours, Released, Upstream};
use self::Direction::Up;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(super) enum Contender {
    Ours,
    /// Our latest release
    Released,
    Upstream,
    Slirp4netns,
    /// The same client on the host
    Native,
    /// Ours again, without the one thing that the row is about
    Control,
}

impl Contender {
    pub(super) fn is_ours(self) -> bool {
        matches!(self, Ours | Control)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Up is from the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Up,
    Down,
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Up { "up" } else { "down" })
    }
}

/// The load, and the figure taken from it.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// What iperf3, with these further options, gets through.
    Rate(Direction, &'static str),
    /// The same, for each second of the translator's CPU time.
    Efficiency(Direction, &'static str),
    /// What this many flows carry when their ends copy nothing.
    Light(Direction, usize),
    /// The slowest second of an upload as a share of the median.
    Steadiness,
    RoundTrips,
    Connections,
    /// This percentile of a round trip each millisecond, beside a download at full rate.
    RequestBesideDownload(u8),
    /// The rate of that download.
    DownloadBesideRequests,
    /// The median of a round trip each 250 ms, beside a download of 32 KiB each millisecond.
    OccasionalRequest,
    StartUp,
    Memory,
}

/// The way from the client to the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// From a namespace to the remote machine.
    Link(Link),
    /// From a real VM to the remote machine.
    Qemu(Link),
    /// From the container's loopback to the host's (up), or the reverse.
    Splice(Direction),
}

/// The default congestion control of every namespace and guest in a run.
#[derive(Clone, Copy)]
pub(super) enum Congestion {
    Reno,
    Bbr,
}

impl Congestion {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Reno => "reno",
            Self::Bbr => "bbr",
        }
    }
}

/// The conditions of a run.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub(super) path: Path,
    pub(super) congestion: Congestion,
    pub(super) mtu: u16,
    pub(super) threads: usize,
    /// Only a name is allowed, and flows are logged.
    pub(super) fenced: bool,
    pub(super) large_send_buffers: bool,
    pub(super) round_trip_ms: u64,
}

/// A bound on our figure: as a multiple of another contender's, or in the row's unit.
#[derive(Clone, Copy)]
pub(super) struct Goal {
    pub(super) bound: f64,
    pub(super) versus: Option<Contender>,
}

pub(super) fn times(bound: f64, contender: Contender) -> Goal {
    Goal {
        bound,
        versus: Some(contender),
    }
}

pub(super) fn absolute(bound: f64) -> Goal {
    Goal {
        bound,
        versus: None,
    }
}

pub(super) struct Row {
    pub(super) name: String,
    pub(super) title: String,
    pub(super) work: Work,
    pub(super) setting: Setting,
    pub(super) control: Option<Setting>,
    rivals: &'static [Contender],
    pub(super) goals: Vec<Goal>,
}

impl Row {
    pub(super) fn new(
        name: impl Into<String>,
        title: impl Into<String>,
        work: Work,
        setting: Setting,
    ) -> Self {
        let (name, title) = (name.into(), title.into());
        Self {
            name,
            title,
            work,
            setting,
            control: None,
            rivals: &[Released, Upstream],
            goals: vec![],
        }
    }

    pub(super) fn against(self, rivals: &'static [Contender]) -> Self {
        Self { rivals, ..self }
    }

    pub(super) fn control(self, control: Setting) -> Self {
        Self {
            control: Some(control),
            ..self
        }
    }

    pub(super) fn goal(mut self, goal: Goal) -> Self {
        self.goals.push(goal);
        self
    }

    /// Adds that we may not fall more than a tenth behind the release.
    pub(super) fn keeping_up_with_release(self) -> Self {
        if !self.rivals.contains(&Released) {
            return self;
        }
        let bound = if self.less_is_better() { 1.11 } else { 0.9 };
        self.goal(times(bound, Released))
    }

    pub(super) fn is_tcp_upload(&self) -> bool {
        match self.work {
            Work::Rate(way, options) => way == Up && !options.contains("--udp"),
            Work::Light(way, _) => way == Up,
            _ => false,
        }
    }

    pub(super) fn contenders(&self) -> Vec<Contender> {
        [
            &[Ours],
            self.rivals,
            self.control.map(|_| Control).as_slice(),
        ]
        .concat()
    }

    pub(super) fn is_long(&self) -> bool {
        matches!(self.work, Work::Steadiness)
    }

    pub(super) fn less_is_better(&self) -> bool {
        matches!(
            self.work,
            Work::RequestBesideDownload(_) | Work::OccasionalRequest | Work::StartUp | Work::Memory
        )
    }

    pub(super) fn unit(&self) -> &'static str {
        match self.work {
            Work::Rate(..) | Work::Light(..) | Work::DownloadBesideRequests => "Gb/s",
            Work::Efficiency(..) => "Gb per CPU-second",
            Work::Steadiness => "of the median",
            Work::RoundTrips | Work::Connections => "thousand/s",
            Work::RequestBesideDownload(_) | Work::OccasionalRequest => "µs",
            Work::StartUp => "ms",

            Work::Memory => "MiB",
        }
    }

    /// Such as `≥ 0.5 × native, ≥ 0.9 × released`.
    pub(super) fn targets(&self) -> String {
        let sign = if self.less_is_better() { '≤' } else { '≥' };
        let each = self
            .goals
            .iter()
            .map(|&Goal { bound, versus }| match versus {
                Some(contender) => format!("{sign} {bound} × {contender}"),
                None => format!("{sign} {bound} {}", self.unit()),
            });
        each.collect::<Vec<_>>().join(", ")
    }
}
