//! What the daemon holds, and what connections cost it.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use passt_testkit::{Link, Process};

use super::load::Load;
use super::route::Pair;

/// The heap's pages in part use, and the ends of buffers, which are not given back.
const MEMORY_SLACK_KIB: usize = 512;
/// pasta makes sockets in the namespace 16 at a time, and keeps two pipes.
const STOCKED_DESCRIPTORS: usize = 16 + 4;
/// With ten times the connections, each may cost this much more. A quadratic cost would be 10.
const TOLERANCE: u32 = 2;
/// New flows first fill what room the heap's pages have.
const HEAP_ROOM_KIB: usize = 64;

pub(super) struct Footprint {
    descriptors: usize,
    /// Resident, without the program's code and the guest's memory.
    memory_kib: usize,
}

impl Footprint {
    pub(super) fn of(daemon: &Process) -> Self {
        let memory = daemon.status("RssAnon").and_then(|kib| kib.parse().ok());
        Self {
            descriptors: daemon.descriptors(),
            memory_kib: memory.expect("the daemon is gone"),
        }
    }

    pub(super) fn ensure_back_at(&self, before: &Self, link: Link) -> Result<()> {
        let stock = usize::from(link == Link::Tap) * STOCKED_DESCRIPTORS;
        ensure!(
            self.descriptors <= before.descriptors + stock
                && self.memory_kib <= before.memory_kib + MEMORY_SLACK_KIB,
            "began with {before}, but ended with {self}"
        );
        Ok(())
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} descriptors, {} KiB",
            self.descriptors, self.memory_kib
        )
    }
}

/// What it takes to open some connections and pass a message on each.
pub(super) struct Cost {
    connections: usize,
    memory_kib: usize,
    cpu: Duration,
}

impl Cost {
    pub(super) fn of_opening(load: &Load, daemon: &Process, count: usize) -> (Self, Vec<Pair>) {
        let (before, cpu) = (Footprint::of(daemon), daemon.cpu_time());
        let connections = load.open(count);
        let cost = Self {
            connections: count,
            cpu: daemon.cpu_time() - cpu,
            memory_kib: Footprint::of(daemon)
                .memory_kib
                .saturating_sub(before.memory_kib),
        };
        (cost, connections)
    }

    pub(super) fn ensure_in_proportion_to(&self, few: &Self) -> Result<()> {
        let factor = (self.connections / few.connections) as u32 * TOLERANCE;
        ensure!(
            self.cpu <= few.cpu * factor
                && self.memory_kib <= (few.memory_kib + HEAP_ROOM_KIB) * factor as usize,
            "{few}, but {self}"
        );
        Ok(())
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} connections take {} KiB and {} ms of CPU",
            self.connections,
            self.memory_kib,
            self.cpu.as_millis()
        )
    }
}
