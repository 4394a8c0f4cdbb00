//! The binaries, seen from outside, with the real kernel and real callers. Run by `cargo xtask test`.

mod bypass;
mod callers;
mod exhaustion;
mod fallbacks;
mod forwarding;
mod framing;
mod icmp;
mod lab;
mod leases;
mod logging;
mod mapping;
mod migration;
mod namespaces;
mod pesto;
mod podman;
mod policy;
mod process;
mod qemu;
mod resolvers;
mod roaming;
mod sandbox;
mod tcp;
mod tcp_recovery;
mod templates;
mod udp;
mod vhost_user;
