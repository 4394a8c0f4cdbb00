//! The gatekeeper: the one place that reads the rules, calls the hook, and writes the record.
//!
//! Each question has a method, since each has its own kind of answer:
//!
//! | Question | Method | File |
//! |---|---|---|
//! | May this flow open, and which way does it go? | [`Gatekeeper::connect`] | `connect` |
//! | What has the user, the resolver or the hook said to a flow that waits? | [`Gatekeeper::resume`] | `questions` |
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
mod questions;
mod quota;
mod record;
mod review;
mod route;
mod sockets;
mod topology;
mod translate;
mod uploads;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use passt_fence::dns::{Health, Hosts, SearchList};
use passt_fence::{Fence, Proxy};
use passt_inany::{Endpoint, Prefix};
use passt_rules::{Action, HostView, Policy, Resolver};

pub(crate) use self::connect::{Decision, Refusal};
pub(crate) use self::discovery::is_discovery_port;
pub(crate) use self::grant::Grant;
pub(crate) use self::names::{Inspection, NameDenied};
pub(crate) use self::origin::{Arrival, Origin};
use self::questions::Questions;
pub(crate) use self::questions::{Question, Settled};
use self::quota::FlowQuota;
use self::record::Record;
pub(crate) use self::record::Reports;
pub(crate) use self::review::{Review, Sent};
pub(crate) use self::route::{ProxyRequest, Route, Target};
pub(crate) use self::topology::Topology;
use self::uploads::Uploads;
use crate::api::{CloseReason, Config, FlowId, FlowStatus, Hook};
use crate::io::{Env, LinkKey};
use crate::link::GuestLink;

/// Tells whether a flow of the same protocol has these endpoints on the link.
pub(crate) type IsTaken<'a> = &'a dyn Fn(&LinkKey) -> bool;

/// See [`Builder::unix_connector`](crate::Builder::unix_connector).
pub(crate) type UnixConnector = Box<dyn FnMut(&Path) -> io::Result<OwnedFd> + Send>;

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
    /// The hook is asked about names too.
    hook_judges_names: bool,
    unix_connector: UnixConnector,
    /// Who may reach forwarded ports.
    clients: Policy,
    questions: Questions,
    uploads: Uploads,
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
        unix_connector: UnixConnector,
        reports: Reports,
        seed: u128,
    ) -> Self {
        let (policy, proxy) = (std::mem::take(&mut config.policy), config.proxy.take());
        let mut fence = Fence::new(policy, proxy, seed, config.max_name_memory);
        fence.set_search_list(SearchList::new(&config.guest.search, 1));
        fence.set_audit(config.audit);
        let hook_judges_names = hook.as_ref().is_some_and(|hook| hook.judges_names());
        if hook_judges_names {
            fence.show_all_names();
        }
        let mut clients = Policy::default();
        for pattern in &config.allow_from {
            clients.push(Action::Allow, pattern.clone());
        }
        if !clients.is_empty() {
            clients.push(Action::Deny, passt_rules::Pattern::ANY);
        }
        Self {
            uploads: Uploads::default().for_policy(fence.policy()),
            fence,
            hook,
            hook_judges_names,
            unix_connector,
            clients,
            questions: Questions::default(),
            quota: FlowQuota::new(config.max_flows),
            record: Record::new(reports),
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
        self.uploads = self.uploads.for_policy(&policy);
        self.fence.set_policy(policy);
    }

    pub(crate) fn audits(&self) -> bool {
        self.fence.audits()
    }

    /// Each open flow must then be [reviewed](Self::review).
    pub(crate) fn set_audit(&mut self, audits: bool) {
        self.fence.set_audit(audits);
    }

    /// Whether names are read even where no rule needs them.
    #[inline]
    fn records_names(&self) -> bool {
        self.records_names || self.audits()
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

    pub(crate) fn on_proxy_connected(&mut self, address: Endpoint) {
        self.working_proxy = Some(address);
    }

    /// Whether a client of a forwarded port may have a descriptor, while `used` of `limit` are in use.
    pub(crate) fn has_descriptor_for_client(&self, used: usize, limit: usize) -> bool {
        self.quota.has_descriptor_for_client(used, limit)
    }

    /// A flow has its place in a table. If it waits for a verdict, this returns until when.
    pub(crate) fn on_opened(
        &mut self,
        id: FlowId,
        grant: &Grant,
        status: impl FnOnce() -> FlowStatus,
        env: &mut Env,
    ) -> Option<Instant> {
        self.quota.on_opened(grant.origin());
        match grant.question() {
            Some(question) => self.questions.put(question, id, env),
            None => self.record.opened(grant, status, env),
        }
        grant.verdict_due()
    }

    /// A flow has left its table. One that still waited for a verdict is denied.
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
        let Some(id) = grant.question() else {
            return self.record.closed(grant, reason, status, env);
        };
        let question = self.questions.withdraw(id, env);
        if let Some(denial) = question.and_then(|(question, _)| question.into_denial()) {
            self.record.denied(denial, env);
        }
    }
}
