//! passt-repair's options. Its manual page and completions are generated from this file.

use std::path::PathBuf;

use clap::{Command, arg, value_parser};

const EXAMPLES: &str = "\
Run it with CAP_NET_ADMIN on both hosts before a migration. It ends when passt disconnects.

Examples:
  passt-repair /tmp/vm.socket.repair  serve the passt of --vhost-user -s /tmp/vm.socket
  passt-repair /run/vms               serve the next passt that starts with its socket there";

pub(crate) fn command() -> Command {
    let path = arg!(<PATH> "passt's .repair socket, or the directory where it is about to appear");
    Command::new("passt-repair")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Lets passt migrate TCP connections")
        .after_help(EXAMPLES)
        .arg(path.value_parser(value_parser!(PathBuf)))
}
