//! Whether a tap takes TCP segments above 64 KiB, whose IP length is zero.
//!
//! A kernel that does not drops them without an error, so trying tells nothing.

use std::time::Instant;

use passt_inany::Family;

use crate::MAX_FRAME;

/// The longest frame. The kernel keeps it in at most 17 pieces of 32 KiB.
pub(crate) const MAX_BIG_FRAME: usize = 480 << 10;
/// After a big frame was refused, this many bursts have ordinary ones.
const PAUSE: u32 = 4096;

/// What one queue knows about big frames.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BigTcp {
    ipv4: bool,
    ipv6: bool,
    /// The bursts that are left of a pause.
    paused: u32,
    /// Set while the owner has yet to send a refused frame's data again.
    pub(crate) retry: Option<Instant>,
}

impl BigTcp {
    /// Goes by the running kernel's version.
    pub(crate) fn probe() -> Self {
        let version = kernel_version().unwrap_or_default();
        let (ipv4, ipv6) = (version >= (6, 3), version >= (7, 0));
        tracing::debug!("frames above 64 KiB: IPv4 {ipv4}, IPv6 {ipv6}");
        Self {
            ipv4,
            ipv6,
            ..Self::default()
        }
    }

    pub(crate) fn max_frame(&self, family: Family) -> usize {
        let is_supported = match family {
            Family::V4 => self.ipv4,
            Family::V6 => self.ipv6,
        };
        if is_supported && self.paused == 0 {
            MAX_BIG_FRAME
        } else {
            MAX_FRAME
        }
    }

    pub(crate) fn on_burst(&mut self) {
        self.paused = self.paused.saturating_sub(1);
    }

    /// The kernel found no large enough pages, or is too old to look for them (before 6.6).
    pub(crate) fn on_refused(&mut self) {
        self.paused = PAUSE;
        self.retry = Some(Instant::now());
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let system = nix::sys::utsname::uname().ok()?;
    let mut numbers = system.release().to_str()?.split(['.', '-']);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
