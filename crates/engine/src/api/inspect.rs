//! What the caller can see of an engine: counters, flows and memory.

use super::{Engine, FlowId, FlowStatus};
use crate::io::Counter;

impl Engine {
    /// A total since the start.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.worker.counter(counter)
    }

    /// All totals, by name. Names are only ever added.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let all = Counter::ALL
            .iter()
            .map(|counter| (counter.name(), self.counter(*counter)));
        all.collect::<Vec<_>>().into_iter()
    }

    /// The live flows. To go on after other turns, pass the last one's id as `after`.
    pub fn flows(&self, after: Option<FlowId>) -> impl Iterator<Item = FlowStatus> {
        self.worker.flows(after)
    }

    /// About how many bytes hold flows, sockets and waiting data now. It is cheap to ask.
    pub fn memory_in_use(&self) -> usize {
        self.worker.memory_in_use()
    }

    /// Frees what was kept for the next burst. Worth calling once [`Engine::memory_in_use`] has fallen.
    pub fn shrink_to_fit(&mut self) {
        self.driver.shrink_to_fit();
        self.worker.shrink_to_fit();
    }
}
