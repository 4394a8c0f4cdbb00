//! What the caller can see of an engine: counters, flows and memory.

use passt_inany::Addr;
use passt_rules::HostView;

use super::{Engine, FlowId, FlowStatus, QuotaStatus};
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

    /// What is left to each rule that ends in `upload SIZE`.
    pub fn quotas(&self) -> impl Iterator<Item = QuotaStatus> {
        self.worker.gatekeeper().quotas()
    }

    /// The resolvers that the guest's forwarded queries go to now.
    pub fn resolvers(&self) -> Vec<Addr> {
        let targets = self.worker.gatekeeper().topology().resolvers();
        targets.iter().map(|target| target.to.addr).collect()
    }

    /// What the engine knows of the host now.
    pub fn host_view(&self) -> &HostView {
        self.worker.gatekeeper().topology().host()
    }

    /// Whether the [`Link`](passt_tap::Link) has come up, and its VMM has not gone since.
    pub fn is_link_attached(&self) -> bool {
        self.worker.is_link_attached()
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
