//! From the host's network to a [`Config`], and on to every later change of the host.

mod complete;
mod dns;
mod options;
mod vacancy;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use passt_fence::dns::{Hosts, SearchList};
use passt_host::{Follower, HostsFile, Monitor, Plan, ResolvConf, ResolvWatch, Updates};
use passt_inany::{Addr, Family, Prefix};
use passt_linux::{Interest, Watcher};
use passt_rules::{HostView, Translation};
use passt_wire::Mac;
use tracing::debug;

pub use self::options::HostOptions;
use crate::api::Config;

/// The host, as one guest's engine follows it: addresses, routes, neighbours and resolvers.
///
/// [`Builder::from_host`](crate::Builder::from_host) is the short way to use it. Open one
/// yourself to look at the completed configuration, or to follow `resolv.conf` from a sandbox,
/// and then give it to [`Builder::host`](crate::Builder::host).
#[derive(Debug)]
pub struct Host {
    options: HostOptions,
    monitor: Monitor,
    resolv_conf: ResolvConf,
    /// `None` if a change would make no difference, or if the follower has ended.
    resolv_source: Option<ResolvSource>,
    plan: Option<Plan>,
    /// Until the engine takes it.
    hosts_file: HostsFile,
}

/// What the engine has to be told.
pub(crate) enum Change {
    View(HostView),
    Neighbour(Addr, Option<Mac>),
    DnsForward(Addr),
    Dns {
        servers: Vec<Addr>,
        search: Vec<String>,
    },
    ResolvConf(ResolvConf),
    SearchList(SearchList),
    HostsFile(Hosts),
    Routes(Vec<Prefix>),
}

/// Where news of `resolv.conf` comes from.
#[derive(Debug)]
enum ResolvSource {
    Watch(ResolvWatch),
    Follower(Updates),
}

impl Host {
    /// Reads the calling thread's network namespace, and completes `config` from it.
    ///
    /// This sets the guest's addresses, gateways, resolvers and search list, the aliases and the UDP
    /// timeouts, where `config` has its default. It lowers the share of the host's ports that
    /// flows may hold. It starts no thread and no process.
    pub fn open(options: HostOptions, config: &mut Config) -> Result<Self, passt_host::Error> {
        let (conf, mut watch) = ResolvWatch::open(&options.resolv_conf).map_err(cannot_follow)?;
        let hosts_file = watch.follow_hosts(HostsFile::PATH).map_err(cannot_follow)?;
        Self::new(
            options,
            config,
            conf,
            hosts_file,
            ResolvSource::Watch(watch),
        )
    }

    /// Like [`open`](Self::open), for a process that is about to give up its file system.
    ///
    /// Run the [`Follower`] in a process that keeps it. There is none if nothing depends
    /// on `resolv.conf`.
    pub fn open_with_follower(
        options: HostOptions,
        config: &mut Config,
    ) -> Result<(Self, Option<Follower>), passt_host::Error> {
        let (conf, mut follower, updates) =
            passt_host::follow_resolv_conf(&options.resolv_conf).map_err(cannot_follow)?;
        let hosts_file = follower
            .follow_hosts(HostsFile::PATH)
            .map_err(cannot_follow)?;
        let host = Self::new(
            options,
            config,
            conf,
            hosts_file,
            ResolvSource::Follower(updates),
        )?;
        let follower = host.resolv_source.is_some().then_some(follower);
        Ok((host, follower))
    }

    fn new(
        mut options: HostOptions,
        config: &mut Config,
        resolv_conf: ResolvConf,
        hosts_file: HostsFile,
        source: ResolvSource,
    ) -> Result<Self, passt_host::Error> {
        complete::keep_choices(config, &mut options);
        options.forward_all_dns |= config.policy.is_isolating();
        let (mut monitor, plan) = Monitor::open(options.families.clone())?;
        monitor.set_resolvers(&resolv_conf);
        complete::complete(config, &options, &plan, &resolv_conf);
        vacancy::probe(&config.translation, monitor.view());
        let is_followed = dns::depends_on_resolv_conf(&options, &config.translation)
            || config.policy.restricts()
            || config.proxy.is_some();
        Ok(Self {
            hosts_file,
            options,
            monitor,
            resolv_conf,
            resolv_source: is_followed.then_some(source),
            plan: Some(plan),
        })
    }

    /// Hands out, once, what the guest is given and which interfaces that comes from.
    /// [`passt_host::Namespace`] configures a container by it.
    pub fn take_plan(&mut self) -> Option<Plan> {
        self.plan.take()
    }

