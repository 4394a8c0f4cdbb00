//! The gatekeeper: the one place that reads the rules, calls the hook, and writes the record.
//!
//! Each question has a method, since each has its own kind of answer:
//!
//! | Question | Method | File |
//! |---|---|---|
//! | May this flow open, and which way does it go? | [`Gatekeeper::connect`] | `connect` |
//! | May it go on under new rules? | [`Gatekeeper::review`] | `review` |
//! | May this name be looked up? | [`Gatekeeper::lookup`] | `names` |
//! | May this connection speak to that SNI or `Host`? | [`Gatekeeper::server_name`] | `names` |
//! | May this answer from elsewhere come in? | [`Gatekeeper::unsolicited_reply`] | `sockets` |
//! | Where may we listen for the guest? | [`Gatekeeper::listen`] | `sockets` |
//!
//! A flow keeps its [`Grant`], and shows it with each later question. `tcp` and `udp` carry
//! decisions out, and know nothing of rules. Whatever cannot be judged is denied.

mod connect;
mod discovery;
mod grant;
mod names;
mod origin;
mod quota;
mod record;
mod review;
mod route;
mod sockets;
mod topology;
mod translate;

use std::collections::BTreeMap;
use std::time::Instant;

use passt_fence::dns::{Health, Hosts, SearchList};
use passt_fence::{Fence, Proxy};
use passt_inany::{Endpoint, Prefix};
use passt_rules::{HostView, Policy, Resolver};

pub(crate) use self::connect::{Decision, Question, Refusal};
pub(crate) use self::discovery::is_discovery_port;
pub(crate) use self::grant::Grant;
pub(crate) use self::names::Inspection;
pub(crate) use self::origin::{Arrival, Origin};
use self::quota::FlowQuota;
use self::record::Record;
pub(crate) use self::review::Review;
pub(crate) use self::route::{ProxyRequest, Route, Target};
pub(crate) use self::topology::Topology;
use crate::api::{CloseReason, Config, FlowId, FlowStatus, Hook, RequestId};
use crate::io::{Env, LinkKey};
use crate::link::GuestLink;

/// Tells whether a flow of the same protocol has these endpoints on the link.
pub(crate) type IsTaken<'a> = &'a dyn Fn(&LinkKey) -> bool;

/// What the first thread lends to whoever opens or closes a flow.
pub(crate) struct Context<'a> {
    pub(crate) gate: &'a mut Gatekeeper,
    pub(crate) link: &'a mut GuestLink,
    pub(crate) env: &'a mut Env,
}

impl<'a> Context<'a> {
    #[inline]
    pub(crate) fn new(gate: &'a mut Gatekeeper, link: &'a mut GuestLink, env: &'a mut Env) -> Self {
        Self { gate, link, env }
    }
}

pub(crate) struct Gatekeeper {
    topology: Topology,
    /// The rules, the proxy, and what the guest's names have resolved to.
    fence: Fence,
    hook: Option<Box<dyn Hook>>,
    /// What the hook has put off, with the flow that waits.
    questions: BTreeMap<RequestId, (Question, Option<FlowId>)>,
    quota: FlowQuota,
    record: Record,
    resolvers: Health<Resolver>,
    /// The address of the proxy that took the last connection.
    working_proxy: Option<Endpoint>,
    /// Names are read even where no rule needs them, for the record.
    records_names: bool,
    /// No further flow is opened.
    is_stopped: bool,
}

impl Gatekeeper {
    /// `reaches_guest` says that sockets can be made in the guest's namespace. `seed` must be random.
    pub(crate) fn new(
        mut config: Config,
        reaches_guest: bool,
        hook: Option<Box<dyn Hook>>,
        reports_flows: bool,
        seed: u128,
    ) -> Self {
        let (policy, proxy) = (std::mem::take(&mut config.policy), config.proxy.take());
        let mut fence = Fence::new(policy, proxy, seed, config.max_name_memory);
        fence.set_search_list(SearchList::new(&config.guest.search, 1));
        Self {
            fence,
            hook,
            questions: BTreeMap::new(),
            quota: FlowQuota::new(config.max_flows),
            record: Record::new(reports_flows),
            resolvers: Health::default(),
            working_proxy: None,
            records_names: config.follow_lookups,
            is_stopped: false,
            topology: Topology::new(config, reaches_guest),
        }
    }

