//! Failures, and what an administrator can do about them.

use std::fmt::Display;
use std::fs;
use std::path::Path;

pub(crate) use passt_linux::Context;
pub use passt_linux::Failure as Error;

/// The result of a step.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The ways in which the system says no.
pub(crate) const DENIED: &[i32] = &[libc::EPERM, libc::EACCES];

/// For a step that security policies are known to forbid.
pub(crate) trait Policed<T>: Context<T> + Sized {
    /// As [`Context::context`], with advice on the policy in force.
    fn policed_context(self, step: impl Display) -> Result<T> {
        self.context(step).map_err(|error| {
            let read = |path: &str| fs::read_to_string(Path::new(path)).unwrap_or_default();
            let policy = likely_policy(read);
            error.advise(DENIED, policy).advise(
                &[libc::ENOSPC],
                "A limit on namespaces is reached, or is 0: raise the sysctl \
                 user.max_user_namespaces, or its neighbour for this kind of namespace",
            )
        })
    }
}

impl<T, R: Context<T>> Policed<T> for R {}

/// Which policy most likely denied a step, given a way to read the kernel's settings.
fn likely_policy(read: impl Fn(&str) -> String) -> &'static str {
    let is = |path, value| read(path).trim() == value;
    if is("/proc/sys/kernel/unprivileged_userns_clone", "0") {
        "User namespaces are for root only here: set the sysctl kernel.unprivileged_userns_clone=1"
    } else if is(
        "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
        "1",
    ) {
        "AppArmor restricts user namespaces here: give this program a profile that allows \
         \"userns\", or set the sysctl kernel.apparmor_restrict_unprivileged_userns=0"
    } else if read("/proc/self/status").contains("Seccomp:\t2") {
        "A seccomp filter applies, probably a container's: let it allow unshare, setns, mount, \
         umount2 and pivot_root, for example with --security-opt seccomp=unconfined"
    } else if is("/sys/fs/selinux/enforce", "1") {
        "SELinux is enforcing: look for the denial with \"ausearch -m avc\", and check this \
         program's label"
    } else {
        "This needs a user namespace of our own or CAP_SYS_ADMIN, outside any chroot; if that \
         holds, look for an AppArmor or SELinux denial in the kernel's log"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_in_force_is_named() {
        for (file, content, named) in [
            ("unprivileged_userns_clone", "0\n", "userns_clone=1"),
            ("restrict_unprivileged_userns", "1\n", "AppArmor restricts"),
            ("status", "Name:\tpasta\nSeccomp:\t2\n", "seccomp filter"),
            ("enforce", "1", "SELinux is enforcing"),
            ("status", "Seccomp:\t0\n", "CAP_SYS_ADMIN"),
        ] {
            let read = |path: &str| if path.ends_with(file) { content } else { "" }.to_owned();
            assert!(likely_policy(read).contains(named), "{file}");
        }
    }
}
