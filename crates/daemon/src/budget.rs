//! How a cap on our memory is divided among everything that can grow.

use passt_engine::Config;

use crate::Description;
use crate::error::{Result, ensure};

const MIB: usize = 1 << 20;
/// The program itself, and the buffers whose limits are fixed.
const FIXED: usize = 10 * MIB;
/// However low the cap, this much is divided.
const LEAST: usize = 2 * MIB;
/// A further worker's stack, its frame buffers, and the frames handed over to it.
const PER_THREAD: usize = 6 * MIB;
/// A flow for each 2 KiB leaves room for the pool and the other tables.
const PER_FLOW: usize = 2048;
/// A flow takes a third of that, and up to twice as much while its table grows.
const FLOW_PEAK: usize = PER_FLOW * 2 / 3;

/// Each table's share, in bytes. With no cap, they are far above the tables' own limits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Budget {
    cap: Option<usize>,
    flows: usize,
    pool: usize,
    /// For the rules in force and those that replace them, together.
    rules: usize,
    names: usize,
    flow_log: usize,
}

impl Budget {
    /// The most that the rules may take at start-up, as [`passt_rules::Policy::memory`] counts.
    ///
    /// That leaves room to replace them by as many, and for some flows.
    pub(crate) fn for_first_rules(cap: Option<usize>, threads: usize) -> Result<usize> {
        Ok(divisible(cap, threads)? / 5)
    }

    /// Divides `cap`. Only what is in use gets a share before the flows and the pool.
    pub(crate) fn new(cap: Option<usize>, description: &Description) -> Result<Self> {
        let whole = divisible(cap, description.threads)?;
        let has_flow_log = description.log.flows.is_some();
        let share_if = |is_used: bool| if is_used { whole / 10 } else { 0 };
        let names = share_if(has_flow_log || description.is_fenced());
        let flow_log = share_if(has_flow_log);
        // While rules are read, their lists have up to a quarter to spare.
        let in_force = with_overhead(description.config.policy.memory());
        let may_reload = description.process.control_socket.is_some();
        let rules = in_force + if may_reload { in_force / 3 * 4 } else { 0 };

        let rest = whole.saturating_sub(names + flow_log + rules);
        let limits = Config::default();
        let flows = limits.max_flows.min(rest / PER_FLOW);
        let pool = limits.max_held.min(rest / 4);
        let left = rest - flows * FLOW_PEAK - pool;
        Ok(Self {
            cap,
            flows,
            pool,
            rules: rules + left / 2,
            names: names + left / 3,
            flow_log: flow_log + left / 6,
        })
    }

    /// The whole cap, if there is one.
    pub(crate) const fn cap(&self) -> Option<usize> {
        self.cap
    }

    /// Lowers the engine's limits to its shares.
    pub(crate) fn limit(&self, config: &mut Config) {
        config.max_flows = config.max_flows.min(self.flows);
        config.max_held = config.max_held.min(self.pool);
        config.max_name_memory = config.max_name_memory.min(self.names);
    }

    /// The most that new rules may take beside `old` bytes of rules in force.
    pub(crate) const fn for_new_rules(&self, old: usize) -> usize {
        self.rules.saturating_sub(with_overhead(old)) / 3 * 2
    }

    /// For the lines that wait to be written to the flow log.
    pub(crate) const fn for_flow_log(&self) -> usize {
        self.flow_log
    }
}

/// What is left of `cap` for the tables.
fn divisible(cap: Option<usize>, threads: usize) -> Result<usize> {
    let Some(cap) = cap else {
        return Ok(usize::MAX / 4);
    };
    let spare = cap.saturating_sub(FIXED).max(LEAST);
    let (further, affordable) = (threads.saturating_sub(1), (spare - LEAST) / PER_THREAD);
    ensure(
        further <= affordable,
        format_args!(
            "--threads {threads} needs {} MiB of memory, and the limit is {} MiB: raise it, or give --threads {}",
            (FIXED + LEAST + further * PER_THREAD) / MIB,
            cap / MIB,
            affordable + 1,
        ),
    )?;
    Ok(spare - further * PER_THREAD)
}

/// With the engine's count for each rule, and the gaps that growing lists leave in the heap.
const fn with_overhead(rules: usize) -> usize {
    rules + rules / 2
}

#[cfg(test)]
mod tests {
    use passt_rules::Action;

    use super::*;

    #[test]
    fn the_shares_never_add_up_to_more_than_the_cap() {
        let mut description = Description::default();
        description.log.flows = Some("flows".into());
        description.process.control_socket = Some("control".into());
        for number in 0..1000 {
            let name = format!("host-{number}.example.org").parse().unwrap();
            description.config.policy.push(Action::Deny, name);
        }
        let rules = description.config.policy.memory();
        for (mebibytes, threads) in [(12, 1), (16, 1), (24, 3), (64, 8), (300, 1), (4000, 64)] {
            description.threads = threads;
            let budget = Budget::new(Some(mebibytes * MIB), &description).unwrap();
            let tables = budget.flows * FLOW_PEAK + budget.pool + budget.rules;
            let others = budget.names + budget.for_flow_log() + (threads - 1) * PER_THREAD;
            assert!(FIXED + tables + others <= mebibytes * MIB, "{budget:?}");
            assert!(
                budget.flows >= 500 && budget.for_new_rules(rules) >= rules,
                "{budget:?}"
            );
        }
    }

    #[test]
    fn threads_that_do_not_fit_are_refused_with_the_remedy() {
        let error = Budget::for_first_rules(Some(32 * MIB), 8).unwrap_err();
        assert!(
            error.to_string().ends_with("raise it, or give --threads 4"),
            "{error}"
        );
    }
}
