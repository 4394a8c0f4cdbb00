//! Domain names, as rules compare them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use crate::Error;

const MAX_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// A domain name in lower case, without a final dot.
///
/// Its labels hold only letters, digits, `-` and `_`, so it can be put into a log or a
/// request to a proxy without quoting, whoever chose it.
#[derive(Clone, Copy)]
pub struct Name {
    // Inline, so that reading a query allocates nothing.
    text: [u8; MAX_LEN],
    len: u8,
}

impl Name {
    /// Joins `labels`, unless they are too long or hold other characters. None at all is the root.
    pub fn from_labels<'a>(labels: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let is_permitted = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let mut text = [b'.'; MAX_LEN];
        let mut len = 0;
        for label in labels {
            if !(1..=MAX_LABEL_LEN).contains(&label.len()) || !label.iter().all(is_permitted) {
                return None;
            }
            let start = if len == 0 { 0 } else { len + 1 };
            len = start + label.len();
            text.get_mut(start..len)?.copy_from_slice(label);
        }
        text[..len].make_ascii_lowercase();
        let len = len as u8;
        Some(Self { text, len })
    }

    /// The labels joined by dots. Empty for the root.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.text[..self.len.into()]).unwrap_or_default()
    }

    /// The names above this one, nearest first, without the root.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        let text = self.as_str();
        text.match_indices('.').map(|(dot, _)| &text[dot + 1..])
    }

    /// Whether `getaddrinfo` may read it as an IPv4 address, as it does `127.1` and `0x7f000001`.
    pub fn is_numeric(&self) -> bool {
        let last = self.last_label();
        match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => !last.is_empty() && last.bytes().all(|byte| byte.is_ascii_digit()),
        }
    }

    /// Whether it is `localhost` or below, which means loopback everywhere (RFC 6761).
    pub fn is_localhost(&self) -> bool {
        self.last_label() == "localhost"
    }

    fn last_label(&self) -> &str {
        self.parents().last().unwrap_or(self.as_str())
    }
}

/// Letter case and a final dot make no difference.
impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let labels = text.strip_suffix('.').unwrap_or(text).split('.');
        Self::from_labels(labels.map(str::as_bytes)).ok_or_else(|| Error::Name(text.into()))
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.len == 0 { "." } else { self.as_str() })
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
