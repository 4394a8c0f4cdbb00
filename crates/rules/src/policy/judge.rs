//! The verdicts on flows and lookups.

use passt_inany::{Endpoint, Port, Prefix};

use super::{Action, Denial, Policy, Verdict};
use crate::list::RuleRef;
use crate::scope::{Scope, Service};
use crate::target::Target;
use crate::{HostView, Name, Protocol, Subject};

/// QUIC's port. We cannot read the name in its opening, so clients are to fall back to TCP.
pub(super) const QUIC: Port = Port(443);

impl Policy {
    /// Whether a flow may go to `real`, its destination after translation, whatever its name.
    pub fn allows(&self, protocol: Protocol, real: Endpoint, host: &HostView) -> bool {
        self.judge(&Subject::new(protocol, real), host).is_allowed
    }

    /// Judges a flow.
    ///
    /// The spelling of an address makes no difference: an IPv4-mapped or NAT64
    /// (`64:ff9b::/96`) address matches as IPv4, and an unspecified one as loopback.
    ///
    /// A name never opens the host. It opens the LAN only if its rule ends in ` in lan`, and
    /// UDP port 443 only if its rule says `udp:`.
    ///
    /// Unless the host [is known](HostView::is_known), any address but loopback may be the
    /// host's or a neighbour's. A rule that depends on that then denies, but does not allow.
    pub fn judge(&self, subject: &Subject, host: &HostView) -> Verdict {
        let mut stray = None;
        let rule = self.first(subject, |place, rule| {
            if !rule.scope.covers(subject.protocol, subject.port) {
                return false;
            }
            match (rule.action, rule.target.contains(subject, host)) {
                // No answer opens what isolation has closed.
                (Action::Ask, Some(true)) if rule.target.is_unbounded() && self.is_isolating() => {
                    Target::Internet.contains(subject, host) == Some(true)
                }
                (Action::Deny | Action::Ask, contains) => contains != Some(false),
                (Action::Allow, Some(true)) if rule.target.is_name() => {
                    let denial = out_of_reach(rule.scope, subject, host);
                    if let Some(denial) = denial
                        && stray.is_none_or(|(first, _)| place < first)
                    {
                        stray = Some((place, denial));
                    }
                    denial.is_none()
                }
                (Action::Allow, Some(true))
                    if rule.target.is_unbounded() && self.is_isolating() =>
                {
                    Target::Internet.contains(subject, host) == Some(true)
                }
                (Action::Allow, contains) => contains == Some(true),
            }
        });
        let mut verdict = self.verdict(rule);
        if let Some((place, denial)) = stray
            && denial != Denial::NotListed
            && !verdict.is_allowed
            && verdict.denial != Some(Denial::Ask)
            && rule.is_none_or(|rule| place < rule)
        {
            verdict.denial = Some(denial);
        }
        verdict
    }

    /// The verdict on `subject` once the user has allowed it, after an `ask` rule gave `asked`.
    ///
    /// The user was shown its name, so that opens no more than it would in an `allow`.
    pub fn judge_approved(&self, asked: Verdict, subject: &Subject, host: &HostView) -> Verdict {
        let rule = asked.rule.map(|place| self.at(place));
        let by_name = rule.filter(|rule| subject.name.is_some() && rule.decides_lookups());
        let denial = by_name.and_then(|rule| out_of_reach(rule.scope, subject, host));
        Verdict {
            is_allowed: denial.is_none(),
            denial,
            ..asked
        }
    }

    /// Whether an `ask` rule for addresses holds `subject` at one that its name could not open.
    /// The user must then be asked about the address: the name would hide where it leads.
    pub fn asks_about_address(&self, subject: &Subject, host: &HostView) -> bool {
        let place = self
            .asks()
            .then(|| self.judge(subject, host).rule)
            .flatten();
        place.map(|place| self.at(place)).is_some_and(|rule| {
            rule.action == Action::Ask
                && !rule.decides_lookups()
                && matches!(
                    out_of_reach(rule.scope, subject, host),
                    Some(Denial::NameLedToHost | Denial::NameLedIntoLan)
                )
        })
    }

