//! A user and a password.

use std::fmt;

use crate::proxy::ParseError;

/// SOCKS5 gives each part one byte for its length.
const MAX_LEN: usize = u8::MAX as usize;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A user and a password for a proxy. Neither is ever formatted.
#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

impl Credentials {
    /// Fails if `user` is empty, or either is longer than 255 bytes.
    pub fn new(user: Vec<u8>, password: Vec<u8>) -> Result<Self, ParseError> {
        let fits = (1..=MAX_LEN).contains(&user.len()) && password.len() <= MAX_LEN;
        fits.then_some(Self { user, password })
            .ok_or(ParseError::Credentials)
    }

    /// The user.
    pub fn user(&self) -> &[u8] {
        &self.user
    }

    /// The password.
    pub fn password(&self) -> &[u8] {
        &self.password
    }

    /// Reads a file of one line, `USER:PASSWORD`. Spaces in the line belong to the password.
    pub fn from_file(file: &[u8]) -> Result<Self, ParseError> {
        let file = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file);
        let lines = file.split(|byte| b"\r\n".contains(byte));
        let mut lines = lines.filter(|line| !line.trim_ascii().is_empty());
        let (Some(line), None) = (lines.next(), lines.next()) else {
            return Err(ParseError::Credentials);
        };
        let mut parts = line.trim_ascii_start().splitn(2, |byte| *byte == b':');
        match (parts.next(), parts.next()) {
            (Some(user), Some(password)) if !line.contains(&0) => {
                Self::new(user.into(), password.into())
            }
            _ => Err(ParseError::Credentials),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
