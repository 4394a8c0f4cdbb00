//! What a command under rules is kept from: outside sockets, our files, and the proxy's password.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{env, fs, process};

use nix::libc::{STDERR_FILENO, STDIN_FILENO, STDOUT_FILENO};
use passt_fence::proxy::{Credentials, Url};
use passt_sandbox::{Confinement, Protection};
use tracing::info;

use crate::Description;
use crate::error::{Result, ensure};
use crate::files::descriptor_named;
use crate::listing::{line, list};

/// The files that options name, and how a command is kept from each.
pub(crate) struct OwnFiles(Vec<(PathBuf, Protection)>);

impl OwnFiles {
    /// Call this before inherited descriptors are closed: a path such as `/dev/fd/3` stands for
    /// the file that is open there.
    pub(crate) fn list(description: &Description) -> Self {
        let (log, process) = (&description.log, &description.process);
        let outputs = [
            &log.flows,
            &log.file,
            &log.capture,
            &process.pid_file,
            &process.control_socket,
        ];
        let read_only = (description.rule_files.iter())
            .chain(outputs.into_iter().flatten())
            .map(|path| (path, Protection::ReadOnly));
        let hidden = (description.credentials_file.iter()).map(|path| (path, Protection::Hidden));
        let by_name = |(path, protection): (&PathBuf, _)| match descriptor_named(path) {
            None => Some((path.clone(), protection)),
            // The command is meant to write there too.
            Some(STDOUT_FILENO | STDERR_FILENO) => None,
            Some(_) => Some((fs::canonicalize(path).ok()?, protection)),
        };
        Self(read_only.chain(hidden).filter_map(by_name).collect())
    }
}

/// `None` for a command without rules or a proxy.
pub(crate) fn plan(description: &Description, files: &OwnFiles) -> Result<Option<Confinement>> {
    if !description.is_fenced() {
        return Ok(None);
    }
    let sockets = || description.config.policy.allowed_sockets();
    for socket in sockets() {
        ensure(
            !socket.as_os_str().as_bytes().starts_with(b"@"),
            format_args!(
                "cannot allow the Unix socket {socket:?}: an abstract one exists only in its own \
                 network namespace. Name the server's socket file"
            ),
        )?;
    }
    let mut confinement = Confinement::new(sockets())?;
    for (path, protection) in &files.0 {
        confinement.protect(path, *protection)?;
    }
    Ok(Some(confinement))
}

/// Logs our lines of the start-up summary.
pub(crate) fn summarise(description: &Description, confinement: &Confinement) {
    match confinement.uses_landlock() {
        true => info!("Unix sockets made outside are closed to the command, by Landlock"),
        false => info!(
            "Unix sockets made outside are closed to the command, by mounts: those that exist now, \
             and new ones in /run and its services' folders"
        ),
    }
    let allowed = description.config.policy.allowed_sockets();
    line(
        "Unix sockets open to the command",
        &list(allowed.map(|path| path.display())),
    );
    for (label, protection) in [
        ("Read-only for the command", Protection::ReadOnly),
        ("Hidden from the command", Protection::Hidden),
    ] {
        line(
            label,
            &list(confinement.files(protection).map(|path| path.display())),
        );
    }
}

/// Overwrites `USER:PASSWORD` in the URLs on our command line. Call it before anything forks.
pub(crate) fn mask_credentials_in_arguments() -> Result {
    Ok(passt_sandbox::overwrite_arguments(|arguments| {
        for argument in arguments.split_mut(|byte| *byte == 0) {
            if let Some(credentials) = credentials_in(argument) {
                argument[credentials].fill(b'*');
            }
        }
    })?)
}

/// Keeps variables such as `https_proxy=http://USER:PASSWORD@HOST` from the command, which reaches
/// the proxy without them.
pub(crate) fn remove_credentials_from(program: &mut process::Command, description: &Description) {
    let proxy = description.config.proxy.as_ref();
    let Some(credentials) = proxy.and_then(|proxy| proxy.credentials.as_ref()) else {
        return;
    };
    // From a file on its standard input, it could read them again.
    let source = description.credentials_file.as_deref();
    if source.and_then(descriptor_named) == Some(STDIN_FILENO) {
        program.stdin(process::Stdio::null());
    }
    let is_ours = |value: &OsStr| {
        let url = value.to_str().and_then(|text| text.parse::<Url>().ok());
        let in_file_form = Credentials::from_file(value.as_bytes()).ok();
        url.and_then(|url| url.credentials)
            .or(in_file_form)
            .as_ref()
            == Some(credentials)
    };
    for (name, value) in env::vars_os() {
        let names_a_proxy = name.to_ascii_lowercase().as_bytes().ends_with(b"_proxy");
        if (names_a_proxy && value.as_bytes().contains(&b'@')) || is_ours(&value) {
            program.env_remove(name);
        }
    }
}

fn credentials_in(url: &[u8]) -> Option<Range<usize>> {
    let start = url.windows(3).position(|window| window == b"://")? + 3;
    let len = url[start..].iter().rposition(|byte| *byte == b'@')?;
    Some(start..start + len)
}
