//! Where a proxy is, and what it speaks.

use std::fmt;
use std::str::FromStr;

use passt_inany::{Addr, Port};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::Name;
use crate::proxy::{Credentials, ParseError};

/// What a proxy speaks, and who resolves names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// SOCKS5, given addresses.
    Socks5,
    /// SOCKS5, given names.
    Socks5h,
    /// HTTP `CONNECT`, given names.
    Http,
}

impl Scheme {
    const ALL: [Self; 3] = [Self::Socks5, Self::Socks5h, Self::Http];

    /// Whether names are left to the proxy.
    pub fn resolves_names(self) -> bool {
        self != Self::Socks5
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Socks5 => "socks5",
            Self::Socks5h => "socks5h",
            Self::Http => "http",
        }
    }

    const fn default_port(self) -> Port {
        match self {
            Self::Socks5 | Self::Socks5h => Port(1080),
            Self::Http => Port(80),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// `SCHEME://[USER[:PASSWORD]@]HOST[:PORT][/]`. Displays without the credentials, unless as `{:#}`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Url {
    /// What the proxy speaks.
    pub scheme: Scheme,
    /// Its name or address, without brackets.
    pub host: String,
    /// Its port: by default 1080 for SOCKS5 and 80 for HTTP.
    pub port: Port,
    /// The user and password, with `%` escapes decoded.
    pub credentials: Option<Credentials>,
}

impl Url {
    /// Its host, unless that is an address.
    pub fn name(&self) -> Option<Name> {
        self.host
            .parse()
            .ok()
            .filter(|name: &Name| !name.is_numeric())
    }
}

impl FromStr for Url {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(ParseError::Scheme)?;
        let is_named = |known: &Scheme| known.name().eq_ignore_ascii_case(scheme);
        let scheme = Scheme::ALL.into_iter().find(is_named);
        let scheme = scheme.ok_or(ParseError::Scheme)?;
        // The last `@` counts, since people seldom escape the one in a password.
        let (user_info, authority) = rest.rsplit_once('@').unzip();
        let authority = authority.unwrap_or(rest).trim_end_matches('/');
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (host, Some(port)),
            _ => (authority, None),
        };
        Ok(Self {
            scheme,
            host: parse_host(host)?,
            port: port.map_or(Ok(scheme.default_port()), parse_port)?,
            credentials: user_info.map(parse_credentials).transpose()?,
        })
    }
}

fn parse_host(text: &str) -> Result<String, ParseError> {
    match (text.parse::<Addr>(), text.parse::<Name>()) {
        (Ok(addr), _) if text.starts_with('[') || !text.contains(':') => Ok(addr.to_string()),
        (_, Ok(_)) => Ok(text.to_ascii_lowercase()),
        _ => Err(ParseError::Host),
    }
}

fn parse_port(text: &str) -> Result<Port, ParseError> {
    let port = text.parse().ok().filter(|port| *port != Port::ANY);
    port.ok_or(ParseError::Port)
}

fn parse_credentials(text: &str) -> Result<Credentials, ParseError> {
    let (user, password) = text.split_once(':').unwrap_or((text, ""));
    let [user, password] = [user, password].map(|part| percent_decode_str(part).collect());
    Credentials::new(user, password)
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            scheme, host, port, ..
        } = self;
        write!(f, "{scheme}://")?;
        if let Some(credentials) = self.credentials.as_ref().filter(|_| f.alternate()) {
            let [user, password] = [credentials.user(), credentials.password()]
                .map(|part| percent_encode(part, NON_ALPHANUMERIC));
            write!(f, "{user}:{password}@")?;
        }
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
