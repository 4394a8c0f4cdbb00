//! Moving a connection's bytes as its [`Inspector`] says: heads are copied and judged, and bodies
//! go straight from the link to the socket.

use std::io;
use std::time::Instant;

use arrayvec::ArrayVec;
use passt_fence::inspect::{Inspector, MAX_RESPONSE_LEN, Next};
use passt_linux::MAX_SPANS;
use passt_tcp::{HostSocket, Peeked, Rest};
use passt_wire::{Bytes, SpanMut};

use super::{Outcome, READ_SIZE, Stop, StreamEnd};
use crate::api::CloseReason;
use crate::policy::{Gatekeeper, Grant, NameDenied, ProxyRequest};
use crate::tcp::proxy::{self, ProxyError};
use crate::tcp::socket::{Peer, shortened};

#[derive(Debug)]
pub(super) struct NameFilter {
    inspector: Inspector,
    is_required: bool,
    /// How many of the bytes in the socket the guest has been given.
    given: usize,
    /// It has been given some, so a reply of ours could land within the server's.
    has_given: bool,
    /// A handshake with the proxy, and when it is given up.
    tunnel: Option<Box<(ProxyRequest, Instant)>>,
}

impl NameFilter {
    pub(super) fn new(inspector: Inspector, is_required: bool) -> Self {
        Self {
            inspector,
            is_required,
            given: 0,
            has_given: false,
            tunnel: None,
        }
    }

    /// Takes as much of the guest's `data` as it can without the gatekeeper.
    pub(super) fn take(&mut self, data: Bytes<'_>, peer: &mut Peer<'_>) -> io::Result<usize> {
        let mut rest = data;
        while self.flush(peer)? && !rest.is_empty() {
            let (taken, offered) = match self.inspector.next() {
                Next::Read => {
                    let mut copy = [0; READ_SIZE];
                    (
                        self.inspector.push(rest.head(&mut copy), peer.env().now()),
                        1,
                    )
                }
                Next::Pass(most) => {
                    let body = rest.take(most.try_into().unwrap_or(usize::MAX));
                    let sent = send(body, peer)?;
                    self.inspector.passed(sent as u64);
                    (sent, body.len())
                }
                Next::Done => (send(rest, peer)?, rest.len()),
                _ => break,
            };
            rest = rest.skip(taken);
            if taken < offered {
                break;
            }
        }
        Ok(data.len() - rest.len())
    }

    /// Writes what has passed, and returns whether that is all.
    fn flush(&mut self, peer: &mut Peer<'_>) -> io::Result<bool> {
        let Next::Send(bytes) = self.inspector.next() else {
            return Ok(true);
        };
        let (len, sent) = (bytes.len(), peer.send(&[bytes.into()])?);
        self.inspector.sent(sent);
        Ok(sent == len)
    }

    pub(super) fn run(
        &mut self,
        peer: &mut Peer<'_>,
        guest_end: &mut StreamEnd,
        grant: &mut Grant,
        gate: &mut Gatekeeper,
        outcome: &mut Outcome,
    ) -> Result<(), Stop> {
        self.inspector.on_timer(peer.env().now());
        loop {
            if self.inspector.wants_response() && self.tunnel.is_none() {
                self.show_response(peer);
                outcome.has_data_for_guest |= !self.inspector.wants_response();
            }
            match self.inspector.next() {
                Next::Send(_) => {
                    if !self.flush(peer)? {
                        return Ok(());
                    }
                }
                Next::Judge(_) | Next::Refuse(_) => {
                    if let Err(NameDenied { explanation }) =
                        gate.server_name(grant, &mut self.inspector, peer.env())
                    {
                        let explanation = explanation.filter(|_| !self.has_given);
                        return Err(
                            explanation.map_or(Stop::Close(CloseReason::Denied), Stop::Refuse)
                        );
                    }
                    peer.set_quota(grant.quota());
                }
                Next::OpenTunnel => match self.open_tunnel(peer, grant, gate)? {
                    true => outcome.has_data_for_guest = true,
                    false => return Ok(()),
                },
                Next::Read | Next::Pass(_) if *guest_end == StreamEnd::Held => {
                    self.inspector.finish()
                }
                Next::Done => break,
                _ => return Ok(()),
            }
        }
        if *guest_end == StreamEnd::Held {
            *guest_end = StreamEnd::Passed;
            peer.shutdown()?;
        }
        (outcome.is_done, outcome.has_data_for_guest) = (true, true);
        Ok(())
    }

