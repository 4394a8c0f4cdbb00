//! The descriptors that the caller has passed: with `--fd` or `--ready-fd`, or as a path such as `/dev/stderr`.

use std::fs::{self, File};
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt};

use crate::Description;
use crate::error::{Context, Result, ensure};

const STANDARD_STREAMS: [&str; 3] = ["/dev/stdin", "/dev/stdout", "/dev/stderr"];
const DESCRIPTOR_FOLDERS: [&str; 2] = ["/dev/fd", "/proc/self/fd"];
/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// The descriptor that `path` stands for, directly or through symbolic links.
///
/// Opening such a path would not do. That fails for a socket and for another user's pipe, and
/// gives a file a second offset, so that two writers overwrite each other.
pub(crate) fn descriptor_named(path: &Path) -> Option<RawFd> {
    let follow = |path: &_| Some(Path::parent(path)?.join(fs::read_link(path).ok()?));
    let paths = std::iter::successors(Some(path.to_owned()), |path| follow(path));
    paths.take(MAX_SYMLINKS).find_map(|path| {
        let standard = (0..)
            .zip(STANDARD_STREAMS)
            .find(|(_, name)| path == Path::new(name));
        standard.map(|(fd, _)| fd).or_else(|| {
            let number =
                (DESCRIPTOR_FOLDERS.iter()).find_map(|folder| path.strip_prefix(folder).ok());
            number?.to_str()?.parse::<u32>().ok()?.try_into().ok()
        })
    })
}

/// All that stays open of what was inherited, besides the standard streams.
pub(crate) struct Inherited {
    /// What `--fd` names.
    vmm: Option<OwnedFd>,
    /// What `--ready-fd` names.
    ready: Option<OwnedFd>,
    outputs: Vec<(RawFd, OwnedFd)>,
}

impl Inherited {
    /// Takes the descriptors that `description` names, and closes the others.
    ///
    /// # Safety
    ///
    /// Nothing in the program may own a descriptor.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn take(description: &Description) -> Result<Self> {
        let (log, process) = (&description.log, &description.process);
        let paths = [&log.file, &log.flows, &log.capture, &process.pid_file];
        let mut numbers = Vec::new();
        for path in paths.into_iter().flatten() {
            let Some(fd) = descriptor_named(path) else {
                continue;
            };
            let what = format_args!("cannot write to {path:?}");
            ensure(
                Some(fd) != description.vm.fd,
                format_args!("{what}: --fd names it too"),
            )?;
            access_mode(fd).context(what)?;
            numbers.extend(Some(fd).filter(|fd| !numbers.contains(fd)));
        }
        if let Some(fd) = process.ready_fd {
            let is_writable = access_mode(fd).context("--ready-fd")? != libc::O_RDONLY;
            let is_free = !numbers.contains(&fd) && Some(fd) != description.vm.fd;
            ensure(
                is_writable && is_free,
                format_args!(
                    "--ready-fd {fd}: name a descriptor that is open for writing, and has no other use"
                ),
            )?;
        }
        let spared = [&numbers, process.ready_fd.as_slice()].concat();
        // SAFETY: the caller vouches for it.
        let vmm = unsafe { passt_sandbox::close_descriptors(description.vm.fd, &spared) }?;
        let own = |fd| -> io::Result<_> {
            // SAFETY: it was found open, and was spared.
            let copy = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?;
            if fd > libc::STDERR_FILENO {
                // SAFETY: nothing else owns it, and it is listed once. Unlike the copy, it would
                // reach a command.
                drop(unsafe { OwnedFd::from_raw_fd(fd) });
            }
            Ok((fd, copy))
        };
        let outputs = numbers.into_iter().map(own).collect::<io::Result<_>>();
        let outputs = outputs.context("cannot take an inherited descriptor")?;
        let ready = process
            .ready_fd
            .map(own)
            .transpose()
            .context("--ready-fd")?;
        let ready = ready.map(|(_, copy)| copy);
        Ok(Self {
            vmm,
            ready,
            outputs,
        })
    }

    /// Whether `--fd` names a socket that has its one VMM already.
    pub(crate) fn has_connected_vmm(&self) -> bool {
        (self.vmm.as_ref()).is_some_and(|fd| getsockopt(fd, sockopt::AcceptConn) == Ok(false))
    }

    pub(crate) fn take_ready(&mut self) -> Option<File> {
        self.ready.take().map(File::from)
    }

    pub(super) const fn take_vmm(&mut self) -> Option<OwnedFd> {
        self.vmm.take()
    }

    /// A copy of the descriptor that `path` stands for, if it stands for one.
    pub(super) fn output(&self, path: &Path) -> io::Result<Option<OwnedFd>> {
        let named = descriptor_named(path);
        let Some((_, fd)) = self.outputs.iter().find(|(fd, _)| Some(*fd) == named) else {
            return Ok(None);
        };
        let flags = OFlag::from_bits_truncate(fcntl(fd, FcntlArg::F_GETFL)?);
        match flags & OFlag::O_ACCMODE == OFlag::O_RDONLY {
            true => Err(io::Error::other("it is open only for reading")),
            false => fd.try_clone().map(Some),
        }
    }
}

/// `O_RDONLY`, `O_WRONLY` or `O_RDWR`.
#[allow(unsafe_code)]
fn access_mode(fd: RawFd) -> Result<libc::c_int, String> {
    // SAFETY: this only reads flags, and fails if the descriptor is not open.
    let flags = Errno::result(unsafe { libc::fcntl(fd, libc::F_GETFL) });
    (flags.map(|flags| flags & libc::O_ACCMODE)).map_err(|_| format!("descriptor {fd} is not open"))
}
