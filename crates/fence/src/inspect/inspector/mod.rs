//! The state of one connection, and the calls that move its bytes.

mod message;
mod switch;

use std::collections::VecDeque;
use std::fmt;
use std::mem::{replace, take};
use std::time::{Duration, Instant};

use passt_inany::Port;
use passt_rules::Name;

use self::switch::{FirstResponse, Switch};
use super::MAX_HEAD_LEN;
use super::body::{BadLine, Body};
use super::claim::{Claim, Target};
use super::explanation::Opening;
use super::reader::{Message, Reader, Resemblance};
use super::request::lines;
use super::socks;
use super::watch::RequestWatch;
use crate::Reason;
use crate::proxy::{Credentials, Scheme, Server};

/// How long a message may take where an unfinished one is refused.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the start of a message is held where it may be another protocol's.
const HOLD_TIMEOUT: Duration = Duration::from_millis(200);
/// The same on the way to an HTTP proxy, where letting go means opening a tunnel.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(2);
const HTTP: Port = Port(80);
/// Nearly all that these carry has a name, so a guest may not simply leave it out.
const WEB_PORTS: [Port; 2] = [HTTP, Port(443)];

/// What depends on the names in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Only the record. Nothing is held up, and except in an audit, reading ends with the first message.
    Record,
    /// The destination is allowed, unless a name in the stream is denied.
    BlockList,
    /// The destination is allowed only for some names.
    AllowList,
}

/// What an [`Inspector`] needs next.
#[derive(Debug, PartialEq, Eq)]
pub enum Next<'a> {
    /// Write these bytes to the socket, and tell [`Inspector::sent`] how many it took.
    Send(&'a [u8]),
    /// Give a copy of the guest's next bytes to [`Inspector::push`].
    Read,
    /// Up to so many of the guest's bytes may go to the socket unread. Tell [`Inspector::passed`].
    Pass(u64),
    /// Have this judged. Then call [`Inspector::allow`], or end the connection.
    Judge(&'a Claim),
    /// Nothing, until [`Inspector::read_response`] has seen enough.
    AwaitResponse,
    /// The stream is not plain HTTP. Run a [`Handshake`](crate::proxy::Handshake) for the flow's
    /// destination on this connection to the proxy, and then call [`Inspector::tunnel_opened`].
    OpenTunnel,
    /// End the connection.
    Refuse(Reason),
    /// All the rest passes unread, and the inspector can be dropped.
    Done,
}

/// Reads one connection from the guest. The [module](crate::inspect) has the calling contract.
pub struct Inspector {
    state: State,
    mode: Mode,
    /// Under [`Mode::Record`], it reads past the first message.
    reads_every_request: bool,
    /// Under [`Mode::BlockList`], it refuses what it cannot follow.
    refuses_ambiguity: bool,
    /// The port of the server that gets the stream.
    port: Port,
    peer: Peer,
    credentials: Option<Credentials>,
    /// Where the guest's own `CONNECT` has led.
    tunnel: Option<Target>,
    position: Position,
    /// What the latest request has asked the connection to become.
    switch: Option<Switch>,
    response: FirstResponse,
    /// Present while the first message is judged, if the server has none of it.
    opening: Option<Opening>,
    /// The message or line that is being read.
    held: Vec<u8>,
    /// How much of `held` has gone to `output` already.
    released: usize,
    /// When the first byte of `held` came, while some of it is held back.
    held_since: Option<Instant>,
    output: Vec<u8>,
    /// How much of `output` the socket has taken.
    sent: usize,
}

enum State {
    Message(Reader),
    Socks(socks::Expected),
    Judging(Box<Judging>),
    AwaitingTunnel(Box<Message>),
    Body(Body),
    Watching(RequestWatch),
    Refused(Reason),
    Done,
}

/// A message that waits for the verdicts on its claims.
struct Judging {
    /// `None` for a SOCKS request.
    message: Option<Message>,
    claims: VecDeque<Claim>,
    /// What came with the verdict on the first claim.
    first: Option<(Mode, Option<Server>)>,
    target: Option<Target>,
}

/// Who is at the other end of the socket.
enum Peer {
    /// The guest's own destination, directly or through a tunnel.
    Destination,
    /// Our HTTP proxy, which the guest takes for port 80 of this server.
    HiddenProxy(Box<Server>),
    /// Our proxy, which the guest has chosen to speak to.
    KnownProxy,
}

/// What has come before the next message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    /// Nothing, on the connection or in its tunnel.
    Start,
    AfterRequest,
    /// An `Upgrade` that the server may or may not have accepted.
    AfterUpgrade,
    /// Likewise, a `CONNECT`.
    AfterConnect,
}

impl Inspector {
    /// For a connection that leads to `port` of its destination, directly or through a tunnel.
    pub fn new(mode: Mode, port: Port) -> Self {
        Self {
            state: State::Message(Reader::default()),
            mode,
            reads_every_request: false,
            refuses_ambiguity: false,
            port,
            peer: Peer::Destination,
            credentials: None,
            tunnel: None,
            position: Position::Start,
            switch: None,
            response: FirstResponse::NotRequested,
            opening: None,
            held: Vec::new(),
            released: 0,
            held_since: None,
            output: Vec::new(),
            sent: 0,
        }
    }

