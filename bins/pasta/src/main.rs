//! Networking without privileges for containers.

fn main() {}
