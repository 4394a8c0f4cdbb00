//! The brokered system calls, and copies of their arguments.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsStr};
use std::io::IoSliceMut;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::c_long;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use self::Kind::{Descriptor, Number, Text};
use super::listener::Request;
use crate::syscalls::{self, any, one_of};

/// `PATH_MAX`, and the limit of a mount's options.
const MAX_TEXT: usize = 4096;
const FSCONFIG_CMD_RECONFIGURE: u32 = 7;

#[derive(Clone, Copy)]
enum Kind {
    Number,
    Descriptor,
    /// A pointer to a C string, or null.
    Text,
}

type Signature = (c_long, &'static [Kind]);

const MOUNTS: &[Signature] = &[
    (libc::SYS_mount, &[Text, Text, Text, Number, Text]),
    (libc::SYS_umount2, &[Text, Number]),
    (libc::SYS_pivot_root, &[Text, Text]),
    (
        libc::SYS_move_mount,
        &[Descriptor, Text, Descriptor, Text, Number],
    ),
    (
        libc::SYS_fsconfig,
        &[Descriptor, Number, Text, Text, Number],
    ),
];

const MOVES: &[Signature] = &[
    #[cfg(legacy_calls)]
    (libc::SYS_rename, &[Text, Text]),
    #[cfg(legacy_calls)]
    (libc::SYS_link, &[Text, Text]),
    #[cfg(not(target_arch = "riscv64"))]
    (libc::SYS_renameat, &[Descriptor, Text, Descriptor, Text]),
    (
        libc::SYS_renameat2,
        &[Descriptor, Text, Descriptor, Text, Number],
    ),
    (
        libc::SYS_linkat,
        &[Descriptor, Text, Descriptor, Text, Number],
    ),
];

/// What the filter passes to the broker.
pub(super) fn supervised() -> impl Iterator<Item = syscalls::Call> {
    let numbers = MOUNTS.iter().chain(MOVES).map(|(number, _)| *number);
    numbers
        .chain([libc::SYS_landlock_restrict_self])
        .map(|number| match number {
            libc::SYS_fsconfig => one_of(number, 1, &[FSCONFIG_CMD_RECONFIGURE]),
            _ => any(number),
        })
}

/// What the broker's own filter must allow for them.
pub(crate) fn made() -> impl Iterator<Item = syscalls::Call> {
    MOUNTS.iter().chain(MOVES).map(|(number, _)| any(*number))
}

pub(super) fn moves_a_file(number: c_long) -> bool {
    MOVES.iter().any(|(listed, _)| *listed == number)
}

enum Argument {
    Number(u64),
    Descriptor(RawFd),
    Text(CString),
}

/// A call whose arguments the caller can no longer change.
pub(super) struct Call {
    number: c_long,
    arguments: Vec<Argument>,
}

impl Call {
    /// `None` if an argument cannot be read.
    pub(super) fn read(request: &Request) -> Option<Self> {
        let number = request.number;
        let (_, kinds) = MOUNTS
            .iter()
            .chain(MOVES)
            .find(|(listed, _)| *listed == number)?;
        let copy = |(kind, value): (&Kind, u64)| match (kind, value) {
            (Number, _) | (Text, 0) => Some(Argument::Number(value)),
            (Descriptor, _) => Some(Argument::Descriptor(value as RawFd)),
            (Text, address) => read_text(request.thread, address as usize).map(Argument::Text),
        };
        let arguments = kinds
            .iter()
            .zip(request.arguments)
            .map(copy)
            .collect::<Option<_>>()?;
        Some(Self { number, arguments })
    }

    /// Most renames stay within a folder, and need no help.
    pub(super) fn is_refused_by_landlock(&self) -> bool {
        use Argument::{Descriptor, Text};
        let in_one_folder = |from: &CStr, to: &CStr| {
            let [from, to] = [from, to].map(|path| Path::new(OsStr::from_bytes(path.to_bytes())));
            from.parent() == to.parent()
        };
        match &self.arguments[..] {
            _ if !moves_a_file(self.number) => true,
            [Text(from), Text(to)] => !in_one_folder(from, to),
            [
                Descriptor(here),
                Text(from),
                Descriptor(there),
                Text(to),
                ..,
            ] => here != there || !in_one_folder(from, to),
            _ => false,
        }
    }

    /// The descriptors that it may mean, also in texts such as `/proc/self/fd/5` and FUSE's `fd=5`.
    pub(super) fn descriptors(&self) -> BTreeSet<RawFd> {
        let mut found = BTreeSet::new();
        for argument in &self.arguments {
            match argument {
                Argument::Descriptor(fd) => _ = found.insert(*fd),
                Argument::Text(text) => {
                    let text = text.to_string_lossy();
                    let words = text.split(['/', '=', ',', ':']);
                    found.extend(words.filter_map(|word| word.parse::<RawFd>().ok()));
                }
                Argument::Number(_) => {}
            }
        }
        found
    }

    pub(super) fn make(&self) -> nix::Result<()> {
        let mut values = [0; 5];
        for (value, argument) in values.iter_mut().zip(&self.arguments) {
            *value = match argument {
                Argument::Number(number) => *number as c_long,
                Argument::Descriptor(fd) => *fd as c_long,
                Argument::Text(text) => text.as_ptr() as c_long,
            };
        }
        let [a, b, c, d, e] = values;
        // SAFETY: none of these calls writes to memory, and each pointer is null or a C string.
        Errno::result(unsafe { libc::syscall(self.number, a, b, c, d, e) }).map(drop)
    }
}

/// The kernel reads as far as the memory is mapped.
fn read_text(thread: Pid, base: usize) -> Option<CString> {
    let mut text = [0; MAX_TEXT];
    let remote = [RemoteIoVec {
        base,
        len: MAX_TEXT,
    }];
    let len = process_vm_readv(thread, &mut [IoSliceMut::new(&mut text)], &remote).ok()?;
    CStr::from_bytes_until_nul(&text[..len])
        .ok()
        .map(CString::from)
}