    /// For a connection to port 80 of `server`, whose socket leads to an HTTP proxy instead.
    pub fn through_proxy(mode: Mode, server: Server, credentials: Option<Credentials>) -> Self {
        Self {
            peer: Peer::HiddenProxy(Box::new(server)),
            credentials,
            ..Self::new(mode, HTTP)
        }
    }

    /// For a connection that the guest itself has made to our proxy.
    pub fn to_proxy(scheme: Scheme, credentials: Option<Credentials>) -> Self {
        let state = match scheme {
            Scheme::Http => State::Message(Reader::default()),
            Scheme::Socks5 | Scheme::Socks5h => State::Socks(socks::Expected::Greeting),
        };
        Self {
            state,
            peer: Peer::KnownProxy,
            credentials,
            ..Self::new(Mode::AllowList, HTTP)
        }
    }

    pub(crate) fn reading_every_request(self) -> Self {
        Self {
            reads_every_request: true,
            ..self
        }
    }

    pub(crate) fn refusing_ambiguity(self) -> Self {
        Self {
            refuses_ambiguity: true,
            ..self
        }
    }

    /// What to do now.
    pub fn next(&self) -> Next<'_> {
        match &self.state {
            _ if !self.output.is_empty() => Next::Send(&self.output[self.sent..]),
            State::Refused(reason) => Next::Refuse(*reason),
            State::Judging(judging) => judging.claims.front().map_or(Next::Read, Next::Judge),
            State::AwaitingTunnel(_) => Next::OpenTunnel,
            State::Body(body) if body.data_len() > 0 => Next::Pass(body.data_len()),
            State::Message(_) | State::Socks(_) if self.is_proxied() && self.wants_response() => {
                Next::AwaitResponse
            }
            State::Message(_) | State::Socks(_) | State::Body(_) | State::Watching(_) => Next::Read,
            State::Done => Next::Done,
        }
    }

    /// The socket has taken `count` bytes of [`Next::Send`].
    pub fn sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent >= self.output.len() {
            (self.output, self.sent) = (Vec::new(), 0);
        }
    }

    /// The socket has taken `count` bytes under [`Next::Pass`].
    pub fn passed(&mut self, count: u64) {
        if let State::Body(body) = self.state {
            self.continue_body(body.after_data(count));
        }
    }

    /// Reads on under [`Next::Read`], and returns how many bytes it took. Offer the rest again.
    pub fn push(&mut self, bytes: &[u8], now: Instant) -> usize {
        let mut rest = &bytes[..bytes.len().min(MAX_HEAD_LEN)];
        let offered = rest.len();
        while !rest.is_empty() && self.next() == Next::Read {
            let may_skip = self.held.is_empty() && !self.may_open_tunnel();
            match &mut self.state {
                State::Message(_) if self.switch.is_some() => self.apply_switch(),
                State::Message(_) if may_skip && b"\r\n".contains(&rest[0]) => {
                    // Servers pass over empty lines before a request. A proxy needs none.
                    let len = rest
                        .iter()
                        .take_while(|byte| b"\r\n".contains(byte))
                        .count();
                    let empty_lines = rest.split_off(..len).unwrap_or_default();
                    if !self.is_proxied() {
                        self.output.extend(empty_lines);
                    }
                }
                State::Message(reader) => {
                    if let Some(message) = reader.read(&mut self.held, &mut rest) {
                        self.on_message(message);
                    }
                }
                &mut State::Socks(expected) => {
                    self.held.extend(rest.split_off_first());
                    if let Some(message) = expected.read(&self.held) {
                        self.on_socks_message(message);
                    }
                }
                &mut State::Body(body) => self.read_body_line(body, &mut rest),
                State::Watching(watch) => match watch.finds_request(rest) {
                    true => self.refuse(Reason::Ambiguous),
                    false => self.output.extend(take(&mut rest)),
                },
                _ => break,
            }
        }
        self.hold_or_release(now);
        offered - rest.len()
    }

    /// When to call [`Inspector::on_timer`].
    pub fn deadline(&self) -> Option<Instant> {
        let State::Message(reader) = &self.state else {
            return None;
        };
        let is_clear = reader.resemblance(&self.held) == Resemblance::Clear;
        let timeout = match self.must_hold(reader) {
            true if self.may_open_tunnel() && !is_clear => TUNNEL_TIMEOUT,
            true => HEAD_TIMEOUT,
            false => HOLD_TIMEOUT,
        };
        Some(self.held_since? + timeout)
    }

    /// Whether it holds only the start of a message, which never goes on unless the guest sends the rest.
    pub fn awaits_rest(&self) -> bool {
        let must_hold = matches!(&self.state, State::Message(reader) if self.must_hold(reader));
        must_hold && self.output.is_empty() && !self.may_open_tunnel()
    }

    /// Sends on or refuses what has been held for too long.
    pub fn on_timer(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match &self.state {
            State::Message(reader) if self.must_hold(reader) => self.cut_short(),
            _ => self.release(),
        }
    }

    /// The guest has ended its stream, and all of it has been pushed or passed.
    pub fn finish(&mut self) {
        match self.state {
            State::Message(_) if !self.held.is_empty() => self.cut_short(),
            // Half a line of a body or half a SOCKS message can do nothing.
            State::Message(_) | State::Socks(_) | State::Body(_) | State::Watching(_) => {
                self.pass_rest();
            }
            _ => {}
        }
    }

    /// What to send the guest, and then end its stream, if what is being judged is denied.
    ///
    /// There is a reply only to the first message. A later one could not be told from, or would
    /// land within, the response to an earlier request.
    pub fn explanation(&self, name: Option<&Name>, reason: Reason) -> Option<Vec<u8>> {
        // A client that has stalled or gone is not listening.
        let opening = self.opening.filter(|_| reason != Reason::Incomplete)?;
        Some(opening.refusal(name, reason))
    }

    /// Whether the stream can go on without it, as after a migration, with no byte lost or changed.
    pub fn is_optional(&self) -> bool {
        let is_idle = self.output.is_empty() && self.held.len() == self.released;
        is_idle && !self.is_proxied() && (self.mode == Mode::Record || self.next() == Next::Done)
    }

    /// The bytes that it has allocated. They are next to none between messages.
    pub fn memory(&self) -> usize {
        let state = match &self.state {
            State::Message(reader) => reader.memory(),
            // A few names are not counted, so that a head which fits can always be judged.
            _ => 0,
        };
        state + self.held.capacity() + self.output.capacity()
    }

    const fn is_proxied(&self) -> bool {
        !matches!(self.peer, Peer::Destination)
    }

    /// Whether we must know where each request ends. With a proxy, a mistake could put our
    /// credentials into a body.
    fn is_exact(&self) -> bool {
        self.mode == Mode::AllowList || self.refuses_ambiguity || self.is_proxied()
    }

    /// Whether a first message that is not plain HTTP would simply take a tunnel.
    fn may_open_tunnel(&self) -> bool {
        let is_first =
            matches!(self.peer, Peer::HiddenProxy(_)) && self.position == Position::Start;
        is_first && self.mode != Mode::AllowList
    }

    fn needs_name(&self) -> bool {
        self.mode == Mode::AllowList && WEB_PORTS.contains(&self.port)
    }

    /// Whether no byte of the unfinished message may go on.
    fn must_hold(&self, reader: &Reader) -> bool {
        let is_due = match self.position {
            Position::Start | Position::AfterConnect => self.needs_name(),
            Position::AfterRequest => true,
            Position::AfterUpgrade => false,
        };
        let is_clear = reader.resemblance(&self.held) == Resemblance::Clear;
        self.is_proxied() || (self.mode == Mode::AllowList && (is_due || is_clear))
    }

    fn hold_or_release(&mut self, now: Instant) {
        let State::Message(reader) = &self.state else {
            if !self.is_exact() && matches!(self.state, State::Body(_)) {
                self.release();
            }
            return;
        };
        if self.held.len() == self.released {
            return;
        }
        let may_be_read = self.mode != Mode::Record
            && self.released == 0
            && reader.resemblance(&self.held) != Resemblance::None;
        if may_be_read || self.must_hold(reader) {
            self.held_since.get_or_insert(now);
        } else {
            self.release();
        }
    }

    fn cut_short(&mut self) {
        if let State::Message(reader) = &self.state {
            self.on_message(reader.cut_short(&self.held, Reason::Incomplete));
        }
    }

    fn read_body_line(&mut self, body: Body, bytes: &mut &[u8]) {
        let piece = lines(bytes).next().unwrap_or_default();
        let len = piece.len().min(MAX_HEAD_LEN - self.held.len());
        self.held.extend(bytes.split_off(..len).unwrap_or_default());
        if self.held.ends_with(b"\n") || self.held.len() == MAX_HEAD_LEN {
            match body.after_line(&self.held) {
                Ok(rest) => {
                    self.send_held();
                    self.continue_body(rest);
                }
                Err(BadLine) if self.is_exact() => self.refuse(Reason::Ambiguous),
                Err(BadLine) => self.pass_rest(),
            }
        }
    }

    fn continue_body(&mut self, rest: Option<Body>) {
        self.state = rest.map_or(State::Message(Reader::default()), State::Body);
    }

    /// Sends on the unfinished message, and goes on reading it.
    fn release(&mut self) {
        let start = replace(&mut self.released, self.held.len());
        self.output.extend(&self.held[start..]);
        self.held_since = None;
    }

    fn send_held(&mut self) {
        self.release();
        self.drop_held();
    }

    fn drop_held(&mut self) {
        (self.held, self.released, self.held_since) = (Vec::new(), 0, None);
    }

    fn pass_rest(&mut self) {
        self.send_held();
        self.state = State::Done;
    }

    fn refuse(&mut self, reason: Reason) {
        self.drop_held();
        self.state = State::Refused(reason);
    }
}

/// Leaves out the bytes, which may hold a password.
impl fmt::Debug for Inspector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspector")
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
