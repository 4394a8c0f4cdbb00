//! What becomes of a message that has been read: its claims, and what is sent in its place.

use std::collections::VecDeque;
use std::mem::replace;

use passt_rules::Name;

use super::switch::{FirstResponse, Switch};
use super::{HTTP, Inspector, Judging, Mode, Peer, Position, State};
use crate::Reason;
use crate::inspect::claim::{Claim, Target};
use crate::inspect::explanation::Opening;
use crate::inspect::reader::Message;
use crate::inspect::request::Request;
use crate::inspect::rewrite::Rewrite;
use crate::inspect::socks;
use crate::inspect::watch::RequestWatch;
use crate::proxy::{self, Server};

impl Inspector {
    /// The claim of [`Next::Judge`](super::Next::Judge) is allowed.
    ///
    /// `mode` is how a tunnel to its target is to be read. `proxy_name` is the name to give our
    /// proxy, if that is not the one in the request.
    pub fn allow(&mut self, mode: Mode, proxy_name: Option<&Name>) {
        if let State::Judging(judging) = &mut self.state {
            judging.claims.pop_front();
            judging
                .first
                .get_or_insert((mode, proxy_name.copied().map(Server::Name)));
        }
        self.proceed_if_judged();
    }

    /// The proxy has opened the tunnel of [`Next::OpenTunnel`](super::Next::OpenTunnel).
    pub fn tunnel_opened(&mut self) {
        match replace(&mut self.state, State::Done) {
            State::AwaitingTunnel(message) => {
                self.leave_proxy();
                self.send_message(*message, None);
            }
            other => self.state = other,
        }
    }

    pub(super) fn on_message(&mut self, message: Message) {
        let is_first = matches!(self.response, FirstResponse::NotRequested) && self.released == 0;
        self.opening = match message {
            Message::Hello(_) if is_first => Some(Opening::Tls),
            Message::Request(_) | Message::Unreadable(_, Some(_)) if is_first => {
                Some(Opening::Http)
            }
            _ => None,
        };
        if let Some(reason) = self.objection(&message) {
            return self.refuse(reason);
        }
        let claims = match &message {
            Message::Hello(Some(Server::Name(name))) => [self.claim_of(name)].into(),
            Message::Request(request) | Message::Unreadable(_, Some(request)) => {
                self.claims_of(request)
            }
            _ => VecDeque::new(),
        };
        self.judge(Some(message), claims);
    }

    pub(super) fn on_socks_message(&mut self, message: socks::Message) {
        match message {
            socks::Message::Greeting(greeting) => {
                self.drop_held();
                self.output.extend(greeting);
                self.response = FirstResponse::Awaited;
                self.state = State::Socks(socks::Expected::Nothing);
            }
            socks::Message::Login => {
                if let Some(credentials) = &self.credentials {
                    self.held = proxy::socks::login(credentials);
                }
                self.send_held();
                self.state = State::Socks(socks::Expected::Request);
            }
            socks::Message::Connect(target) => {
                let (name, target) = (None, Some(target));
                self.judge(None, [Claim { name, target }].into());
            }
            socks::Message::Invalid => self.refuse(Reason::NotAProxyRequest),
        }
    }

    /// Why `message` may not pass, whatever its names.
    fn objection(&self, message: &Message) -> Option<Reason> {
        // A tunnel can still carry what we cannot make a request for the proxy of.
        let is_exact = self.is_exact() && !self.may_open_tunnel();
        let has_name = match message {
            Message::Unreadable(reason, _) => return is_exact.then_some(*reason),
            Message::Request(request) if self.is_mere_text(request) => return None,
            Message::Request(request) if request.is_ambiguous && is_exact => {
                return Some(Reason::Ambiguous);
            }
            Message::Request(Request {
                target: Some(_), ..
            }) => true,
            _ if matches!(self.peer, Peer::KnownProxy) => return Some(Reason::NotAProxyRequest),
            Message::Request(request) => matches!(request.hosts[..], [Server::Name(_)]),
            _ if self.position == Position::AfterRequest => {
                return self.is_exact().then_some(Reason::Ambiguous);
            }
            _ if self.position == Position::AfterUpgrade => return None,
            Message::Hello(server) => matches!(server, Some(Server::Name(_))),
            Message::Ssh => return None,
            Message::Other => false,
        };
        (self.needs_name() && !has_name).then_some(Reason::NoName)
    }

    /// Whether it only starts like a request, as the lines of an access log do.
    fn is_mere_text(&self, request: &Request) -> bool {
        let says_nothing = !request.has_critical_field && request.has_plain_target;
        let is_lenient = self.position == Position::Start && !self.needs_name();
        request.is_ambiguous && says_nothing && is_lenient && !self.is_proxied()
    }

    fn claim_of(&self, name: &Name) -> Claim {
        Claim {
            name: Some(*name),
            target: self.tunnel.clone(),
        }
    }

