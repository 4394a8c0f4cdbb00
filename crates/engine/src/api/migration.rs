//! Saving and loading the state.

use super::Engine;
use crate::state::{SavedState, StateError, TcpRepair};

/// Live migration. Each of these may block for as long as `repair` does.
///
/// From [`save_state`](Self::save_state) or [`load_state`](Self::load_state) until
/// [`resume`](Self::resume), the engine takes no frame from the link.
impl Engine {
    /// Freezes the TCP connections, closes the forwarded ports, and returns the state.
    ///
    /// The sockets stay open and silent if they are to `linger`. Otherwise they are
    /// closed, so that the target can be on the same host. Connections that `repair`
    /// fails on carry on here, and the target resets them.
    pub fn save_state(&mut self, repair: &mut dyn TcpRepair, linger: bool) -> Vec<u8> {
        self.worker.save_state(repair, linger)
    }

    /// Takes over what another engine saved. A connection that cannot be restored is reset later.
    pub fn load_state(
        &mut self,
        state: &[u8],
        repair: &mut dyn TcpRepair,
    ) -> Result<(), StateError> {
        self.worker.load_state(SavedState::decode(state)?, repair);
        Ok(())
    }

    /// The guest runs here, at last or after all: call this on [`LinkEvent::Up`](passt_tap::LinkEvent::Up).
    pub fn resume(&mut self, repair: &mut dyn TcpRepair) {
        if self.worker.resume(repair) {
            self.driver.read_link_again();
        }
    }

    /// The guest runs elsewhere: call this on [`LinkEvent::Disconnected`](passt_tap::LinkEvent::Disconnected).
    ///
    /// Connections that could not go along are reset, once their peers have what was acknowledged.
    /// Sockets that linger do so until the next guest.
    pub fn abandon(&mut self) {
        self.worker.abandon();
    }

    /// Whether the state was saved, and no guest has run here since.
    pub fn has_saved_state(&self) -> bool {
        self.worker.has_saved_state()
    }

    /// Tells the VMM how the saving or loading that it asked for has ended.
    pub fn state_transferred(&mut self, success: bool) {
        if let Some(link) = self.driver.link() {
            link.state_transferred(success);
        }
    }
}
