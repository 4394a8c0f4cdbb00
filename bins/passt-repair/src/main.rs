//! Privileged helper that lets passt migrate TCP connections.

fn main() {}
