//! The file that `--log-file` names.

use std::mem;
use std::time::Duration;

use passt_control::{LogFile, Retention};

/// How long traffic may wait for a pipe's reader, or for another writer of the file.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);
/// The most bytes that are held during start-up.
const MAX_HELD: usize = 256 << 10;
/// Ends a line that is too long for one write.
const CUT_MARK: &str = "...\n";

pub(super) struct FileSink {
    file: LogFile,
    /// The lines so far, until start-up has succeeded. One that fails leaves the file as it was.
    held: Option<String>,
    /// Lines that could not be written, and that no line counts yet.
    missing: u64,
}

impl FileSink {
    pub(super) const fn new(file: LogFile, heading: String) -> Self {
        Self {
            file,
            held: Some(heading),
            missing: 0,
        }
    }

    /// Writes the lines that were held, and later ones at once.
    pub(super) fn begin(&mut self) {
        let (held, missing) = (self.held.take(), mem::take(&mut self.missing));
        for line in held.iter().flat_map(|held| held.split_inclusive('\n')) {
            self.write(line);
        }
        self.missing += missing;
    }

    pub(super) fn write(&mut self, line: &str) {
        match &mut self.held {
            Some(held) if held.len() + line.len() <= MAX_HELD => *held += line,
            Some(_) => self.missing += 1,
            None => {
                if self.missing > 0 && self.append(&missing_line(self.missing)) {
                    self.missing = 0;
                }
                if self.missing > 0 || !self.append(line) {
                    self.missing += 1;
                }
            }
        }
    }

    fn append(&mut self, line: &str) -> bool {
        if line.len() > LogFile::MAX_APPEND {
            let end = line.floor_char_boundary(LogFile::MAX_APPEND - CUT_MARK.len());
            return self.append(&[&line[..end], CUT_MARK].concat());
        }
        // A reader that has stalled is waited for once, not for each line.
        let timeout = match self.missing {
            0 => WRITE_TIMEOUT,
            _ => Duration::ZERO,
        };
        self.file
            .append::<Heading>(line.as_bytes(), timeout)
            .is_ok()
    }
}

fn missing_line(count: u64) -> String {
    format!("{count} lines could not be written here\n")
}

/// Keeps the first line, which names the program.
struct Heading {
    is_past: bool,
}

impl Retention for Heading {
    fn new(_room: u64) -> Self {
        Self { is_past: false }
    }

    fn keeps(&mut self, _line: &[u8], _fits: bool) -> bool {
        !mem::replace(&mut self.is_past, true)
    }

    fn summary(self) -> Vec<u8> {
        "Older lines were removed here, to stay within --log-size\n".into()
    }
}
