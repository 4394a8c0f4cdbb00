//! What the guest gets and what it can reach, for the log and for `pesto --status`.

use passt_engine::{Config, Engine};
use passt_host::{Interface, Plan};
use passt_inany::{Addr, Family, PerFamily};
use passt_rules::{Direction, Forward, Protocol};
use passt_sandbox::Sandbox;
use tracing::{Level, event_enabled, info, warn};

use crate::listing::{MAX_RULES, line, list};
use crate::{Description, Mode, UnixPort, fence};

/// Logs the start-up summary.
pub(crate) fn log(description: &Description, plan: &Plan, engine: &Engine, sandbox: &Sandbox) {
    let (config, host) = (&engine.config(), engine.host_view());
    let [inbound, outbound] = Direction::ALL.map(|direction| engine.forwards(direction));
    fence::warn_of_mistakes(config, host, outbound);
    if config.audit {
        let option = if description.learn.is_some() {
            "--learn"
        } else {
            "--audit"
        };
        warn!("THE FENCE IS OPEN: with {option}, the rules stop nothing");
    }
    if !event_enabled!(Level::INFO) {
        return;
    }
    for family in Family::ALL {
        line(&family.to_string(), &network(plan, family));
    }
    line("MTU", &list(config.guest.mtu));
    line("DNS", &list(&config.guest.dns));
    line("DNS search", &list(&config.guest.search));
    let aliases = Family::ALL.map(|family| config.translation.aliases[family]);
    line(
        "DNS forwarded from",
        &list(aliases.iter().filter_map(|aliases| aliases.dns_forward)),
    );
    log_rules("Forwarded to the guest", inbound);
    log_rules("Forwarded to the host's loopback", outbound);
    for UnixPort { path, port } in description.unix_ports.iter().take(MAX_RULES) {
        info!("Forwarded to the guest: {}  =>  {port}", path.display());
    }
    line(
        "Clients of forwarded ports, only",
        &list(&config.allow_from),
    );
    line("Bytes a second each way, at most", &list(config.max_rate));
    if description.config.max_flows < Config::default().max_flows {
        info!("Flows, at most: {}", config.max_flows);
    }
    if config.max_held < Config::default().max_held {
        let (flows, held) = (config.max_flows, config.max_held >> 10);
        info!("Memory is capped: at most {flows} flows, and {held} KiB of waiting data");
    }
    fence::summarise(config, host);
    match sandbox.refusal() {
        Some(refusal) => info!(
            "Sandbox: {}, since namespaces are refused ({refusal})",
            sandbox.level()
        ),
        None => info!("Sandbox: {}", sandbox.level()),
    }
}

fn network(plan: &Plan, family: Family) -> String {
    let Some(network) = plan.networks[family] else {
        return "off".to_owned();
    };
    let gateway = network
        .gateway
        .map_or(String::new(), |gateway| format!(" via {gateway}"));
    match &plan.templates[family] {
        Some(template) => format!(
            "{}{gateway}, template interface {}",
            network.address, template.name
        ),
        None => format!(
            "{}{gateway}, while the host has no {family} route",
            network.address
        ),
    }
}

/// Whether `rule` is a piece of a bare `auto`, which has four in each direction.
fn is_plainly_automatic(rule: &Forward) -> bool {
    let is_anywhere = rule.interface.as_ref().is_none_or(|name| name == "lo");
    rule.auto && rule.best_effort && is_anywhere && rule.listen.or(rule.target).is_none()
}

fn log_rules(label: &str, rules: &[Forward]) {
    let (automatic, rules): (Vec<_>, Vec<_>) =
        rules.iter().partition(|rule| is_plainly_automatic(rule));
    let ranges = [Protocol::Tcp, Protocol::Udp].map(|protocol| {
        let rules = automatic.iter().filter(|rule| rule.protocol == protocol);
        let ranges = list(rules.map(|rule| format!("{}-{}", rule.first, rule.last)));
        (!ranges.is_empty()).then(|| format!("{protocol} {ranges}"))
    });
    line(
        &format!("{label}, where it listens"),
        &list(ranges.into_iter().flatten()),
    );
    rules
        .iter()
        .take(MAX_RULES)
        .for_each(|rule| info!("{label}: {rule}"));
    if rules.len() > MAX_RULES {
        info!("{label}: {} more rules", rules.len() - MAX_RULES);
    }
}

/// The configuration, by name.
pub(crate) fn facts(
    mode: Mode,
    templates: &PerFamily<Option<Interface>>,
    config: &Config,
) -> Vec<(&'static str, String)> {
    let [v4, v6] = Family::ALL.map(|family| config.translation.aliases[family]);
    let both = |v4: Option<Addr>, v6: Option<Addr>| list(v4.into_iter().chain(v6));
    let address = |family| list(config.guest.families[family].map(|network| network.address));
    let gateway = |family| list(config.guest.families[family].and_then(|network| network.gateway));
    let template = |family| list(templates[family].as_ref().map(|template| &template.name));
    vec![
        ("program", mode.to_string()),
        ("version", env!("CARGO_PKG_VERSION").to_owned()),
        ("guest_address_v4", address(Family::V4)),
        ("guest_address_v6", address(Family::V6)),
        ("gateway_v4", gateway(Family::V4)),
        ("gateway_v6", gateway(Family::V6)),
        ("template_v4", template(Family::V4)),
        ("template_v6", template(Family::V6)),
        ("mtu", list(config.guest.mtu)),
        ("mac", config.guest.mac.to_string()),
        ("dns", list(&config.guest.dns)),
        ("dns_search", list(&config.guest.search)),
        ("dns_forward", both(v4.dns_forward, v6.dns_forward)),
        ("dns_host", both(v4.dns_host, v6.dns_host)),
        (
            "map_host_loopback",
            both(v4.host_loopback, v6.host_loopback),
        ),
        (
            "unmatched_flows",
            if config.policy.is_allow_list() {
                "denied"
            } else {
                "allowed"
            }
            .to_owned(),
        ),
        ("audit", config.audit.to_string()),
        ("allow_from", list(&config.allow_from)),
        ("max_flows", config.max_flows.to_string()),
        ("max_rate", list(config.max_rate)),
        ("proxy", fence::proxy_urls(config)),
        ("no_proxy", fence::exemptions(config)),
        ("map_guest_addr", both(v4.host_address, v6.host_address)),
    ]
}
