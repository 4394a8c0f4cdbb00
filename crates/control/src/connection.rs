//! One client of the server, from the greeting to the last reply.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use passt_linux::Interest;
use passt_rules::{Direction, Policy};
use tracing::{debug, warn};

use crate::reply::Reply;
use crate::wire::{self, Request};
use crate::{Instance, Tables};

/// The flows listed in one step, which keeps a step near a tenth of a millisecond.
const FLOWS_PER_STEP: usize = 128;
const READ_SIZE: usize = 4096;

#[derive(Debug)]
enum Phase {
    /// Holds the turn, and has sent this much of its request.
    Asking(Vec<u8>),
    /// Is owed the flows after this cursor.
    Listing(Option<u64>),
    /// Is owed only what is queued.
    Answered,
}

#[derive(Debug)]
pub(crate) struct Connection {
    socket: UnixStream,
    queued: Vec<u8>,
    phase: Phase,
}

impl Connection {
    pub(crate) fn new(socket: UnixStream, instance: &impl Instance) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            queued: wire::greeting(instance),
            phase: Phase::Asking(Vec::new()),
        })
    }

    /// Whether the client may still send an update based on the tables that it was shown.
    pub(crate) const fn holds_turn(&self) -> bool {
        matches!(self.phase, Phase::Asking(_))
    }

    /// Does a bounded amount of work, and returns what to wait for, or `None` at the end.
    pub(crate) fn step(&mut self, instance: &mut impl Instance) -> io::Result<Option<Interest>> {
        if self.queued.is_empty() {
            match self.phase {
                Phase::Asking(_) => self.receive(instance)?,
                Phase::Listing(cursor) => self.list_flows(instance, cursor)?,
                Phase::Answered => {}
            }
        }
        self.flush()?;
        Ok(match (&self.phase, self.queued.is_empty()) {
            (Phase::Asking(_), true) => Some(Interest::READ),
            (Phase::Answered, true) => None,
            _ => Some(Interest::WRITE),
        })
    }

    /// Tells a client that was too slow why it is dropped, if it is listening.
    pub(crate) fn dismiss(mut self) -> io::Result<()> {
        self.refuse("the request came too late; try again".into())?;
        self.flush()
    }

    fn receive(&mut self, instance: &mut impl Instance) -> io::Result<()> {
        let Phase::Asking(received) = &mut self.phase else {
            return Ok(());
        };
        let mut chunk = [0; READ_SIZE];
        match self.socket.read(&mut chunk) {
            Ok(0) => {
                self.phase = Phase::Answered;
                return Ok(());
            }
            Ok(len) => received.extend(&chunk[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return Err(error),
        }
        match wire::parse_request(received, instance) {
            Ok(None) => Ok(()),
            Ok(Some(Request::Status)) => self.begin_status(instance),
            Ok(Some(Request::Update(tables))) => self.update(instance, &tables),
            Ok(Some(Request::Policy(rules))) => self.set_policy(instance, rules),
            Err(error) => self.refuse(error.to_string()),
        }
    }

    fn set_policy(&mut self, instance: &mut impl Instance, rules: Policy) -> io::Result<()> {
        match instance.set_policy(rules) {
            Ok(warnings) => {
                for warning in warnings {
                    Reply::Warning(warning).append_to(&mut self.queued)?;
                }
                self.finish(&Reply::Done)
            }
            Err(reason) => self.refuse(reason),
        }
    }

    fn update(&mut self, instance: &mut impl Instance, tables: &Tables) -> io::Result<()> {
        let [inbound, outbound] = Direction::ALL.map(|direction| tables.rules(direction));
        match instance.set_forwards(inbound, outbound) {
            Ok(()) => {
                debug!(
                    "pesto set {} inbound and {} outbound rules",
                    inbound.len(),
                    outbound.len()
                );
                self.finish(&Reply::Done)
            }
            Err(error) => self.refuse(error.to_string()),
        }
    }

    /// The C client reads no verdict, so the log is where its user finds the reason.
    fn refuse(&mut self, reason: String) -> io::Result<()> {
        warn!("Refused a request on the control socket: {reason}");
        self.finish(&Reply::Refused(reason))
    }

    fn finish(&mut self, last: &Reply) -> io::Result<()> {
        self.phase = Phase::Answered;
        last.append_to(&mut self.queued)
    }

    fn begin_status(&mut self, instance: &impl Instance) -> io::Result<()> {
        self.phase = Phase::Listing(None);
        let settings = instance.configuration().into_iter();
        let replies = [
            Reply::Configuration(settings.map(|(name, value)| (name.into(), value)).collect()),
            Reply::Policy(
                instance
                    .policy()
                    .rules()
                    .map(|rule| rule.to_string())
                    .collect(),
            ),
            Reply::PolicyCounts(instance.policy_counts()),
            Reply::Counters(
                instance
                    .counters()
                    .map(|(name, count)| (name.into(), count))
                    .collect(),
            ),
        ];
        replies
            .iter()
            .try_for_each(|reply| reply.append_to(&mut self.queued))
    }

    fn list_flows(&mut self, instance: &impl Instance, after: Option<u64>) -> io::Result<()> {
        for (cursor, flow) in instance.flows(after).take(FLOWS_PER_STEP) {
            self.phase = Phase::Listing(Some(cursor));
            Reply::Flow(flow).append_to(&mut self.queued)?;
        }
        if self.queued.is_empty() {
            self.finish(&Reply::Done)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.queued.is_empty() {
            match send(
                self.socket.as_raw_fd(),
                &self.queued,
                MsgFlags::MSG_NOSIGNAL,
            ) {
                Ok(len) => drop(self.queued.drain(..len)),
                Err(Errno::EAGAIN) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