    fn show_response(&mut self, peer: &mut Peer<'_>) {
        let mut response = [0; MAX_RESPONSE_LEN];
        let peeked = peer.peek(self.given, &[response.as_mut_slice().into()]);
        let (len, has_ended) =
            peeked.map_or((0, true), |peeked| (peeked.len, peeked.rest == Rest::End));
        self.inspector
            .read_response(&response[..len], has_ended || peer.has_failed());
    }

    /// Goes on with the proxy's handshake, and returns whether that is done.
    fn open_tunnel(
        &mut self,
        peer: &mut Peer<'_>,
        grant: &Grant,
        gate: &Gatekeeper,
    ) -> Result<bool, Stop> {
        let now = peer.env().now();
        let mut tunnel = self
            .tunnel
            .take()
            .or_else(|| {
                Some(Box::new((
                    gate.tunnel_request(grant)?,
                    now + proxy::TIMEOUT,
                )))
            })
            .ok_or(Stop::SocketFailed)?;
        let (request, expires) = &mut *tunnel;
        let error = match proxy::shake_hands(request, peer.raw()) {
            Ok(true) => {
                self.inspector.tunnel_opened();
                return Ok(true);
            }
            Ok(false) if now < *expires => {
                self.tunnel = Some(tunnel);
                return Ok(false);
            }
            Ok(false) => ProxyError::Stalled,
            Err(error) => error,
        };
        error.note(request, peer.env());
        Err(Stop::Close(CloseReason::Refused))
    }

    /// The server's bytes, but for those that we must read first.
    pub(super) fn peek(
        &mut self,
        offset: usize,
        room: &[SpanMut<'_>],
        peer: &mut Peer<'_>,
    ) -> io::Result<Peeked> {
        if !self.inspector.wants_response() && self.inspector.next() != Next::OpenTunnel {
            let peeked = peer.peek(offset, room)?;
            self.given = self.given.max(offset + peeked.len);
            self.has_given |= peeked.len > 0 || peeked.rest == Rest::End;
            return Ok(peeked);
        }
        // What the guest was given before may have to be sent again.
        let room = shortened(room, self.given.saturating_sub(offset));
        let len = if room.is_empty() {
            0
        } else {
            peer.peek(offset, &room)?.len
        };
        let rest = if offset + len < self.given {
            Rest::More
        } else {
            Rest::Drained
        };
        Ok(Peeked { len, rest })
    }

    pub(super) fn on_discarded(&mut self, count: usize) {
        self.given = self.given.saturating_sub(count);
    }

    /// Whether only the socket's own room limits what it takes.
    pub(super) fn takes_data(&self) -> bool {
        matches!(
            self.inspector.next(),
            Next::Read | Next::Pass(_) | Next::Send(_) | Next::Done
        )
    }

    /// Whether [`Self::run`] has work for which no event will come.
    pub(super) fn needs_turn(&self) -> bool {
        match self.inspector.next() {
            Next::Judge(_) | Next::Refuse(_) | Next::Done => true,
            Next::OpenTunnel => self.tunnel.is_none(),
            _ => false,
        }
    }

    pub(super) fn holds_data(&self) -> bool {
        matches!(
            self.inspector.next(),
            Next::Send(_) | Next::Judge(_) | Next::OpenTunnel
        ) || self.inspector.deadline().is_some()
    }

    pub(super) fn awaits_rest(&self) -> bool {
        self.inspector.awaits_rest()
    }

    pub(super) fn is_optional(&self) -> bool {
        !self.is_required && !self.holds_data()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.tunnel
            .as_ref()
            .map(|tunnel| tunnel.1)
            .or(self.inspector.deadline())
    }

    pub(super) fn memory(&self) -> usize {
        self.inspector.memory()
    }
}

fn send(data: Bytes<'_>, peer: &mut Peer<'_>) -> io::Result<usize> {
    let spans: ArrayVec<_, MAX_SPANS> = data.spans().take(MAX_SPANS).collect();
    peer.send(&spans)
}