    /// The host's `resolv.conf`, as last read.
    pub fn resolv_conf(&self) -> &ResolvConf {
        &self.resolv_conf
    }

    /// The host's network, as last read.
    pub fn view(&self) -> &HostView {
        self.monitor.view()
    }

    /// Has `watcher` report when there is news.
    pub(crate) fn attach(&mut self, watcher: &Watcher) -> io::Result<()> {
        // It holds copies of routes, which nobody needs any longer.
        self.plan = None;
        watcher.add(&self.monitor, 0, Interest::READ)?;
        (self.resolv_source.iter()).try_for_each(|source| watcher.add(source, 0, Interest::READ))
    }

    /// What the engine must be told before its first turn.
    pub(crate) fn take_initial(&mut self) -> [Change; 4] {
        [
            Change::View(self.view().clone()),
            Change::Routes(self.monitor.routed()),
            Change::HostsFile(Hosts::parse(
                std::mem::take(&mut self.hosts_file).as_bytes(),
            )),
            Change::SearchList(dns::search_list(&self.options, &self.resolv_conf)),
        ]
    }

    /// When [`update`](Self::update) has work even if nothing is reported.
    #[inline]
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let resolv_conf = match &self.resolv_source {
            Some(ResolvSource::Watch(watch)) => watch.next_deadline(),
            _ => None,
        };
        resolv_conf
            .into_iter()
            .chain(self.monitor.next_deadline())
            .min()
    }

    /// What has changed for an engine with `translation`. It takes about a millisecond at most.
    pub(crate) fn update(&mut self, now: Instant, translation: &Translation) -> Vec<Change> {
        let (mut changes, mut has_new_routes) = (Vec::new(), false);
        self.monitor.update(now, &mut |change| match change {
            passt_host::Change::View(view) => changes.push(Change::View(view.clone())),
            passt_host::Change::Neighbour(addr, mac) => changes.push(Change::Neighbour(addr, mac)),
            passt_host::Change::Routes => has_new_routes = true,
            _ => {}
        });
        changes.extend(has_new_routes.then(|| Change::Routes(self.monitor.routed())));
        let is_guests = |addr: &Addr| translation.aliases[addr.family()].guest == Some(*addr);
        let is_in_doubt = changes.iter().any(|change| match change {
            Change::Neighbour(addr, None) => is_guests(addr),
            _ => matches!(change, Change::View(_)),
        });
        if is_in_doubt {
            vacancy::probe(translation, self.monitor.view());
        }
        if let Some(conf) = self.next_resolv_conf(now) {
            self.take_resolv_conf(conf, *translation, &mut changes);
        }
        let hosts_file = self.resolv_source.as_mut().and_then(|source| match source {
            ResolvSource::Watch(watch) => watch.take_hosts(),
            ResolvSource::Follower(updates) => updates.take_hosts(),
        });
        changes.extend(hosts_file.map(|file| Change::HostsFile(Hosts::parse(file.as_bytes()))));
        changes
    }

    fn next_resolv_conf(&mut self, now: Instant) -> Option<ResolvConf> {
        match self.resolv_source.as_mut()? {
            ResolvSource::Watch(watch) => watch.update(now),
            ResolvSource::Follower(updates) => updates.receive().unwrap_or_else(|_| {
                debug!("the follower of resolv.conf has ended");
                self.resolv_source = None;
                None
            }),
        }
    }

    fn take_resolv_conf(
        &mut self,
        conf: ResolvConf,
        mut translation: Translation,
        changes: &mut Vec<Change>,
    ) {
        self.monitor.set_resolvers(&conf);
        debug!("the host's resolvers are now {:?}", self.view().resolvers);
        changes.push(Change::View(self.view().clone()));
        // An address that the guest was told earlier keeps forwarding.
        dns::add_implicit_forwarding(&self.options, &conf, &mut translation);
        let forwarders = Family::ALL.map(|family| translation.aliases[family].dns_forward);
        changes.extend(forwarders.into_iter().flatten().map(Change::DnsForward));
        changes.push(Change::Dns {
            servers: dns::servers(&self.options, &conf, &translation),
            search: dns::search(&self.options, &conf),
        });
        changes.push(Change::SearchList(dns::search_list(&self.options, &conf)));
        changes.push(Change::ResolvConf(conf.clone()));
        self.resolv_conf = conf;
    }
}

impl AsFd for ResolvSource {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Watch(watch) => watch.as_fd(),
            Self::Follower(updates) => updates.as_fd(),
        }
    }
}

fn cannot_follow(cause: io::Error) -> passt_host::Error {
    passt_linux::Failure::new("cannot follow resolv.conf", cause).into()
}
