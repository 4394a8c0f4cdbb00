//! Changes and inspects a running passt or pasta.

#![forbid(unsafe_code)]

mod change;
mod command;
mod options;

use std::error::Error;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use options::Options;
use passt_control::{Client, RuleSource};

/// Talks to the server and returns the output.
fn run(options: &Options) -> Result<String, Box<dyn Error>> {
    let socket = options.socket.display();
    let on_socket = |error| format!("{socket}: {error}");
    let policy = RuleSource::load_all(&options.rules, usize::MAX)?.policy;
    let mut client = Client::connect(&options.socket).map_err(on_socket)?;
    if options.debug {
        eprint!("Received from {socket}:\n{}", client.tables());
    }
    if options.status {
        let status = client.status().map_err(on_socket)?;
        return Ok(if options.json {
            serde_json::to_string(&status)? + "\n"
        } else {
            status.to_string()
        });
    }
    if !options.rules.is_empty() {
        for warning in client.set_policy(&policy).map_err(on_socket)? {
            eprintln!("pesto: warning: {warning}");
        }
        return Ok(String::new());
    }
    let before = format!("passt/pasta configuration ({socket})\n{}", client.tables());
    if options.changes.is_empty() {
        return Ok(before);
    }
    change::make_all(&options.changes, client.tables_mut())?;
    let after = client.tables().to_string();
    if options.debug {
        eprint!("Sending to {socket}:\n{after}");
    }
    client.apply().map_err(on_socket)?;
    Ok(if options.show {
        format!("{before}Updated configuration ({socket})\n{after}")
    } else {
        String::new()
    })
}

fn print(output: &str) -> io::Result<()> {
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

fn main() -> ExitCode {
    let options = match Options::parse() {
        Ok(options) => options,
        // clap's own status for bad usage is 2.
        Err(usage) => return u8::from(usage.print().is_err() || usage.use_stderr()).into(),
    };
    match run(&options).and_then(|output| Ok(print(&output)?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pesto: {error}");
            ExitCode::FAILURE
        }
    }
}
