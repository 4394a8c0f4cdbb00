//! Following a connection through `Upgrade` and `CONNECT`.

use super::{Inspector, Mode, Peer, Position, State};
use crate::inspect::claim::Target;
use crate::inspect::response::Response;
use crate::inspect::socks;
use crate::proxy::Server;

const SWITCHING_PROTOCOLS: u16 = 101;

/// What a request has asked its connection to become.
pub(super) enum Switch {
    Upgrade,
    /// A tunnel, which is to be read in this mode.
    Connect(Box<Target>, Mode),
}

/// The one response that we can match with its request.
#[derive(Clone, Copy)]
pub(super) enum FirstResponse {
    NotRequested,
    Awaited,
    Read(Response),
    /// It does not matter, or another request has followed.
    Past,
}

impl Inspector {
    /// Whether the server's bytes must be shown to [`Inspector::read_response`] before the
    /// guest gets them.
    pub const fn wants_response(&self) -> bool {
        matches!(self.response, FirstResponse::Awaited)
            && !matches!(self.state, State::Done | State::Refused(_))
    }

    /// Shows it all that the server has sent and the guest has not been given, from the start
    /// each time, up to [`MAX_RESPONSE_LEN`](crate::inspect::MAX_RESPONSE_LEN) bytes.
    ///
    /// `has_ended` says that the server will send no more.
    pub fn read_response(&mut self, bytes: &[u8], has_ended: bool) {
        if !self.wants_response() {
            return;
        }
        if let State::Socks(expected) = &mut self.state {
            let next = socks::Expected::after_reply(bytes);
            if let Some(next) = next.or(has_ended.then_some(socks::Expected::Nothing)) {
                (*expected, self.response) = (next, FirstResponse::Past);
            }
            return;
        }
        let Some(response) = Response::parse(bytes).or(has_ended.then(Response::default)) else {
            return;
        };
        self.response = FirstResponse::Read(response);
        if !response.reads_next_request {
            // A further request would be relayed to the server with our credentials in it.
            self.credentials = None;
        }
        if matches!(self.state, State::Message(_)) {
            self.apply_switch();
        }
    }

    /// Decides what follows the latest request, by what is known of its response.
    pub(super) fn apply_switch(&mut self) {
        let response = match self.response {
            FirstResponse::Read(response) => response,
            _ => Response::default(),
        };
        let Some(switch) = self.switch.take() else {
            return;
        };
        self.response = FirstResponse::Past;
        // Some web applications answer 200 to any method.
        let is_tunnel = self.is_proxied() || !response.has_framing;
        match (switch, response.status) {
            (Switch::Upgrade, Some(SWITCHING_PROTOCOLS)) => self.pass_rest(),
            (Switch::Connect(target, mode), Some(200..300)) if is_tunnel => {
                self.enter_tunnel(*target, mode);
            }
            (Switch::Upgrade, Some(200..)) | (Switch::Connect(..), Some(300..)) => {}
            (Switch::Upgrade, _) => {
                self.leave_proxy();
                self.position = Position::AfterUpgrade;
            }
            (Switch::Connect(target, _), _) => {
                self.leave_proxy();
                self.position = Position::AfterConnect;
                self.port = target.port;
                // An allowed address would excuse any name, even if the peer still reads requests.
                self.tunnel = matches!(target.server, Server::Name(_)).then_some(*target);
            }
        }
    }

    pub(super) fn enter_tunnel(&mut self, target: Target, mode: Mode) {
        self.leave_proxy();
        self.response = FirstResponse::Past;
        (self.mode, self.port, self.position) = (mode, target.port, Position::Start);
        self.tunnel = Some(target);
        match mode {
            Mode::Record => self.pass_rest(),
            Mode::BlockList | Mode::AllowList => self.continue_body(None),
        }
    }

    /// From here on the stream may reach the server as it is, so nothing of ours goes into it.
    pub(super) fn leave_proxy(&mut self) {
        (self.peer, self.credentials) = (Peer::Destination, None);
    }
}
