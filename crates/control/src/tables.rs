//! A server's forwarding tables.

use std::fmt;

use passt_rules::{Direction, Forward, ForwardTable};

use crate::Error;

/// The forwarding tables that a server has: inbound, and for pasta also outbound.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tables(pub(crate) Vec<ForwardTable>);

impl Tables {
    /// The name by which the protocol and `pesto --clear` know a table.
    pub const fn name(direction: Direction) -> &'static str {
        match direction {
            Direction::Inbound => "HOST",
            Direction::Outbound => "SPLICE",
        }
    }

    /// The rules of one direction; none if there is no such table.
    pub fn rules(&self, direction: Direction) -> &[Forward] {
        let table = self.0.iter().find(|table| table.direction() == direction);
        table.map_or(&[], ForwardTable::rules)
    }

    /// The table of one direction, to change.
    pub fn get_mut(&mut self, direction: Direction) -> Result<&mut ForwardTable, Error> {
        let table = self
            .0
            .iter_mut()
            .find(|table| table.direction() == direction);
        table.ok_or(Error::NoTable(direction))
    }

    /// These tables, changed as a client has changed `before` into `after`.
    pub(crate) fn with_changes(mut self, before: &Self, after: &Self) -> Result<Self, Error> {
        for table in &mut self.0 {
            let [before, after] = [before, after].map(|tables| tables.rules(table.direction()));
            let present = table.rules().to_vec();
            let kept =
                (present.iter()).filter(|rule| after.contains(rule) || !before.contains(rule));
            let added =
                (after.iter()).filter(|rule| !before.contains(rule) && !present.contains(rule));
            table.clear();
            kept.chain(added)
                .try_for_each(|rule| table.add(rule.clone()))?;
        }
        Ok(self)
    }
}

/// Each table's name, with a line for each rule below it.
impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for table in &self.0 {
            writeln!(f, "  {}", Self::name(table.direction()))?;
            table
                .rules()
                .iter()
                .try_for_each(|rule| writeln!(f, "    {rule}"))?;
        }
        Ok(())
    }
}
