//! The host's `/etc/hosts`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The contents of a hosts file, as whole lines.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostsFile(pub(super) Vec<u8>);

impl HostsFile {
    /// Where the system keeps it.
    pub const PATH: &str = "/etc/hosts";
    /// Lines that end beyond this many bytes are left out.
    pub const MAX_LEN: usize = 1 << 20;

    /// A file that is missing or unreadable counts as empty.
    pub(super) fn read(path: &Path) -> Self {
        let mut contents = Vec::new();
        let limit = Self::MAX_LEN as u64 + 1;
        let outcome = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut contents));
        if outcome.is_err() {
            contents.clear();
        }
        if contents.len() > Self::MAX_LEN {
            // Half a name would be another name.
            let is_line_end = |byte: &u8| b"\r\n".contains(byte);
            let last = contents[..Self::MAX_LEN].iter().rposition(is_line_end);
            contents.truncate(last.map_or(0, |at| at + 1));
        }
        Self(contents)
    }

    /// The text, in whatever encoding the file has.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}
