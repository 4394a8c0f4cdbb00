//! One request for a tunnel, in either protocol.

use passt_inany::{Addr, Endpoint, Port};
use passt_rules::Name;

use crate::proxy::http::Connect;
use crate::proxy::socks::Socks;
use crate::proxy::{Credentials, Failure, Scheme};

/// Whom a proxy is asked to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "it lives only on the stack")]
pub enum Server {
    /// An address.
    Addr(Addr),
    /// A name that the proxy resolves.
    Name(Name),
}

impl Server {
    /// `HOST:PORT`, with an IPv6 address in brackets.
    pub fn authority(&self, port: Port) -> String {
        match self {
            Self::Addr(addr) => Endpoint::new(*addr, port).to_string(),
            Self::Name(name) => format!("{name}:{port}"),
        }
    }
}

/// The exchange with a proxy, from a fresh connection to a tunnel.
///
/// It has no `Debug`, because its output holds the password.
pub struct Handshake {
    protocol: Protocol,
    output: Vec<u8>,
    /// The start of a reply that is not yet whole.
    reply: Vec<u8>,
    is_done: bool,
}

enum Protocol {
    Socks(Socks),
    Http(Connect),
}

/// What a protocol makes of a reply so far.
pub(crate) enum Step {
    Incomplete,
    /// The reply is whole, and this is to be sent next.
    Next(Vec<u8>),
    Done,
}

impl Handshake {
    /// Asks for a tunnel to `port` of `server`.
    pub fn new(
        scheme: Scheme,
        credentials: Option<&Credentials>,
        server: &Server,
        port: Port,
    ) -> Self {
        let (protocol, output) = match scheme {
            Scheme::Socks5 | Scheme::Socks5h => {
                let (socks, greeting) = Socks::start(credentials, server, port);
                (Protocol::Socks(socks), greeting)
            }
            Scheme::Http => {
                let (connect, request) = Connect::start(credentials, server, port);
                (Protocol::Http(connect), request)
            }
        };
        Self {
            protocol,
            output,
            reply: Vec::new(),
            is_done: false,
        }
    }

    /// What is to be sent to the proxy now. It is under 2 KiB, which a fresh socket takes whole.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// Reads on in the proxy's bytes, and returns how many it took: all, until it is done.
    ///
    /// After a failure, close the connection.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<usize, Failure> {
        for (taken, byte) in bytes.iter().enumerate() {
            if self.is_done {
                return Ok(taken);
            }
            self.reply.push(*byte);
            let step = match &mut self.protocol {
                Protocol::Socks(socks) => socks.read(&self.reply)?,
                Protocol::Http(connect) => connect.read(&self.reply)?,
            };
            match step {
                Step::Incomplete => continue,
                Step::Next(message) => self.output.extend(message),
                Step::Done => self.is_done = true,
            }
            self.reply.clear();
        }
        Ok(bytes.len())
    }

    /// Whether the proxy has connected, so that all further bytes are the server's.
    pub const fn is_done(&self) -> bool {
        self.is_done
    }
}