    /// `real`, the verdict on where a flow leads, unless an earlier `deny` is for exactly the
    /// address that the guest `asked` for, such as its gateway's.
    pub fn judge_alias(&self, protocol: Protocol, asked: Endpoint, real: Verdict) -> Verdict {
        let single = Target::Range(Prefix::single(asked.addr));
        let rule = self.first(&Subject::new(protocol, asked), |place, rule| {
            rule.action == Action::Deny
                && rule.target == single
                && rule.scope.covers(protocol, asked.port)
                && real.rule.is_none_or(|real| place < real)
        });
        rule.map_or(real, |rule| self.verdict(Some(rule)))
    }

    /// Whether some name could be denied on a flow that got `nameless` without one.
    pub fn may_deny_by_name(&self, nameless: Verdict) -> bool {
        let comes_first = |denial| nameless.rule.is_none_or(|rule| denial < rule);
        !nameless.is_allowed || self.facts.first_name_denial.is_some_and(comes_first)
    }

    /// Judges a flow to the DNS forwarding address.
    ///
    /// Only rules for that single address count. Each query is [judged](Policy::judge_query) too.
    pub fn judge_forwarder(&self, protocol: Protocol, forward_address: Endpoint) -> Verdict {
        let single = Target::Range(Prefix::single(forward_address.addr));
        let rule = self.first(&Subject::new(protocol, forward_address), |_, rule| {
            rule.target == single && rule.scope.covers(protocol, forward_address.port)
        });
        rule.map_or(Verdict::ALLOWED, |rule| self.verdict(Some(rule)))
    }

    /// Judges a DNS query for `name`.
    ///
    /// The first rule for that name, `any` or `internet` decides, with or without `dns:`. A
    /// denial of only one protocol or some ports is passed over, as the others need the
    /// answer. With no such rule, an allow-list denies it.
    pub fn judge_query(&self, name: &Name) -> Verdict {
        self.verdict(self.own.find_for_lookup(name.as_str(), |_| true))
    }

    /// Whether [`Policy::judge_query`] may deny some name, so that every query must be read.
    pub fn limits_lookups(&self) -> bool {
        let denies = |action| action != Action::Allow;
        (self.facts.first_lookup_rule).map_or_else(|| self.is_allow_list(), denies)
    }

    /// Whether a name that no rule mentions may be looked up, so that queries can carry data out.
    pub fn allows_any_query(&self) -> bool {
        let rule = self.own.find_for_lookup("", |target| !target.is_name());
        self.verdict(rule).is_allowed
    }

    /// Whether a rule for `name` leads somewhere that does not depend on the name's address.
    pub fn leads_elsewhere(&self, name: &Name) -> bool {
        self.own.leads_elsewhere(name.as_str())
    }

    /// Whether a rule is for `name` itself or a wildcard that covers it, on any port.
    pub fn mentions(&self, name: &Name) -> bool {
        self.own.mentions(name.as_str())
    }

    fn first(
        &self,
        subject: &Subject,
        mut applies: impl FnMut(usize, &RuleRef<'_>) -> bool,
    ) -> Option<usize> {
        let name = subject.name.map(Name::as_str);
        let lists = [(&self.own, 0), (&self.isolation, self.own.len())];
        lists.into_iter().find_map(|(list, start)| {
            let applies = |place, rule: &RuleRef<'_>| applies(start + place, rule);
            Some(start + list.find(subject.addresses(), name, subject.port, applies)?)
        })
    }

    fn verdict(&self, rule: Option<usize>) -> Verdict {
        let denial = match rule {
            Some(place) => match self.at(place).action {
                Action::Allow => None,
                Action::Deny => Some(Denial::Rule),
                Action::Ask => Some(Denial::Ask),
            },
            None => self.is_allow_list().then_some(Denial::NotListed),
        };
        Verdict {
            is_allowed: denial.is_none(),
            rule,
            denial,
        }
    }
}

/// Why an allowed name does not open `subject`. Whoever runs its zone chooses its addresses.
fn out_of_reach(scope: Scope, subject: &Subject, host: &HostView) -> Option<Denial> {
    let (is_host, is_lan) = (subject.is_host(host), subject.is_lan(host));
    let is_quic = subject.protocol == Protocol::Udp && subject.port == QUIC;
    let is_unicast =
        (subject.addresses()).all(|addr| addr.is_unicast() && !host.is_broadcast(addr));
    if is_host == Some(true) {
        Some(Denial::NameLedToHost)
    } else if is_lan == Some(true) && !scope.in_lan {
        Some(Denial::NameLedIntoLan)
    } else if is_host.is_none() || !is_unicast || (is_quic && scope.service == Service::All) {
        Some(Denial::NotListed)
    } else {
        None
    }
}
