//! Looks for HTTP requests in a stream that has probably left HTTP.
//!
//! If the server declined the switch after all, it is still reading requests, and may pass over
//! what it does not understand.

/// The end of a request line, in lower case. `#` is a digit.
const PATTERN: &[u8] = b"http/#.#";

/// Finds a line that ends with an HTTP version, however the stream is split.
#[derive(Debug, Default)]
pub(super) struct RequestWatch {
    matched: usize,
}

impl RequestWatch {
    /// Whether such a line ends in `bytes`.
    pub(super) fn finds_request(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().any(|byte| {
            let byte = byte.to_ascii_lowercase();
            self.matched = match PATTERN.get(self.matched) {
                None if byte == b'\n' => return true,
                None if byte.is_ascii_whitespace() => self.matched,
                Some(b'#') if byte.is_ascii_digit() => self.matched + 1,
                Some(expected) if *expected == byte => self.matched + 1,
                _ => usize::from(byte == PATTERN[0]),
            };
            false
        })
    }
}
