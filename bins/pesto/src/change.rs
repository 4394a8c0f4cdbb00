//! What the options do to a server's tables.

use std::collections::BTreeSet;
use std::fmt;

use passt_control::{Error, Tables};
use passt_rules::{Direction, Protocol};

/// What is done with the rules of a SPEC.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Replace,
    Add,
    Delete,
}

/// One option that changes a table.
pub(crate) enum Change {
    Clear(Direction),
    Ports {
        option: char,
        mode: Mode,
        direction: Direction,
        protocol: Protocol,
        spec: String,
    },
}

/// Makes the changes in order. An error names the option at fault.
pub(crate) fn make_all(changes: &[Change], tables: &mut Tables) -> Result<(), String> {
    let ephemeral = passt_host::ephemeral_ports();
    let mut replaced = BTreeSet::new();
    let mut make = |change: &Change| -> Result<(), Error> {
        match *change {
            Change::Clear(direction) => tables.get_mut(direction)?.clear(),
            Change::Ports {
                mode,
                direction,
                protocol,
                ref spec,
                ..
            } => {
                let table = tables.get_mut(direction)?;
                if mode == Mode::Replace && replaced.insert(direction) {
                    table.clear();
                }
                match mode {
                    Mode::Replace | Mode::Add => table.add_spec(protocol, spec, &ephemeral)?,
                    Mode::Delete => table.remove_spec(protocol, spec, &ephemeral)?,
                }
            }
        }
        Ok(())
    };
    changes
        .iter()
        .try_for_each(|change| make(change).map_err(|error| format!("{change}: {error}")))
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clear(direction) => write!(f, "-C {}", Tables::name(*direction)),
            Self::Ports { option, spec, .. } => write!(f, "-{option} {spec:?}"),
        }
    }
}
