//! SOCKS5 (RFC 1928), with a user and password (RFC 1929).

use std::mem::take;
use std::net::IpAddr;

use passt_inany::Port;

use crate::proxy::handshake::Step;
use crate::proxy::{Credentials, Failure, Server};

pub(crate) const VERSION: u8 = 5;
pub(crate) const LOGIN_VERSION: u8 = 1;
const SUCCEEDED: u8 = 0;
pub(crate) const CONNECT: u8 = 1;

pub(crate) const NO_AUTHENTICATION: u8 = 0;
pub(crate) const USER_AND_PASSWORD: u8 = 2;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;

pub(crate) const IPV4: u8 = 1;
pub(crate) const DOMAIN_NAME: u8 = 3;
pub(crate) const IPV6: u8 = 4;

const NONSENSE: Failure = Failure::Nonsense("SOCKS5");

pub(crate) struct Socks {
    awaited: Awaited,
    login: Option<Vec<u8>>,
    request: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Awaited {
    Method,
    LoginStatus,
    Reply,
}

impl Socks {
    /// Also returns the first message.
    pub(crate) fn start(
        credentials: Option<&Credentials>,
        server: &Server,
        port: Port,
    ) -> (Self, Vec<u8>) {
        let greeting = match credentials {
            Some(_) => vec![VERSION, 2, NO_AUTHENTICATION, USER_AND_PASSWORD],
            None => vec![VERSION, 1, NO_AUTHENTICATION],
        };
        let socks = Self {
            awaited: Awaited::Method,
            login: credentials.map(login),
            request: request(server, port),
        };
        (socks, greeting)
    }

    /// `reply` grows by one byte with each call.
    pub(crate) fn read(&mut self, reply: &[u8]) -> Result<Step, Failure> {
        match (self.awaited, reply) {
            (Awaited::Method, [VERSION, NO_AUTHENTICATION])
            // Some servers put SOCKS's version here.
            | (Awaited::LoginStatus, [LOGIN_VERSION | VERSION, SUCCEEDED]) => {
                self.awaited = Awaited::Reply;
                Ok(Step::Next(take(&mut self.request)))
            }
            (Awaited::Method, [VERSION, USER_AND_PASSWORD]) => {
                self.awaited = Awaited::LoginStatus;
                self.login.take().map(Step::Next).ok_or(Failure::NeedsCredentials)
            }
            (Awaited::Method, [VERSION, NO_ACCEPTABLE_METHOD]) if self.login.is_none() => {
                Err(Failure::NeedsCredentials)
            }
            (Awaited::Method, [VERSION, NO_ACCEPTABLE_METHOD])
            | (Awaited::LoginStatus, [LOGIN_VERSION | VERSION, _]) => Err(Failure::WrongCredentials),
            (Awaited::Reply, [VERSION, SUCCEEDED, rest @ ..]) => bound_address(rest),
            (Awaited::Reply, [VERSION, code]) => Err(Failure::Socks(*code)),
            (_, [VERSION]) | (Awaited::LoginStatus, [LOGIN_VERSION]) => Ok(Step::Incomplete),
            _ => Err(NONSENSE),
        }
    }
}

/// Passes over the rest of a successful reply: a reserved byte, an address and a port.
fn bound_address(rest: &[u8]) -> Result<Step, Failure> {
    let (address_len, present) = match rest {
        [] | [_] | [_, DOMAIN_NAME] => return Ok(Step::Incomplete),
        [_, IPV4, present @ ..] => (4, present),
        [_, IPV6, present @ ..] => (16, present),
        [_, DOMAIN_NAME, len, present @ ..] => (usize::from(*len), present),
        _ => return Err(NONSENSE),
    };
    Ok(if present.len() < address_len + size_of::<Port>() {
        Step::Incomplete
    } else {
        Step::Done
    })
}

pub(crate) fn login(credentials: &Credentials) -> Vec<u8> {
    let (user, password) = (credentials.user(), credentials.password());
    let mut message = vec![LOGIN_VERSION];
    append_counted(&mut message, user);
    append_counted(&mut message, password);
    message
}

pub(crate) fn request(server: &Server, port: Port) -> Vec<u8> {
    let mut message = vec![VERSION, CONNECT, 0];
    match server {
        Server::Addr(addr) => match addr.to_ip() {
            IpAddr::V4(addr) => message.extend([IPV4].into_iter().chain(addr.octets())),
            IpAddr::V6(addr) => message.extend([IPV6].into_iter().chain(addr.octets())),
        },
        Server::Name(name) => {
            message.push(DOMAIN_NAME);
            append_counted(&mut message, name.as_str().as_bytes());
        }
    }
    message.extend(port.0.to_be_bytes());
    message
}

/// Names and credentials are at most 255 bytes long.
fn append_counted(message: &mut Vec<u8>, bytes: &[u8]) {
    message.push(bytes.len() as u8);
    message.extend(bytes);
}
