//! The ways in which a run is cut short, and what must hold in spite of each.
//!
//! Acknowledged bytes are delivered. A side sees a clean end only if the other closed
//! and everything arrived.

use std::time::Duration;

use passt_tcp::Ending;

use crate::rig::Rig;

/// After this long without progress, a side that is writing may be reset.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Before or after it has closed its stream.
    PeerResets,
    GuestAborts,
    /// It is never heard from again.
    GuestVanishes,
}

impl Fate {
    pub(crate) const ALL: [Self; 3] = [Self::PeerResets, Self::GuestAborts, Self::GuestVanishes];
}

/// What both sides have seen when a run is over.
pub(crate) struct Outcome<'a> {
    pub(crate) rig: Rig,
    /// All that the guest means to send, and how much of it was acknowledged, the FIN included.
    pub(crate) upload: &'a [u8],
    pub(crate) acknowledged: usize,
    pub(crate) guest_wrote_more: bool,
    /// What the socket has received, and what the guest has read.
    pub(crate) download: &'a [u8],
    pub(crate) downloaded: &'a [u8],
    pub(crate) guest_saw_end: bool,
    /// For how long the guest had taken nothing when the connection ended.
    pub(crate) last_pause: Duration,
}

impl Outcome<'_> {
    pub(crate) fn check(mut self, fate: Option<Fate>) {
        // Closing with unread data is a reset too, and a reset drops what is queued.
        let is_clean = self.rig.ending == Some(Ending::Finished);
        if is_clean && self.rig.socket.incoming.is_empty() {
            self.rig.socket.drain(usize::MAX);
        }
        let socket = &self.rig.socket;
        assert!(
            self.upload.starts_with(&socket.delivered),
            "the upload is damaged"
        );
        assert!(
            self.download.starts_with(self.downloaded),
            "the download is damaged"
        );
        assert_eq!((self.rig.pool.held(), self.rig.pool.promised()), (0, 0));
        if self.guest_saw_end {
            assert!(
                socket.peer_closed,
                "a clean end though the peer never closed"
            );
            assert_eq!(self.downloaded.len(), self.download.len());
        }
        if fate != Some(Fate::PeerResets) {
            let promised = self.acknowledged.min(self.upload.len());
            assert!(
                socket.delivered.len() >= promised,
                "acknowledged bytes are lost"
            );
            if is_clean || socket.shut_down {
                assert_eq!(socket.delivered.len(), self.upload.len());
            }
        }
        match fate {
            None => {
                assert!(self.guest_saw_end, "the guest saw a reset");
                assert!(is_clean, "the peer saw a reset");
            }
            Some(Fate::PeerResets) => self.check_flush(),
            Some(Fate::GuestAborts | Fate::GuestVanishes) => {}
        }
    }

    fn check_flush(&self) {
        if self.guest_wrote_more && self.last_pause >= BLOCKED_TIMEOUT {
            return;
        }
        assert_eq!(self.downloaded.len(), self.download.len());
        if !self.download.is_empty() {
            assert_eq!(self.guest_saw_end, self.rig.socket.peer_closed);
        }
    }
}
