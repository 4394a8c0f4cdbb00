//! Changing our command line, which every process that sees us can read.

use std::{fs, io, ptr, slice};

use crate::error::{Context, Result};
use crate::process::ensure_one_thread;

/// The place of `arg_start` among the fields of `/proc/self/stat` that follow the name.
const ARG_START: usize = 45;

/// Lets `change` overwrite our arguments, each of which ends in a zero byte.
///
/// The caller must have one thread.
pub fn overwrite_arguments(change: impl FnOnce(&mut [u8])) -> Result<()> {
    let overwrite = || -> io::Result<()> {
        ensure_one_thread()?;
        let stat = fs::read_to_string("/proc/self/stat")?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        let mut bounds = fields.skip(ARG_START).map(str::parse::<usize>);
        let (Some(Ok(start @ 1..)), Some(Ok(end))) = (bounds.next(), bounds.next()) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        // The last zero byte stays, so that every argument still ends.
        let len = end.saturating_sub(start + 1);
        let mut arguments = fs::read("/proc/self/cmdline")?;
        change(&mut arguments);
        let arguments = arguments.get(..len).ok_or(io::ErrorKind::InvalidData)?;
        // SAFETY: the kernel has put them on our stack, and the standard library only copies them.
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), len) }
            .copy_from_slice(arguments);
        Ok(())
    };
    overwrite().context("cannot hide our arguments")
}
