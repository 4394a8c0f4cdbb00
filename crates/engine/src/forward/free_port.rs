//! Picking the port for a rule that asks for a free one.

use std::io;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::Forward;

use super::ForwardError;
use crate::io::{Side, Socket};
use crate::policy::Context;

/// `rules`, each with a port. The ports are free again once this returns.
pub(super) fn pick_ports(
    rules: &[Forward],
    cx: &mut Context<'_>,
) -> Result<Vec<Forward>, ForwardError> {
    let mut rules = rules.to_vec();
    // They are kept until all are picked, so that the kernel gives no port twice.
    let mut probes = Vec::new();
    for index in 0..rules.len() {
        while rules[index].wants_free_port() {
            let rule = &rules[index];
            let (probe, port) = probe(rule, cx).map_err(|cause| ForwardError::Bind {
                rule: Box::new(rule.clone()),
                port: Port::ANY,
                cause,
            })?;
            probes.push(probe);
            if !rules
                .iter()
                .any(|other| other.protocol == rule.protocol && other.contains(port))
            {
                (rules[index].first, rules[index].last) = (port, port);
            }
        }
    }
    Ok(rules)
}

/// A socket with a port that is free on every address.
fn probe(rule: &Forward, cx: &mut Context<'_>) -> io::Result<(Box<dyn Socket>, Port)> {
    let family = if cx.gate.topology().is_on(Family::V6) {
        Family::V6
    } else {
        Family::V4
    };
    let socket = cx.env.socket(Side::Host, family, rule.protocol)?;
    if family == Family::V6 {
        socket.set_option(libc::SOL_IPV6, libc::IPV6_V6ONLY, 0)?;
    }
    socket.bind(Endpoint::new(Addr::unspecified(family), Port::ANY), 0)?;
    let port = socket.local()?.port;
    Ok((socket, port))
}
