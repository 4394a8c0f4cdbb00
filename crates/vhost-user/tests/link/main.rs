//! The back end against rust-vmm's front end and the test kit's driver.

mod features;
mod frames;
mod hostile;
mod memory;
mod migration;
mod protocol;
mod queues;
mod rig;
mod xdp;
