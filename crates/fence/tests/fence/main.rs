//! The fence, driven as the engine drives it. DNS is checked against another implementation.

mod flows;
mod guest;
mod handshakes;
mod hello;
mod lookups;
mod proxied;
mod stream;
mod streams;
mod tables;
