//! When router advertisements go out unasked, and what they take back.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use passt_inany::{Addr, Family};

use crate::Config;

/// Seconds between unsolicited router advertisements (RFC 4861, section 6.2.1).
const INTERVAL: RangeInclusive<u64> = 200..=600;
/// The most resolvers that are withdrawn. The latest count. They take room from the search list.
const MAX_WITHDRAWN_RESOLVERS: usize = 8;
/// The same for search domains: a whole list. They get the room that is left.
const MAX_WITHDRAWN_DOMAINS: usize = 64;

/// What earlier advertisements named for ever, and later ones name with a lifetime of
/// zero (RFC 8106, section 5).
#[derive(Debug, Default)]
pub(crate) struct Withdrawn {
    pub(crate) resolvers: Vec<Addr>,
    pub(crate) search: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Advertiser {
    random: fastrand::Rng,
    due: Option<Instant>,
    /// The guest has had an advertisement, or may have had one from our predecessor.
    has_listener: bool,
    /// The guest has not yet heard of the latest change.
    has_news: bool,
    withdrawn: Withdrawn,
}

impl Advertiser {
    pub(crate) fn new(config: &Config, seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            due: None,
            has_listener: config.unsolicited_ra,
            has_news: false,
            withdrawn: Withdrawn::default(),
        }
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(crate) fn withdrawn(&self) -> &Withdrawn {
        &self.withdrawn
    }

    /// Sets the time of the next advertisement, which is `now` if there is news.
    pub(crate) fn schedule(&mut self, config: &Config, now: Instant) {
        let interval = Duration::from_secs(self.random.u64(INTERVAL));
        self.due = match config.advertises() {
            true if self.has_news => Some(now),
            true if config.unsolicited_ra => Some(now + interval),
            _ => None,
        };
    }

    pub(crate) fn stop(&mut self) {
        self.due = None;
    }

    pub(crate) fn on_sent(&mut self) {
        self.has_listener = true;
        self.has_news = false;
    }

    /// Notes what goes when `dns` and `search` replace those of `config`. Returns whether the
    /// guest is to be told.
    pub(crate) fn on_change(&mut self, config: &Config, dns: &[Addr], search: &[String]) -> bool {
        let (old_resolvers, old_search) = advertised(&config.dns, &config.search);
        let (resolvers, search) = advertised(dns, search);
        if !self.has_listener || (old_resolvers == resolvers && old_search == search) {
            return false;
        }
        withdraw(
            &mut self.withdrawn.resolvers,
            &old_resolvers,
            &resolvers,
            MAX_WITHDRAWN_RESOLVERS,
        );
        withdraw(
            &mut self.withdrawn.search,
            old_search,
            search,
            MAX_WITHDRAWN_DOMAINS,
        );
        self.has_news = true;
        true
    }
}

/// The part of `dns` and `search` that advertisements carry.
fn advertised<'a>(dns: &[Addr], search: &'a [String]) -> (Vec<Addr>, &'a [String]) {
    let is_v6 = |addr: &Addr| addr.family() == Family::V6;
    let resolvers: Vec<_> = dns.iter().copied().filter(is_v6).collect();
    let search = if resolvers.is_empty() { &[] } else { search };
    (resolvers, search)
}

fn withdraw<T: Clone + PartialEq>(withdrawn: &mut Vec<T>, old: &[T], new: &[T], limit: usize) {
    withdrawn.splice(..0, old.iter().cloned());
    withdrawn.retain(|item| !new.contains(item));
    withdrawn.truncate(limit);
}
