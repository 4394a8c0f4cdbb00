//! Giving back the memory of a burst.

use crate::Engine;
use crate::flow::Flow;
use crate::ports::OpenPort;

impl Engine {
    /// About how many bytes hold flows, sockets and waiting data now. It is cheap to ask.
    pub fn memory_in_use(&self) -> usize {
        let state = &self.state;
        state.flows.len() * size_of::<Flow>()
            + state.ports.len() * size_of::<OpenPort>()
            + state.pool.held()
    }

    /// Frees what was kept for the next burst. Worth calling once [`Engine::memory_in_use`] has fallen.
    pub fn shrink_to_fit(&mut self) {
        self.link.shrink_to_fit();
        if let Some(inbox) = &mut self.state.inbox {
            inbox.shrink_to_fit();
        }
        self.state.pool.shrink_to_fit();
        self.state.ports.shrink_to_fit();
        self.state.schedule.shrink_to_fit();
    }
}
