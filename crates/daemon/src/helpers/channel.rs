//! Requests to a helper, each answered by an `errno`. Either may come with a descriptor.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, sockopt,
};
use nix::sys::time::TimeVal;

/// Traffic waits for the answer, so a helper that has been stopped is given up.
const TIMEOUT: TimeVal = TimeVal::new(2, 0);
/// Enough for the path of a Unix socket, or an address as text.
const MAX_REQUEST: usize = 128;

/// What a helper makes of a request.
pub(super) type Outcome = io::Result<Option<OwnedFd>>;

/// The main process's end. The helper ends when this is dropped.
pub(super) struct Requester(Option<OwnedFd>);

/// The helper's end.
pub(super) struct Responder(OwnedFd);

pub(super) fn pair() -> nix::Result<(Requester, Responder)> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let (ours, theirs) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
    socket::setsockopt(&ours, sockopt::ReceiveTimeout, &TIMEOUT)?;
    Ok((Requester(Some(ours)), Responder(theirs)))
}

impl Requester {
    /// `None` if the helper is gone.
    pub(super) fn ask(&mut self, request: &[u8], fd: Option<BorrowedFd<'_>>) -> Option<Outcome> {
        // It stays closed after a failure: a late answer would be taken for that of the next request.
        let channel = self.0.take()?;
        send(&channel, request, fd).ok()?;
        let (mut code, mut fds) = ([0; size_of::<i32>()], Vec::new());
        let len = loop {
            match passt_linux::recv_with_fds(&channel, &mut code, &mut fds) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                len => break len,
            }
        };
        self.0 = Some(channel);
        Some(match (len, i32::from_ne_bytes(code)) {
            (Ok(0), _) => return None,
            (Ok(_), 0) => Ok(fds.pop()),
            (Ok(_), code) => Err(io::Error::from_raw_os_error(code)),
            (Err(error), _) => Err(error),
        })
    }
}

impl Responder {
    /// Answers until the other end is closed, and returns the status to exit with.
    pub(super) fn serve(&self, mut handle: impl FnMut(&[u8], Option<OwnedFd>) -> Outcome) -> u8 {
        let (mut request, mut fds) = ([0; MAX_REQUEST], Vec::new());
        while let Ok(len @ 1..) = passt_linux::recv_with_fds(&self.0, &mut request, &mut fds) {
            let (code, fd) = match handle(&request[..len], fds.drain(..).next()) {
                Ok(fd) => (0, fd),
                Err(error) => (error.raw_os_error().unwrap_or(Errno::EINVAL as i32), None),
            };
            // If this fails, so does the next read.
            let _ = send(&self.0, &code.to_ne_bytes(), fd.as_ref().map(AsFd::as_fd));
        }
        0
    }
}

impl AsRawFd for Responder {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn send(channel: &OwnedFd, data: &[u8], fd: Option<BorrowedFd<'_>>) -> nix::Result<usize> {
    let fds = fd.map(|fd| [fd.as_raw_fd()]);
    let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
    let (data, flags) = ([IoSlice::new(data)], MsgFlags::MSG_NOSIGNAL);
    socket::sendmsg::<()>(channel.as_raw_fd(), &data, rights.as_slice(), flags, None)
}
