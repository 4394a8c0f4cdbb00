//! Which resolver to ask next, and whose reply to believe, over UDP and TCP alike.
//!
//! A [`Health`] outlives queries and remembers who has been silent. A [`Failover`]
//! follows one query, or one connection, from resolver to resolver.

use std::time::{Duration, Instant};

/// How long a resolver may stay silent before the next is asked.
const REPLY_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a silent resolver counts as merely slow. Clients give up after five seconds.
const SLOW: Duration = Duration::from_secs(4);
/// The silences in a row after which a resolver is no longer waited for.
const SILENCES_TO_DEMOTE: u8 = 3;
/// How often a resolver that seems dead is tried again.
const RECHECK: Duration = Duration::from_secs(3);

/// How a resolver is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Several resolvers can be asked at once.
    Udp,
    /// Asking the next resolver gives up on the one before.
    Tcp,
}

/// What a resolver has said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// An answer, or an accepted connection.
    Answer,
    /// "No such name", or no record of that type. A resolver before it may know better.
    Negative,
    /// SERVFAIL, NOTIMP or REFUSED, after which glibc also goes on.
    Failure,
}

impl Reply {
    /// Reads the header of a response (RFC 1035, 4.1.1). What has none is passed on as an answer.
    pub fn of(message: &[u8]) -> Self {
        const TRUNCATED: u8 = 0x02;
        let Some(&[_, _, flags, code, _, _, count_high, count_low]) = message.first_chunk() else {
            return Self::Answer;
        };
        match code & 0xf {
            2 | 4 | 5 => Self::Failure,
            3 => Self::Negative,
            0 if [count_high, count_low] == [0, 0] && flags & TRUNCATED == 0 => Self::Negative,
            _ => Self::Answer,
        }
    }
}

/// What to do with a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    /// Pass it on now.
    Deliver,
    /// Keep it, in place of any other, for [`Step::DeliverHeld`].
    Hold,
    /// A better one was delivered or is held.
    Discard,
}

/// What a [`Failover`] needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<R> {
    /// Send the query to this resolver, or connect to it.
    Ask(R),
    /// Nothing better will come: pass on the reply that is held.
    DeliverHeld,
    /// No resolver can be reached: tell the client.
    Unreachable,
    /// Nothing until this time, or until a reply.
    Wait(Instant),
    /// Nothing any more.
    Done,
}

/// A resolver's present run of silences.
#[derive(Clone, Copy, Debug)]
struct Silence {
    count: u8,
    since: Instant,
    recheck: Instant,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    silence: Option<Silence>,
    /// When it gave its latest reply, if that was a failure.
    failed: Option<Instant>,
}

/// The resolvers, in order of preference, and how they have done lately.
#[derive(Clone, Debug)]
pub struct Health<R> {
    resolvers: Vec<(R, Record)>,
}

impl<R> Default for Health<R> {
    fn default() -> Self {
        let resolvers = Vec::new();
        Self { resolvers }
    }
}

impl<R: Copy + PartialEq> Health<R> {
    /// Changes the resolvers. If they differ, the network has changed, and all start afresh.
    pub fn set(&mut self, resolvers: &[R]) {
        if !self.resolvers.iter().map(|(known, _)| known).eq(resolvers) {
            self.resolvers = resolvers
                .iter()
                .map(|new| (*new, Record::default()))
                .collect();
        }
    }

    fn record_of(&mut self, resolver: R) -> Option<&mut Record> {
        let mut all = self.resolvers.iter_mut();
        all.find_map(|(known, record)| (*known == resolver).then_some(record))
    }

    /// `resolver` has replied, however late, or has accepted a connection.
    pub fn on_reply(&mut self, resolver: R) {
        if let Some(record) = self.record_of(resolver) {
            record.silence = None;
        }
    }

    fn on_silence(&mut self, resolver: R, asked: Instant) {
        if let Some(Record { silence, .. }) = self.record_of(resolver) {
            let silence = silence.get_or_insert(Silence {
                count: 0,
                since: asked,
                recheck: asked,
            });
            silence.count = silence.count.saturating_add(1);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unasked,
    Asked(Instant),
    Silent,
    /// Silent, and asked a second time.
    Repeated,
    Finished,
}

#[derive(Clone, Copy, Debug)]
struct Candidate<R> {
    resolver: R,
    progress: Progress,
    /// The next resolver is not asked while this one's patience lasts.
    is_waited_for: bool,
    /// Until then, a later resolver's negative reply waits for this one.
    outranks_until: Instant,
}

impl<R> Candidate<R> {
    fn may_reply(&self) -> bool {
        !matches!(self.progress, Progress::Unasked | Progress::Finished)
    }

    fn patience_ends(&self) -> Option<Instant> {
        match self.progress {
            Progress::Asked(at) => Some(at + REPLY_TIMEOUT),
            _ => None,
        }
    }
}

/// The best reply so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Best {
    None,
    Failure,
    /// From the candidate at this place.
    Negative(usize),
    Delivered,
}

/// One query's way through the resolvers.
///
/// Call [`step`](Self::step) until it says to wait, and again after every `on_*` call.
#[derive(Clone, Debug)]
pub struct Failover<R> {
    candidates: Vec<Candidate<R>>,
    best: Best,
    /// The time of the last step.
    latest: Instant,
    /// Until then a reply is listened for, even if it only shows that its resolver is alive.
    ends: Instant,
}

impl<R: Copy + PartialEq> Failover<R> {
    /// Plans the order. Demoted resolvers come last, unless it is time to try them again.
    pub fn new(health: &mut Health<R>, transport: Transport, now: Instant) -> Self {
        let (mut candidates, mut last_resorts) = (Vec::new(), Vec::new());
        for (resolver, Record { silence, failed }) in &mut health.resolvers {
            let mut candidate = Candidate {
                resolver: *resolver,
                progress: Progress::Unasked,
                is_waited_for: true,
                outranks_until: now + SLOW,
            };
            // A client turns to TCP after a truncated answer, which came from another resolver.
            if transport == Transport::Tcp && failed.is_some_and(|at| now < at + SLOW) {
                last_resorts.push(candidate);
                continue;
            }
            if let Some(silence) = silence
                .as_mut()
                .filter(|run| run.count >= SILENCES_TO_DEMOTE)
            {
                let may_be_slow = transport == Transport::Udp && now < silence.since + SLOW;
                if !may_be_slow && now < silence.recheck {
                    last_resorts.push(candidate);
                    continue;
                }
                silence.recheck = now + RECHECK;
                candidate.is_waited_for = transport == Transport::Tcp;
                candidate.outranks_until = (silence.since + SLOW).max(now + REPLY_TIMEOUT);
            }
            candidates.push(candidate);
        }
        candidates.append(&mut last_resorts);
        Self {
            candidates,
            best: Best::None,
            latest: now,
            ends: now + SLOW,
        }
    }

