//! Names with `*` in them.
//!
//! A `*` stands for any characters within one label. As the whole first label, it stands
//! for one label or more.

/// The labels after the last one that has a `*`.
pub(crate) fn literal_suffix(pattern: &str) -> &str {
    let after_star = pattern.rsplit('*').next().unwrap_or_default();
    after_star.split_once('.').map_or("", |(_, suffix)| suffix)
}

pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let below = pattern.strip_prefix("*.");
    let mut labels = name.rsplit('.');
    let mut wanted = below.unwrap_or(pattern).rsplit('.');
    wanted.all(|wanted| {
        labels
            .next()
            .is_some_and(|label| label_matches(wanted, label))
    }) && labels.next().is_some() == below.is_some()
}

fn label_matches(pattern: &str, label: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == label;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = (label.strip_prefix(head)).and_then(|label| label.strip_suffix(tail));
    let after = |text, part| str::split_once(text, part).map(|(_, after)| after);
    inner.is_some_and(|inner| middle.split('*').try_fold(inner, after).is_some())
}
