//! Networking without privileges for virtual machines.

fn main() {}
