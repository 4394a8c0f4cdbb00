//! pesto's side of the questions of `--ask`.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use crate::reply::Reply;
use crate::{Answer, Error, Question};

/// What a server tells its prompt.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// A flow waits.
    Question(Question),
    /// The answer to the question with this id came too late, or there was no such question.
    TooLate(u64),
    /// The question with this id needs no answer any more.
    Withdrawn(u64),
}

/// The server's half of a [prompt](crate::Client::prompt).
#[derive(Debug)]
pub struct Notices(pub(crate) BufReader<UnixStream>);

impl Notices {
    /// Waits for the next one. `None` says that the server has ended.
    pub fn receive(&mut self) -> Result<Option<Notice>, Error> {
        match Reply::read(&mut self.0)? {
            None => Ok(None),
            Some(Reply::Question(question)) => Ok(Some(Notice::Question(question))),
            Some(Reply::TooLate(id)) => Ok(Some(Notice::TooLate(id))),
            Some(Reply::Withdrawn(id)) => Ok(Some(Notice::Withdrawn(id))),
            Some(Reply::Refused(reason)) => Err(Error::Dismissed(reason)),
            Some(_) => Err(Error::Protocol("an unexpected reply")),
        }
    }
}

/// The user's half of a [prompt](crate::Client::prompt).
#[derive(Debug)]
pub struct Answers(pub(crate) UnixStream);

impl Answers {
    /// Passes the user's answer on.
    pub fn send(&mut self, answer: Answer) -> Result<(), Error> {
        let mut line = serde_json::to_vec(&answer).map_err(std::io::Error::from)?;
        line.push(b'\n');
        Ok(self.0.write_all(&line)?)
    }
}
