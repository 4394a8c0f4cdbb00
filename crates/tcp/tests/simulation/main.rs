//! A connection between a fake socket and a fake link, on a virtual clock.
//!
//! The guest is either a script, or smoltcp behind a link with seeded faults.

#![cfg(test)]

mod closing;
mod discards;
mod fate;
mod faults;
mod link;
mod loss;
mod opening;
mod path;
mod pool;
mod resets;
mod rig;
mod script;
mod socket;
mod stack;
mod timestamps;
mod windows;
