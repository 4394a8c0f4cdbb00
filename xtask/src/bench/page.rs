//! The table in docs/performance.md, its chart, and the record that both are drawn from.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::figures::Figures;
use super::row::{Contender, Row};
use super::rows;
use crate::run::workspace;

const START: &str = "<!-- Written by `cargo xtask bench --write`, down to the next comment. -->";
const END: &str = "<!-- End of the table. -->";

/// Records `results`, and draws the table and the chart again. Other rows keep their figures.
pub(super) fn update(row: &Row, figures: &Figures) -> Result<()> {
    let [record_path, page_path, chart_path] =
        ["json", "md", "svg"].map(|kind| workspace().join("docs/performance").with_extension(kind));
    let mut record: Map<String, Value> = match fs::read(&record_path) {
        Ok(json) => {
            serde_json::from_slice(&json).with_context(|| record_path.display().to_string())?
        }
        Err(_) => Map::new(),
    };
    record.insert(row.name.clone(), figures.to_json());
    let lines: Vec<String> = record
        .iter()
        .map(|(name, runs)| format!("  {name:?}: {runs}"))
        .collect();
    fs::write(&record_path, format!("{{\n{}\n}}\n", lines.join(",\n")))?;

    let with_figures = |row: Row| Some((Figures::from_json(record.get(&row.name)?)?, row));
    let all: Vec<(Figures, Row)> = rows::all().into_iter().filter_map(with_figures).collect();
    let page = fs::read_to_string(&page_path).unwrap_or_else(|_| "# Performance\n".into());
    fs::write(&page_path, with_table(&page, &table(&all)))?;
    fs::write(&chart_path, super::chart::draw(&all))?;
    Ok(())
}

fn table(results: &[(Figures, Row)]) -> String {
    let mut table = String::from(
        "![How many times better than upstream each row is](performance.svg)\n\n\
         | Work | Ours | Upstream | slirp4netns | Native or control | Ours is | Target | |\n\
         |---|---|---|---|---|---|---|---|\n",
    );
    for (figures, row) in results {
        let baseline = if row.control.is_some() {
            Contender::Control
        } else {
            Contender::Native
        };
        let cells = [
            Contender::Ours,
            Contender::Upstream,
            Contender::Slirp4netns,
            baseline,
        ]
        .map(|contender| figures.cell(contender).unwrap_or_default());
        table += &format!(
            "| {} ({}) | {} | {} | {} | {} |\n",
            row.title,
            row.unit(),
            cells.join(" | "),
            figures.ratios(),
            row.targets(),
            figures.verdict(row),
        );
    }
    table
}

/// `page` with `table` in place of the old one, or else at its end.
fn with_table(page: &str, table: &str) -> String {
    let (before, rest) = page.split_once(START).unwrap_or((page, ""));
    let after = rest.split_once(END).map_or("\n", |(_, after)| after);
    format!("{}\n\n{START}\n\n{table}\n{END}{after}", before.trim_end())
}

#[cfg(test)]
mod tests {
    use super::with_table;

    #[test]
    fn only_the_table_is_replaced() {
        let page = |table| with_table("# Title\n", table) + "\nProse.\n";
        assert_eq!(
            with_table(&page("| old |\n"), "| new |\n"),
            page("| new |\n")
        );
    }
}
