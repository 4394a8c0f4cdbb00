//! Saving a connection, to go on with it elsewhere.

use std::time::Instant;

use crate::connection::{Departure, State};
use crate::segment::{MAX_WINDOW_SCALE, Options};
use crate::timestamps::{Timestamp, Timestamps};
use crate::window::MAX_WINDOW;
use crate::{Connection, HostSide, HostSocket, Reset, Seq, receiver, sender};

/// What a [`Connection`] knows that its socket does not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The first byte that the guest has yet to send. Its FIN does not count.
    pub receive_next: Seq,
    /// How many bytes from there on it has been offered.
    pub receive_window: u32,
    /// The shift count of our windows.
    pub receive_scale: u8,
    /// The segment size that we offered.
    pub receive_mss: u16,
    /// Acknowledged bytes, ending at `receive_next`, that the socket has yet to take.
    pub held: Vec<u8>,
    /// The guest's FIN has arrived.
    pub guest_closed: bool,
    /// The socket has been shut down for writing.
    pub shut_down: bool,
    /// The number of the first byte in the socket's receive queue.
    pub send_first: Seq,
    /// How many bytes from there on the guest has been sent.
    pub in_flight: u32,
    /// The guest's window, in bytes.
    pub send_window: u32,
    /// The shift count of the guest's windows.
    pub send_scale: u8,
    /// The guest's segment size.
    pub send_mss: u16,
    /// The guest takes SACK.
    pub sack: bool,
    /// The peer's stream ends after the bytes in flight.
    pub peer_closed: bool,
    /// The guest has acknowledged that.
    pub peer_close_acked: bool,
    /// If segments carry timestamps: the last value of our clock, and the guest's to echo.
    pub timestamps: Option<[u32; 2]>,
}

impl Snapshot {
    /// What tells the guest that the connection cannot go on.
    ///
    /// A guest that expects an earlier number asks back, and gets [`Reset::answering`].
    pub fn reset(&self) -> Reset {
        let sent = self.in_flight as usize + usize::from(self.peer_close_acked);
        Reset::at(self.send_first + sent)
    }
}

impl Connection {
    /// The state of a connection that is established, or that the guest has closed, which is left usable.
    ///
    /// Acknowledged data is discarded from the socket first, so dump that afterwards.
    /// Data that came out of order is left out, for the guest to send again.
    pub fn snapshot(&mut self, socket: &mut impl HostSocket) -> Option<Snapshot> {
        // Once our SYN is with the guest, its answer moves along with its rings.
        let is_answered = self.state == State::SynReceived && !self.syn_due;
        // The guest has closed and forgotten it, but the peer may have the rest to take yet.
        let is_forgotten = matches!(
            self.state,
            State::Draining(Departure::Forgot) | State::Finished
        ) && self.rx.is_complete();
        if self.state != State::Established && !is_answered && !is_forgotten {
            return None;
        }
        self.tx.discard(socket).ok()?;
        let (rx, tx) = (&self.rx, &self.tx);
        Some(Snapshot {
            receive_next: rx.next,
            receive_window: rx.window.edge.since(rx.next) as u32,
            receive_scale: rx.window.scale,
            receive_mss: self.mss,
            held: rx.held().collect::<Vec<_>>().concat(),
            guest_closed: rx.is_complete(),
            shut_down: rx.fin == receiver::Fin::Passed,
            send_first: tx.flight.start,
            in_flight: if is_forgotten {
                0
            } else {
                tx.flight.len() as u32
            },
            send_window: tx.window as u32,
            send_scale: tx.scale,
            send_mss: tx.mss,
            sack: tx.sack,
            peer_closed: is_forgotten || tx.fin != sender::Fin::Unseen,
            peer_close_acked: is_forgotten || tx.fin == sender::Fin::Acked,
            timestamps: self.timestamps.map(|timestamps| {
                let Timestamp { value, echo } = timestamps.latest();
                [value, echo]
            }),
        })
    }

    /// Goes on from `saved`, with a socket that has the same queues as the old one.
    ///
    /// `None` if the values make no sense, or the pool has no room for what was held.
    pub fn restore(saved: &Snapshot, host: &mut HostSide<'_, impl HostSocket>) -> Option<Self> {
        let is_sane = saved.receive_scale.max(saved.send_scale) <= MAX_WINDOW_SCALE
            && saved.receive_window as usize <= 2 * MAX_WINDOW
            && saved.in_flight.max(saved.send_window) <= 1 << 30;
        if !is_sane {
            return None;
        }
        let mut connection = Self::restore_sending(saved, host.now);
        let rx = &mut connection.rx;
        *rx = receiver::Receiver::new(saved.receive_next, saved.receive_scale);
        rx.window.edge = saved.receive_next + saved.receive_window as usize;
        rx.fin = match (saved.guest_closed, saved.shut_down) {
            (false, _) => receiver::Fin::Unseen,
            (true, false) => receiver::Fin::Received,
            (true, true) => receiver::Fin::Passed,
        };
        if !rx.restore(&saved.held, host.pool) {
            connection.release(host.pool);
            return None;
        }
        rx.ack_now();
        host.socket.await_room();
        Some(connection)
    }

    fn restore_sending(saved: &Snapshot, now: Instant) -> Self {
        let mut connection =
            Self::new(State::Established, saved.send_first, saved.receive_mss, now);
        let options = Options {
            mss: Some(saved.send_mss),
            window_scale: Some(saved.send_scale),
            sack_permitted: saved.sack,
            ..Options::default()
        };
        let tx = &mut connection.tx;
        tx.negotiate(&options, saved.send_window as usize);
        tx.flight.end += saved.in_flight as usize;
        tx.fin = match (saved.peer_closed, saved.peer_close_acked) {
            (false, _) => sender::Fin::Unseen,
            (true, false) => sender::Fin::Due,
            (true, true) => sender::Fin::Acked,
        };
        tx.readable = true;
        tx.resend_all();
        // The clock goes on from where it stood, so the guest never sees it go back.
        let resume = |[value, echo]: [u32; 2]| Timestamps::new(now, Timestamp { value, echo });
        connection.set_timestamps(saved.timestamps.map(resume));
        connection
    }
}
