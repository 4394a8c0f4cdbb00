//! Changes and inspects a running passt or pasta.

#![forbid(unsafe_code)]

mod change;
mod command;
mod options;
mod prompt;
mod rules;

use std::error::Error;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use options::Options;
use passt_control::Client;
use rules::RuleChange;

/// Talks to the server and returns the output.
fn run(options: &Options) -> Result<String, Box<dyn Error>> {
    let socket = options.socket.display();
    let on_socket = |error| format!("{socket}: {error}");
    let rules = RuleChange::load(&options.rules)?;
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
    if options.prompt {
        prompt::run(client, options.json).map_err(|error| format!("{socket}: {error}"))?;
        return Ok(String::new());
    }
    if let Some(rules) = rules {
        for warning in rules.send(client).map_err(on_socket)? {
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
        Err(usage) if usage.use_stderr() => {
            eprint!(
                "{}",
                passt_control::without_credentials(usage.to_string(), std::env::args_os())
            );
            return ExitCode::FAILURE;
        }
        Err(answer) => return u8::from(answer.print().is_err()).into(),
    };
    match run(&options).and_then(|output| Ok(print(&output)?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pesto: {error}");
            ExitCode::FAILURE
        }
    }
}
