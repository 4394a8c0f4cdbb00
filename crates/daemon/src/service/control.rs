//! The control socket: the engine, as pesto sees it.

use std::fmt::Display;
use std::io;
use std::os::unix::net::UnixListener;
use std::time::Instant;

use passt_control::{Flow, Instance, Server};
use passt_engine::{Engine, FlowId};
use passt_host::Interface;
use passt_inany::PerFamily;
use passt_rules::{Capabilities, Direction, Forward, Policy};
use tracing::info;

use super::Duty;
use super::flows::describe;
use crate::settings::Settings;
use crate::{Description, Mode, fence, summary};

/// What pesto is told besides the engine's own state.
pub(crate) struct Facts {
    pub(crate) mode: Mode,
    /// The guest is a command, which sees our files.
    pub(crate) has_command: bool,
    pub(crate) started_fenced: bool,
    pub(crate) capabilities: Capabilities,
    pub(crate) templates: PerFamily<Option<Interface>>,
}

impl Facts {
    pub(crate) fn new(description: &Description, settings: &Settings) -> Self {
        Self {
            mode: description.mode,
            has_command: description.spawns(),
            started_fenced: description.is_fenced(),
            capabilities: settings.forwards.inbound.capabilities(),
            templates: settings.plan.templates.clone(),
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
            facts: &self.facts,
            rules_changed: false,
        };
        self.server.serve(&mut served, now);
        served.rules_changed
    }
}

struct Served<'a> {
    engine: &'a mut Engine,
    facts: &'a Facts,
    rules_changed: bool,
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
        self.engine
            .set_forwards(inbound, outbound)
            .inspect(|()| self.rules_changed = true)
    }

    fn configuration(&self) -> Vec<(&'static str, String)> {
        summary::facts(self.facts.mode, &self.facts.templates, self.engine.config())
    }

    fn policy(&self) -> &Policy {
        &self.engine.config().policy
    }

    fn policy_counts(&self) -> Vec<u64> {
        self.engine.policy_counts().to_vec()
    }

    fn set_policy(&mut self, rules: Policy) -> Result<Vec<String>, String> {
        info!("pesto set {} outbound rules", rules.len());
        self.engine.set_policy(self.policy().replaced_by(rules));
        Ok(fence::warn_of_mistakes(self.engine.config()))
    }

    fn refuses_other_namespaces(&self) -> bool {
        let has_rules = self.facts.started_fenced || *self.policy() != Policy::default();
        self.facts.has_command && has_rules
    }

    fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.engine.counters()
    }

    fn flows(&self, after: Option<u64>) -> impl Iterator<Item = (u64, Flow)> {
        let flows = self.engine.flows(after.map(FlowId::from_bits));
        flows.map(|flow| (flow.id.to_bits(), describe(&flow)))
    }
}
