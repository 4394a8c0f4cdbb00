//! The binaries, seen from outside, with the real kernel and real callers. Run by `cargo xtask test`.

mod addressing;
mod control;
mod datagrams;
mod dns;
mod fence;
mod isolation;
mod library;
mod links;
mod migration;
mod peers;
mod process;
mod steering;
mod supervision;
mod tcp;
