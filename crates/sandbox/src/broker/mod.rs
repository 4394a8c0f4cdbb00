//! Making the calls that Landlock would refuse a command for no reason of ours.
//!
//! A process under any Landlock rule about files can mount nothing, and once it has another root
//! it cannot move a file between folders. bubblewrap and Podman need both, and neither gets round
//! our rule, which is about who made a socket or which one it is, never about where it lies.
//!
//! So a seccomp filter passes those calls to a helper outside the Landlock domain. That makes each
//! in a short-lived process which has the caller's namespaces, root, user and capabilities. The
//! broker only adds to what the kernel allows: a call that it cannot make goes on, to Landlock.

mod caller;
mod calls;
mod listener;

use std::ffi::CString;
use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::ForkResult;

use self::caller::Caller;
use self::calls::Call;
use self::listener::{Listener, Reply, Request};
use crate::error::{Context, Result};
use crate::helper::leave_parent;
use crate::init::channel;
use crate::process::{exit_now, fork_alone, in_child};
use crate::{Keep, Profile, drop_capabilities, restrict};

pub(crate) use self::calls::made as made_calls;

/// A process can have only one supervisor, and WSL, LXD or another pasta may be ours.
pub(crate) fn is_available() -> bool {
    in_child(CloneFlags::empty(), || {
        nix::sys::prctl::set_no_new_privs()?;
        Listener::install().map(drop)
    })
    .is_ok()
}

/// Starts the helper, and returns the channel to [`attach`] a command with. It ends with that.
///
/// It keeps the capabilities in `keep`, or else all.
pub(crate) fn start(keep: Option<Keep>) -> Result<OwnedFd> {
    let (ours, theirs) = channel()?;
    if let ForkResult::Parent { .. } = fork_alone().context("cannot start the helper for mounts")? {
        return Ok(ours);
    }
    let run = || -> io::Result<()> {
        // SAFETY: nothing below uses another descriptor, and this process never returns.
        unsafe { leave_parent(c"mount-broker", &[theirs.as_raw_fd()]) }?;
        if let Some(keep) = keep {
            drop_capabilities(keep).map_err(io::Error::other)?;
        }
        restrict(Profile::Broker).map_err(io::Error::other)?;
        serve(&receive_listener(theirs)?)
    };
    exit_now(run().map_or(1, |()| 0))
}

/// Passes the calls of this process and its descendants to the helper.
pub(crate) fn attach(channel: &OwnedFd) -> io::Result<()> {
    let listener = Listener::install()?;
    let fds = [listener.as_fd().as_raw_fd()];
    let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
    sendmsg::<()>(
        channel.as_raw_fd(),
        &data,
        &rights,
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

fn receive_listener(channel: OwnedFd) -> io::Result<Listener> {
    let mut fds = Vec::new();
    passt_linux::recv_with_fds(&channel, &mut [0], &mut fds)?;
    Ok(fds.pop().ok_or(io::ErrorKind::UnexpectedEof)?.into())
}

fn serve(listener: &Listener) -> io::Result<()> {
    // SAFETY: this runs no code of ours. It makes the kernel collect our children.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    let root = file_id("/")?;
    while let Some(request) = listener.next()? {
        if request.number == libc::SYS_landlock_restrict_self {
            let marked = caller::mark_self_restricted(request.thread);
            listener.reply(
                &request,
                marked.map_or_else(Reply::Failed, |()| Reply::Continue),
            );
            continue;
        }
        let Some(call) = call_to_make(&request, root) else {
            listener.reply(&request, Reply::Continue);
            continue;
        };
        // A mount may wait for a FUSE server, which may be another caller.
        match fork_alone() {
            Ok(ForkResult::Parent { .. }) => {}
            Ok(ForkResult::Child) => {
                let reply = make(listener, &request, &call);
                listener.reply(&request, reply.unwrap_or(Reply::Continue));
                exit_now(0)
            }
            Err(error) => listener.reply(&request, Reply::Failed(error)),
        }
    }
    Ok(())
}

/// `None` if the call is best left to the kernel.
fn call_to_make(request: &Request, root: FileId) -> Option<Call> {
    // The rule that allows moving files is on our root.
    let has_our_root = || file_id(&format!("/proc/{}/root", request.thread)) == Ok(root);
    if calls::moves_a_file(request.number) && has_our_root() {
        return None;
    }
    if caller::is_self_restricted(request.thread) {
        return None;
    }
    Call::read(request).filter(Call::is_refused_by_landlock)
}

fn make(listener: &Listener, request: &Request, call: &Call) -> io::Result<Reply> {
    let caller = Caller::open(request.thread, &call.descriptors())?;
    // Until now, the thread's number could have passed to another.
    listener.ensure_waiting(request)?;
    caller.join_namespaces()?;
    // Only a child enters the PID namespace, which decides what a new /proc shows.
    let outcome = in_child(CloneFlags::empty(), || {
        // SAFETY: the child makes the call and exits, without using another descriptor.
        unsafe { caller.impersonate() }?;
        Ok(call.make()?)
    });
    Ok(match outcome {
        Ok(()) => Reply::Done,
        Err(error) => Reply::Failed(Errno::try_from(error).unwrap_or(Errno::EPERM)),
    })
}

/// The device's major and minor number, and the inode's.
type FileId = (u32, u32, u64);

/// Asks no FUSE server: that may be a caller too, and waiting for us.
fn file_id(path: &str) -> nix::Result<FileId> {
    const AT_STATX_DONT_SYNC: libc::c_int = 0x4000;
    let path = CString::new(path).map_err(|_| Errno::EINVAL)?;
    // `struct statx`, which libc does not declare for musl, has the same layout everywhere.
    #[repr(C)]
    struct Statx {
        before: [u64; 4],
        inode: u64,
        between: [u64; 12],
        device: [u32; 2],
        after: [u64; 14],
    }
    // SAFETY: it holds only numbers.
    let mut found: Statx = unsafe { mem::zeroed() };
    let (at, flags) = (libc::AT_FDCWD, AT_STATX_DONT_SYNC);
    // SAFETY: the path is a C string, and `found` has the 256 bytes that the kernel writes.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_statx, at, path.as_ptr(), flags, 0, &raw mut found)
    })?;
    Ok((found.device[0], found.device[1], found.inode))
}
