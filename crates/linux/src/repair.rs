//! Moving a TCP connection to another socket, with `TCP_REPAIR`.
//!
//! Only switching that option needs privilege, and that is left to the caller.

use std::io::{self, ErrorKind};

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};
use passt_inany::{Endpoint, Family};

use crate::Socket;

const RECEIVE_QUEUE: c_int = 1;
const SEND_QUEUE: c_int = 2;

// States and option bits of `struct tcp_info`.
const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const CLOSING: u8 = 11;
const HAS_TIMESTAMPS: u8 = 1;
const HAS_SACK: u8 = 2;
const HAS_SCALES: u8 = 4;

// Kinds of TCP options.
const OPTION_MSS: u32 = 2;
const OPTION_SCALES: u32 = 3;
const OPTION_SACK: u32 = 4;
const OPTION_TIMESTAMPS: u32 = 8;

/// What `TCP_MAXSEG` takes.
const USER_MSS: std::ops::RangeInclusive<u16> = 88..=32767;
/// The send queue may start with a segment that is acknowledged in part.
const MAX_SEGMENT: usize = 1 << 16;

/// How far the end of our stream has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fin {
    /// The stream is open, or its end has not left this machine.
    #[default]
    Unsent,
    /// The peer may have seen it.
    Sent,
    /// The peer has acknowledged it.
    Acknowledged,
}

/// What the kernel knows of a TCP connection, apart from its addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpImage {
    /// The number of the first byte of `unacknowledged`.
    pub send_first: u32,
    /// Sent to the peer.
    pub unacknowledged: Vec<u8>,
    /// What follows that.
    pub unsent: Vec<u8>,
    /// What follows that.
    pub fin: Fin,
    /// The next number expected of the peer. Its FIN counts.
    pub receive_next: u32,
    /// Received, and not yet read.
    pub unread: Vec<u8>,
    /// The peer's stream ends after that.
    pub peer_closed: bool,
    /// The peer's segment size.
    pub mss: u16,
    /// The shift counts of the peer's windows and of ours.
    pub scales: Option<[u8; 2]>,
    /// Whether SACK was agreed.
    pub sack: bool,
    /// Our timestamp clock, if timestamps were agreed.
    pub timestamp: Option<u32>,
    /// A `struct tcp_repair_window`.
    pub window: [u32; 5],
}

impl TcpImage {
    /// Whether the connection is over for the peer, with only `unread` left of it.
    pub fn is_finished(&self) -> bool {
        self.peer_closed && self.fin == Fin::Acknowledged
    }
}

impl Socket {
    /// Makes the socket ignore what arrives from `peer`, or stop ignoring it.
    ///
    /// Repair mode alone goes on acknowledging data, which would then be lost.
    /// Socket filters need privilege, so this demands the highest possible hop
    /// limit, which only a neighbour that sends with 255 can meet.
    pub fn set_deaf(&self, peer: Family, deaf: bool) -> io::Result<()> {
        let least: c_int = if deaf { 255 } else { 0 };
        match peer {
            Family::V4 => self.set_option_to(libc::IPPROTO_IP, libc::IP_MINTTL, &least),
            Family::V6 => self.set_option_to(libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, &least),
        }
    }

