//! The system's log, over a socket that is connected before the file system goes.

use std::os::unix::net::UnixDatagram;

use tracing::Level;

const PATH: &str = "/dev/log";
const DAEMON_FACILITY: u8 = 3 << 3;

pub(super) struct Syslog(UnixDatagram);

impl Syslog {
    /// `None` on a system without one.
    pub(super) fn connect() -> Option<Self> {
        let socket = UnixDatagram::unbound().ok()?;
        socket.connect(PATH).ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self(socket))
    }

    /// The priority of RFC 5424, or `None` for a level that stays out of syslog.
    pub(super) fn priority(level: Level) -> Option<u8> {
        let severity = match level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => return None,
        };
        Some(DAEMON_FACILITY | severity)
    }

    /// A log that cannot keep up loses the message: traffic must not wait for it.
    pub(super) fn send(&self, message: &str) {
        let _ = self.0.send(message.as_bytes());
    }
}
