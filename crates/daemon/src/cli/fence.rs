//! From the options to the guest's rules and proxy.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::iter;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};

use passt_control::{ProxyHosts, RuleSource};
use passt_engine::Proxy;
use passt_fence::proxy::{Credentials, Url};
use passt_inany::Family;
use passt_rules::{Format, Pattern};

use crate::cli::options::Options;
use crate::cli::podman;
use crate::error::{Context, Result, ensure};
use crate::{Description, learn};

/// Far more than a user and a password take.
const MAX_AUTH_FILE: usize = 4096;

/// The options about a proxy. The URL is parsed later, because an option's error quotes its value.
#[derive(Clone, Debug, Default)]
pub(crate) struct ProxyOptions {
    pub(crate) url: Option<String>,
    pub(crate) auth_file: Option<PathBuf>,
    pub(crate) exemptions: Vec<Pattern>,
}

/// Reads the rules into `description`. `args` are those that `options` were read from.
pub(crate) fn load_rules(
    options: &Options,
    args: &[OsString],
    memory_limit: usize,
    description: &mut Description,
) -> Result {
    let traffic = &options.traffic;
    let mut sources = traffic.rules.clone();
    // The file that is learned into may be empty yet, and is read in any case.
    sources.retain(|source| !matches!(source, RuleSource::File(Format::Rules, path) if Some(path) == traffic.learn.as_ref()));
    let rules = RuleSource::load_all(&sources, memory_limit)?;
    podman::check_order(args, options, &rules.policy, &rules.ends)?;
    let (mut policy, mut ends) = (rules.policy, rules.ends);
    if traffic.isolate {
        policy.isolate();
    }
    if let Some(path) = &traffic.learn {
        if !traffic.audit {
            learn::check_nothing_is_closed(&policy)?;
        }
        learn::complete_policy(&mut policy, path, memory_limit)?;
        sources.push(RuleSource::File(Format::Rules, path.clone()));
        ends.push(policy.own_len());
    }
    let starts = iter::once(0).chain(ends.iter().copied());
    for (source, (start, end)) in sources.iter().zip(starts.zip(&ends)) {
        let mut rules = (start..*end).filter_map(|place| policy.rule(place));
        let is_secret = rules.any(|rule| rule.pattern.has_credentials());
        match source.path() {
            Some(path) if is_secret => description.secret_rule_files.push(path.into()),
            Some(path) => description.rule_files.push(path.into()),
            None => description.has_credentials_in_args |= is_secret,
        }
    }
    if policy.asks() && options.process.control_socket.is_none() {
        let warning = "without --conf-path nobody can be asked, so \"ask\" rules deny";
        description.warnings.push(warning.into());
    }
    description.config.proxy_hosts = ProxyHosts::resolve(&policy)?.iter().collect();
    description.config.policy = policy;
    description.has_fence_options = options.is_fenced();
    description.learn.clone_from(&traffic.learn);
    description.fail_on_deny = traffic.fail_on_deny;
    Ok(())
}

/// Reads one byte more than `limit`, so that the caller sees that there are too many.
fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(limit as u64 + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The proxy, whose name is resolved now, while we still can. No error quotes the URL.
pub(crate) fn proxy(options: &Options) -> Result<Option<Proxy>> {
    let chosen = &options.proxy;
    let Some(url) = &chosen.url else {
        // Someone who has set these expects a proxy, and must not go direct unawares.
        let is_half_given = chosen.auth_file.is_some() || !chosen.exemptions.is_empty();
        ensure(!is_half_given, "--proxy-auth and --no-proxy need --proxy")?;
        return Ok(None);
    };
    let url: Url = url.parse().context("--proxy")?;
    ensure(
        options.is_on(Family::V4) || !url.scheme.resolves_names(),
        format_args!(
            "--proxy {url} needs IPv4 in the guest, for the addresses that stand for names: leave out -6, or use socks5://"
        ),
    )?;
    let addresses = (&*url.host, url.port.0).to_socket_addrs();
    let addresses = addresses.context(format_args!("--proxy {url}: cannot resolve its host"))?;
    let mut proxy = Proxy::new(url.scheme, addresses.map(Into::into).collect());
    proxy.name = url.name();
    chosen
        .exemptions
        .iter()
        .for_each(|pattern| proxy.exempt(pattern.clone()));
    proxy.credentials = url.credentials;
    if let Some(path) = &chosen.auth_file {
        let option = format!("--proxy-auth {path:?}");
        ensure(
            proxy.credentials.is_none(),
            format_args!("{option}: the URL has credentials too; give only one"),
        )?;
        let file = read(path, MAX_AUTH_FILE).context(&option)?;
        ensure(
            file.len() <= MAX_AUTH_FILE,
            format_args!(
                "{option}: the file has over {MAX_AUTH_FILE} bytes; it should be one line"
            ),
        )?;
        proxy.credentials = Some(Credentials::from_file(&file).context(&option)?);
    }
    Ok(Some(proxy))
}
