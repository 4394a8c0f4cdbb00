//! Our addition to the pesto protocol: answers, as lines of JSON.

use std::collections::BTreeMap;
use std::io::{self, BufRead, ErrorKind, Read};

use serde::{Deserialize, Serialize};

use crate::{Error, Flow, Question, Quota, Runtime};

/// Far above the longest line, also that of an older server, which sends all rules in one.
const MAX_LINE: u64 = 64 << 20;

/// One line from the server.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    /// The update is in force, or the status is complete.
    Done,
    Refused(String),
    Configuration(BTreeMap<String, String>),
    Runtime(Runtime),
    Policy(Vec<String>),
    PolicyCounts(Vec<u64>),
    Quota(Quota),
    /// A likely mistake in rules that were put in force.
    Warning(String),
    Counters(BTreeMap<String, u64>),
    Flow(Flow),
    /// From now on, this client gets the questions.
    Prompting,
    Question(Question),
    Withdrawn(u64),
    TooLate(u64),
}

impl Reply {
    pub(crate) fn append_to(&self, output: &mut Vec<u8>) -> io::Result<()> {
        serde_json::to_writer(&mut *output, self)?;
        output.push(b'\n');
        Ok(())
    }

    /// The next line of a kind that we know, or `None` once the server has closed the connection.
    pub(crate) fn read(server: &mut impl BufRead) -> Result<Option<Self>, Error> {
        while let Some(line) = read_line(server)? {
            match serde_json::from_slice(&line) {
                // A later release may send more.
                Err(error) if error.to_string().starts_with("unknown variant") => {}
                reply => return reply.or(Err(Error::Protocol("a malformed reply"))),
            }
        }
        Ok(None)
    }
}

fn read_line(server: &mut impl BufRead) -> Result<Option<Vec<u8>>, Error> {
    let mut line = Vec::new();
    match server.take(MAX_LINE).read_until(b'\n', &mut line) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ if line.is_empty() => Ok(None),
        _ if !line.ends_with(b"\n") => Err(Error::CutShort),
        _ => Ok(Some(line)),
    }
}
