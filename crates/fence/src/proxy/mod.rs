//! The client's side of the SOCKS5 and HTTP CONNECT handshakes.
//!
//! They make no system call and keep no time. Connect to the proxy that a [`Url`]
//! names, and then, until the [`Handshake`] is done, send what it has for the proxy and show
//! it what has come. It takes only the bytes that are its own, so peek and then discard: what
//! follows them is the server's greeting. The caller decides how long to wait.
//!
//! ```
//! use passt_inany::Port;
//! use passt_fence::proxy::{Handshake, Server, Url};
//!
//! let url: Url = "http://proxy.example.org:3128".parse()?;
//! let server = Server::Name("example.org".parse()?);
//! let mut handshake = Handshake::new(url.scheme, None, &server, Port(22));
//! assert!(handshake.take_output().starts_with(b"CONNECT example.org:22 "));
//!
//! let peeked = b"HTTP/1.1 200 OK\r\n\r\nSSH-2.0";
//! let taken = handshake.receive(peeked)?;
//! assert!(handshake.is_done());
//! assert_eq!(&peeked[taken..], b"SSH-2.0");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod handshake;
pub(crate) mod http;
mod settings;
pub(crate) mod socks;

pub use error::Failure;
pub use handshake::{Handshake, Server};
pub use passt_rules::proxy::{Credentials, ParseError, Scheme, Url};
pub use settings::Proxy;
pub(crate) use settings::Resolution;
