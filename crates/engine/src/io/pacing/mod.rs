//! Every departure from "work while there is work, else sleep".
//!
//! Each mechanism has its gain and its cost in its comment, measured with `cargo xtask bench`
//! while it alone was switched off. One that gains less than a tenth on every row is deleted.

mod download_pause;
mod idle;
mod interactive;

pub(crate) use self::idle::{NAP, Pace, Traffic, Wait};
pub(crate) use self::interactive::{Interactive, LARGE, SMALL, ShortBursts};
