//! The queries of one flow that await their answers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::FromBytes;

use crate::dns::Query;
use crate::dns::message::{Header, Question, RESPONSE};

/// Clients have long given up by then.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the host's resolvers may take before a name is left to the proxy.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(2);

/// Whom a flow to port 53 leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsServer {
    /// A resolver of the host, or one that the guest was told to use. It may be reached whatever
    /// the rules say, so under an allow-list it gets nothing but queries.
    Resolver,
    /// An address and port that the rules allow. Other protocols pass too.
    AllowedByAddress,
    /// One that only a name has opened. Other protocols pass, but its answers open nothing.
    AllowedByName,
}

/// The queries that one flow has sent. Only an answer to one of them opens addresses.
#[derive(Debug)]
pub struct PendingQueries {
    server: DnsServer,
    /// The oldest is first.
    queries: VecDeque<Pending>,
    /// What they have allocated.
    bytes: usize,
}

#[derive(Debug)]
pub(crate) struct Pending {
    pub(crate) query: Query,
    /// If the resolvers do not know the name, the proxy may.
    pub(crate) has_fallback: bool,
    sent_id: u16,
    sent_at: Instant,
}

impl PendingQueries {
    /// The most queries that await an answer. Past it, the oldest is forgotten.
    pub const MAX_QUERIES: usize = 1024;

    /// For a flow that has sent nothing.
    pub const fn new(server: DnsServer) -> Self {
        Self {
            server,
            queries: VecDeque::new(),
            bytes: 0,
        }
    }

    /// Whom the flow leads to.
    pub const fn server(&self) -> DnsServer {
        self.server
    }

    /// Whether no query awaits an answer.
    pub fn is_empty(&self) -> bool {
        self.queries.is_empty()
    }

    /// Whether `message` has the id and the question of a query that awaits its answer.
    pub fn expects(&self, message: &[u8]) -> bool {
        self.position_of_answer(message).is_some()
    }

    /// When to call [`Fence::answer_overdue`](crate::Fence::answer_overdue).
    pub fn deadline(&self) -> Option<Instant> {
        let first = self.queries.iter().find(|pending| pending.has_fallback)?;
        Some(first.sent_at + FALLBACK_TIMEOUT)
    }

    /// The bytes that it has allocated.
    pub fn memory(&self) -> usize {
        self.queries.capacity() * size_of::<Pending>() + self.bytes
    }

    /// Remembers `query`. With a `new_id`, returns the rebuilt message to send in its place.
    ///
    /// A repeated query keeps the id that it first had, so that either answer will do.
    pub(crate) fn insert(
        &mut self,
        query: Query,
        new_id: Option<u16>,
        has_fallback: bool,
        now: Instant,
    ) -> Option<Vec<u8>> {
        while self
            .queries
            .front()
            .is_some_and(|oldest| oldest.sent_at + ANSWER_TIMEOUT <= now)
        {
            self.remove(0);
        }
        let is_repeated = |pending: &&Pending| {
            pending.query.id == query.id && pending.query.question().is_same(&query.question())
        };
        let mut repeated = self.queries.iter().filter(is_repeated);
        if let Some(first) = repeated.find(|first| new_id.is_some() || first.sent_id == query.id) {
            return new_id.map(|_| query.rebuilt(first.sent_id));
        }
        if self.queries.len() >= Self::MAX_QUERIES {
            self.remove(0);
        }
        let sent_id = new_id.map_or(query.id, |id| self.unused_id(id));
        let rebuilt = new_id.map(|_| query.rebuilt(sent_id));
        self.bytes += query.memory();
        self.queries.push_back(Pending {
            query,
            has_fallback,
            sent_id,
            sent_at: now,
        });
        rebuilt
    }

    /// Takes the query that `message` answers, and gives `message` that query's id and case.
    pub(crate) fn take_answered(&mut self, message: &mut [u8]) -> Option<Pending> {
        let pending = self.remove(self.position_of_answer(message)?)?;
        let (header, body) = Header::mut_from_prefix(message).ok()?;
        header.id = pending.query.id.into();
        if header.questions == 1 {
            let wire_name = pending.query.question().wire_name;
            body[..wire_name.len()].copy_from_slice(wire_name);
        }
        Some(pending)
    }

    /// Takes the query that was sent as `message`, if it has a fallback.
    pub(crate) fn take_failed(&mut self, message: &[u8]) -> Option<Pending> {
        let sent = Query::parse(message)?;
        let at = self.position(sent.id, Some(sent.question()))?;
        self.queries[at].has_fallback.then(|| self.remove(at))?
    }

    pub(crate) fn take_overdue(&mut self, now: Instant) -> Option<Pending> {
        self.deadline().filter(|deadline| *deadline <= now)?;
        self.remove(
            self.queries
                .iter()
                .position(|pending| pending.has_fallback)?,
        )
    }

    fn position_of_answer(&self, message: &[u8]) -> Option<usize> {
        let (header, body) = Header::read_from_prefix(message).ok()?;
        let question = match header.questions.get() {
            _ if header.flags.get() & RESPONSE == 0 => return None,
            // Some servers leave the question out of an error. Nothing is learnt from those.
            0 if header.answers == 0 => None,
            1 => Some(Question::split_off(body)?.0),
            _ => return None,
        };
        self.position(header.id.get(), question)
    }

    fn position(&self, sent_id: u16, question: Option<Question<'_>>) -> Option<usize> {
        self.queries.iter().position(|pending| {
            pending.sent_id == sent_id
                && question.is_none_or(|asked| asked.is_same(&pending.query.question()))
        })
    }

    fn unused_id(&self, mut id: u16) -> u16 {
        while self.position(id, None).is_some() {
            id = id.wrapping_add(1);
        }
        id
    }

    fn remove(&mut self, at: usize) -> Option<Pending> {
        let pending = self.queries.remove(at)?;
        self.bytes -= pending.query.memory();
        if self.queries.is_empty() {
            self.queries = VecDeque::new();
        }
        Some(pending)
    }
}
