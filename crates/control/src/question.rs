//! The questions of `--ask`, and their answers, as `pesto --prompt` exchanges them.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::IpAddr;

use passt_rules::Protocol;
use serde::{Deserialize, Serialize};

use crate::status::ProtocolName;

/// Far longer than an answer.
const MAX_LINE: usize = 1024;

/// A flow that waits for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// What the answer must repeat.
    pub id: u64,
    /// What the flow would carry.
    #[serde(with = "ProtocolName")]
    pub protocol: Protocol,
    /// The server's name, if the guest has looked one up.
    pub name: Option<String>,
    /// The server's address, if there is no name.
    pub address: Option<IpAddr>,
    /// The server's port, or 0 for ping.
    pub port: u16,
}

/// Reads as `TCP to example.org, port 443`.
impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to ", self.protocol)?;
        match (&self.name, self.address) {
            (Some(name), _) => write!(f, "{}", name.escape_default())?,
            (None, Some(address)) => write!(f, "{address}")?,
            (None, None) => f.write_str("an unknown server")?,
        }
        match self.protocol {
            Protocol::Icmp => Ok(()),
            _ => write!(f, ", port {}", self.port),
        }
    }
}

/// What the user decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// Allow this flow, and later ones to that server and port.
    Allow,
    /// Allow this flow, and ask again for the next.
    Once,
    /// Deny this flow, and later ones to that server and port.
    Deny,
}

/// The answer to a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The question's.
    pub id: u64,
    /// The decision.
    pub answer: Choice,
}

/// Reads answers from bytes that arrive in pieces.
#[derive(Debug, Default)]
pub(crate) struct AnswerReader {
    line: Vec<u8>,
}

impl AnswerReader {
    /// Gives each answer that `bytes` complete to `take`.
    pub(crate) fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(Answer)) -> io::Result<()> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.line.len() + piece.len() > MAX_LINE {
                return Err(io::Error::new(ErrorKind::InvalidData, "it is too long"));
            }
            self.line.extend(piece);
            if piece.ends_with(b"\n") {
                take(serde_json::from_slice(&self.line)?);
                self.line.clear();
            }
        }
        Ok(())
    }
}
