//! The control socket: the engine, as pesto sees it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Instant;

use passt_control::{
    Answer, Choice, Flow, Instance, LinkStatus, NewRules, Question, Quota, Runtime, Server,
};
use passt_engine::{Engine, FlowId, Request, RequestId};
use passt_host::Interface;
use passt_inany::{Addr, PerFamily};
use passt_rules::{Capabilities, Direction, Forward, HostView, Policy, Protocol, Translation};
use passt_sandbox::Level;
use tracing::info;

use super::flows::describe;
use super::{Duty, Recorder};
use crate::budget::Budget;
use crate::error::Result;
use crate::settings::Settings;
use crate::{Description, Mode, isolation, summary};

/// What the control socket needs to know besides the engine's own state.
pub(crate) struct Facts {
    mode: Mode,
    serves_namespace: bool,
    sandbox: Level,
    /// The Unix sockets that the broker connects to.
    service_sockets: BTreeSet<PathBuf>,
    capabilities: Capabilities,
    templates: PerFamily<Option<Interface>>,
    host: HostView,
    budget: Budget,
    /// Those of `--dns`, which isolation leaves open.
    resolvers: Vec<Addr>,
    /// The guest has or had rules, has a proxy, or is a VMM.
    is_fenced: bool,
    /// The `auto` rules that nobody asked for, which end with the first outbound rule.
    default_forwards: Vec<(Direction, Forward)>,
}

impl Facts {
    pub(crate) fn new(description: &Description, settings: &Settings, sandbox: Level) -> Self {
        let defaults = description.ports.iter().filter(|spec| spec.is_default);
        let default_forwards = defaults.flat_map(|spec| {
            let rules = settings.forwards.table(spec.direction).rules().iter();
            let rules = rules.filter(|rule| rule.protocol == spec.protocol);
            rules.map(|rule| (spec.direction, rule.clone()))
        });
        Self {
            mode: description.mode,
            serves_namespace: description.serves_namespace(),
            sandbox,
            service_sockets: description
                .config
                .policy
                .service_sockets()
                .map(Into::into)
                .collect(),
            capabilities: settings.forwards.inbound.capabilities(),
            templates: settings.plan.templates.clone(),
            host: settings.host.view().clone(),
            budget: description.budget,
            resolvers: description.host.dns_servers.clone().unwrap_or_default(),
            is_fenced: description.confines_command(),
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
    pub(super) fn serve(
        &mut self,
        engine: &mut Engine,
        flow_log: Option<&Recorder>,
        now: Instant,
    ) -> bool {
        let mut served = Served {
            engine,
            facts: &mut self.facts,
            flow_log,
            rules_changed: false,
        };
        self.server.serve(&mut served, now);
        served.engine.set_asking(self.server.has_prompt());
        served.rules_changed
    }

    pub(super) fn ask(&mut self, request: &Request, engine: &mut Engine) {
        self.server.ask(question(request));
        engine.set_asking(self.server.has_prompt());
    }

    pub(super) fn withdraw(&mut self, id: RequestId, engine: &mut Engine) {
        self.server.withdraw(id.to_bits());
        engine.set_asking(self.server.has_prompt());
    }
}

fn question(request: &Request) -> Question {
    let address = request.translated.unwrap_or(request.destination).addr;
    Question {
        id: request.id.to_bits(),
        protocol: request.protocol,
        name: request.name.as_ref().map(ToString::to_string),
        address: request.name.is_none().then(|| address.into()),
        port: if request.protocol == Protocol::Icmp {
            0
        } else {
            request.port.0
        },
    }
}

struct Served<'a> {
    engine: &'a mut Engine,
    facts: &'a mut Facts,
    flow_log: Option<&'a Recorder>,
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
        (direction == Direction::Inbound || self.facts.serves_namespace)
            .then_some(self.facts.capabilities)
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

    fn runtime(&self) -> Runtime {
        let attached = self.engine.is_link_attached();
        Runtime {
            link: Some(LinkStatus { attached }),
            sandbox: Some(self.facts.sandbox.to_string()),
            resolvers: self
                .engine
                .resolvers()
                .iter()
                .map(ToString::to_string)
                .collect(),
        }
    }

    fn quotas(&self) -> Vec<Quota> {
        let quotas = self.engine.quotas().map(|quota| Quota {
            rule: quota.rule.to_string(),
            bytes_left: quota.left,
        });
        quotas.collect()
    }

    fn questions(&self) -> Vec<Question> {
        self.engine.questions().map(question).collect()
    }

    fn answer(&mut self, Answer { id, answer }: Answer) -> bool {
        let answer = match answer {
            Choice::Allow => passt_engine::Answer::Allow,
            Choice::Once => passt_engine::Answer::Once,
            Choice::Deny => passt_engine::Answer::Deny,
        };
        self.engine.answer(RequestId::from_bits(id), answer)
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

    fn set_policy(&mut self, rules: NewRules) -> Result<(), String> {
        let NewRules {
            policy,
            edit,
            proxy_hosts,
        } = rules;
        let known = &self.facts.service_sockets;
        if let Some(path) = policy.service_sockets().find(|path| !known.contains(*path)) {
            let remedy =
                "only sockets that a rule led to at the start can be reached; restart with it";
            return Err(format!("to unix:{}: {remedy}", path.display()));
        }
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
        if let Some(log) = self.flow_log {
            log.record_rules(policy.len(), edit.as_ref());
        }
        for (name, addresses) in proxy_hosts.iter() {
            self.engine.set_proxy_host(name, addresses);
        }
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
