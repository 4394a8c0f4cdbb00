//! Where tracing's events go: standard error, and a file or syslog.
//!
//! An event is always one line. Failing to write it is never an error.

mod file;
mod syslog;

use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use nix::libc::STDERR_FILENO;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use self::file::FileSink;
use self::syslog::Syslog;
use crate::error::{Context, Result};
use crate::files::{self, Inherited, Made};
use crate::{Description, Logging, Mode};

const DEFAULT_FILE_LIMIT: u64 = 1 << 20;

/// The process's subscriber.
pub(crate) struct Log {
    program: Mode,
    level: Level,
    started: Instant,
    sinks: Mutex<Sinks>,
}

struct Sinks {
    /// The least important level that goes to standard error.
    stderr: LevelFilter,
    /// What that was before a command had standard error to itself.
    stderr_at_start: LevelFilter,
    file: Option<FileSink>,
    syslog: Option<Syslog>,
    line: String,
}

impl Log {
    /// Starts logging to standard error.
    pub(crate) fn install(description: &Description) -> Result<Arc<Self>> {
        let level = description.log.level.unwrap_or(Level::INFO);
        // In a script or a pipeline, standard error belongs to the command.
        let is_interactive = io::stdin().is_terminal() && io::stderr().is_terminal();
        let is_quiet = description.spawns() && description.log.level.is_none() && !is_interactive;
        let stderr = if is_quiet { Level::WARN } else { level }.into();
        let sinks = Sinks {
            stderr,
            stderr_at_start: stderr,
            file: None,
            syslog: None,
            line: String::new(),
        };
        let log = Arc::new(Self {
            program: description.mode,
            level,
            started: Instant::now(),
            sinks: sinks.into(),
        });
        tracing::subscriber::set_global_default(log.clone())?;
        Ok(log)
    }

    /// Starts logging to syslog too, or opens the file and holds its lines for [`Self::begin`].
    pub(crate) fn open(&self, logging: &Logging, inherited: &Inherited, made: &mut Made) -> Result {
        let Some(path) = &logging.file else {
            self.sinks().syslog = Syslog::connect();
            return Ok(());
        };
        let limit = logging.file_limit.unwrap_or(DEFAULT_FILE_LIMIT);
        let file = files::open_log(path, limit, inherited, made)
            .context(format_args!("cannot open the log file {path:?}"))?;
        let is_limit_ignored = logging.file_limit.is_some() && !file.is_limited();
        // Lines tell only the time since then, and the file may hold several runs.
        let started = humantime::format_rfc3339_millis(SystemTime::now() - self.started.elapsed());
        let (program, version) = (self.program, env!("CARGO_PKG_VERSION"));
        let mut file = FileSink::new(file, format!("{program} {version}, started {started}\n"));
        if files::descriptor_named(path) == Some(STDERR_FILENO) {
            // Each line would be there twice.
            self.sinks().stderr = LevelFilter::OFF;
            file.begin();
        }
        self.sinks().file = Some(file);
        if is_limit_ignored {
            tracing::warn!("--log-size has no effect on a pipe or an inherited descriptor");
        }
        Ok(())
    }

    /// Start-up has succeeded, so the file may be changed.
    pub(crate) fn begin(&self) {
        self.sinks().file.iter_mut().for_each(FileSink::begin);
    }

    /// Leaves standard error to a command, but for errors, and for debugging without a file.
    pub(crate) fn yield_stderr(&self) {
        let mut sinks = self.sinks();
        if self.level <= Level::INFO || sinks.file.is_some() {
            sinks.stderr = sinks.stderr.min(LevelFilter::ERROR);
        }
    }

    /// The command has ended, so standard error is ours again.
    pub(crate) fn reclaim_stderr(&self) {
        let mut sinks = self.sinks();
        if sinks.stderr == LevelFilter::ERROR {
            sinks.stderr = sinks.stderr_at_start;
        }
    }

    fn sinks(&self) -> MutexGuard<'_, Sinks> {
        self.sinks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A thread that panics may hold the lock itself, and must still get to its exit.
    fn sinks_unless_stuck(&self) -> Option<MutexGuard<'_, Sinks>> {
        if !thread::panicking() {
            return Some(self.sinks());
        }
        (0..100).find_map(|_| {
            let wait = |_: &_| thread::sleep(Duration::from_millis(1));
            self.sinks.try_lock().inspect_err(wait).ok()
        })
    }

    fn write(&self, level: Level, message: &str) {
        let Some(mut sinks) = self.sinks_unless_stuck() else {
            return;
        };
        let Sinks {
            stderr,
            file,
            syslog,
            line,
            ..
        } = &mut *sinks;
        let seconds = self.started.elapsed().as_secs_f64();
        let program = self.program;
        if level <= *stderr {
            let line = match level {
                Level::ERROR => rewrite(line, format_args!("{program}: {message}\n")),
                Level::WARN => rewrite(line, format_args!("{program}: warning: {message}\n")),
                Level::INFO => rewrite(line, format_args!("{message}\n")),
                _ => rewrite(line, format_args!("{seconds:.4}: {message}\n")),
            };
            let _ = io::stderr().write_all(line.as_bytes());
        }
        if let Some(file) = file {
            file.write(rewrite(
                line,
                format_args!("{seconds:.4}: {level:5} {message}\n"),
            ));
        }
        if let (Some(syslog), Some(priority)) = (syslog, Syslog::priority(level)) {
            syslog.send(rewrite(
                line,
                format_args!("<{priority}>{program}: {message}"),
            ));
        }
    }
}

/// Formats into a reused buffer, so that a line takes one write.
fn rewrite<'a>(line: &'a mut String, text: fmt::Arguments<'_>) -> &'a str {
    line.clear();
    let _ = line.write_fmt(text);
    line
}

/// `text` with its control characters spelled out, so that it can forge no line
/// and command no terminal.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() {
            true => escaped.extend(c.escape_default()),
            false => escaped.push(c),
        }
    }
    escaped
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, " {value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        self.write(
            *event.metadata().level(),
            &escape(message.get(1..).unwrap_or_default()),
        );
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(
            super::escape("a\nb\x1b[2J\u{9b}é\"\\"),
            "a\\nb\\u{1b}[2J\\u{9b}é\"\\"
        );
    }
}
