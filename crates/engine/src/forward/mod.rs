//! Forwarded ports: the listeners that the rules call for, `auto`, and accepting clients.
//!
//! TCP listeners are kept here. A UDP listener is made here and handed to [`Datagrams`], whose
//! flows send through it.

mod accept;
mod auto;
mod error;
mod free_port;
mod listener;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use passt_rules::{Capabilities, Direction, Forward, ForwardTable, Protocol};

pub(crate) use self::accept::{Accepted, TcpListeners};
use self::auto::Services;
pub use self::error::ForwardError;
pub(crate) use self::listener::Binder;
use self::listener::{Handle, ListenerKey};
use crate::io::{PerSide, RESERVED_BY_LISTENERS, Side};
use crate::policy::{Context, is_discovery_port};
use crate::udp::Datagrams;

/// Listeners, with their rules.
type Listeners = BTreeMap<ListenerKey, Arc<Forward>>;

#[derive(Default)]
pub(crate) struct Forwards {
    /// By the side that they listen on.
    rules: PerSide<Vec<Forward>>,
    open: BTreeMap<ListenerKey, (Arc<Forward>, Handle)>,
    tcp: TcpListeners,
    /// What the other side serves, by the side that would listen for it.
    services: PerSide<Services>,
    /// Where an automatic rule has failed to listen.
    busy: BTreeSet<ListenerKey>,
    /// Automatic rules have run out of descriptors, and that has been logged.
    has_warned: bool,
    binder: Option<Binder>,
}

/// `rules` as a table holds them, which checks each by itself and against the others.
fn checked(
    direction: Direction,
    rules: &[Forward],
    capabilities: Capabilities,
) -> Result<Vec<Forward>, ForwardError> {
    let mut table = ForwardTable::new(direction, capabilities);
    rules.iter().try_for_each(|rule| table.add(rule.clone()))?;
    Ok(table.rules().to_vec())
}

impl Forwards {
    pub(crate) fn new(binder: Option<Binder>) -> Self {
        Self {
            binder,
            ..Self::default()
        }
    }

    pub(crate) fn rules(&self, direction: Direction) -> &[Forward] {
        &self.rules[Side::opening(direction)]
    }

    #[inline]
    pub(crate) fn tcp(&mut self) -> &mut TcpListeners {
        &mut self.tcp
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.tcp.next_deadline()
    }

    /// Replaces all rules, or on error none.
    pub(crate) fn set_rules(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) -> Result<(), ForwardError> {
        let capabilities = cx.gate.topology().capabilities();
        let rules = PerSide {
            host: free_port::pick_ports(&checked(Direction::Inbound, inbound, capabilities)?, cx)?,
            guest: checked(Direction::Outbound, outbound, capabilities)?,
        };
        let wanted = Side::BOTH
            .into_iter()
            .flat_map(|side| wanted::listeners(side, &rules[side], &self.services[side], cx.gate));
        let wanted: Listeners = wanted.collect();
        let named = wanted.values().filter(|rule| !rule.auto).count() as u64;
        let (needed, limit) = (
            named + RESERVED_BY_LISTENERS,
            cx.env.network().descriptor_limit(),
        );
        if named > 0 && limit < needed {
            return Err(ForwardError::Descriptors { needed, limit });
        }
        self.busy.clear();
        self.apply(&wanted, |_, _| true, udp, cx)?;
        self.rules = rules;
        Ok(())
    }

    /// Listens in the guest's namespace, and beside the host, only where the policy now allows it.
    pub(crate) fn follow_policy(&mut self, udp: &mut Datagrams, cx: &mut Context<'_>) {
        // These come back at the next scan, if their port is free.
        let shared = self.listeners_where(|key, rule| {
            (key.side, key.protocol) == (Side::Host, Protocol::Udp)
                && rule.auto
                && is_discovery_port(key.port)
                && !cx.gate.may_share(key.port)
        });
        self.close(shared.keys(), udp, cx);
        let wanted = wanted::listeners(
            Side::Guest,
            &self.rules.guest,
            &self.services.guest,
            cx.gate,
        );
        if let Err(error) = self.apply(&wanted, |key, _| key.side == Side::Guest, udp, cx) {
            tracing::warn!("the guest's loopback ports stay as they were: {error}");
        }
    }

