//! Namespaces, privileges and seccomp for passt and pasta.
//!
//! This crate is internal: its interface changes freely.
//!
//! A process that parses a guest's traffic should be able to do nothing else.
//! It opens everything that it will need, then gives up the rest in stages:
//!
//! 1. [`close_descriptors`] that were inherited, before any is opened.
//! 2. [`Identity::assume`] another user, keeping capabilities for the moment.
//! 3. Get the right to make namespaces: [`Namespaces::join_user`] or
//!    [`Sandbox::become_namespace_admin`].
//! 4. Start other processes: a command's [`Init`], the daemon ([`Sandbox::daemonise`]), a
//!    helper ([`fork_helper`]). These refuse to run once there is a second thread.
//! 5. [`Sandbox::detach`] from the caller's mount, IPC and UTS namespaces.
//! 6. Start a [`NamespaceThread`], the thread that works in the guest's network namespace.
//! 7. [`Sandbox::remove_files`], [`drop_capabilities`], and [`restrict`] system calls.
//!
//! Where namespaces are refused, passt does without them, at another [`Level`].
//! A command under rules also gets a [`Confinement`], which closes the ways around those.
//!
//! An [`Error`] names the step that failed and, where the system forbade it, the
//! likely cause and the remedy.
//!
//! ```
//! use passt_sandbox::{Profile, restrict};
//!
//! restrict(Profile::Passt)?;
//! println!("writing still works, but opening a file would fail, and running a program end the process");
//! # Ok::<(), passt_sandbox::Error>(())
//! ```

#![allow(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod arguments;
mod bpf;
mod broker;
mod confine;
mod descriptors;
mod error;
mod heap;
mod helper;
mod identity;
mod init;
mod landlock;
mod level;
mod mounts;
mod namespace_thread;
mod namespaces;
mod pid;
mod process;
mod root;
mod seccomp;
mod syscalls;

pub use arguments::overwrite_arguments;
pub use confine::{Confinement, Protection};
pub use descriptors::{close_descriptors, raise_descriptor_limit, reserve_descriptors};
pub use error::{Error, Result};
pub use heap::{share_heap, trim_heap};
pub use helper::fork_helper;
pub use identity::{
    Identity, Keep, can_bind_low_ports, drop_capabilities, give_up_low_ports, is_namespace_admin,
    is_real_root,
};
pub use init::{Init, Launch, LaunchOptions};
pub use level::{Level, Sandbox};
pub use namespace_thread::NamespaceThread;
pub use namespaces::{Namespaces, join_user_namespace};
pub use pid::Pid;
pub use process::{Daemon, Launcher, Role, exit_on_panic, is_ignored, open_process, reap};
pub use seccomp::restrict;
pub use syscalls::Profile;
