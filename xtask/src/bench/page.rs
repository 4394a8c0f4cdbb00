//! The table in docs/performance.md, and its chart. Both show one run.

use std::fs;

use anyhow::Result;

use super::figures::{Figures, rounded};
use super::row::Contender::{Control, Native, Ours, Slirp4netns, Upstream};
use super::row::Row;
use crate::run::workspace;

const START: &str = "<!-- Written by `cargo xtask bench --write`, down to the next comment. -->";
const END: &str = "<!-- End of the table. -->";

/// Replaces the table and the chart with `results`.
pub(super) fn write(results: &[(Row, Figures)], conditions: &str) -> Result<()> {
    let [page_path, chart_path] =
        ["md", "svg"].map(|kind| workspace().join("docs/performance").with_extension(kind));

    let lines: String = results
        .iter()
        .map(|(row, figures)| line(row, figures))
        .collect();
    let table = format!(
        "{conditions}\n\n\
         ![How many times better than upstream each row is](performance.svg)\n\n\
         | Work | Unit | Ours | Upstream | slirp4netns | Native | Times better than upstream |\n\
         |---|---|--:|--:|--:|--:|--:|\n{lines}"
    );
    fs::write(
        &page_path,
        with_table(&fs::read_to_string(&page_path)?, &table),
    )?;

    let bars = results
        .iter()
        .filter_map(|(row, figures)| Some((row.title.as_str(), figures.gain_over_upstream(row)?)));
    Ok(fs::write(
        &chart_path,
        super::chart::draw(&bars.collect::<Vec<_>>()),
    )?)
}

fn line(row: &Row, figures: &Figures) -> String {
    let mut cells = [Ours, Upstream, Slirp4netns, Native].map(|contender| match contender {
        Upstream if figures.upstream_stalls(row) => "stalls".into(),
        _ => figures.cell(contender).unwrap_or_default(),
    });
    if let Some(without) = figures.cell(Control) {
        cells[0] += &format!("; by default {without}");
    }
    let gain = figures
        .gain_over_upstream(row)
        .map(rounded)
        .unwrap_or_default();
    format!(
        "| {} | {} | {} | {gain} |\n",
        row.title,
        row.unit(),
        cells.join(" | ")
    )
}

/// `page` with `table` in place of the old one, or else at its end.
fn with_table(page: &str, table: &str) -> String {
    let (before, rest) = page.split_once(START).unwrap_or((page, ""));
    let after = rest.split_once(END).map_or("\n", |(_, after)| after);
    format!("{}\n\n{START}\n\n{table}\n{END}{after}", before.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::rows;

    fn line_of(name: &str, ours: f64, upstream: f64) -> String {
        line(
            &rows::named(name),
            &Figures::of(&[(Ours, ours), (Upstream, upstream)]),
        )
    }

    #[test]
    fn only_the_table_is_replaced() {
        let page = |table| with_table("# Title\n", table) + "\nProse.\n";
        assert_eq!(
            with_table(&page("| old |\n"), "| new |\n"),
            page("| new |\n")
        );
    }

    #[test]
    fn a_stalled_upstream_gets_no_ratio() {
        assert_eq!(
            line_of("up", 14.0, 0.06),
            "| Upload | Gb/s | 14.0 | stalls |  |  |  |\n"
        );
        assert!(line_of("up", 14.0, 7.0).ends_with("| 14.0 | 7.00 |  |  | 2.00 |\n"));
        assert!(line_of("udp-up", 0.4, 0.2).ends_with("| 2.00 |\n"));
    }

    #[test]
    fn the_gain_is_above_one_also_where_less_is_better() {
        assert!(line_of("memory", 4.0, 16.0).ends_with("| MiB | 4.00 | 16.0 |  |  | 4.00 |\n"));
    }
}
