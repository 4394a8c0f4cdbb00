//! From the options to the guest's proxy.

use std::fs::File;
use std::io::Read;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};

use passt_engine::Proxy;
use passt_fence::proxy::{Credentials, Url};
use passt_inany::Family;
use passt_rules::Pattern;

use crate::cli::options::Options;
use crate::error::{Context, Result, ensure};

/// Far more than a user and a password take.
const MAX_AUTH_FILE: usize = 4096;

/// The options about a proxy. The URL is parsed later, because an option's error quotes its value.
#[derive(Clone, Debug, Default)]
pub(crate) struct ProxyOptions {
    pub(crate) url: Option<String>,
    pub(crate) auth_file: Option<PathBuf>,
    pub(crate) exemptions: Vec<Pattern>,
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
