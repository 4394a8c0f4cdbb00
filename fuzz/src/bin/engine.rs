//! Whole frames into the engine, with real sockets behind it.
//!
//! What the guest is sent is well formed, the policy holds, the engine comes to
//! rest and still carries a new flow, and no descriptor outlives it.

#![no_main]

use passt_fuzz::network::{Network, Step};
use passt_fuzz::{Steps, sealed_target, without_leaks};

sealed_target!(check: (u8, Steps<Step>));

fn check((mtu, steps): (u8, Steps<Step>)) {
    without_leaks(|| {
        let mut network = Network::new(mtu);
        steps.0.into_iter().for_each(|step| network.step(step));
        network.assert_sound();
    });
}
