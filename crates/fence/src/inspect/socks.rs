//! A guest's own SOCKS5 messages to our proxy (RFC 1928 and RFC 1929).

use passt_inany::Port;

use super::claim::{Target, parse_server};
use crate::proxy::Server;
use crate::proxy::socks::{
    CONNECT, DOMAIN_NAME, IPV4, IPV6, LOGIN_VERSION, NO_AUTHENTICATION, USER_AND_PASSWORD, VERSION,
};

/// The message that the guest must send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expected {
    Greeting,
    Login,
    Request,
    /// The proxy has accepted no method that we can follow.
    Nothing,
}

/// A whole message.
#[expect(clippy::large_enum_variant, reason = "it lives only on the stack")]
pub(super) enum Message {
    /// The greeting to send in its place, with only the methods that we can follow.
    Greeting(Vec<u8>),
    Login,
    Connect(Target),
    /// Anything else. `BIND` and `UDP ASSOCIATE` would lead past the rules.
    Invalid,
}

impl Expected {
    /// What follows the proxy's choice of a method, or `None` if `reply` is too short.
    pub(super) const fn after_reply(reply: &[u8]) -> Option<Self> {
        match reply {
            [] | [_] => None,
            [VERSION, NO_AUTHENTICATION, ..] => Some(Self::Request),
            [VERSION, USER_AND_PASSWORD, ..] => Some(Self::Login),
            _ => Some(Self::Nothing),
        }
    }

    /// `message` grows by one byte with each call. Returns `None` if more is needed.
    pub(super) fn read(self, message: &[u8]) -> Option<Message> {
        match (self, message) {
            (Self::Greeting, [VERSION, rest @ ..]) => {
                let (offered, _) = counted(rest)?;
                let mut methods = vec![NO_AUTHENTICATION, USER_AND_PASSWORD];
                methods.retain(|method| offered.contains(method));
                let start = vec![VERSION, methods.len() as u8];
                Some(Message::Greeting([start, methods].concat()))
            }
            (Self::Login, [LOGIN_VERSION, rest @ ..]) => {
                counted(counted(rest)?.1).map(|_| Message::Login)
            }
            (Self::Request, [VERSION] | [VERSION, CONNECT] | [VERSION, CONNECT, 0]) => None,
            (Self::Request, [VERSION, CONNECT, 0, kind, rest @ ..]) => read_target(*kind, rest),
            _ => Some(Message::Invalid),
        }
    }
}

fn read_target(kind: u8, bytes: &[u8]) -> Option<Message> {
    let (server, rest) = match kind {
        IPV4 => {
            let (addr, rest) = bytes.split_first_chunk::<4>()?;
            (Some(Server::Addr((*addr).into())), rest)
        }
        IPV6 => {
            let (addr, rest) = bytes.split_first_chunk::<16>()?;
            (Some(Server::Addr((*addr).into())), rest)
        }
        DOMAIN_NAME => counted(bytes).map(|(name, rest)| (parse_server(name), rest))?,
        _ => return Some(Message::Invalid),
    };
    let port = Port(u16::from_be_bytes(*rest.first_chunk()?));
    Some(server.map_or(Message::Invalid, |server| {
        Message::Connect(Target { server, port })
    }))
}

/// Splits off bytes that follow their count.
fn counted(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first()?;
    rest.split_at_checked((*len).into())
}