    /// Reads the state of a socket that is deaf and in repair mode.
    ///
    /// The socket sends no new data until it leaves that mode. Its peek offset
    /// is changed.
    pub fn dump(&self) -> io::Result<TcpImage> {
        let [state, _, _, _, _, options, scales]: [u8; 7] =
            self.option(IPPROTO_TCP, libc::TCP_INFO)?;
        let (closed, peer_closed) = match state {
            ESTABLISHED => (false, false),
            CLOSE_WAIT => (false, true),
            FIN_WAIT1 | FIN_WAIT2 => (true, false),
            CLOSING | LAST_ACK => (true, true),
            CLOSE => self.take_error().map_or(Ok((true, true)), Err)?,
            _ => return Err(ErrorKind::NotConnected.into()),
        };
        // Two bit fields, the peer's first.
        let scales = if cfg!(target_endian = "big") {
            scales.rotate_left(4)
        } else {
            scales
        };
        let timestamp =
            (options & HAS_TIMESTAMPS != 0).then(|| self.option(IPPROTO_TCP, libc::TCP_TIMESTAMP));
        let mut image = TcpImage {
            receive_next: self
                .select_queue(RECEIVE_QUEUE)?
                .option(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?,
            unread: self.peek_unread()?,
            peer_closed,
            mss: self.option::<u32>(IPPROTO_TCP, libc::TCP_MAXSEG)? as u16,
            scales: (options & HAS_SCALES != 0).then_some([scales & 0xf, scales >> 4]),
            sack: options & HAS_SACK != 0,
            timestamp: timestamp.transpose()?,
            window: self.option(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW)?,
            ..TcpImage::default()
        };
        self.dump_send_queue(&mut image, closed)?;
        Ok(image)
    }

    fn peek_unread(&self) -> io::Result<Vec<u8>> {
        let (mut unread, mut done) = (vec![0; self.unread()?], 0);
        let has_offset = !unread.is_empty()
            && self
                .set_option_to(SOL_SOCKET, libc::SO_PEEK_OFF, &0)
                .is_ok();
        // A peek stops at urgent data.
        while done < unread.len() {
            match self.peek(&[(&mut unread[done..]).into()])? {
                len @ 1.. if has_offset || done == 0 => done += len,
                _ => return Err(ErrorKind::UnexpectedEof.into()),
            }
        }
        Ok(unread)
    }

    fn dump_send_queue(&self, image: &mut TcpImage, closed: bool) -> io::Result<()> {
        let end: u32 = self
            .select_queue(SEND_QUEUE)?
            .option(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?;
        // Both counts include a FIN.
        let queued = self.count(libc::TIOCOUTQ)?;
        let unsent = if queued > 0 {
            self.count(libc::SIOCOUTQNSD as _)?
        } else {
            0
        };
        image.fin = match (closed, queued, unsent) {
            (true, 0, _) => Fin::Acknowledged,
            (true, _, 0) => Fin::Sent,
            _ => Fin::Unsent,
        };
        let [queued, unsent] = [queued, unsent].map(|count| count.saturating_sub(closed.into()));
        image.send_first = end.wrapping_sub(queued as u32 + u32::from(closed));
        if queued > 0 {
            let mut bytes = vec![0; queued + MAX_SEGMENT];
            let len = self.peek(&[bytes.as_mut_slice().into()])?;
            let start = len.checked_sub(queued).ok_or(ErrorKind::UnexpectedEof)?;
            let (sent, rest) = bytes[start..len].split_at(queued.saturating_sub(unsent));
            image.unacknowledged = sent.into();
            image.unsent = rest.into();
        }
        Ok(())
    }

    /// Makes a new socket in repair mode into the connection of `image`, sending nothing.
    ///
    /// [`TcpImage::unsent`] is left for the caller to send after repair mode, and
    /// so is a FIN that is [`Fin::Unsent`].
    pub fn restore(
        &self,
        image: &TcpImage,
        local: Endpoint,
        peer: Endpoint,
        scope: u32,
    ) -> io::Result<()> {
        // A FIN cannot be put in the receive queue. The data takes its number
        // instead, and shutting down for reading has the same effect on us.
        let receive_first = image.receive_next.wrapping_sub(image.unread.len() as u32);
        for (queue, first) in [
            (SEND_QUEUE, image.send_first),
            (RECEIVE_QUEUE, receive_first),
        ] {
            self.select_queue(queue)?
                .set_option_to(IPPROTO_TCP, libc::TCP_QUEUE_SEQ, &first)?;
        }
        // Without this, the kernel would stay with segments of 536 bytes.
        let mss = c_int::from(image.mss.clamp(*USER_MSS.start(), *USER_MSS.end()));
        self.set_option_to(IPPROTO_TCP, libc::TCP_MAXSEG, &mss)?;
        self.bind(local, scope)?;
        self.connect(peer, scope)?;
        self.restore_options(image)?;

        if !image.unread.is_empty() {
            self.grow_receive_buffer(2 * image.unread.len())?;
            self.fill_queue(&image.unread)?;
        }
        self.set_option_to(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW, &image.window)?;
        if image.peer_closed {
            shutdown(self.raw(), Shutdown::Read)?;
        }
        self.grow_send_buffer(image.unacknowledged.len() + image.unsent.len())?;
        self.select_queue(SEND_QUEUE)?
            .fill_queue(&image.unacknowledged)?;
        if image.fin != Fin::Unsent && !image.is_finished() {
            self.shutdown()?;
        }
        Ok(())
    }

    fn restore_options(&self, image: &TcpImage) -> io::Result<()> {
        let scales = image
            .scales
            .map(|[peer, ours]| u32::from(peer) | u32::from(ours) << 16);
        let options = [
            Some([OPTION_MSS, image.mss.into()]),
            scales.map(|scales| [OPTION_SCALES, scales]),
            image.sack.then_some([OPTION_SACK, 0]),
            image.timestamp.map(|_| [OPTION_TIMESTAMPS, 0]),
        ];
        let options: Vec<_> = options.into_iter().flatten().collect();
        self.set_option_to(IPPROTO_TCP, libc::TCP_REPAIR_OPTIONS, options.as_slice())?;
        image.timestamp.map_or(Ok(()), |now| {
            self.set_option_to(IPPROTO_TCP, libc::TCP_TIMESTAMP, &now)
        })
    }

    fn grow_send_buffer(&self, len: usize) -> io::Result<()> {
        if len > 0 && self.send_space()? < 2 * len {
            self.set_option_to(SOL_SOCKET, libc::SO_SNDBUF, &(len as c_int))?;
            // Let the kernel size it again. Before Linux 5.14, it stays as set.
            let _ = self.set_option_to(SOL_SOCKET, libc::SO_BUF_LOCK, &0);
        }
        Ok(())
    }

    fn select_queue(&self, queue: c_int) -> io::Result<&Self> {
        self.set_option_to(IPPROTO_TCP, libc::TCP_REPAIR_QUEUE, &queue)
            .map(|()| self)
    }

    fn fill_queue(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.send(&[bytes.into()]) {
                Ok(len @ 1..) => bytes = &bytes[len..],
                _ => {
                    return Err(io::Error::other(
                        "its queued data exceeds net.core.wmem_max or net.ipv4.tcp_rmem here",
                    ));
                }
            }
        }
        Ok(())
    }

    fn count(&self, request: libc::Ioctl) -> io::Result<usize> {
        let mut count: c_int = 0;
        // SAFETY: both requests that are made here write an `int`.
        Errno::result(unsafe { libc::ioctl(self.raw(), request, &mut count) })?;
        Ok(count as usize)
    }
}
