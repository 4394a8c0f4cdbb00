//! The runs of one row, and what they amount to.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde_json::Value;

use super::row::{Contender, Goal, Row};

#[derive(Default)]
pub(super) struct Figures(BTreeMap<Contender, Vec<f64>>);

impl Figures {
    pub(super) fn add(&mut self, contender: Contender, figure: f64) {
        self.0.entry(contender).or_default().push(figure);
    }

    fn median(&self, contender: Contender) -> Option<f64> {
        Some(percentile(self.0.get(&contender)?, 50))
    }

    /// Our median divided by another's.
    pub(super) fn ratio(&self, versus: Contender) -> Option<f64> {
        Some(self.median(Contender::Ours)? / self.median(versus)?)
    }

    /// Whether we reach all `goals`, unless there are none or a figure is missing.
    pub(super) fn meets(&self, row: &Row, goals: &[Goal]) -> Option<bool> {
        let each = goals.iter().map(|goal| {
            let ours = goal
                .versus
                .map_or(self.median(Contender::Ours), |versus| self.ratio(versus))?;
            Some(if row.less_is_better() {
                ours <= goal.bound
            } else {
                ours >= goal.bound
            })
        });
        let each: Vec<Option<bool>> = each.collect();
        if each.contains(&Some(false)) {
            return Some(false);
        }
        (!each.is_empty() && !each.contains(&None)).then_some(true)
    }

    pub(super) fn verdict(&self, row: &Row) -> &'static str {
        match (self.meets(row, &row.must), self.meets(row, &row.aim)) {
            (Some(true), Some(true)) => "aim met",
            (Some(true), _) => "met",
            (Some(false), _) => "SHORT",
            (None, _) => "",
        }
    }

    /// A median with the lowest and highest run: `12.3 (11.9–12.4)`.
    pub(super) fn cell(&self, contender: Contender) -> Option<String> {
        let runs = self.0.get(&contender)?;
        let [low, median, high] = [0, 50, 100].map(|rank| rounded(percentile(runs, rank)));
        Some(if low == high {
            median
        } else {
            format!("{median} ({low}–{high})")
        })
    }

    /// Such as `1.52 × upstream, 0.610 × native`.
    pub(super) fn ratios(&self) -> String {
        let others = self.0.keys().filter(|&&other| other != Contender::Ours);
        let each =
            others.filter_map(|&other| Some(format!("{} × {other}", rounded(self.ratio(other)?))));
        each.collect::<Vec<_>>().join(", ")
    }

    /// The row as it is shown in a terminal.
    pub(super) fn summary(&self, row: &Row) -> String {
        let mut text = format!("{}: {} ({})\n", row.name, row.title, row.unit());
        for &contender in self.0.keys() {
            text += &format!(
                "    {contender:12} {}\n",
                self.cell(contender).unwrap_or_default()
            );
        }
        for (label, value) in [
            ("ours is", self.ratios()),
            ("target", format!("{} {}", row.targets(), self.verdict(row))),
        ] {
            if !value.trim().is_empty() {
                text += &format!("    {label:12} {value}\n");
            }
        }
        text
    }

    pub(super) fn to_json(&self) -> Value {
        self.0
            .iter()
            .map(|(contender, runs)| (contender.to_string(), runs.clone()))
            .collect()
    }

    pub(super) fn from_json(json: &Value) -> Option<Self> {
        let each = json.as_object()?.iter().map(|(name, runs)| {
            Some((
                Contender::from_str(name, false).ok()?,
                serde_json::from_value(runs.clone()).ok()?,
            ))
        });
        each.collect::<Option<_>>().map(Self)
    }
}

/// The value that `rank` percent of `values` lie below, between its two neighbours if need be.
pub(super) fn percentile(values: &[f64], rank: u8) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = (sorted.len() - 1) as f64 * f64::from(rank) / 100.0;
    let (below, above) = (
        sorted[place.floor() as usize],
        sorted[place.ceil() as usize],
    );
    below + (above - below) * place.fract()
}

/// About three significant digits.
pub(super) fn rounded(figure: f64) -> String {
    let decimals = match figure {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::row::Contender::{Native, Ours, Upstream};

    fn verdict(name: &str, runs: &[(Contender, f64)]) -> &'static str {
        let row = crate::bench::rows::all()
            .into_iter()
            .find(|row| row.name == name)
            .unwrap();
        let mut figures = Figures::default();
        for &(contender, figure) in runs {
            figures.add(contender, figure);
        }
        Figures::from_json(&figures.to_json())
            .unwrap()
            .verdict(&row)
    }

    #[test]
    fn every_goal_of_a_row_counts() {
        assert_eq!(
            verdict("tcp-down", &[(Ours, 16.0), (Upstream, 8.0), (Native, 20.0)]),
            "aim met"
        );
        assert_eq!(
            verdict("tcp-down", &[(Ours, 10.0), (Upstream, 8.0), (Native, 20.0)]),
            "met"
        );
        assert_eq!(
            verdict("tcp-down", &[(Ours, 10.0), (Upstream, 9.0), (Native, 20.0)]),
            "SHORT"
        );
        assert_eq!(verdict("tcp-down", &[(Ours, 10.0), (Upstream, 8.0)]), "");
    }

    #[test]
    fn less_memory_is_better() {
        assert_eq!(
            verdict("memory-idle", &[(Ours, 3.0), (Upstream, 12.0)]),
            "met"
        );
        assert_eq!(
            verdict("memory-idle", &[(Ours, 5.0), (Upstream, 12.0)]),
            "SHORT"
        );
    }

    #[test]
    fn the_median_of_an_even_count_lies_between() {
        assert_eq!(percentile(&[4.0, 1.0, 2.0, 9.0], 50), 3.0);
        assert_eq!(percentile(&[4.0, 1.0, 2.0], 100), 4.0);
    }
}
