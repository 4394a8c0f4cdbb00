//! The command that pasta spawns.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::{env, process};

use nix::sys::signal::Signal;
use nix::unistd::gethostname;
use passt_engine::Config;
use passt_host::ResolvConf;
use passt_inany::Family;
use passt_sandbox::{Init, Launch, LaunchOptions, Pid};
use tracing::debug;

use crate::Description;
use crate::confinement::{self, OwnFiles};
use crate::error::Result;

const DEFAULT_SHELL: &str = "/bin/sh";
const MAX_HOSTNAME: usize = 64;

/// The command in its namespaces. Dropping this kills it, and all that it has started.
pub(crate) struct Command {
    init: Init,
    resolv_conf: Option<OwnResolvConf>,
}

/// What the command's `resolv.conf` is made from.
///
/// The host's would name resolvers that the command cannot reach: those on loopback or at
/// the address that it shares with the host, and those that the rules deny.
struct OwnResolvConf {
    /// The forwarding address, with its interface if it needs one.
    nameserver: String,
}

impl Command {
    /// Makes the namespaces. The command waits for [`Self::release`].
    #[allow(unsafe_code)]
    pub(crate) fn hold(description: &Description, own_files: &OwnFiles) -> Result<Self> {
        let chosen = &description.container;
        if let Some(path) = &chosen.userns {
            passt_sandbox::join_user_namespace(path)?;
        }
        let confinement = confinement::plan(description, own_files)?;
        if let Some(confinement) = &confinement {
            confinement::summarise(description, confinement);
        }
        let mut program = program(&chosen.command);
        confinement::remove_proxy_variables(&mut program, description);
        let launch = Launch {
            program,
            hostname: hostname(description).into(),
            own_user: chosen.userns.is_none() && !chosen.netns_only,
            confinement,
            report: |error| eprintln!("pasta: {error}"),
        };
        let options = LaunchOptions {
            // As root of its namespaces, a VMM could give itself an address.
            keep_id: chosen.keep_id || chosen.vm_tap.is_some(),
            no_pidns: chosen.no_pidns,
        };
        Ok(Self {
            // SAFETY: the program inherits the standard streams, and `report` writes to one.
            init: unsafe { Init::spawn(launch, options) }?,
            resolv_conf: None,
        })
    }

    /// Its init, whose status is the command's.
    pub(crate) fn pid(&self) -> Pid {
        self.init.pid()
    }

    /// Points the command at the DNS forwarding address, if it is to have its own `resolv.conf`.
    pub(crate) fn set_up_dns(
        &mut self,
        description: &Description,
        config: &Config,
        hosts: &ResolvConf,
    ) -> Result {
        let forwarder = |family| config.translation.aliases[family].dns_forward;
        let forwarder = forwarder(Family::V4).or(forwarder(Family::V6));
        let Some(forwarder) = forwarder.filter(|_| description.gives_own_resolv_conf()) else {
            return Ok(());
        };
        let own = self.resolv_conf.insert(OwnResolvConf {
            nameserver: match forwarder.family() == Family::V6 && forwarder.is_link_local() {
                true => format!("{forwarder}%{}", config.guest_interface_index),
                false => forwarder.to_string(),
            },
        });
        Ok(self.init.set_resolv_conf(&own.contents(hosts))?)
    }

    /// Passes a change of the host's search list or options on.
    pub(crate) fn follow(&mut self, hosts: &ResolvConf) {
        if let Some(own) = &self.resolv_conf {
            let sent = self.init.set_resolv_conf(&own.contents(hosts));
            sent.unwrap_or_else(|error| debug!("{error}"));
        }
    }

    pub(crate) fn release(&self) -> Result {
        Ok(self.init.release()?)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.init
            .signal(signal)
            .unwrap_or_else(|error| debug!("{error}"));
    }
}

impl OwnResolvConf {
    fn contents(&self, hosts: &ResolvConf) -> String {
        let mut contents = format!("nameserver {}\n", self.nameserver);
        for (keyword, words) in [("search", &hosts.search), ("options", &hosts.options)] {
            if !words.is_empty() {
                contents += &format!("{keyword} {}\n", words.join(" "));
            }
        }
        contents
    }
}

fn program(words: &[OsString]) -> process::Command {
    if let [name, args @ ..] = words {
        let mut program = process::Command::new(name);
        program.args(args);
        return program;
    }
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
    let shell = shell.unwrap_or(DEFAULT_SHELL.into());
    // A leading dash asks for a login shell.
    let mut name = OsString::from("-");
    name.push(Path::new(&shell).file_name().unwrap_or_default());
    let mut program = process::Command::new(shell);
    program.arg0(name);
    program
}

fn hostname(description: &Description) -> String {
    let after_host = || format!("pasta-{}", gethostname().unwrap_or_default().display());
    let mut name = description
        .config
        .guest
        .hostname
        .clone()
        .unwrap_or_else(after_host);
    name.truncate(name.floor_char_boundary(MAX_HOSTNAME));
    name
}
