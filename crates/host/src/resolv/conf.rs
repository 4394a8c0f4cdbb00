//! `resolv.conf`, read as glibc reads it.
//!
//! glibc knows a keyword only in lower case and in the first column, and passes
//! over any line that it cannot use. So do we, because the guest should get the
//! resolvers that the host really uses; but we say which line was lost.

use std::net::{Ipv4Addr, Ipv6Addr};

use passt_inany::{Addr, Family};
use tracing::{info, warn};

const KEYWORDS: [&str; 3] = ["nameserver", "search", "domain"];

/// A `nameserver` line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nameserver {
    /// The resolver's address.
    pub addr: Addr,
    /// What follows `%` in an IPv6 address: an interface's name or index.
    pub scope: Option<String>,
}

/// The parts of `resolv.conf` that concern a guest.
///
/// Two are equal if they have the same resolvers and domains, whatever their options.
#[derive(Clone, Debug, Eq)]
#[non_exhaustive]
pub struct ResolvConf {
    /// The first three of each IP version, in order; `127.0.0.1` if there is none.
    pub nameservers: Vec<Nameserver>,
    /// The domains of the last `search` or `domain` line.
    pub search: Vec<String>,
    /// The words of all `options` lines, such as `ndots:2`.
    pub options: Vec<String>,
}

impl PartialEq for ResolvConf {
    fn eq(&self, other: &Self) -> bool {
        self.nameservers == other.nameservers && self.search == other.search
    }
}

impl ResolvConf {
    /// Where the system keeps it.
    pub const PATH: &str = "/etc/resolv.conf";
    /// The most resolvers of one IP version.
    pub const MAX_NAMESERVERS: usize = 3;
    /// The most search domains. glibc has no limit, and Kubernetes allows 32.
    pub const MAX_SEARCH_DOMAINS: usize = 64;

    /// Reads the file's contents. Lines may also end in CRLF or CR.
    ///
    /// ```
    /// let conf = passt_host::ResolvConf::parse(b"nameserver fe80::1%eth0\r\nsearch a.test\r\n");
    /// assert_eq!(conf.nameservers[0].scope.as_deref(), Some("eth0"));
    /// assert_eq!(conf.search, ["a.test"]);
    /// assert_eq!(conf, passt_host::ResolvConf::parse(b"nameserver fe80::1%eth0\rsearch a.test\r"));
    /// let conf = passt_host::ResolvConf::parse(b"options\tndots:2 # why\r\noptions rotate");
    /// assert_eq!(conf.options, ["ndots:2", "rotate"]);
    /// ```
    pub fn parse(contents: &[u8]) -> Self {
        let mut conf = Self {
            nameservers: Vec::new(),
            search: Vec::new(),
            options: Vec::new(),
        };
        let text = String::from_utf8_lossy(contents).replace("\r\n", "\n");
        for (line, number) in text.split(['\n', '\r']).zip(1_usize..) {
            if let Err(reason) = conf.take(line) {
                warn!("ignoring line {number} of resolv.conf, {line:?}: {reason}");
            }
        }
        if conf.nameservers.is_empty() {
            info!("no line of resolv.conf names a resolver; like the host, assuming 127.0.0.1");
            conf.nameservers.push(Nameserver {
                addr: Addr::loopback(Family::V4),
                scope: None,
            });
        }
        conf
    }

    fn take(&mut self, line: &str) -> Result<(), &'static str> {
        let (keyword, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        let mut words = rest
            .split_ascii_whitespace()
            .take_while(|word| !word.starts_with(['#', ';']));
        match keyword {
            "nameserver" => {
                let server = words.next().and_then(parse_nameserver);
                self.add_nameserver(server.ok_or("expected an IPv4 or IPv6 address")?);
            }
            "search" => {
                self.set_search(words.by_ref().take(Self::MAX_SEARCH_DOMAINS));
                if let Some(domain) = words.next() {
                    warn!(
                        "resolv.conf has too many search domains: ignoring those from {domain:?} on"
                    );
                }
            }
            "domain" => self.set_search(words.take(1)),
            "options" => self.options.extend(words.map(String::from)),
            _ if resembles_a_keyword(line) => {
                return Err(
                    "the keyword must start the line, in lower case, with a space after it",
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn add_nameserver(&mut self, server: Nameserver) {
        let same_family = |other: &&Nameserver| other.addr.family() == server.addr.family();
        let has_room = self.nameservers.iter().filter(same_family).count() < Self::MAX_NAMESERVERS;
        if has_room && !self.nameservers.contains(&server) {
            self.nameservers.push(server);
        }
    }

    fn set_search<'a>(&mut self, domains: impl Iterator<Item = &'a str>) {
        let mut domains = domains.peekable();
        if domains.peek().is_some() {
            // The root, as in `search .`, stands for an empty list.
            self.search = domains
                .filter(|domain| *domain != ".")
                .map(String::from)
                .collect();
        }
    }
}

/// Whether `line` was meant as one of ours, but is indented, capitalised or the like.
fn resembles_a_keyword(line: &str) -> bool {
    let text = line.trim_start_matches(|c: char| !c.is_ascii_graphic());
    let word = text
        .split(|c: char| !c.is_ascii_alphabetic())
        .next()
        .unwrap_or_default();
    KEYWORDS
        .iter()
        .any(|keyword| keyword.eq_ignore_ascii_case(word))
}

fn parse_nameserver(word: &str) -> Option<Nameserver> {
    let (addr, scope) = match (parse_ipv4(word), word.split_once('%')) {
        (Some(addr), _) => (Addr::v4(addr), None),
        (None, Some((addr, scope))) => (addr.parse::<Ipv6Addr>().ok()?.into(), Some(scope.into())),
        (None, None) => (word.parse::<Ipv6Addr>().ok()?.into(), None),
    };
    // The kernel takes the unspecified address to mean this host.
    let addr = if addr.is_unspecified() {
        Addr::loopback(addr.family())
    } else {
        addr
    };
    Some(Nameserver { addr, scope })
}

/// An address in any form that `inet_aton` takes, such as `127.1` or `0x7f000001`.
fn parse_ipv4(word: &str) -> Option<Ipv4Addr> {
    let parts: Vec<u32> = word
        .split('.')
        .map(parse_c_integer)
        .collect::<Option<_>>()?;
    let (last, leading) = parts.split_last()?;
    let mut octets = last.to_be_bytes();
    if leading.len() > 3 || octets[..leading.len()].iter().any(|octet| *octet != 0) {
        return None;
    }
    for (octet, part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(*part).ok()?;
    }
    Some(octets.into())
}

fn parse_c_integer(text: &str) -> Option<u32> {
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    u32::from_str_radix(digits, radix)
        .ok()
        .filter(|_| !digits.starts_with('+'))
}
