//! Daemons that are short of descriptors, memory or time.

use crate::{BIN, Guest, Link, MIB, SCRATCH, as_user, sh};

/// Starts a guest whose daemon may have `descriptors`, and `mebibytes` of memory.
/// Its control socket is `control`.
pub fn limited(link: Link, descriptors: usize, mebibytes: usize, options: &str) -> Guest {
    cap_daemons(descriptors, mebibytes);
    Guest::start(link, &format!("-c control {options}"))
}

/// Limits every passt and pasta that starts from now on.
pub fn cap_daemons(descriptors: usize, mebibytes: usize) {
    let limits = format!("--nofile={descriptors} --data={}", mebibytes * MIB);
    sh(&format!(
        r#"mkdir real
           for name in passt pasta; do
               mv {BIN}/$name real
               printf '#!/bin/sh\nexec prlimit {limits} {SCRATCH}/real/%s "$@"' $name >{BIN}/$name
               chmod +x {BIN}/$name
           done"#
    ));
}

/// Makes it look as if the host forgot UDP flows after `seconds`.
pub fn set_udp_timeouts(seconds: u32) {
    sh(&format!("mkdir timeouts; mount --bind timeouts /proc/sys/net/netfilter
         echo {seconds} | tee timeouts/nf_conntrack_udp_timeout timeouts/nf_conntrack_udp_timeout_stream"));
}

/// Changes the limit of a running process.
pub fn set_descriptor_limit(pid: i32, soft: usize) {
    as_user(&format!("prlimit --pid {pid} --nofile={soft}:")).success();
}