    #[inline]
    pub(crate) fn topology(&self) -> &Topology {
        &self.topology
    }

    pub(crate) fn topology_mut(&mut self) -> &mut Topology {
        &mut self.topology
    }

    pub(crate) fn policy(&self) -> &Policy {
        self.fence.policy()
    }

    pub(crate) fn proxy(&self) -> Option<&Proxy> {
        self.fence.proxy()
    }

    /// How many flows and lookups each rule has decided.
    pub(crate) fn rule_counts(&self) -> &[u64] {
        self.fence.counts()
    }

    /// Isolation stays. Each open flow must then be [reviewed](Self::review).
    pub(crate) fn set_policy(&mut self, policy: Policy) {
        let mut policy = self.policy().replaced_by(policy);
        policy.classify(self.topology.host());
        self.fence.set_policy(policy);
    }

    pub(crate) fn set_host(&mut self, host: HostView) {
        if !self.topology.host().is_known() {
            let mut policy = self.policy().clone();
            policy.classify(&host);
            self.fence.set_policy(policy);
        }
        self.resolvers.set(&host.resolvers);
        self.topology.set_host(host);
    }

    /// The names in the host's hosts file count as looked up.
    pub(crate) fn set_hosts_file(&mut self, hosts: Hosts) {
        self.fence.set_hosts(hosts);
    }

    /// What the guest is thought to append to short names.
    pub(crate) fn set_search_list(&mut self, search: SearchList) {
        self.fence.set_search_list(search);
    }

    /// The destinations of the host's routes, from which no synthetic address is taken.
    pub(crate) fn set_routes(&mut self, routes: &[Prefix]) {
        self.fence.set_routes(routes);
    }

    /// Refuses every further flow.
    pub(crate) fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Which of the host's resolvers have answered lately.
    pub(crate) fn resolver_health(&mut self) -> &mut Health<Resolver> {
        &mut self.resolvers
    }

    /// The proxy's addresses, in the order in which to try them.
    pub(crate) fn proxy_addresses(&self) -> Vec<Endpoint> {
        let mut addresses = self
            .proxy()
            .map(|proxy| proxy.addresses.clone())
            .unwrap_or_default();
        addresses.sort_by_key(|address| Some(*address) != self.working_proxy);
        addresses
    }

    pub(crate) fn on_proxy_connected(&mut self, address: Endpoint) {
        self.working_proxy = Some(address);
    }

    /// Whether a client of a forwarded port may have a descriptor, while `used` of `limit` are in use.
    pub(crate) fn has_descriptor_for_client(&self, used: usize, limit: usize) -> bool {
        self.quota.has_descriptor_for_client(used, limit)
    }

    /// A flow has its place in a table. If it waits for the hook, this returns until when.
    pub(crate) fn on_opened(
        &mut self,
        id: FlowId,
        grant: &Grant,
        status: impl FnOnce() -> FlowStatus,
        env: &mut Env,
    ) -> Option<Instant> {
        self.quota.on_opened(grant.origin());
        match grant
            .question()
            .and_then(|question| self.questions.get_mut(&question))
        {
            Some((_, flow)) => *flow = Some(id),
            None => self.record.opened(grant, status, env),
        }
        grant.verdict_due()
    }

    /// A flow has left its table. One that still waited for the hook is denied.
    pub(crate) fn on_closed(
        &mut self,
        grant: &Grant,
        reason: CloseReason,
        status: impl FnOnce() -> FlowStatus,
        env: &mut Env,
    ) {
        self.quota.on_closed(grant.origin());
        if let Some(decision) = grant.decision() {
            self.fence.release(decision.clone(), env.now());
        }
        match grant
            .question()
            .map(|question| self.questions.remove(&question))
        {
            None => self.record.closed(grant, reason, status, env),
            Some(Some((question, _))) => self.record.denied(question.into_request(), env),
            Some(None) => {}
        }
    }
}
