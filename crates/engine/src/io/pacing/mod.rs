//! When a thread sleeps, polls or delays, and how bulk transfers give way to small messages.

mod download_pause;
mod idle;
mod interactive;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use self::idle::{Pace, Wait};
pub(crate) use self::interactive::{Interactive, LARGE, SMALL, ShortBursts};
