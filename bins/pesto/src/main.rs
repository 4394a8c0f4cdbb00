//! Changes and inspects a running passt or pasta.

fn main() {}
