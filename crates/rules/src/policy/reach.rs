//! How much a policy leaves open, for telling its user.

use passt_inany::{Addr, Endpoint, Family, Port, Prefix};

use super::{Action, Policy};
use crate::scope::Service;
use crate::subject::LOCAL_RANGES;
use crate::target::{Target, includes, overlaps};
use crate::{HostView, Protocol, Subject};

/// Destinations that a user may want to know about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Area {
    /// One of the host's addresses.
    HostAddress(Addr),
    /// The target `host`.
    Host,
    /// The target `lan`.
    Lan,
    /// The target `internet`.
    Internet,
}

/// How much of an [`Area`] a guest can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// No flow is allowed.
    Nothing,
    /// The rules tell some flows from others. Several denials may add up to `Nothing`.
    Part,
    /// No flow is denied.
    All,
}

impl Policy {
    /// How much of `area` the rules leave open.
    pub fn reach(&self, area: Area, host: &HostView) -> Reach {
        let (mut allows, mut denies) = (false, false);
        for rule in (0..self.len()).map(|place| self.at(place)) {
            let is_allow = rule.action == Action::Allow;
            let is_for_internet = is_allow
                && ((rule.target.is_name() && !rule.scope.in_lan)
                    || (rule.target.is_unbounded() && self.is_isolating()));
            if rule.scope.service == Service::Lookups || (is_for_internet && area != Area::Internet)
            {
                continue;
            }
            let share = share(&rule.target, area, host);
            allows |= share != Reach::Nothing && is_allow;
            denies |= share != Reach::Nothing && !is_allow;
            if share == Reach::All && rule.scope.is_total() {
                return summarise(allows, denies);
            }
        }
        let is_closed = self.is_allow_list();
        summarise(allows || !is_closed, denies || is_closed)
    }
}

const fn summarise(allows: bool, denies: bool) -> Reach {
    match (allows, denies) {
        (false, _) => Reach::Nothing,
        (true, true) => Reach::Part,
        (true, false) => Reach::All,
    }
}

/// How much of `area` lies in `target`.
fn share(target: &Target<'_>, area: Area, host: &HostView) -> Reach {
    let part_if = |overlaps| {
        if overlaps {
            Reach::Part
        } else {
            Reach::Nothing
        }
    };
    match (target, area) {
        (Target::Any, _)
        | (Target::Host, Area::Host | Area::HostAddress(_))
        | (Target::Lan, Area::Lan)
        | (Target::Internet, Area::Internet) => Reach::All,
        (Target::Lan | Target::Range(_), Area::HostAddress(addr)) => {
            let subject = Subject::new(Protocol::Tcp, Endpoint::new(addr, Port::ANY));
            match target.contains(&subject, host) {
                Some(true) => Reach::All,
                _ => Reach::Nothing,
            }
        }
        (Target::Lan, Area::Host) => part_if(!host.on_link.is_empty()),
        (Target::Range(range), Area::Host) => {
            let own = host.addresses.iter().map(|own| own.addr());
            let mut own = own.chain(Family::ALL.map(Addr::loopback));
            let is_inside = host.owns(range.network()) || overlaps(*range, &host.local);
            part_if(is_inside || own.any(|addr| range.contains(addr)))
        }
        (Target::Range(range), Area::Lan) => {
            let is_near = overlaps(*range, &LOCAL_RANGES) || overlaps(*range, &host.on_link);
            part_if(is_near && !range.network().is_loopback())
        }
        (Target::Range(range), Area::Internet) => {
            let is_inside = |wide: &Prefix| includes(*wide, *range);
            let is_near = LOCAL_RANGES.iter().chain(&host.on_link).any(is_inside);
            part_if(!is_near && !range.network().is_loopback())
        }
        (_, Area::Lan | Area::Internet) => part_if(target.is_name()),
        _ => Reach::Nothing,
    }
}
