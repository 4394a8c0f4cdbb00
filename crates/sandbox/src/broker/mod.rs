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

use std::fs::{self, Metadata};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::ForkResult;

use self::caller::Caller;
use self::calls::Call;
use self::listener::{Listener, Reply, Request};
use crate::error::{Context, Result};
use crate::helper::leave_parent;
use crate::init::channel;
use crate::process::{exit_now, fork_alone, in_child};
use crate::{Keep, drop_capabilities};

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
        nix::sys::prctl::set_dumpable(false)?;
        if let Some(keep) = keep {
            drop_capabilities(keep).map_err(io::Error::other)?;
        }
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
    let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(
        channel.as_raw_fd(),
        &mut data,
        Some(&mut space),
        MsgFlags::empty(),
    )?;
    let Some(ControlMessageOwned::ScmRights(fds)) = message.cmsgs()?.next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) }.into())
}

fn serve(listener: &Listener) -> io::Result<()> {
    // SAFETY: this runs no code of ours. It makes the kernel collect our children.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    let root = fs::metadata("/")?;
    while let Some(request) = listener.next()? {
        if request.number == libc::SYS_landlock_restrict_self {
            let marked = caller::mark_self_restricted(request.thread);
            listener.reply(
                &request,
                marked.map_or_else(Reply::Failed, |()| Reply::Continue),
            );
            continue;
        }
        let Some(call) = call_to_make(&request, &root) else {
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
fn call_to_make(request: &Request, root: &Metadata) -> Option<Call> {
    if calls::moves_a_file(request.number) {
        let callers = fs::metadata(format!("/proc/{}/root", request.thread)).ok()?;
        // The rule that allows moving files is on our root.
        if (callers.dev(), callers.ino()) == (root.dev(), root.ino()) {
            return None;
        }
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
