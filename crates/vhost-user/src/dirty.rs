//! The bitmap that tells a migrating VMM which pages we have written.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::fault::{Fault, Result};
use crate::mapping::{Mapping, Words};
use crate::memory::Extent;

const PAGE: u64 = 0x1000;

/// The VMM's log, with a bit for each page of guest memory.
#[derive(Clone, Debug)]
pub(crate) struct LogFile(Arc<Mapping>);

impl LogFile {
    pub(crate) fn new(file: &OwnedFd, offset: u64, len: u64) -> Result<Self> {
        Mapping::new(file, offset, len).map(Self)
    }

    pub(crate) fn open(&self) -> Result<DirtyLog> {
        let bits = self.0.words(0, self.0.span().len());
        bits.map(DirtyLog).ok_or(Fault::Address(0))
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.0.is_lost()
    }
}

/// A writer of a [`LogFile`].
#[derive(Debug)]
pub(crate) struct DirtyLog(Words<AtomicU8>);

impl DirtyLog {
    /// Marks the pages of `extent`, which must already hold their new contents.
    pub(crate) fn mark(&self, extent: Extent) {
        for page in extent.address / PAGE..extent.end().div_ceil(PAGE) {
            // The VMM does not migrate pages that its log leaves out.
            if let Some(bits) = self.0.get((page / 8) as usize) {
                bits.fetch_or(1 << (page % 8), Ordering::Release);
            }
        }
    }
}
