//! Each side of the pesto protocol against the C implementation's bytes, and against the other.

mod bytes;
mod client;
mod prompt;
mod rig;
mod server;
