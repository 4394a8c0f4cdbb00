//! Giving a container's network namespace what the plan says.

use nix::sys::socket::SockProtocol;
use passt_autoconf::Network;
use passt_inany::{Addr, Family, Prefix};
use passt_linux::Context;
use passt_tap::Mac;
use tracing::warn;

use crate::address::Address;
use crate::error::Error;
use crate::interface::{Interface, LOOPBACK, Setting};
use crate::netlink::Netlink;
use crate::plan::IPV6_PREFIX_LEN;
use crate::route::Route;
use crate::{Overrides, Plan};

/// Below this MTU, the kernel takes IPv6 off an interface.
const IPV6_MIN_MTU: u16 = Family::V6.min_mtu();

/// A container's network namespace. Changing it takes `CAP_NET_ADMIN` there.
#[derive(Debug)]
pub struct Namespace {
    netlink: Netlink,
}

/// The container's end of the link.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tap {
    /// The guest's Ethernet address.
    pub mac: Mac,
    /// The kernel's number for it.
    pub index: u32,
}

/// How [`Namespace::configure`] goes about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setup {
    /// The tap's MTU, unless it is to keep the kernel's default.
    pub mtu: Option<u16>,
    /// Copy all of the template's addresses, unless the user gave one.
    pub copy_addresses: bool,
    /// Copy all of the template's routes, unless the user gave a gateway.
    pub copy_routes: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            mtu: None,
            copy_addresses: true,
            copy_routes: true,
        }
    }
}

impl Namespace {
    /// The calling thread's network namespace.
    pub fn open() -> Result<Self, Error> {
        let netlink = Netlink::open(SockProtocol::NetlinkRoute);
        let netlink = netlink.context("cannot open a netlink socket in the namespace")?;
        Ok(Self { netlink })
    }

    /// Brings `lo` up.
    pub fn raise_loopback(&mut self) -> Result<(), Error> {
        let raised = Setting::Up.apply(&mut self.netlink, LOOPBACK);
        raised
            .context("cannot bring up the namespace's loopback interface")
            .map_err(Into::into)
    }

    /// Finds the tap called `name`, and gives it the address `mac` if there is one.
    pub fn prepare_tap(&mut self, name: &str, mac: Option<Mac>) -> Result<Tap, Error> {
        let found = Interface::by_name(&mut self.netlink, name)
            .context(format_args!("cannot look up '{name}' in the namespace"))?
            .ok_or_else(|| Error::NoSuchInterface(name.into()))?;
        if let Some(mac) = mac {
            let set = Setting::Mac(mac).apply(&mut self.netlink, found.index);
            set.context(format_args!("cannot give '{name}' the MAC address {mac}"))?;
        }
        let mac = mac.or(found.mac).unwrap_or(Mac::BROADCAST);
        Ok(Tap {
            mac,
            index: found.index,
        })
    }

    /// Brings the tap up, with addresses that can be used at once and a default route.
    ///
    /// What the user asked for must succeed. What merely follows the host's
    /// example is skipped, with a warning, if the kernel refuses it.
    pub fn configure(&mut self, tap: &Tap, plan: &Plan, setup: Setup) -> Result<(), Error> {
        if let Some(mtu) = setup.mtu {
            let set = Setting::Mtu(mtu).apply(&mut self.netlink, tap.index);
            set.context(format_args!("cannot set the namespace's MTU to {mtu}"))?;
        }
        let has_ipv6 = plan.networks.v6.is_some() && self.start_ipv6(tap, setup);
        let raised = Setting::Up.apply(&mut self.netlink, tap.index);
        raised.context("cannot bring up the namespace's interface")?;

        for family in Family::ALL {
            let (Some(network), Some(overrides)) = (plan.networks[family], &plan.overrides[family])
            else {
                continue;
            };
            if family == Family::V4 || has_ipv6 || overrides.address.is_some() {
                let job = Job {
                    tap,
                    plan,
                    setup,
                    network,
                    overrides,
                };
                job.add_addresses(&mut self.netlink)?;
                job.add_routes(&mut self.netlink)?;
            }
        }
        Ok(())
    }

