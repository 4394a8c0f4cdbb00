//! passt where namespaces are refused, at whichever step.

use std::fs;

use passt_testkit::*;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// As a container's filter, as AppArmor, and as a container that has `CAP_SYS_ADMIN`.
const POLICIES: [&[libc::c_long]; 3] = [
    &[
        libc::SYS_unshare,
        libc::SYS_setns,
        libc::SYS_mount,
        libc::SYS_pivot_root,
    ],
    &[libc::SYS_mount, libc::SYS_pivot_root],
    &[libc::SYS_pivot_root],
];

/// Runs `start` so that `calls` fail in every process that it starts.
fn refusing<T: Send>(calls: &[libc::c_long], start: impl FnOnce() -> T + Send) -> T {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture);
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
    std::thread::scope(|scope| {
        let filtered = scope.spawn(|| seccompiler::apply_filter(&filter).map(|()| start()));
        filtered.join().unwrap().unwrap()
    })
}

#[test]
#[ignore = "needs root, for a lab"]
fn landlock_takes_the_place_of_namespaces() {
    lab(|| {
        for calls in POLICIES {
            let control = scratch("control");
            let (_passt, guest) = refusing(calls, || Frames::passt(&format!("-c {control}")));
            guest.assert_answers();
            assert_contains(&status(&control)["sandbox"].to_string(), &["landlock"]);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn qemu_is_served_where_unshare_is_refused() {
    lab(|| {
        let (_, socket) = refusing(POLICIES[0], || Link::VhostUser.passt(""));
        let vm = Qemu::start(
            &Qemu::network(Link::VhostUser, &socket),
            &format!("ping -c 1 {FAR4}"),
        );
        assert_contains(&vm.finish(), &[&format!("bytes from {FAR4}")]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_either_level_passt_does_not_start() {
    lab(|| {
        let start = |options| refusing(POLICIES[0], || as_user(&format!("passt -s vm {options}")));
        as_oldest_kernel(|| start("")).failure(&["Landlock", "user namespace"]);
        start("--sandbox namespaces").failure(&["user namespace"]);
        assert!(!fs::exists("vm").unwrap());
    });
}
