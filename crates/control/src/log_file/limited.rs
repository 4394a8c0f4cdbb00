//! A regular file that stays within a size.
//!
//! Nothing about the file is remembered between two appends: another process may have added
//! to it or cut it, and logrotate's `copytruncate` may have emptied it. It is cut in place,
//! because the sandbox can open and rename nothing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::lock;

/// How much is read or moved at a time. It is far longer than a line of ours.
const CHUNK: usize = 32 << 10;

/// Decides what stays of a full file's older half. A new one is made for each cut.
pub trait Retention {
    /// `room` is the most that it may keep, in bytes.
    fn new(room: u64) -> Self;

    /// Whether `line` stays. Lines come in order, with their line feeds. One that no longer
    /// `fits` goes in any case.
    fn keeps(&mut self, line: &[u8], fits: bool) -> bool;

    /// A short line that stands for those that went.
    fn summary(self) -> Vec<u8>;
}

#[derive(Debug)]
pub(super) struct Limited {
    file: File,
    limit: u64,
}

impl Limited {
    pub(super) const fn new(file: File, limit: u64) -> Self {
        Self { file, limit }
    }

    pub(super) const fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn append<R: Retention>(&self, lines: &[u8], timeout: Duration) -> io::Result<()> {
        if lines.len() as u64 > self.limit / 8 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        lock::exclusively(&self.file, timeout, || {
            let mut end = self.len()?;
            // A writer was killed in the middle of a line.
            if end > 0 && self.byte_at(end - 1).is_some_and(|last| last != b'\n') {
                self.write_whole(b"\n")?;
                end += 1;
            }
            if end + lines.len() as u64 > self.limit {
                self.cut::<R>(end)?;
            }
            self.write_whole(lines)
        })
    }

    fn len(&self) -> io::Result<u64> {
        (&self.file).seek(SeekFrom::End(0))
    }

    fn byte_at(&self, offset: u64) -> Option<u8> {
        let mut byte = [0];
        self.file.read_exact_at(&mut byte, offset).ok()?;
        Some(byte[0])
    }

    /// Takes back what a full disk has cut short.
    fn write_whole(&self, lines: &[u8]) -> io::Result<()> {
        let written = (&self.file).write(lines)?;
        if written == lines.len() {
            return Ok(());
        }
        self.shorten(self.len()?.saturating_sub(written as u64))?;
        Err(io::ErrorKind::StorageFull.into())
    }

    /// If the file was emptied meanwhile, this or an earlier write has left a hole at its
    /// start. Whoever emptied it has a copy of what follows the hole.
    fn shorten(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)?;
        match self.byte_at(0) {
            Some(0) => self.file.set_len(0),
            _ => Ok(()),
        }
    }

    fn cut<R: Retention>(&self, end: u64) -> io::Result<()> {
        // In append mode, Linux ignores the offset of a write.
        fcntl(&self.file, FcntlArg::F_SETFL(OFlag::empty()))?;
        let new_end = self.move_up::<R>(end);
        fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        match self.len()? < end {
            true => self.file.set_len(0),
            false => self.shorten(new_end?),
        }
    }

    /// Moves what stays to the start of the file, and returns where it ends.
    fn move_up<R: Retention>(&self, end: u64) -> io::Result<u64> {
        // What is kept takes at most a quarter of the limit, and the older half is over three
        // eighths of it. So writing never overtakes reading.
        let room = self.limit / 4;
        let mut retention = R::new(room);
        (&self.file).rewind()?;
        let mut reader = BufReader::with_capacity(CHUNK, (&self.file).take(end));
        let (mut read, mut written) = (0, 0);
        let mut bytes = Vec::new();
        while read < end - self.limit / 2 {
            bytes.clear();
            match (&mut reader)
                .take(CHUNK as u64)
                .read_until(b'\n', &mut bytes)?
            {
                0 => break,
                len => read += len as u64,
            }
            let fits = bytes.ends_with(b"\n") && written + bytes.len() as u64 <= room;
            if retention.keeps(&bytes, fits) && fits {
                written = self.write_at(&bytes, written)?;
            }
        }
        written = self.write_at(&retention.summary(), written)?;
        loop {
            let chunk = reader.fill_buf()?;
            if chunk.is_empty() {
                return Ok(written);
            }
            let len = chunk.len();
            written = self.write_at(chunk, written)?;
            reader.consume(len);
        }
    }

    /// Returns the offset after `bytes`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<u64> {
        self.file.write_all_at(bytes, offset)?;
        Ok(offset + bytes.len() as u64)
    }
}
