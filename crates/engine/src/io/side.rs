//! The two sides that the engine stands between.

use std::ops::{Index, IndexMut};

use passt_rules::Direction;

/// Where a socket is, or where data comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    /// The host's network.
    Host,
    /// The guest's link, or its network namespace.
    Guest,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Host, Self::Guest];

    /// The side that opens the flows of `direction`.
    pub(crate) fn opening(direction: Direction) -> Self {
        match direction {
            Direction::Inbound => Self::Host,
            Direction::Outbound => Self::Guest,
        }
    }

    /// The direction of the flows that this side opens.
    pub(crate) fn direction(self) -> Direction {
        match self {
            Self::Host => Direction::Inbound,
            Self::Guest => Direction::Outbound,
        }
    }

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Host => Self::Guest,
            Self::Guest => Self::Host,
        }
    }
}

/// One value for each [`Side`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PerSide<T> {
    pub(crate) host: T,
    pub(crate) guest: T,
}

impl<T> PerSide<T> {
    /// Puts `this` on `side`, and `other` on the other.
    pub(crate) fn with(side: Side, this: T, other: T) -> Self {
        let (host, guest) = match side {
            Side::Host => (this, other),
            Side::Guest => (other, this),
        };
        Self { host, guest }
    }

    /// The reverse of [`PerSide::with`].
    pub(crate) fn take(self, side: Side) -> (T, T) {
        match side {
            Side::Host => (self.host, self.guest),
            Side::Guest => (self.guest, self.host),
        }
    }
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Host => &self.host,
            Side::Guest => &self.guest,
        }
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Host => &mut self.host,
            Side::Guest => &mut self.guest,
        }
    }
}
