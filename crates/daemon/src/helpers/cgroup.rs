//! Keeping a helper in the daemon's control group.
//!
//! Podman moves the pasta of its bridge networks out of the systemd unit that happened to start it,
//! so that it outlives that unit. A helper that stayed behind would be killed with the unit.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// The kernel announces no move. It comes right after start-up, so we look for this long.
const PERIOD: Duration = Duration::from_secs(60);
const FIRST_INTERVAL: Duration = Duration::from_millis(50);
const LAST_INTERVAL: Duration = Duration::from_secs(1);

/// The groups of the process that opened this, also when a child of it holds it.
pub(super) struct DaemonsGroups {
    file: File,
    lines: String,
    opened: Instant,
}

impl DaemonsGroups {
    pub(super) fn open() -> io::Result<Self> {
        let mut file = File::open("/proc/self/cgroup")?;
        Ok(Self {
            lines: read(&mut file)?,
            file,
            opened: Instant::now(),
        })
    }

    /// Joins the groups that the daemon has been moved to. Returns when to look again, if ever.
    pub(super) fn follow(&mut self, now: Instant) -> Option<Instant> {
        let lines = read(&mut self.file).ok()?;
        let is_new = |line: &&str| !self.lines.lines().any(|known| known == *line);
        for path in lines.lines().filter(is_new).flat_map(member_lists) {
            // Where this is not allowed, the daemon says what to do once we are killed.
            let list = File::options().write(true).open(path);
            let _ = list.and_then(|mut list| list.write_all(b"0"));
        }
        self.lines = lines;
        let age = now.duration_since(self.opened);
        (age < PERIOD).then(|| now + (age / 4).clamp(FIRST_INTERVAL, LAST_INTERVAL))
    }
}

impl AsFd for DaemonsGroups {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn read(file: &mut File) -> io::Result<String> {
    let mut lines = String::new();
    file.rewind()?;
    file.read_to_string(&mut lines)?;
    Ok(lines)
}

/// Where the group in a line of `/proc/PID/cgroup` may have its list of members.
fn member_lists(line: &str) -> Vec<String> {
    let mut fields = line.splitn(3, ':').skip(1);
    let (mounts, group) = match (fields.next(), fields.next()) {
        (Some(""), Some(group)) => (vec!["", "unified"], group),
        (Some(controllers), Some(group)) => (vec![controllers.trim_start_matches("name=")], group),
        _ => return Vec::new(),
    };
    let list = |mount| format!("/sys/fs/cgroup/{mount}{group}/cgroup.procs");
    mounts.into_iter().map(list).collect()
}
