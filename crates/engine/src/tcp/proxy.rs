//! Connecting through the proxy.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use passt_fence::proxy::Failure;
use passt_inany::Endpoint;

use super::End;
use super::dial::{Dialed, Dialer};
use crate::api::CloseReason;
use crate::io::{Counter, Env, Side, Socket};
use crate::policy::{Gatekeeper, ProxyRequest};

/// How long a proxy may take in all. Tor needs some seconds.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address may stay silent while there is another to try. It doubles with each round.
const FIRST_ATTEMPT: Duration = Duration::from_secs(1);
/// Mostly enough for a whole reply.
const READ_SIZE: usize = 512;

/// Why a proxy did not connect. It reads as the end of a sentence about the proxy.
#[derive(Debug, thiserror::Error)]
pub(super) enum ProxyError {
    #[error("cannot be reached: {0}")]
    Unreachable(io::ErrorKind),
    #[error("closed the connection")]
    Closed,
    #[error("did not connect within {} seconds", TIMEOUT.as_secs())]
    Stalled,
    #[error(transparent)]
    Failed(#[from] Failure),
}

impl ProxyError {
    pub(super) fn note(&self, request: &ProxyRequest, env: &mut Env) {
        env.note(
            Counter::ProxyFailed,
            format_args!("no connection to {request:?}: the proxy {self}"),
        );
    }
}

/// The way from the proxy's addresses to a connection with the server behind it.
#[derive(Debug)]
pub(super) struct ProxyDial {
    request: ProxyRequest,
    /// The addresses that have not failed, beside the current one.
    others: VecDeque<Endpoint>,
    current: Option<Endpoint>,
    attempts: usize,
    /// When the current address is passed over, unless it has connected or is the last.
    attempt_ends: Option<Instant>,
    expires: Instant,
}

impl ProxyDial {
    pub(super) fn new(mut request: ProxyRequest, dialer: &Dialer<'_>) -> Self {
        Self {
            others: std::mem::take(&mut request.addresses).into(),
            request,
            current: None,
            attempts: 0,
            attempt_ends: None,
            expires: dialer.env.now() + TIMEOUT,
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.attempt_ends
            .map_or(self.expires, |ends| ends.min(self.expires))
    }

    pub(super) fn has_expired(&self, now: Instant) -> bool {
        now >= self.expires
    }

    pub(super) fn on_error(&mut self) {
        (self.current, self.attempt_ends) = (None, None);
    }

    /// Connects to the next address that does not fail at once, if the current one has failed or is silent.
    pub(super) fn next(&mut self, dialer: &mut Dialer<'_>) -> Option<io::Result<Dialed>> {
        let now = dialer.env.now();
        if self.current.is_some() && self.attempt_ends.take_if(|ends| *ends <= now).is_none() {
            return None;
        }
        // Its name has no address.
        let mut failure = (self.attempts == 0).then(|| io::ErrorKind::NotFound.into());
        while let Some(address) = self.others.pop_front() {
            match dialer.connect(&dialer.gate.topology().target(Side::Host, address)) {
                Ok(dialed) => {
                    self.others.extend(self.current.replace(address));
                    let round = self.attempts / (self.others.len() + 1);
                    self.attempts += 1;
                    self.attempt_ends = (!self.others.is_empty())
                        .then(|| now + FIRST_ATTEMPT * (1 << round.min(5)));
                    return Some(Ok(dialed));
                }
                Err(error) => failure = Some(error),
            }
        }
        // A silent address that is the last one left goes on trying.
        let error = failure.filter(|_| self.current.is_none())?;
        if self.attempts == 0 {
            ProxyError::Unreachable(error.kind()).note(&self.request, dialer.env);
        }
        Some(Err(error))
    }

    /// Goes on with a socket that has connected, and returns whether the way is open.
    pub(super) fn advance(
        &mut self,
        socket: &dyn Socket,
        gate: &mut Gatekeeper,
    ) -> Result<bool, ProxyError> {
        // The handshake cannot start again at another address.
        self.attempt_ends = None;
        self.others.clear();
        self.current
            .into_iter()
            .for_each(|address| gate.on_proxy_connected(address));
        shake_hands(&mut self.request, socket)
    }

    /// Whatever is wrong, the guest is refused: nothing falls back to a direct connection.
    pub(super) fn fail(&self, error: &ProxyError, env: &mut Env) -> End {
        error.note(&self.request, env);
        End::Close(CloseReason::Refused)
    }
}

/// Goes on with the handshake, and returns whether it is done.
///
/// What the server has sent behind the proxy's reply stays in the socket.
pub(super) fn shake_hands(
    request: &mut ProxyRequest,
    socket: &dyn Socket,
) -> Result<bool, ProxyError> {
    let mut buffer = [0; READ_SIZE];
    while let Some(handshake) = request
        .handshake
        .as_mut()
        .filter(|handshake| !handshake.is_done())
    {
        let output = handshake.take_output();
        // If this fails, the reply or the end of the stream tells more.
        let is_sent =
            output.is_empty() || socket.send(&[output[..].into()]).ok() == Some(output.len());
        let len = match socket.peek(&[buffer.as_mut_slice().into()]) {
            Ok(len @ 1..) => len,
            Err(error) if is_sent && error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            _ => return Err(ProxyError::Closed),
        };
        let taken = handshake.receive(&buffer[..len])?;
        socket.discard(taken).or(Err(ProxyError::Closed))?;
    }
    Ok(true)
}
