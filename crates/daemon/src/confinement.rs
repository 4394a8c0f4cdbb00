//! What a command under rules is kept from: outside sockets, our files, and the proxy's password.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use nix::libc::{STDERR_FILENO, STDIN_FILENO, STDOUT_FILENO};
use passt_engine::Proxy;
use passt_fence::proxy::{Credentials, Url};
use passt_inany::Addr;
use passt_rules::{Action, Policy};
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
        // In place of one of these, the command could put a socket that it must not reach.
        let services = description
            .config
            .policy
            .service_sockets()
            .filter(|path| path.is_absolute());
        let services: Vec<_> = services.map(PathBuf::from).collect();
        let read_only = (description.rule_files.iter())
            .chain(outputs.into_iter().flatten())
            .chain(description.unix_ports.iter().map(|unix| &unix.path))
            .chain(&services)
            .map(|path| (path, Protection::ReadOnly));
        let hidden = (description.credentials_file.iter())
            .chain(&description.secret_rule_files)
            .map(|path| (path, Protection::Hidden));
        let by_name = |(path, protection): (&PathBuf, _)| match descriptor_named(path) {
            None => Some((path.clone(), protection)),
            // The command is meant to write there too.
            Some(STDOUT_FILENO | STDERR_FILENO) => None,
            Some(_) => Some((fs::canonicalize(path).ok()?, protection)),
        };
        Self(read_only.chain(hidden).filter_map(by_name).collect())
    }
}

/// `None` for a command without rules, a proxy or a VM.
pub(crate) fn plan(description: &Description, files: &OwnFiles) -> Result<Option<Confinement>> {
    if !description.confines_command() {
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
    check_denied_sockets(&description.config.policy)?;
    let mut confinement = Confinement::new(sockets())?;
    for (path, protection) in &files.0 {
        confinement.protect(path, *protection)?;
    }
    Ok(Some(confinement))
}

/// What is allowed is opened whole, so a `deny` that would take a part of it back is refused.
fn check_denied_sockets(policy: &Policy) -> Result {
    if policy.allowed_sockets().next().is_none() {
        return Ok(());
    }
    let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let rules: Vec<_> = policy
        .rules()
        .filter_map(|rule| {
            let path = rule.pattern.unix_socket()?;
            Some((rule.action, path.to_owned(), real(path)))
        })
        .collect();
    for allowed in policy.allowed_sockets() {
        let (open, mut is_earlier) = (real(allowed), true);
        for (action, path, closed) in &rules {
            is_earlier &= path != allowed;
            let is_part = closed.starts_with(&open) && *closed != open;
            let overlaps = is_part || (is_earlier && open.starts_with(closed));
            ensure(
                *action == Action::Allow || !overlaps,
                format_args!(
                    "cannot both deny {path:?} and allow {allowed:?}: Unix sockets are closed \
                     already, so allow just those that the command needs"
                ),
            )?;
        }
    }
    Ok(())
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

/// Keeps from the command the variables that hold a proxy's credentials, and those that name our
/// proxy: it reaches that without them, and might find another server at its address.
pub(crate) fn remove_proxy_variables(program: &mut process::Command, description: &Description) {
    let config = &description.config;
    let of_rules = (config.policy.rules())
        .filter(|rule| rule.pattern.has_credentials())
        .flat_map(|rule| credentials_of_urls(&format!("{rule:#}")));
    let of_proxy = config
        .proxy
        .iter()
        .filter_map(|proxy| proxy.credentials.clone());
    let secrets: Vec<_> = of_proxy.chain(of_rules).collect();
    // From a file on its standard input, it could read them again.
    let mut files = description
        .credentials_file
        .iter()
        .chain(&description.secret_rule_files);
    if files.any(|path| descriptor_named(path) == Some(STDIN_FILENO)) {
        program.stdin(process::Stdio::null());
    }
    for (name, value) in env::vars_os() {
        let text = value.to_string_lossy();
        let mut found = credentials_of_urls(&text)
            .into_iter()
            .chain(Credentials::from_file(value.as_bytes()));
        let is_secret = found.any(|credentials| secrets.contains(&credentials));
        let is_for_proxy = name.to_ascii_lowercase().as_bytes().ends_with(b"_proxy");
        let is_ours = || (config.proxy.as_ref()).is_some_and(|proxy| names_proxy(&text, proxy));
        if is_secret || (is_for_proxy && ((text.contains('@') && !secrets.is_empty()) || is_ours()))
        {
            program.env_remove(name);
        }
    }
}

fn credentials_of_urls(text: &str) -> Vec<Credentials> {
    let urls = text
        .split_whitespace()
        .filter_map(|word| word.parse::<Url>().ok());
    urls.filter_map(|url| url.credentials).collect()
}

/// Whether `value`, of a variable such as `https_proxy`, leads to `proxy`.
fn names_proxy(value: &str, proxy: &Proxy) -> bool {
    let scheme = if value.contains("://") { "" } else { "http://" };
    format!("{scheme}{value}").parse::<Url>().is_ok_and(|url| {
        let (name, address) = (url.name(), url.host.parse::<Addr>().ok());
        let is_named = |own: Addr| {
            name.is_some_and(|name| {
                Some(name) == proxy.name || (name.is_localhost() && own.is_loopback())
            })
        };
        (proxy.addresses.iter())
            .any(|own| own.port == url.port && (address == Some(own.addr) || is_named(own.addr)))
    })
}

fn credentials_in(url: &[u8]) -> Option<Range<usize>> {
    let start = url.windows(3).position(|window| window == b"://")? + 3;
    let len = url[start..].iter().rposition(|byte| *byte == b'@')?;
    Some(start..start + len)
}