    /// What to do now.
    pub fn step(&mut self, health: &mut Health<R>, now: Instant) -> Step<R> {
        self.latest = now;
        self.note_silences(health, now);
        let rivals = match self.best {
            Best::Negative(place) => place,
            _ => self.candidates.len(),
        };
        if let Some(resolver) = self.next_to_ask(rivals, now) {
            return Step::Ask(resolver);
        }
        let rivals = &self.candidates[..rivals];
        let hopes = rivals.iter().filter(|rival| rival.may_reply());
        let listens_until = (self.best == Best::Delivered).then_some(self.ends);
        let deadlines = hopes.flat_map(|rival| {
            [
                rival.patience_ends(),
                Some(rival.outranks_until),
                listens_until,
            ]
        });
        if let Some(deadline) = deadlines.flatten().filter(|at| *at > now).min() {
            return Step::Wait(deadline);
        }
        match std::mem::replace(&mut self.best, Best::Delivered) {
            Best::Failure | Best::Negative(_) => Step::DeliverHeld,
            Best::None if !rivals.iter().any(Candidate::may_reply) => Step::Unreachable,
            Best::None | Best::Delivered => Step::Done,
        }
    }

    fn note_silences(&mut self, health: &mut Health<R>, now: Instant) {
        for candidate in &mut self.candidates {
            if let Progress::Asked(at) = candidate.progress
                && now >= at + REPLY_TIMEOUT
            {
                candidate.progress = Progress::Silent;
                health.on_silence(candidate.resolver, at);
            }
        }
    }

    fn next_to_ask(&mut self, rivals: usize, now: Instant) -> Option<R> {
        let is_busy = |other: &Candidate<R>| other.is_waited_for && other.patience_ends().is_some();
        let (from, to) = match self.best {
            Best::Delivered => return None,
            // The query may just have been lost on its way to the resolver that knows the name.
            Best::Negative(_) => (Progress::Silent, Progress::Repeated),
            _ if self.candidates.iter().any(is_busy) => return None,
            _ => (Progress::Unasked, Progress::Asked(now)),
        };
        let mut rivals = self.candidates[..rivals].iter_mut();
        let next = rivals.find(|rival| rival.progress == from)?;
        next.progress = to;
        Some(next.resolver)
    }

    /// Marks `resolver` as heard from, and returns its place, if it was asked.
    fn finish(&mut self, resolver: R) -> Option<usize> {
        let is_it =
            |candidate: &Candidate<R>| candidate.resolver == resolver && candidate.may_reply();
        let place = self.candidates.iter().position(is_it)?;
        self.candidates[place].progress = Progress::Finished;
        Some(place)
    }

    /// `resolver` cannot be reached, or nothing listens there.
    pub fn on_error(&mut self, resolver: R) {
        self.finish(resolver);
    }

    /// `resolver` has replied.
    pub fn on_reply(&mut self, health: &mut Health<R>, resolver: R, reply: Reply) -> Handling {
        health.on_reply(resolver);
        let Some(place) = self.finish(resolver) else {
            return Handling::Discard;
        };
        if let Some(record) = health.record_of(resolver) {
            record.failed = (reply == Reply::Failure).then_some(self.latest);
        }
        let is_outranked = self.candidates[..place].iter().any(Candidate::may_reply);
        let (best, handling) = match (reply, self.best) {
            (_, Best::Delivered) | (Reply::Failure, Best::Negative(_)) => return Handling::Discard,
            (Reply::Negative, Best::Negative(held)) if held < place => return Handling::Discard,
            (Reply::Negative, _) if is_outranked => (Best::Negative(place), Handling::Hold),
            (Reply::Failure, _) => (Best::Failure, Handling::Hold),
            (Reply::Answer | Reply::Negative, _) => (Best::Delivered, Handling::Deliver),
        };
        self.best = best;
        handling
    }
}

#[cfg(test)]
mod tests;
