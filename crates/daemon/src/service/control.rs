//! The control socket: the engine, as pesto sees it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::time::Instant;

use passt_control::{Flow, Instance, Server};
use passt_engine::{Engine, FlowId};
use passt_host::Interface;
use passt_inany::{Addr, PerFamily};
use passt_rules::{Capabilities, Direction, Forward, HostView, Policy, Translation};
use tracing::info;

use super::Duty;
use super::flows::describe;
use crate::budget::Budget;
use crate::error::Result;
use crate::settings::Settings;
use crate::{Description, Mode, isolation, summary};

/// What the control socket needs to know besides the engine's own state.
pub(crate) struct Facts {
    mode: Mode,
    capabilities: Capabilities,
    templates: PerFamily<Option<Interface>>,
    host: HostView,
    budget: Budget,
    /// Those of `--dns`, which isolation leaves open.
    resolvers: Vec<Addr>,
    /// The guest has rules or a proxy, or has had rules.
    is_fenced: bool,
    /// The `auto` rules that nobody asked for, which end with the first outbound rule.
    default_forwards: Vec<(Direction, Forward)>,
}

impl Facts {
    pub(crate) fn new(description: &Description, settings: &Settings) -> Self {
        let defaults = description.ports.iter().filter(|spec| spec.is_default);
        let default_forwards = defaults.flat_map(|spec| {
            let rules = settings.forwards.table(spec.direction).rules().iter();
            let rules = rules.filter(|rule| rule.protocol == spec.protocol);
            rules.map(|rule| (spec.direction, rule.clone()))
        });
        Self {
            mode: description.mode,
            capabilities: settings.forwards.inbound.capabilities(),
            templates: settings.plan.templates.clone(),
            host: settings.host.view().clone(),
            budget: description.budget,
            resolvers: description.host.dns_servers.clone().unwrap_or_default(),
            is_fenced: description.is_fenced(),
            default_forwards: default_forwards.collect(),
        }
    }
}

pub(crate) struct Control {
    server: Server,
    facts: Facts,
}

impl Control {
    pub(crate) fn new(listener: UnixListener, engine: &Engine, facts: Facts) -> io::Result<Self> {
        let server = Server::new(listener, &engine.watcher(), Duty::Control as u64)?;
        Ok(Self { server, facts })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.server.deadline()
    }

    /// Returns whether the forwarding rules were replaced.
    pub(super) fn serve(&mut self, engine: &mut Engine, now: Instant) -> bool {
        let mut served = Served {
            engine,
            facts: &mut self.facts,
            rules_changed: false,
        };
        self.server.serve(&mut served, now);
        served.rules_changed
    }
}

struct Served<'a> {
    engine: &'a mut Engine,
    facts: &'a mut Facts,
    rules_changed: bool,
}

impl Served<'_> {
    /// Under `--isolate`, opens just the host's ports that `-T` and `-U` now name.
    fn follow_isolation(&mut self) -> Result {
        if self.policy().is_isolating() {
            let outbound = self.engine.forwards(Direction::Outbound);
            let mut policy = self.policy().clone();
            policy.isolate_except(isolation::exceptions(&self.facts.resolvers, outbound)?);
            if policy != *self.policy() {
                self.engine.set_policy(policy);
            }
        }
        Ok(())
    }

    /// A guest under rules chooses no ports of the host by default, also if they come late.
    fn end_default_forwards(&mut self) -> Result {
        if self.facts.default_forwards.is_empty() {
            return Ok(());
        }
        let [inbound, outbound] = Direction::ALL.map(|direction| {
            let mut rules = self.engine.forwards(direction).to_vec();
            rules.retain(|rule| {
                !self
                    .facts
                    .default_forwards
                    .contains(&(direction, rule.clone()))
            });
            rules
        });
        self.engine.set_forwards(&inbound, &outbound)?;
        self.facts.default_forwards.clear();
        self.rules_changed = true;
        Ok(())
    }
}

impl Instance for Served<'_> {
    fn capabilities(&self, direction: Direction) -> Option<Capabilities> {
        let Facts {
            mode, capabilities, ..
        } = *self.facts;
        (direction == Direction::Inbound || mode == Mode::Pasta).then_some(capabilities)
    }

    fn forwards(&self, direction: Direction) -> &[Forward] {
        self.engine.forwards(direction)
    }

    fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), impl Display> {
        self.engine.set_forwards(inbound, outbound)?;
        self.rules_changed = true;
        self.follow_isolation()
    }

    fn configuration(&self) -> Vec<(&'static str, String)> {
        summary::facts(
            self.facts.mode,
            &self.facts.templates,
            &self.engine.config(),
        )
    }

    fn policy(&self) -> &Policy {
        self.engine.policy()
    }

    fn policy_counts(&self, places: Range<usize>) -> Vec<u64> {
        self.engine
            .policy_counts()
            .get(places)
            .unwrap_or_default()
            .to_vec()
    }

    fn host(&self) -> &HostView {
        &self.facts.host
    }

    fn translation(&self) -> &Translation {
        self.engine.translation()
    }

    fn memory_for_rules(&self) -> usize {
        self.facts.budget.for_new_rules(self.policy().memory())
    }

    fn set_policy(&mut self, policy: Policy) -> Result<(), String> {
        let [old, new] =
            [self.policy(), &policy].map(|rules| BTreeSet::from_iter(rules.allowed_sockets()));
        if let Some(path) = old.symmetric_difference(&new).next() {
            let remedy = "give the same unix: rules as at the start";
            return Err(format!(
                "unix:{} cannot be opened or closed while we run: {remedy}",
                path.display()
            ));
        }
        self.end_default_forwards()
            .map_err(|error| error.to_string())?;
        info!("pesto set {} outbound rules", policy.len());
        self.facts.is_fenced = true;
        self.engine.set_policy(policy);
        // The old rules may lie below the new ones in the heap.
        passt_sandbox::trim_heap();
        Ok(())
    }

    /// A namespace may see our files, whoever made it. A VM cannot.
    fn refuses_other_namespaces(&self) -> bool {
        self.facts.mode == Mode::Pasta && self.facts.is_fenced
    }

    fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.engine.counters()
    }

    fn flows(&self, after: Option<u64>) -> impl Iterator<Item = (u64, Flow)> {
        let flows = self.engine.flows(after.map(FlowId::from_bits));
        flows.map(|flow| (flow.id.to_bits(), describe(&flow)))
    }
}
