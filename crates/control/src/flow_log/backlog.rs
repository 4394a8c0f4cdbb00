//! What waits to be written: lines, and the counts that a flood was folded into.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use super::FlowRecord;
use super::destinations::{Destination, Destinations, Peer, Seen};
use super::line::Line;

/// After this long, every destination is new again.
const PERIOD: Duration = Duration::from_secs(10);
/// The lines for one peer in a period, after which only first lines are not folded.
const LINES_PER_PEER: u32 = 2000;
/// How long events are folded before their counts are written.
const FOLD_TIME: Duration = Duration::from_millis(500);
/// What a line takes besides its text: its place in a queue that doubles, and malloc's header.
const LINE_OVERHEAD: usize = 2 * size_of::<Line>() + 16;

#[derive(Debug)]
pub(super) struct Backlog {
    /// The bytes for `lines`, for the counts, and for counts that have become lines: each.
    room: usize,
    lines: VecDeque<Line>,
    queued_bytes: usize,
    period_end: Instant,
    destinations: Destinations,
    /// Lines in this period. Peers that `destinations` has no room for share `None`.
    spent: HashMap<Option<Peer>, u32>,
    folded: HashMap<Destination, Box<FlowRecord>>,
    /// Events for which `destinations` has no room.
    dropped: HashMap<Option<Peer>, u64>,
    /// When the counts are to be written, if there are any.
    counts_due: Option<Instant>,
}

impl Backlog {
    pub(super) fn new(memory_limit: usize, now: Instant) -> Self {
        let room = memory_limit / 3;
        Self {
            room,
            lines: VecDeque::new(),
            queued_bytes: 0,
            period_end: now + PERIOD,
            destinations: Destinations::within(room),
            spent: HashMap::new(),
            folded: HashMap::new(),
            dropped: HashMap::new(),
            counts_due: None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.counts_due.is_none()
    }

    /// How many events wait.
    pub(super) fn events(&self) -> u64 {
        let lines = self.lines.iter().map(|line| line.events);
        let folded = self.folded.values().map(|record| record.events());
        lines
            .chain(folded)
            .chain(self.dropped.values().copied())
            .sum()
    }

    pub(super) fn add(&mut self, record: FlowRecord, now: Instant) {
        // Counts are bounded by the table that they belong to, so it stays until they are out.
        if now >= self.period_end && self.counts_due.is_none() {
            self.begin_period(now);
        }
        let seen = self.destinations.note(&record);
        let (peer, destination) = match seen {
            Seen::First(peer, destination) | Seen::Again(peer, destination) => {
                (Some(peer), Some(destination))
            }
            Seen::OnlyPeer(peer) => (Some(peer), None),
            Seen::Nothing => (None, None),
        };
        let has_room = self.has_room();
        let spent = self.spent.entry(peer).or_default();
        if has_room && (*spent < LINES_PER_PEER || matches!(seen, Seen::First(..))) {
            *spent += 1;
            return self.push(record.line());
        }
        self.counts_due.get_or_insert(now + FOLD_TIME);
        match destination {
            Some(destination) => self.fold(destination, record),
            None => *self.dropped.entry(peer).or_default() += 1,
        }
    }

    /// Adds a line that is about no flow, and so is never folded.
    pub(super) fn add_line(&mut self, line: Line, now: Instant) {
        match self.has_room() {
            true => self.push(line),
            false => self.add_dropped(line.events, now),
        }
    }

    /// Counts events that never got here.
    pub(super) fn add_dropped(&mut self, count: u64, now: Instant) {
        self.counts_due.get_or_insert(now + FOLD_TIME);
        *self.dropped.entry(None).or_default() += count;
    }

    fn fold(&mut self, destination: Destination, record: FlowRecord) {
        match self.folded.get_mut(&destination) {
            Some(earlier) => earlier.absorb(&record),
            None => _ = self.folded.insert(destination, record.into()),
        }
    }

    fn begin_period(&mut self, now: Instant) {
        self.period_end = now + PERIOD;
        self.destinations = Destinations::within(self.room);
        self.spent = HashMap::new();
    }

    fn has_room(&self) -> bool {
        self.queued_bytes < self.room
    }

    fn push(&mut self, line: Line) {
        self.queued_bytes += line.text.len() + LINE_OVERHEAD;
        self.lines.push_back(line);
    }

    /// Turns the counts into lines, if they are due or `is_last`.
    ///
    /// It waits until the queue has room, which the counts may then exceed by their own size.
    pub(super) fn queue_counts(&mut self, now: Instant, is_last: bool) {
        let is_due = self.counts_due.is_some_and(|due| is_last || now >= due);
        if !is_due || !self.has_room() {
            return;
        }
        self.counts_due = None;
        for record in mem::take(&mut self.folded).into_values() {
            self.push(record.line());
        }
        for (peer, count) in mem::take(&mut self.dropped) {
            self.push(Line::dropped(count, peer.map(|peer| peer.address)));
        }
        if now >= self.period_end {
            self.begin_period(now);
        }
    }

    /// Copies the oldest lines to `text`, at least one and otherwise up to `max` bytes.
    /// Returns their number.
    pub(super) fn peek(&self, text: &mut Vec<u8>, max: usize) -> usize {
        text.clear();
        let fits = |line: &&Line| {
            let fits = text.is_empty() || text.len() + line.text.len() <= max;
            text.extend_from_slice(if fits { &line.text } else { &[] });
            fits
        };
        self.lines.iter().take_while(fits).count()
    }

    /// Forgets the oldest `count` lines.
    pub(super) fn consume(&mut self, count: usize) {
        for line in self.lines.drain(..count) {
            self.queued_bytes -= line.text.len() + LINE_OVERHEAD;
        }
        if self.lines.is_empty() {
            self.lines = VecDeque::new();
        }
    }
}