    fn listeners_where(&self, is_wanted: impl Fn(&ListenerKey, &Forward) -> bool) -> Listeners {
        let wanted = self
            .open
            .iter()
            .filter(|(key, (rule, _))| is_wanted(key, rule));
        wanted
            .map(|(key, (rule, _))| (*key, rule.clone()))
            .collect()
    }

    /// Makes the listeners that are `in_scope` those `wanted`, or on error leaves them as they were.
    fn apply(
        &mut self,
        wanted: &Listeners,
        in_scope: impl Fn(&ListenerKey, &Forward) -> bool,
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) -> Result<(), ForwardError> {
        let is_kept = |key: &ListenerKey, rule: &Forward| {
            wanted
                .get(key)
                .is_some_and(|new| new.interface == rule.interface)
        };
        let obsolete = self.listeners_where(|key, rule| in_scope(key, rule) && !is_kept(key, rule));
        let missing: Vec<_> = wanted
            .iter()
            .filter(|(key, _)| !self.open.contains_key(key) || obsolete.contains_key(key))
            .collect();

        // Old listeners stay until the new ones are there, unless they are in the way.
        let ports: BTreeSet<_> = missing
            .iter()
            .map(|(key, _)| key.without_address())
            .collect();
        let (in_the_way, others): (Listeners, Listeners) = obsolete
            .into_iter()
            .partition(|(key, _)| ports.contains(&key.without_address()));
        self.close(in_the_way.keys(), udp, cx);
        // Where ending our own flows has not freed a port before, another process holds it.
        let needed = &ports - &self.busy;
        if !needed.is_empty() {
            udp.free_ports(
                |side, port| needed.contains(&ListenerKey::any_address(side, Protocol::Udp, port)),
                cx,
            );
        }

        if let Err(error) = self.open_listeners(wanted, &missing, udp, cx) {
            self.close(missing.iter().map(|(key, _)| *key), udp, cx);
            for (key, rule) in &in_the_way {
                if let Err(error) = self.open(key, rule, udp, cx) {
                    tracing::warn!("lost port {} of `{rule}`: {error}", key.port);
                }
            }
            return Err(error);
        }
        self.close(others.keys(), udp, cx);
        wanted
            .iter()
            .for_each(|(key, rule)| self.set_rule(key, rule, udp));
        Ok(())
    }

    fn open_listeners(
        &mut self,
        wanted: &Listeners,
        missing: &[(&ListenerKey, &Arc<Forward>)],
        udp: &mut Datagrams,
        cx: &mut Context<'_>,
    ) -> Result<(), ForwardError> {
        let (automatic, named): (Vec<_>, Vec<_>) =
            missing.iter().copied().partition(|(_, rule)| rule.auto);
        // For each best-effort rule: how many ports failed, and the first failure.
        let mut skipped: Vec<(&Arc<Forward>, usize, ForwardError)> = Vec::new();
        for (key, rule) in named {
            let Err(cause) = self.open(key, rule, udp, cx) else {
                continue;
            };
            let is_exhausted = matches!(
                cause.raw_os_error(),
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
            );
            let error = ForwardError::Bind {
                rule: Box::new((**rule).clone()),
                port: key.port,
                cause,
            };
            match skipped
                .iter_mut()
                .find(|(other, ..)| Arc::ptr_eq(other, rule))
            {
                _ if !rule.best_effort || is_exhausted => return Err(error),
                Some((_, count, _)) => *count += 1,
                None => skipped.push((rule, 1, error)),
            }
        }
        for (rule, count, error) in skipped {
            let of_the_rule = wanted.values().filter(|other| Arc::ptr_eq(other, rule));
            if count == of_the_rule.count() {
                return Err(error);
            }
            tracing::warn!("left out {count} of the ports; the first: {error}");
        }
        self.open_automatic(&automatic, udp, cx);
        Ok(())
    }
}
