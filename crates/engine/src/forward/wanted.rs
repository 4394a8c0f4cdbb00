//! Which listeners a set of rules calls for.

use std::sync::Arc;

use passt_rules::{Forward, Protocol};

use super::{ListenerKey, Listeners, Services};
use crate::io::Side;
use crate::policy::Gatekeeper;

/// `services` are those that the `auto` rules of `side` lead to.
pub(super) fn listeners(
    side: Side,
    rules: &[Forward],
    services: &Services,
    gate: &Gatekeeper,
) -> Listeners {
    let mut listeners = Listeners::new();
    for rule in rules.iter().cloned().map(Arc::new) {
        let protocol = rule.protocol;
        let is_judged = side == Side::Guest && protocol == Protocol::Tcp;
        let add_port = |port| {
            let mut add = |addr| {
                _ = listeners.insert(
                    ListenerKey {
                        side,
                        protocol,
                        port,
                        addr,
                    },
                    rule.clone(),
                )
            };
            match is_judged.then(|| gate.listen(rule.map(port))).flatten() {
                Some(addresses) => addresses.into_iter().map(Some).for_each(add),
                None => add(rule.listen),
            }
        };
        match rule.auto {
            true => services
                .of(protocol)
                .filter(|port| rule.contains(*port))
                .for_each(add_port),
            false => rule.ports().for_each(add_port),
        }
    }
    listeners
}
