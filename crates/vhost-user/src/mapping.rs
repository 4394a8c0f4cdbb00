//! A part of a file that the VMM shares with us.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::stat::fstat;
use passt_linux::SpanMut;

use crate::fault::{Fault, Result};
use crate::sigbus::Guard;

/// A multiple of every architecture's base page size.
const MIN_ALIGNMENT: u64 = 1 << 16;

/// Whole pages, unmapped when dropped.
#[derive(Debug)]
struct Pages {
    start: NonNull<c_void>,
    len: usize,
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and every view of it borrows or holds its owner.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

/// Shared memory. It is only ever reached through spans and atomics.
#[derive(Debug)]
pub(crate) struct Mapping {
    // Dropped before the pages that it guards.
    guard: Guard,
    pages: Pages,
    /// Where the requested bytes start in the pages.
    skipped: usize,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and is expected to change concurrently.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `file` from `offset` on.
    pub(crate) fn new(file: &OwnedFd, offset: u64, len: u64) -> Result<Arc<Self>> {
        let status = fstat(file)?;
        let end = offset.saturating_add(len);
        // Device files have no size.
        if status.st_mode & libc::S_IFMT == libc::S_IFREG && end > status.st_size as u64 {
            return Err(Fault::Protocol("shared more memory than its file holds"));
        }
        // On hugetlbfs the block size is the page size, to which both ends must be aligned.
        let alignment = (status.st_blksize as u64).max(MIN_ALIGNMENT);
        let first = offset - offset % alignment;
        let pages = end
            .checked_next_multiple_of(alignment)
            .ok_or(Errno::EOVERFLOW)
            .and_then(|last| Self::map(file, first, last - first))
            .map_err(Fault::Map)?;
        // SAFETY: the guard is dropped first, and no view assumes stable contents.
        let guard = unsafe { Guard::new(pages.start.addr().get(), pages.len) };
        Ok(Arc::new(Self {
            guard: guard.map_err(Fault::Map)?,
            pages,
            skipped: (offset - first) as usize,
            len: len as usize,
        }))
    }

    fn map(file: &OwnedFd, offset: u64, len: u64) -> nix::Result<Pages> {
        let offset = offset.try_into().map_err(|_| Errno::EOVERFLOW)?;
        let len = usize::try_from(len).ok().and_then(NonZeroUsize::new);
        let len = len.ok_or(Errno::EINVAL)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(None, len, access, flags, file, offset) }?;
        let len = len.get();
        Ok(Pages { start, len })
    }

    /// All the bytes.
    #[inline]
    pub(crate) fn span(&self) -> SpanMut<'_> {
        // SAFETY: the bytes lie within the pages, which stay mapped while `self` lives.
        unsafe {
            let start = self.pages.start.cast::<u8>().add(self.skipped);
            SpanMut::from_raw(start.as_ptr(), self.len)
        }
    }

    /// `count` words at `offset`, if they are aligned and inside the mapping.
    pub(crate) fn words<T: Word>(
        self: &Arc<Self>,
        offset: usize,
        count: usize,
    ) -> Option<Words<T>> {
        let rest = self.span().skip(offset).as_span();
        let start = NonNull::new(rest.as_ptr().cast::<T>().cast_mut())?;
        (start.is_aligned() && count <= rest.len() / size_of::<T>()).then(|| Words {
            words: NonNull::slice_from_raw_parts(start, count),
            _mapping: self.clone(),
        })
    }

    /// Whether the file failed us, so that this is no longer the VMM's memory.
    pub(crate) fn is_lost(&self) -> bool {
        self.guard.is_lost()
    }
}

/// An integer that another process may change.
///
/// # Safety
///
/// Every bit pattern must be valid, and every byte interiorly mutable.
pub(crate) unsafe trait Word: Sync {}

// SAFETY: atomic integers are both.
unsafe impl Word for AtomicU8 {}
// SAFETY: as above.
unsafe impl Word for AtomicU16 {}
// SAFETY: as above.
unsafe impl Word for AtomicU32 {}
// SAFETY: as above.
unsafe impl Word for AtomicU64 {}

/// An array in shared memory, which it keeps mapped.
#[derive(Debug)]
pub(crate) struct Words<T> {
    words: NonNull<[T]>,
    _mapping: Arc<Mapping>,
}

// SAFETY: this is a shared reference to `Sync` values, along with their owner.
unsafe impl<T: Word> Send for Words<T> {}

impl<T: Word> Deref for Words<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `Mapping::words` checked bounds and alignment, and we hold the mapping.
        unsafe { self.words.as_ref() }
    }
}