    fn claims_of(&self, request: &Request) -> VecDeque<Claim> {
        let of_target = |target| Claim {
            name: None,
            target: Some(target),
        };
        let mut claims: VecDeque<_> = request.target.clone().map(of_target).into_iter().collect();
        for host in &request.hosts {
            claims.extend(match (host, &request.target) {
                (_, Some(target)) if target.server == *host => None,
                // Our proxy goes by the target, but an unknown peer may go by the `Host`.
                (_, Some(_)) if request.is_connect && self.is_proxied() => None,
                (Server::Name(name), Some(target)) if !request.is_connect => Some(Claim {
                    name: Some(*name),
                    target: Some(target.clone()),
                }),
                (Server::Name(name), _) => Some(self.claim_of(name)),
                // A cache may fetch from the address in the `Host`.
                (Server::Addr(_), None) if self.mode == Mode::AllowList => {
                    Some(of_target(Target {
                        server: *host,
                        port: self.port,
                    }))
                }
                (Server::Addr(_), _) => None,
            });
        }
        claims
    }

    fn judge(&mut self, message: Option<Message>, claims: VecDeque<Claim>) {
        self.state = State::Judging(Box::new(Judging {
            message,
            target: claims.front().and_then(|claim| claim.target.clone()),
            claims,
            first: None,
        }));
        self.proceed_if_judged();
    }

    fn proceed_if_judged(&mut self) {
        let judging = match replace(&mut self.state, State::Done) {
            State::Judging(judging) if judging.claims.is_empty() => *judging,
            other => return self.state = other,
        };
        match (judging.message, judging.target, judging.first) {
            (Some(message), ..) if self.needs_tunnel(&message) => {
                self.state = State::AwaitingTunnel(Box::new(message));
            }
            (Some(message), _, first) => self.send_message(message, first),
            (None, Some(target), Some((mode, renamed))) => {
                self.drop_held();
                let server = renamed.as_ref().unwrap_or(&target.server);
                self.output
                    .extend(proxy::socks::request(server, target.port));
                // A SOCKS proxy that fails closes the connection, so its reply does not matter.
                self.enter_tunnel(target, mode);
            }
            (None, ..) => self.refuse(Reason::NotAProxyRequest),
        }
    }

    /// WebSocket and other protocols take a tunnel, as they do from a client that knows the proxy.
    fn needs_tunnel(&self, message: &Message) -> bool {
        let is_plain = matches!(message, Message::Request(request)
            if request.has_plain_target && !request.is_ambiguous && (!request.has_upgrade || request.offers_http2));
        matches!(self.peer, Peer::HiddenProxy(_)) && self.position == Position::Start && !is_plain
    }

    fn send_message(&mut self, message: Message, first: Option<(Mode, Option<Server>)>) {
        self.opening = None;
        let may_be_http = matches!(
            self.position,
            Position::AfterUpgrade | Position::AfterConnect
        );
        match message {
            _ if self.mode == Mode::Record && !self.is_proxied() && !self.reads_every_request => {
                self.pass_rest()
            }
            Message::Request(request) if self.is_mere_text(&request) => {
                self.send_held();
                self.response = FirstResponse::Past;
                self.continue_body(None);
            }
            Message::Request(request) if !request.is_ambiguous => {
                let (mode, renamed) = first.unwrap_or((self.mode, None));
                self.send_request(request, mode, renamed);
            }
            _ if may_be_http && self.mode == Mode::AllowList => {
                let mut watch = RequestWatch::default();
                if watch.finds_request(&self.held) {
                    return self.refuse(Reason::Ambiguous);
                }
                self.send_held();
                self.state = State::Watching(watch);
            }
            _ => self.pass_rest(),
        }
    }

    fn send_request(&mut self, request: Request, mode: Mode, renamed: Option<Server>) {
        let is_first = matches!(self.response, FirstResponse::NotRequested);
        let authority = match (&self.peer, &request.target) {
            (Peer::HiddenProxy(server), None) => {
                let authority = renamed.as_ref().unwrap_or(server).authority(HTTP);
                Some(authority.trim_end_matches(":80").into())
            }
            (Peer::HiddenProxy(_), Some(_)) if request.is_connect => {
                return self.refuse(Reason::Ambiguous);
            }
            (Peer::HiddenProxy(_) | Peer::KnownProxy, Some(target)) => {
                renamed.map(|server| server.authority(target.port))
            }
            _ => None,
        };
        // After an upgrade that we could not follow, our credentials would go to the server.
        let drops_upgrade = (self.is_proxied() && !is_first)
            || (request.offers_http2 && (self.needs_name() || self.is_proxied()));
        if self.released == 0 {
            let rewrite = Rewrite {
                authority,
                credentials: self.credentials.as_ref(),
                drops_credentials: self.credentials.is_some()
                    || matches!(self.peer, Peer::HiddenProxy(_)),
                drops_upgrade,
            };
            // Growing by doubling could take more memory than the head was granted.
            self.output.reserve(self.held.len());
            rewrite.write(&self.held, &request, &mut self.output);
            self.drop_held();
        } else {
            // Only a request that needs no change, or that follows a doubtful switch, is released.
            self.send_held();
        }
        self.switch = match request.target {
            Some(target) if request.is_connect => Some(Switch::Connect(Box::new(target), mode)),
            _ => (request.has_upgrade && !drops_upgrade).then_some(Switch::Upgrade),
        };
        let is_needed = self.switch.is_some() || self.credentials.is_some();
        self.response = match is_first && is_needed {
            true => FirstResponse::Awaited,
            false => FirstResponse::Past,
        };
        self.position = Position::AfterRequest;
        self.continue_body(request.body);
    }
}
