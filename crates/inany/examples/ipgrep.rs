//! Prints the lines that name an address in one of some ranges: `ipgrep PREFIX... < LOG`.
//!
//! An address counts in any spelling: `192.0.2.0/24` also finds `[::ffff:192.0.2.7]:443`.

use std::io::{self, BufRead, Write};
use std::{env, error::Error};

use passt_inany::{Addr, Prefix, ScopedEndpoint};

fn main() -> Result<(), Box<dyn Error>> {
    let parse = |text: String| text.parse().map_err(|error| format!("{text}: {error}"));
    let ranges: Vec<Prefix> = env::args().skip(1).map(parse).collect::<Result<_, _>>()?;
    let is_wanted = |addr| ranges.iter().any(|range| range.contains(addr));
    let mut output = io::stdout().lock();
    for line in io::stdin().lock().split(b'\n') {
        let line = line?;
        if addresses(&String::from_utf8_lossy(&line)).any(is_wanted) {
            output.write_all(&line)?;
            writeln!(output)?;
        }
    }
    Ok(())
}

fn addresses(line: &str) -> impl Iterator<Item = Addr> {
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && !".:[]%".contains(c));
    words.filter_map(|word| {
        let word = word.trim_end_matches('.');
        let with_port = word
            .parse()
            .map(|scoped: ScopedEndpoint| scoped.endpoint.addr);
        with_port.or(word.trim_matches(['[', ']']).parse()).ok()
    })
}
