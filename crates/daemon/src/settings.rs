//! What follows from the description and the host, before anything is changed.

use passt_engine::{Config, Host};
use passt_host::{Follower, Plan};
use passt_inany::{Family, PerFamily};
use tracing::warn;

use crate::error::Result;
use crate::forwards::Forwards;
use crate::{Description, isolation};

pub(crate) struct Settings {
    pub(crate) host: Host,
    pub(crate) follower: Option<Follower>,
    pub(crate) plan: Plan,
    pub(crate) config: Config,
    pub(crate) forwards: Forwards,
    pub(crate) memory_limit: Option<usize>,
}

impl Settings {
    pub(crate) fn gather(description: &Description) -> Result<Self> {
        let mut config = description.config.clone();
        let mut options = description.host.clone();
        options.ensure_dns_forward |= description.gives_own_resolv_conf();
        let (mut host, follower) = Host::open_with_follower(options, &mut config)?;
        let plan = host.take_plan().ok_or("the host has no plan")?;
        warn_of_unused_resolvers(description, &config);
        description.budget.limit(&mut config);
        let has_family = PerFamily::from_fn(|family| plan.networks[family].is_some());
        let forwards = Forwards::new(description, has_family)?;
        if config.policy.is_isolating() {
            let resolvers = description.host.dns_servers.as_deref().unwrap_or_default();
            let exceptions = isolation::exceptions(resolvers, forwards.outbound.rules())?;
            config.policy.isolate_except(exceptions);
        }
        config.policy.classify(host.view());
        Ok(Self {
            host,
            follower,
            plan,
            config,
            forwards,
            memory_limit: description.budget.cap(),
        })
    }
}

fn warn_of_unused_resolvers(description: &Description, config: &Config) {
    let in_force = Family::ALL.map(|family| config.translation.aliases[family]);
    let chosen = Family::ALL.map(|family| description.config.translation.aliases[family].dns_host);
    for resolver in chosen.into_iter().flatten() {
        let is_used = (in_force.iter())
            .any(|aliases| aliases.dns_forward.is_some() && aliases.dns_host == Some(resolver));
        if !is_used {
            warn!("--dns-host {resolver} has no effect without an address from --dns-forward");
        }
    }
}
