//! The suffixes that say where a rule's flows go, and how much they may send.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use passt_inany::{Endpoint, Port};

use crate::Error;
use crate::proxy::Url;
use crate::target::Target;

/// The units of a size, each 1024 times the one before.
const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

/// On what terms a rule lets its flows through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Terms {
    /// Where they go in place of their destination.
    pub detour: Option<Detour>,
    /// `upload SIZE`: the most bytes that all of them send.
    pub upload: Option<u64>,
}

/// Where a rule's flows go in place of their destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detour {
    /// `via URL`: through that proxy.
    Proxy(Url),
    /// `to ADDRESS:PORT`.
    Address(Endpoint),
    /// `to unix:PATH`. An abstract name starts with `@`.
    Unix(PathBuf),
}

impl Terms {
    /// Whether they lead a name somewhere that does not depend on its address.
    pub fn needs_no_address(&self) -> bool {
        match &self.detour {
            Some(Detour::Proxy(url)) => url.scheme.resolves_names(),
            Some(Detour::Address(_) | Detour::Unix(_)) => true,
            None => false,
        }
    }

    /// Takes the suffix `keyword value`, unless it is unknown or repeats an earlier one.
    pub(crate) fn add(&mut self, keyword: &str, value: &str) -> Result<(), Error> {
        match (keyword, &self.detour, self.upload) {
            ("via", None, _) => {
                self.detour = Some(Detour::Proxy(value.parse().map_err(Error::Via)?))
            }
            ("to", None, _) => {
                self.detour =
                    Some(parse_service(value).ok_or_else(|| Error::Service(redact(value).into()))?)
            }
            ("upload", _, None) => self.upload = Some(parse_size(value)?),
            _ => {
                return Err(Error::Suffix(
                    redact(format!("{keyword} {value}").trim()).into(),
                ));
            }
        }
        Ok(())
    }
}

fn parse_service(text: &str) -> Option<Detour> {
    if let Some((prefix, path)) = text.split_once(':')
        && prefix.eq_ignore_ascii_case("unix")
    {
        let is_valid = path.starts_with(['/', '@']) && Target::parse_socket(path).is_ok();
        return is_valid.then(|| Detour::Unix(path.into()));
    }
    let address: SocketAddr = text.parse().ok()?;
    let to = Endpoint::new(address.ip().into(), Port(address.port()));
    let is_valid = to.port != Port::ANY
        && !to.addr.is_unspecified()
        && !to.addr.is_multicast()
        && !text.contains('%');
    is_valid.then_some(Detour::Address(to))
}

/// Reads a number of bytes above zero. `K`, `M`, `G` and `T` are powers of 1024, and `B` or `iB` may follow.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let upper = text.trim().to_ascii_uppercase();
    let (digits, unit) = upper.split_at(upper.bytes().take_while(u8::is_ascii_digit).count());
    let is_unit = |known: &&str| {
        unit.strip_prefix(known)
            .is_some_and(|rest| matches!(rest, "" | "B") || (rest == "IB" && !known.is_empty()))
    };
    let size = (digits.parse::<u64>().ok())
        .zip(UNITS.iter().position(is_unit))
        .and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    size.filter(|size| *size > 0)
        .ok_or_else(|| Error::Size(redact(text).into()))
}

/// `text` without what may be the credentials of a URL in it, for quoting in a message.
pub fn redact(text: &str) -> Cow<'_, str> {
    let Some((before, after)) = text
        .rsplit_once('@')
        .filter(|(before, _)| !before.ends_with("unix:"))
    else {
        return text.into();
    };
    let start = (before.find("://").map(|at| at + "://".len()))
        .or_else(|| before.rfind(' ').map(|at| at + 1));
    format!("{}{after}", &before[..start.unwrap_or(0)]).into()
}

/// Each suffix with a space before it, and without credentials unless as `{:#}`.
impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detour {
            Some(Detour::Proxy(url)) if f.alternate() => write!(f, " via {url:#}")?,
            Some(Detour::Proxy(url)) => write!(f, " via {url}")?,
            Some(Detour::Address(to)) => write!(f, " to {to}")?,
            Some(Detour::Unix(path)) => write!(f, " to unix:{}", path.display())?,
            None => {}
        }
        self.upload.map_or(Ok(()), |size| {
            let power = (size.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
            write!(f, " upload {}{}", size >> (10 * power), UNITS[power])
        })
    }
}
