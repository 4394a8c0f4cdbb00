//! One client of the server, from the greeting to the last reply.

use std::io::{self, ErrorKind, Read};
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, send};
use passt_linux::Interest;
use passt_rules::Direction;
use tracing::{debug, warn};

use crate::listing::Listing;
use crate::question::AnswerReader;
use crate::reload::{Progress, Reload};
use crate::reply::Reply;
use crate::wire::{self, Request};
use crate::{Instance, Tables};

/// Some hundred rules, which take a fraction of a millisecond to parse.
const READ_SIZE: usize = 8192;
/// A prompt that leaves this much unread is dropped. It is several times all questions that wait.
const MAX_UNREAD: usize = 512 << 10;

#[derive(Debug)]
enum Phase {
    Asking {
        /// The tables that the client was shown, on which it bases an update.
        greeting: Vec<u8>,
        received: Vec<u8>,
    },
    Reloading(Box<Reload>),
    Listing(Listing),
    /// Gets questions, and sends answers, for as long as it likes.
    Prompting(AnswerReader),
    /// Is owed only what is queued.
    Answered,
}

#[derive(Debug)]
pub(crate) struct Connection {
    socket: UnixStream,
    queued: Vec<u8>,
    phase: Phase,
    has_set_rules: bool,
}

impl Connection {
    pub(crate) fn new(socket: UnixStream, instance: &impl Instance) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (greeting, received) = (wire::greeting(instance), Vec::new());
        Ok(Self {
            socket,
            queued: greeting.clone(),
            phase: Phase::Asking { greeting, received },
            has_set_rules: false,
        })
    }

    /// Whether it holds new rules that are not yet in force.
    pub(crate) const fn is_reloading(&self) -> bool {
        matches!(self.phase, Phase::Reloading(_))
    }

    /// Whether it has been sent a part of the outbound rules, and is owed the rest.
    pub(crate) const fn is_listing_rules(&self) -> bool {
        matches!(self.phase, Phase::Listing(Listing::Rules(1..)))
    }

    pub(crate) const fn is_prompting(&self) -> bool {
        matches!(self.phase, Phase::Prompting(_))
    }

    /// Queues a line for a prompt, which the next step sends.
    pub(crate) fn notify(&mut self, line: &Reply) -> io::Result<()> {
        match self.queued.len() < MAX_UNREAD {
            true => line.append_to(&mut self.queued),
            false => Err(io::Error::other("the prompt reads no questions")),
        }
    }

    /// Whether it has replaced the outbound rules since the last call.
    pub(crate) fn take_has_set_rules(&mut self) -> bool {
        mem::take(&mut self.has_set_rules)
    }

    /// Does a bounded amount of work, and returns what to wait for, or `None` at the end.
    pub(crate) fn step(&mut self, instance: &mut impl Instance) -> io::Result<Option<Interest>> {
        if self.queued.is_empty() {
            match mem::replace(&mut self.phase, Phase::Answered) {
                Phase::Asking { greeting, received } => self.ask(greeting, received, instance)?,
                Phase::Reloading(reload) => self.reload(reload, instance)?,
                Phase::Listing(listing) => self.list(listing, instance)?,
                Phase::Prompting(reader) => self.read_answers(reader, instance)?,
                Phase::Answered => {}
            }
        }
        self.flush()?;
        Ok(match (&self.phase, self.queued.is_empty()) {
            (Phase::Asking { .. } | Phase::Prompting(_), true) => Some(Interest::READ),
            (Phase::Reloading(reload), true) if reload.needs_text() => Some(Interest::READ),
            (Phase::Answered, true) => None,
            // Also for work that needs no input: the socket is writable at once.
            _ => Some(Interest::WRITE),
        })
    }

    /// Tells the client why it is dropped, if it is listening.
    pub(crate) fn dismiss(mut self, reason: &str) {
        _ = self.refuse(reason.into()).and_then(|()| self.flush());
    }

    /// The bytes that have come, or `None` if the client has ended its stream.
    fn read<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        match self.socket.read(buffer) {
            Ok(len) => Ok((len > 0).then_some(&buffer[..len])),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Some(&[])),
            Err(error) => Err(error),
        }
    }

    fn ask(
        &mut self,
        greeting: Vec<u8>,
        mut received: Vec<u8>,
        instance: &mut impl Instance,
    ) -> io::Result<()> {
        match self.read(&mut [0; READ_SIZE])? {
            Some(bytes) => received.extend(bytes),
            None => return Ok(()),
        }
        match wire::parse_request(&received, instance) {
            Ok(None) => {
                self.phase = Phase::Asking { greeting, received };
                Ok(())
            }
            Ok(Some(Request::Status)) => self.list(Listing::Configuration, instance),
            Ok(Some(Request::Update(tables))) => match update(&greeting, tables, instance) {
                Ok(()) => self.finish(&Reply::Done),
                Err(reason) => self.refuse(reason),
            },
            Ok(Some(Request::Policy {
                len,
                start,
                proxy_hosts,
            })) => self.advance_reload(
                Reload::replacing(len, proxy_hosts, instance).into(),
                start,
                instance,
            ),
            Ok(Some(Request::Edit(edit, hosts))) => match Reload::editing(*edit, hosts, instance) {
                Ok(reload) => self.advance_reload(reload.into(), &[], instance),
                Err(error) => self.refuse(error.to_string()),
            },
            Ok(Some(Request::Prompt(start))) => {
                self.notify(&Reply::Prompting)?;
                for question in instance.questions() {
                    self.notify(&Reply::Question(question))?;
                }
                self.take_answers(AnswerReader::default(), start, instance)
            }
            Err(error) => self.refuse(error.to_string()),
        }
    }

    fn read_answers(
        &mut self,
        reader: AnswerReader,
        instance: &mut impl Instance,
    ) -> io::Result<()> {
        match self.read(&mut [0; READ_SIZE])? {
            Some(bytes) => self.take_answers(reader, bytes, instance),
            None => Ok(()),
        }
    }

    fn take_answers(
        &mut self,
        mut reader: AnswerReader,
        bytes: &[u8],
        instance: &mut impl Instance,
    ) -> io::Result<()> {
        let mut late = Vec::new();
        let fed = reader.feed(bytes, |answer| {
            late.extend((!instance.answer(answer)).then_some(Reply::TooLate(answer.id)));
        });
        if let Err(error) = fed {
            return self.refuse(format!("a malformed answer: {error}"));
        }
        self.phase = Phase::Prompting(reader);
        late.iter().try_for_each(|line| self.notify(line))
    }

    fn reload(&mut self, reload: Box<Reload>, instance: &mut impl Instance) -> io::Result<()> {
        if !reload.needs_text() {
            return self.advance_reload(reload, &[], instance);
        }
        match self.read(&mut [0; READ_SIZE])? {
            Some(bytes) => self.advance_reload(reload, bytes, instance),
            None => Ok(()),
        }
    }

    fn advance_reload(
        &mut self,
        reload: Box<Reload>,
        bytes: &[u8],
        instance: &mut impl Instance,
    ) -> io::Result<()> {
        match reload.step(bytes, instance) {
            Ok(Progress::Unfinished(reload)) => {
                self.phase = Phase::Reloading(reload);
                Ok(())
            }
            Ok(Progress::Applied(warnings)) => {
                self.has_set_rules = true;
                for warning in warnings {
                    warn!("{warning}");
                    Reply::Warning(warning).append_to(&mut self.queued)?;
                }
                self.finish(&Reply::Done)
            }
            Err(reason) => self.refuse(reason),
        }
    }

    fn list(&mut self, listing: Listing, instance: &impl Instance) -> io::Result<()> {
        match listing.step(instance, &mut self.queued)? {
            Some(next) => self.phase = Phase::Listing(next),
            None => self.finish(&Reply::Done)?,
        }
        Ok(())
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

/// Puts in force what a client has made of the tables in its `greeting`.
fn update(greeting: &[u8], mut tables: Tables, instance: &mut impl Instance) -> Result<(), String> {
    let present = wire::greeting(instance);
    if present != greeting {
        let [shown, present] =
            [greeting, &present].map(|mut bytes| wire::read_greeting(&mut bytes));
        let merged = shown.and_then(|shown| present?.with_changes(&shown, &tables));
        tables = merged.map_err(|error| error.to_string())?;
    }
    let [inbound, outbound] = Direction::ALL.map(|direction| tables.rules(direction));
    (instance.set_forwards(inbound, outbound)).map_err(|error| error.to_string())?;
    debug!(
        "pesto set {} inbound and {} outbound rules",
        inbound.len(),
        outbound.len()
    );
    Ok(())
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
