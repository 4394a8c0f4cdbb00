//! Users, groups and capabilities.

use std::str::FromStr;
use std::{fmt, fs, io};

use caps::{CapSet, Capability, CapsHashSet};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{self, Gid, Group, Uid, User};

use crate::error::{Context, DENIED, Error, Result};

/// A user and a group, written as `UID[:GID]` or `LOGIN[:GROUP]`.
///
/// Without a group, a login has its primary group, and a UID the GID of the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
}

impl Identity {
    /// The user and group that own nothing.
    pub const NOBODY: Self = Self {
        uid: Uid::from_raw(65534),
        gid: Gid::from_raw(65534),
    };

    /// The effective user and group.
    pub fn current() -> Self {
        Self {
            uid: Uid::effective(),
            gid: Gid::effective(),
        }
    }

    /// Becomes this user, without supplementary groups where that is allowed.
    ///
    /// Capabilities survive until [`drop_capabilities`].
    pub fn assume(self) -> Result<()> {
        match unistd::setgroups(&[]) {
            Ok(()) | Err(Errno::EPERM) => {}
            error => error.context("cannot leave supplementary groups")?,
        }
        if self == Self::current() {
            return Ok(());
        }
        self.switch()
            .context(format!("cannot run as {self}"))
            .map_err(|error| {
                error
                    .advise(DENIED, "Only root can become another user")
                    .advise(
                        &[libc::EINVAL],
                        "This user namespace does not map those IDs",
                    )
            })
    }

    fn switch(self) -> io::Result<()> {
        prctl::set_keepcaps(true)?;
        unistd::setresgid(self.gid, self.gid, self.gid)?;
        unistd::setresuid(self.uid, self.uid, self.uid)?;
        // The change made our files in /proc root's, and a child's ID maps are among them.
        prctl::set_dumpable(true)?;
        caps::read(None, CapSet::Permitted)
            .and_then(|permitted| caps::set(None, CapSet::Effective, &permitted))
            .map_err(io::Error::other)
    }
}

impl FromStr for Identity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (user, group) = text.split_once(':').unzip();
        let user = user.unwrap_or(text);
        let (uid, primary) = match numeric_id(user) {
            Some(id) => (id.into(), id.into()),
            None => found(User::from_name(user), "user", user).map(|user| (user.uid, user.gid))?,
        };
        let gid = match group.map(|group| (group, numeric_id(group))) {
            None => primary,
            Some((_, Some(id))) => id.into(),
            Some((name, None)) => found(Group::from_name(name), "group", name)?.gid,
        };
        Ok(Self { uid, gid })
    }
}

/// The highest number is no ID: it tells the kernel to change nothing.
fn numeric_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn found<T>(entry: nix::Result<Option<T>>, kind: &str, name: &str) -> Result<T> {
    let step = format!("cannot look up the {kind} {name:?}");
    entry
        .context(&step)?
        .ok_or(io::Error::from(io::ErrorKind::NotFound))
        .context(step)
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uid, self.gid)
    }
}

/// Whether we are the machine's root, rather than that of a user namespace.
pub fn is_real_root() -> bool {
    let maps_everyone = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    Uid::effective().is_root()
        && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_everyone)
}

/// Whether we can make and enter namespaces without a new user namespace.
pub fn is_namespace_admin() -> bool {
    has(Capability::CAP_SYS_ADMIN)
}

/// Whether we have `CAP_NET_BIND_SERVICE`. One that the program's file only permits is raised.
///
/// It holds over the host's ports only until we make or enter a user namespace.
pub fn can_bind_low_ports() -> bool {
    caps::raise(None, CapSet::Effective, Capability::CAP_NET_BIND_SERVICE).is_ok()
}

/// Gives that capability up, and becomes an ordinary process of the user again.
///
/// A capability on the program's file makes our entries in `/proc` root's, and a child's ID maps
/// are among them.
pub fn give_up_low_ports() -> Result<()> {
    let sets = [CapSet::Inheritable, CapSet::Effective, CapSet::Permitted];
    let give_up = || -> Result<bool, caps::errors::CapsError> {
        for set in sets {
            caps::drop(None, set, Capability::CAP_NET_BIND_SERVICE)?;
        }
        Ok(caps::read(None, CapSet::Permitted)?.is_empty())
    };
    let has_none = give_up()
        .map_err(io::Error::other)
        .context("cannot drop a capability")?;
    if has_none && Uid::current() == Uid::effective() && Gid::current() == Gid::effective() {
        prctl::set_dumpable(true).context("cannot take our entries in /proc back")?;
    }
    Ok(())
}

fn has(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
}

/// What [`drop_capabilities`] leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keep {
    /// No capability.
    Nothing,
    /// `CAP_NET_BIND_SERVICE`, if we have it.
    LowPorts,
    /// `CAP_SYS_ADMIN`, if we have it.
    Mounts,
}

/// Gives up the calling thread's capabilities for good.
///
/// Since those kept the user's other processes from tracing it, the process also
/// becomes non-dumpable.
pub fn drop_capabilities(keep: Keep) -> Result<()> {
    prctl::set_dumpable(false).context("cannot forbid tracing")?;
    let wanted = match keep {
        Keep::Nothing => None,
        Keep::LowPorts => Some(Capability::CAP_NET_BIND_SERVICE),
        Keep::Mounts => Some(Capability::CAP_SYS_ADMIN),
    };
    let kept = CapsHashSet::from_iter(wanted.filter(|capability| has(*capability)));
    // Without CAP_SETPCAP the bounding set stays, which no-new-privileges makes harmless.
    // SAFETY: this takes no pointers. It fails past the kernel's last capability.
    let drop_bound = |index: libc::c_ulong| unsafe { libc::prctl(libc::PR_CAPBSET_DROP, index) };
    (0..).find(|index| drop_bound(*index) != 0);
    caps::clear(None, CapSet::Inheritable)
        .and_then(|()| caps::set(None, CapSet::Effective, &kept))
        .and_then(|()| caps::set(None, CapSet::Permitted, &kept))
        .map_err(io::Error::other)
        .context("cannot drop capabilities")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identities_parse_by_number_and_by_name() {
        for (text, ids) in [
            ("7", "7:7"),
            ("7:8", "7:8"),
            ("root", "0:0"),
            ("7:root", "7:0"),
        ] {
            assert_eq!(text.parse::<Identity>().unwrap().to_string(), ids);
        }
        for (text, named) in [
            ("no one", "no one"),
            ("7:", "group"),
            ("4294967295", "user"),
        ] {
            let error = text.parse::<Identity>().unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}
