//! The process that reads `resolv.conf` for us.

use std::os::fd::{AsFd, AsRawFd};
use std::process::ExitStatus;

use passt_host::{Follower, RemovalWatch, Stop};
use passt_sandbox::{Keep, Pid, Profile};
use tracing::subscriber::{NoSubscriber, with_default};

use super::cgroup::DaemonsGroups;
use crate::error::Result;

/// The exit status by which it tells that the namespace's file is gone.
const SAW_REMOVAL: u8 = 3;

pub(crate) struct FollowerProcess(Pid);

/// Why the follower has ended while we run.
pub(crate) enum FollowerEnd {
    NamespaceGone,
    Lost(ExitStatus),
}

impl FollowerProcess {
    /// It also watches `removal`, whose inotify instance it shares. With `may_be_moved` it
    /// follows us to another control group.
    #[allow(unsafe_code)]
    pub(crate) fn start(
        follower: Follower,
        removal: Option<RemovalWatch>,
        may_be_moved: bool,
    ) -> Result<Self> {
        let groups = may_be_moved.then(DaemonsGroups::open).and_then(Result::ok);
        let profile = groups
            .as_ref()
            .map_or(Profile::Follower, |_| Profile::MovingFollower);
        let kept = [
            Some(follower.as_fd()),
            removal.as_ref().map(AsFd::as_fd),
            groups.as_ref().map(AsFd::as_fd),
        ];
        let kept: Vec<_> = kept.iter().flatten().map(AsRawFd::as_raw_fd).collect();
        let body = || with_default(NoSubscriber::new(), || run(follower, removal, groups));
        // SAFETY: the body owns the descriptors that are kept, and does not log.
        let pid = unsafe {
            passt_sandbox::fork_helper(c"resolv-follower", profile, Keep::Nothing, &kept, body)
        };
        Ok(Self(pid?))
    }

    /// What it means that the child `pid` has ended, if that is the follower.
    pub(crate) fn on_exit(&self, pid: Pid, status: ExitStatus) -> Option<FollowerEnd> {
        (pid == self.0).then(|| match status.code() == Some(SAW_REMOVAL.into()) {
            true => FollowerEnd::NamespaceGone,
            false => FollowerEnd::Lost(status),
        })
    }
}

fn run(follower: Follower, removal: Option<RemovalWatch>, mut groups: Option<DaemonsGroups>) -> u8 {
    let stop = follower.run(removal, &mut |now| {
        let next = groups.as_mut()?.follow(now);
        if next.is_none() {
            groups = None;
            // If this fails, the first filter still holds.
            let _ = passt_sandbox::restrict(Profile::Follower);
        }
        next
    });
    match stop {
        Ok(Stop::Removed) => SAW_REMOVAL,
        Ok(_) => 0,
        Err(_) => 1,
    }
}
