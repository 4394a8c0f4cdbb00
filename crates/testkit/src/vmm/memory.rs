//! Memory that is shared with a back end.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use passt_linux::Span;
use vm_memory::{AtomicInteger, FileOffset, MmapRegion, VolatileMemory};

/// A file in memory, all of it mapped. An address is an offset in it. Clones share it.
#[derive(Clone, Debug)]
pub struct Memory(Arc<MmapRegion>);

impl Memory {
    /// `len` zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("guest", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(len as u64)?;
        let region = MmapRegion::from_file(FileOffset::new(file, 0), len);
        Ok(Self(region.map_err(io::Error::other)?.into()))
    }

    /// The file. It can be shrunk.
    pub fn file(&self) -> &File {
        self.0.file_offset().expect("it maps a file").file()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Where `address` is in this process.
    pub fn local(&self, address: usize) -> u64 {
        (self.0.as_ptr().addr() + address) as u64
    }

    /// The integer at `address`.
    pub fn word<T: AtomicInteger>(&self, address: usize) -> &T {
        self.0
            .get_atomic_ref(address)
            .expect("misaligned or outside the memory")
    }

    /// `len` bytes at `address`.
    pub fn span(&self, address: usize, len: usize) -> Span<'_> {
        assert!(address + len <= self.size(), "outside the memory");
        // SAFETY: the bytes are inside the mapping, and no reference covers them.
        unsafe { Span::from_raw(self.0.as_ptr().add(address), len) }
    }

    /// A copy of `len` bytes at `address`.
    pub fn read(&self, address: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.span(address, len).copy_to(&mut bytes);
        bytes
    }

    /// Copies `bytes` to `address`.
    pub fn write(&self, address: usize, bytes: &[u8]) {
        let target = self.0.get_slice(address, bytes.len());
        target.expect("outside the memory").copy_from(bytes);
    }

    /// Reads up to `len` bytes from `file` to `address`.
    pub(super) fn read_from(&self, file: &File, address: usize, len: usize) -> io::Result<usize> {
        let target = self.span(address, len).as_ptr().cast_mut();
        // SAFETY: the span is writable, as all of the mapping is.
        let len = Errno::result(unsafe { libc::read(file.as_raw_fd(), target.cast(), len) })?;
        Ok(len as usize)
    }
}
