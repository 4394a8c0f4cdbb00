//! The cap on this process's memory.

use std::fs;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The lowest cap in bytes, of `ulimit -d` and of our control group and those above it.
///
/// Others may share a group's allowance.
pub fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = getrlimit(Resource::RLIMIT_DATA).map(|(soft, _)| soft);
    let own = own.ok().filter(|soft| *soft != RLIM_INFINITY);
    #[allow(
        clippy::useless_conversion,
        reason = "limits have 32 bits on some machines"
    )]
    let own = own.map(u64::from);
    groups.lines().filter_map(group_limit).chain(own).min()
}

/// Takes a line of `/proc/self/cgroup`, of either version.
fn group_limit(line: &str) -> Option<u64> {
    let (root, file, group) = match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => ("/sys/fs/cgroup", "memory.max", group),
        ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
        _ => return None,
    };
    let limit = |group| {
        let text = fs::read_to_string(Path::new(root).join(group).join(file)).ok()?;
        text.trim().parse().ok()
    };
    Path::new(group).ancestors().filter_map(limit).min()
}
