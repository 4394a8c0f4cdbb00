//! What the user is told of the outbound rules and the proxy.

use passt_engine::{Config, Proxy};
use passt_inany::{Addr, Endpoint, Family};
use passt_rules::{Area, Forward, HostView, Protocol, Reach, Review};
use tracing::{info, warn};

use crate::isolation::is_named;
use crate::listing::{MAX_RULES, line, list};

/// Logs the rules that never match, and the ports of `-T` and `-U` in `outbound` that they close.
pub(crate) fn warn_of_mistakes(config: &Config, host: &HostView, outbound: &[Forward]) {
    let mut review = Review::new(config.policy.clone());
    while !review.step(host, &config.translation) {}
    review
        .finish()
        .1
        .iter()
        .for_each(|warning| warn!("{warning}"));
    for rule in outbound.iter().filter(|rule| is_named(rule)) {
        let is_open = |port| {
            let loopback =
                Family::ALL.map(|family| Endpoint::new(Addr::loopback(family), rule.map(port)));
            (loopback.iter()).any(|to| config.policy.allows(rule.protocol, *to, host))
        };
        if !rule.ports().any(is_open) {
            let (option, protocol) = if rule.protocol == Protocol::Tcp {
                ("-T", "tcp")
            } else {
                ("-U", "udp")
            };
            warn!(
                "the rules deny {option} {}: put --allow {protocol}:host:{} before them",
                rule.first, rule.to
            );
        }
    }
}

/// Logs the rules, and what they leave open.
pub(crate) fn summarise(config: &Config, host: &HostView) {
    let rules = &config.policy;
    line("Outbound rules", &list(rules.rules().take(MAX_RULES)));
    if rules.len() > MAX_RULES {
        info!("Outbound rules: {} more", rules.len() - MAX_RULES);
    }
    line("Proxy for all TCP but the host's", &proxy_urls(config));
    line("Past the proxy", &exemptions(config));
    if config.audit {
        return info!("The guest can reach the host, local networks and the internet");
    }
    summarise_aliases(config, host);
    if rules.is_allow_list() {
        info!("What no rule allows is denied");
    }
    if !rules.restricts() {
        return info!(
            "The guest can reach the host's other addresses and local networks (use --isolate to stop it)"
        );
    }
    for (area, what) in [
        (Area::Host, "the host"),
        (Area::Lan, "local networks"),
        (Area::Internet, "the internet"),
    ] {
        match config.policy.reach(area, host) {
            Reach::Nothing => info!("The guest cannot reach {what}"),
            Reach::Part => info!("The guest can reach {what}, as far as the rules allow"),
            Reach::All if area == Area::Internet => info!("The rules leave the internet open"),
            Reach::All => info!("The guest can reach {what}"),
        }
    }
    if config.policy.allows_any_query() {
        info!("Lookups are not limited to a list: the guest can ask a resolver for any name");
    } else {
        info!("Only names that the rules allow are looked up");
    }
}

/// Where the proxy listens. The credentials are not part of it.
pub(crate) fn proxy_urls(config: &Config) -> String {
    let urls = config.proxy.iter().flat_map(|proxy| {
        let addresses = proxy.addresses.iter();
        addresses.map(|address| format!("{}://{address}", proxy.scheme))
    });
    list(urls)
}

pub(crate) fn exemptions(config: &Config) -> String {
    list(config.proxy.iter().flat_map(Proxy::exemptions))
}

fn summarise_aliases(config: &Config, host: &HostView) {
    let is_open = |addr| config.policy.reach(Area::HostAddress(addr), host) != Reach::Nothing;
    let (mut loopback, mut own) = (Vec::new(), Vec::new());
    for family in Family::ALL {
        let aliases = config.translation.aliases[family];
        if is_open(Addr::loopback(family)) {
            loopback.extend(aliases.host_loopback);
        }
        if host.primary[family].is_none_or(is_open) {
            own.extend(aliases.host_address);
        }
    }
    line(
        "The guest can reach the host's loopback at",
        &list(loopback),
    );
    line("The guest can reach the host's own address at", &list(own));
}
