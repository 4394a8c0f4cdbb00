//! The process that writes the file of `--learn`.
//!
//! The main process sends it all rules learned so far, a line each and then an empty line. The
//! helper puts them into the file, in place of those that it put there before. At its start and at
//! the end of the stream, it sends a line that says why it cannot write, or is empty.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use passt_rules::{Pattern, Policy};
use passt_sandbox::{Keep, Profile};

use crate::error::{Context, Result, ensure};
use crate::learn::RulesFile;

/// Traffic waits while the helper reads nothing, so one that has been stopped is given up.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);
/// For a slow disk, or other writers of the same folder.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct RuleWriter(UnixStream);

impl RuleWriter {
    /// `path` must exist.
    #[allow(unsafe_code)]
    pub(crate) fn start(path: &Path) -> Result<Self> {
        let what = format_args!("cannot use {path:?} for --learn");
        let file = RulesFile::open(&fs::canonicalize(path).context(what)?).context(what)?;
        let (ours, theirs) = UnixStream::pair().context(what)?;
        ours.set_write_timeout(Some(SEND_TIMEOUT))?;
        ours.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let (name, kept) = (
            c"rule-writer",
            [theirs.as_raw_fd(), File::as_raw_fd(file.folder())],
        );
        let body = move || serve(&theirs, file).map_or(1, |()| 0);
        // SAFETY: the body owns the descriptors that are kept, and does not log.
        unsafe {
            passt_sandbox::fork_helper(name, Profile::RuleWriter, Keep::Nothing, &kept, body)
        }?;
        // Root has fewer rights there than here, and must not learn that after the run.
        read_reply(&ours).context(what)?;
        Ok(Self(ours))
    }

    /// Has the file allow `rules`, without waiting for that.
    pub(crate) fn send(&mut self, rules: &[String]) -> io::Result<()> {
        let text: String = rules
            .iter()
            .flat_map(|rule| [rule, "\n"])
            .chain(["\n"])
            .collect();
        // What followed half a line would be another rule.
        (self.0.write_all(text.as_bytes())).inspect_err(|_| _ = self.0.shutdown(Shutdown::Write))
    }

    /// Waits until the last rules are in the file.
    pub(crate) fn finish(self) -> Result {
        self.0.shutdown(Shutdown::Write)?;
        read_reply(&self.0)
    }
}

fn read_reply(channel: &UnixStream) -> Result {
    let reply = BufReader::new(channel).lines().next();
    let reply = reply.ok_or("rule-writer has ended")??;
    ensure(reply.is_empty(), reply)
}

fn reply(mut channel: &UnixStream, outcome: Result) -> Result {
    let text = outcome.map_or_else(|error| error.to_string(), |()| String::new());
    Ok(writeln!(channel, "{text}")?)
}

fn serve(channel: &UnixStream, mut file: RulesFile) -> Result {
    // systemd stops all of a unit's processes at once, and the last rules come after that.
    SigSet::from_iter([
        Signal::SIGTERM,
        Signal::SIGQUIT,
        Signal::SIGINT,
        Signal::SIGHUP,
    ])
    .thread_block()?;
    reply(channel, file.check_access())?;
    let (mut reader, mut outcome) = (BufReader::new(channel), Ok(()));
    while let Some(rules) = read_rules(&mut reader)? {
        outcome = file.update(&rules);
    }
    reply(channel, outcome)
}

/// `None` at the end of the stream.
fn read_rules(reader: impl BufRead) -> Result<Option<Vec<Pattern>>> {
    let mut rules = Vec::new();
    for line in reader.take(Policy::MAX_TEXT as u64).lines() {
        match &*line? {
            "" => return Ok(Some(rules)),
            line => rules.push(line.parse()?),
        }
    }
    Ok(None)
}
