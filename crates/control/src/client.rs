//! pesto's side of the control socket.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use passt_rules::{Direction, Policy};

use crate::reply::Reply;
use crate::{Answers, Error, Notices, ProxyHosts, RuleEdit, Status, Tables, wire};

/// How long a server may be silent. It has other clients, and may bind many ports.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// One exchange with a server.
#[derive(Debug)]
pub struct Client {
    server: BufReader<UnixStream>,
    tables: Tables,
}

impl Client {
    /// Connects, and reads the server's tables.
    pub fn connect(path: &Path) -> Result<Self, Error> {
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        socket.set_write_timeout(Some(REPLY_TIMEOUT))?;
        let mut server = BufReader::new(socket);
        if server
            .fill_buf()
            .map_err(|error| explain(error.into()))?
            .is_empty()
        {
            return Err(Error::TurnedAway);
        }
        let tables = wire::read_greeting(&mut server).map_err(explain)?;
        Ok(Self { server, tables })
    }

    /// The server's tables, with the changes made so far.
    pub const fn tables(&self) -> &Tables {
        &self.tables
    }

    /// The tables, to change before [`Client::apply`].
    pub const fn tables_mut(&mut self) -> &mut Tables {
        &mut self.tables
    }

    /// Puts the tables in force, or changes nothing.
    ///
    /// The C server gives no verdict, so with it a port that cannot be bound goes unnoticed.
    pub fn apply(mut self) -> Result<(), Error> {
        let sent = self.send(&wire::update(&self.tables));
        // A refusal explains a failure to send, so it comes first.
        match self.receive()? {
            Some(Reply::Done) => Ok(()),
            Some(Reply::Refused(reason)) => Err(Error::Refused(reason)),
            Some(_) => Err(Error::Protocol("an unexpected reply")),
            None => {
                let mut rules = self.tables.rules(Direction::Inbound).iter();
                let discarded = rules.find(|rule| rule.crosses_families());
                discarded.map_or(sent, |rule| {
                    Err(Error::CrossesFamilies(rule.clone().into()))
                })
            }
        }
    }

    /// Replaces the user's outbound rules, or changes nothing. Returns the server's warnings.
    pub fn set_policy(self, rules: &Policy) -> Result<Vec<String>, Error> {
        let hosts = ProxyHosts::resolve(rules).map_err(Error::Refused)?;
        self.change_policy(&wire::policy_request(rules, &hosts))
    }

    /// Adds and removes some outbound rules, or changes nothing. Returns the server's warnings.
    pub fn edit_policy(self, edit: &RuleEdit) -> Result<Vec<String>, Error> {
        let hosts = ProxyHosts::resolve(&edit.added).map_err(Error::Refused)?;
        self.change_policy(&wire::edit_request(edit, &hosts))
    }

    /// Becomes the client that the server asks about flows, in place of any other.
    pub fn prompt(mut self) -> Result<(Notices, Answers), Error> {
        let mut socket = self.server.get_ref().try_clone()?;
        socket.write_all(&[wire::PROMPT_REQUEST])?;
        let Some(Reply::Prompting) = self.receive()? else {
            return Err(Error::NoPrompt);
        };
        socket.set_read_timeout(None)?;
        Ok((Notices(self.server), Answers(socket)))
    }

    fn change_policy(mut self, request: &[u8]) -> Result<Vec<String>, Error> {
        // A refusal explains a failure to send better than its own error does.
        let _ = self.send(request);
        let mut warnings = Vec::new();
        loop {
            match self.receive()? {
                Some(Reply::Warning(warning)) => warnings.push(warning),
                Some(Reply::Done) => return Ok(warnings),
                Some(Reply::Refused(reason)) if !reason.contains(wire::UNKNOWN_TABLE) => {
                    return Err(Error::Refused(reason));
                }
                Some(Reply::Refused(_)) | None => return Err(Error::FixedPolicy),
                Some(_) => return Err(Error::Protocol("an unexpected reply")),
            }
        }
    }

    /// Asks what the server is doing.
    pub fn status(mut self) -> Result<Status, Error> {
        let listed = |direction| {
            self.tables
                .rules(direction)
                .iter()
                .map(ToString::to_string)
                .collect()
        };
        let [inbound, outbound] = Direction::ALL.map(listed);
        let mut status = Status {
            inbound,
            outbound,
            ..Status::default()
        };
        self.send(&[wire::STATUS_REQUEST])?;
        let mut if_closed = Error::NoStatus;
        loop {
            match self.receive()?.ok_or(if_closed)? {
                Reply::Configuration(configuration) => status.configuration = configuration,
                Reply::Policy(policy) => status.policy.extend(policy),
                Reply::PolicyCounts(counts) => status.policy_counts.extend(counts),
                Reply::Runtime(runtime) => status.runtime = runtime,
                Reply::Quota(quota) => status.quotas.push(quota),
                Reply::Counters(counters) => status.counters = counters,
                Reply::Flow(flow) => status.flows.push(flow),
                Reply::Refused(reason) => return Err(Error::Refused(reason)),
                Reply::Done => return Ok(status),
                _ => {}
            }
            if_closed = Error::CutShort;
        }
    }

    /// Also ends the stream, so that a server that has no answer closes the connection.
    fn send(&self, request: &[u8]) -> Result<(), Error> {
        let mut socket = self.server.get_ref();
        socket.write_all(request)?;
        Ok(socket.shutdown(Shutdown::Write)?)
    }

    fn receive(&mut self) -> Result<Option<Reply>, Error> {
        Reply::read(&mut self.server).map_err(explain)
    }
}

fn explain(error: Error) -> Error {
    match &error {
        Error::Io(cause) if cause.kind() == ErrorKind::WouldBlock => Error::Silent,
        Error::Io(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
            Error::Protocol("the greeting ends early")
        }
        _ => error,
    }
}
