//! How far a connection's stream from the guest has come, which is what an exit waits for.

/// A short tail, such as the `close_notify` of TLS, often meets a peer that has closed already.
/// Its loss is not reported.
pub(super) const MAX_EXPENDABLE_TAIL: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Upload {
    /// The bytes that the host's socket has taken.
    pub(super) written: u64,
    /// The bytes that the guest was told have arrived, and the peer has yet to acknowledge.
    pub(super) undelivered: usize,
    pub(super) stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The guest may send more.
    Open,
    /// It sends no more, but the rest arrives only if we stay.
    Ending,
    /// The socket has all of a whole stream, and would deliver it after being closed.
    WithKernel,
    /// The host's socket has failed.
    Failed,
}

impl Upload {
    /// Whether a reset now is a loss to report.
    pub(super) fn is_at_risk(&self) -> bool {
        match self.stage {
            Stage::Failed => self.undelivered > MAX_EXPENDABLE_TAIL,
            _ => self.undelivered > 0,
        }
    }
}
