//! What stays open under `--isolate`: the resolvers and the host's ports that the user named.

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Error, Forward, Pattern};

/// Whether the user wrote its ports out, rather than `auto` or `all`.
pub(crate) fn is_named(rule: &Forward) -> bool {
    !rule.auto && !rule.best_effort
}

/// The patterns for `resolvers` from `--dns`, and for the rules of `-T` and `-U` in `outbound`.
pub(crate) fn exceptions(resolvers: &[Addr], outbound: &[Forward]) -> Result<Vec<Pattern>, Error> {
    let resolvers = resolvers.iter().flat_map(|addr| {
        let resolver = Endpoint::new(*addr, Port::DNS);
        ["udp", "tcp"].map(|protocol| format!("{protocol}:{resolver}"))
    });
    let ports = outbound
        .iter()
        .filter(|rule| is_named(rule))
        .flat_map(|rule| {
            let first = |family| Endpoint::new(Addr::loopback(family), rule.to);
            Family::ALL.map(|family| {
                format!(
                    "{}:{}-{}",
                    rule.protocol,
                    first(family),
                    rule.map(rule.last)
                )
            })
        });
    resolvers.chain(ports).map(|text| text.parse()).collect()
}
