//! Ranges and sets of ports.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use passt_inany::Port;

use crate::Error;

/// `A` or `A-B`, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PortRange {
    pub(crate) first: Port,
    pub(crate) last: Port,
}

impl PortRange {
    pub(crate) const ALL: Self = Self::new(Port(1), Port(u16::MAX));

    pub(crate) const fn new(first: Port, last: Port) -> Self {
        Self { first, last }
    }

    pub(crate) fn is_valid(self) -> bool {
        Port::ANY < self.first && self.first <= self.last
    }

    pub(crate) fn contains(self, port: Port) -> bool {
        (self.first..=self.last).contains(&port)
    }

    /// How far the last port is from the first.
    pub(crate) fn span(self) -> u16 {
        self.last.0.saturating_sub(self.first.0)
    }

    /// The pieces that are left when `holes`, which are sorted, are cut out.
    pub(crate) fn without(mut self, holes: &[Self]) -> Vec<Self> {
        let mut pieces = Vec::new();
        for hole in holes {
            if hole.first > self.last || hole.last < self.first {
                continue;
            }
            if hole.first > self.first {
                pieces.push(Self::new(self.first, Port(hole.first.0 - 1)));
            }
            if hole.last >= self.last {
                return pieces;
            }
            self.first = Port(hole.last.0 + 1);
        }
        pieces.push(self);
        pieces
    }
}

impl FromStr for PortRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if Self::new(first, last).is_valid() => Ok(Self { first, last }),
            _ => Err(Error::Ports(text.into())),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

/// A set of ports, such as those that have a listener.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet(BTreeSet<Port>);

impl PortSet {
    /// Adds `port`, and says whether it is new.
    pub fn insert(&mut self, port: Port) -> bool {
        self.0.insert(port)
    }

    /// Removes `port`, and says whether it was there.
    pub fn remove(&mut self, port: Port) -> bool {
        self.0.remove(&port)
    }

    /// Whether `port` is in the set.
    pub fn contains(&self, port: Port) -> bool {
        self.0.contains(&port)
    }

    /// Whether the set has no ports.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The ports, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = Port> {
        self.0.iter().copied()
    }
}

impl FromIterator<Port> for PortSet {
    fn from_iter<I: IntoIterator<Item = Port>>(ports: I) -> Self {
        Self(ports.into_iter().collect())
    }
}

impl Extend<Port> for PortSet {
    fn extend<I: IntoIterator<Item = Port>>(&mut self, ports: I) {
        self.0.extend(ports);
    }
}
