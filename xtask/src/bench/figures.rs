//! The runs of one row, and what they amount to.

use std::collections::BTreeMap;

use super::row::{Contender, Row};

/// An upload below this many Gb/s spends its time waiting for retransmission timeouts.
const STALLED: f64 = 0.25;

#[derive(Default)]
pub(super) struct Figures(BTreeMap<Contender, Vec<f64>>);

impl Figures {
    pub(super) fn add(&mut self, contender: Contender, figure: f64) {
        self.0.entry(contender).or_default().push(figure);
    }

    pub(super) fn median(&self, contender: Contender) -> Option<f64> {
        Some(percentile(self.0.get(&contender)?, 50))
    }

    /// Our median divided by another's.
    fn ratio(&self, versus: Contender) -> Option<f64> {
        Some(self.median(Contender::Ours)? / self.median(versus)?)
    }

    /// Whether any of upstream's runs did.
    pub(super) fn upstream_stalls(&self, row: &Row) -> bool {
        let mut runs = self.0.get(&Contender::Upstream).into_iter().flatten();
        row.is_tcp_upload() && runs.any(|&rate| rate < STALLED)
    }

    /// How many times better than upstream we are, unless that stalls.
    pub(super) fn gain_over_upstream(&self, row: &Row) -> Option<f64> {
        let ratio = self
            .ratio(Contender::Upstream)
            .filter(|_| !self.upstream_stalls(row))?;
        Some(if row.less_is_better() {
            ratio.recip()
        } else {
            ratio
        })
    }

    /// Whether we reach all goals, unless there are none or a figure is missing.
    pub(super) fn meets(&self, row: &Row) -> Option<bool> {
        let each = row.goals.iter().map(|goal| {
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

    fn verdict(&self, row: &Row) -> &'static str {
        match self.meets(row) {
            Some(true) => "met",
            Some(false) => "SHORT",
            None => "",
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
    fn ratios(&self) -> String {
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

    #[cfg(test)]
    pub(super) fn of(runs: &[(Contender, f64)]) -> Self {
        Self(
            runs.iter()
                .map(|&(contender, figure)| (contender, vec![figure]))
                .collect(),
        )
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
    use crate::bench::row::Contender::{Ours, Released, Upstream};

    fn verdict(name: &str, runs: &[(Contender, f64)]) -> &'static str {
        Figures::of(runs).verdict(&crate::bench::rows::named(name))
    }

    #[test]
    fn every_goal_of_a_row_counts() {
        let upload = |ours, released| {
            verdict(
                "up-large",
                &[(Ours, ours), (Upstream, 1.0), (Released, released)],
            )
        };
        assert_eq!(upload(1.6, 1.7), "met");
        assert_eq!(upload(1.6, 2.0), "SHORT");
        assert_eq!(upload(1.1, 1.0), "SHORT");
        assert_eq!(verdict("up-large", &[(Ours, 2.0), (Upstream, 1.0)]), "");
    }

    #[test]
    fn less_memory_is_better() {
        assert_eq!(verdict("memory", &[(Ours, 3.2), (Released, 3.0)]), "met");
        assert_eq!(verdict("memory", &[(Ours, 3.5), (Released, 3.0)]), "SHORT");
    }

    #[test]
    fn the_median_of_an_even_count_lies_between() {
        assert_eq!(percentile(&[4.0, 1.0, 2.0, 9.0], 50), 3.0);
        assert_eq!(percentile(&[4.0, 1.0, 2.0], 100), 4.0);
    }
}