    /// Adds the link-local address before the kernel does, which would leave it
    /// tentative for a second or two. Says whether the tap takes IPv6 at all.
    fn start_ipv6(&mut self, tap: &Tap, setup: Setup) -> bool {
        if let Some(mtu @ ..IPV6_MIN_MTU) = setup.mtu {
            warn!("the namespace gets no IPv6: that takes an MTU of {IPV6_MIN_MTU}, not {mtu}");
            return false;
        }
        let Mac([a, b, c, d, e, f]) = tap.mac;
        let eui64 = Addr::from([
            0xfe,
            0x80,
            0,
            0,
            0,
            0,
            0,
            0,
            a ^ 2,
            b,
            c,
            0xff,
            0xfe,
            d,
            e,
            f,
        ]);
        Prefix::new(eui64, IPV6_PREFIX_LEN).is_some_and(|link_local| {
            let added = Address::new(tap.index, link_local).add_to(&mut self.netlink, tap.index);
            added
                .inspect_err(|error| warn!("the namespace gets no IPv6: {error}"))
                .is_ok()
        })
    }
}

/// The configuration of one IP version.
struct Job<'a> {
    tap: &'a Tap,
    plan: &'a Plan,
    setup: Setup,
    network: Network,
    overrides: &'a Overrides,
}

impl Job<'_> {
    fn family(&self) -> Family {
        self.network.address.addr().family()
    }

    fn add_addresses(&self, netlink: &mut Netlink) -> Result<(), Error> {
        let is_chosen = self.overrides.address.is_some();
        let mut addresses = Vec::new();
        if self.setup.copy_addresses && !is_chosen {
            addresses.extend(self.plan.survey.usable_addresses(self.family()).cloned());
        }
        if addresses.is_empty() {
            addresses.push(Address::new(self.tap.index, self.network.address));
        }
        // The kernel lists IPv6 addresses newest first; keep the host's order.
        if self.family() == Family::V6 {
            addresses.reverse();
        }
        addresses
            .iter()
            .try_for_each(|address| {
                let added = address.add_to(netlink, self.tap.index);
                let action = format!("give the namespace the address {}", address.local);
                insist_if(is_chosen, added.context(format_args!("cannot {action}")))
            })
            .map_err(Into::into)
    }

    fn add_routes(&self, netlink: &mut Netlink) -> Result<(), Error> {
        let is_chosen = self.overrides.gateway.is_some();
        let mut add = |route: &Route| {
            let added = route.add_to(netlink, self.tap.index);
            added.context(format_args!("cannot give the namespace the route {route}"))
        };
        let mut has_default = false;
        if self.setup.copy_routes && !is_chosen {
            // Those without a gateway come first, as the others depend on them.
            let routes = || self.plan.routes.iter(self.family());
            let direct = routes().filter(|route| route.gateway().is_none());
            for route in direct.chain(routes().filter(|route| route.gateway().is_some())) {
                let added = add(&route);
                has_default |= added.is_ok() && route.is_default();
                insist_if(false, added)?;
            }
        }
        // Even if the host has no default route: it may get one, or route by policy.
        match Route::default(self.family(), self.network.gateway) {
            Some(route) if !has_default => insist_if(is_chosen, add(&route)).map_err(Into::into),
            _ => Ok(()),
        }
    }
}

/// Turns a failure into a warning, unless the user asked for the thing itself.
fn insist_if(
    is_chosen: bool,
    result: Result<(), passt_linux::Failure>,
) -> Result<(), passt_linux::Failure> {
    match result {
        Err(error) if !is_chosen => {
            warn!("skipped: {error}");
            Ok(())
        }
        result => result,
    }
}
