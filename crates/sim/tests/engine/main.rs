//! Seeded runs of the whole engine. `SIMULATION_SEEDS=FIRST..END` chooses them.

mod dns;
mod endings;
mod exhaustion;
mod fallback;
mod forwards;
mod paths;
mod policy;
mod udp;
