//! The binaries, seen from outside, with the real kernel and real callers. Run by `cargo xtask test`.

mod lab;
