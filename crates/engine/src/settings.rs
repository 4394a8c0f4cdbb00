//! What the caller can change while an engine runs.

use passt_inany::{Addr, Family};
use passt_rules::{Direction, Forward, HostView, PortSet};
use passt_tap::Mac;

use crate::resolvers::Preference;
use crate::{Config, Engine, ForwardError};

impl Engine {
    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.state.config
    }

    /// Replaces all forwarding rules, or on error none.
    ///
    /// Listeners that do not change stay open, and TCP connections carry on.
    /// Outbound rules need [`GuestSockets`](crate::GuestSockets).
    pub fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), ForwardError> {
        self.state.set_forwards(inbound, outbound)
    }

    /// The rules in force.
    pub fn forwards(&self, direction: Direction) -> &[Forward] {
        self.state.forwarding.rules(direction)
    }

    /// Tells `auto` rules which ports are served on `direction`'s destination side.
    ///
    /// `udp` has unconnected sockets. The engine's own sockets may be among them.
    pub fn set_listening(&mut self, direction: Direction, tcp: &PortSet, udp: &PortSet) {
        self.state.set_listening(direction, tcp, udp);
    }

    /// Tells the engine what the host looks like now. New flows go by it.
    pub fn set_host(&mut self, host: HostView) {
        if host.resolvers != self.state.host.resolvers {
            self.state.preference = Preference::default();
        }
        self.state.host = host;
    }

    /// Shows the guest a host neighbour's own MAC address or, with `None`, ours again.
    pub fn set_neighbour(&mut self, addr: Addr, mac: Option<Mac>) {
        let state = &mut self.state;
        let aliases = &state.config.translation.aliases[addr.family()];
        let is_alias =
            [aliases.host_loopback, aliases.host_address, aliases.guest].contains(&Some(addr));
        let is_carried = state.has_link && state.guest.observed[addr.family()].is_some();
        if is_carried
            && !is_alias
            && state.guest.set_neighbour(addr, mac)
            && state.guest.mac.is_unicast()
        {
            state
                .responder
                .announce(addr, state.guest.mac_of(addr), &mut |frame| {
                    state.outbox.push(frame)
                });
        }
    }

    /// Changes the resolvers and the search list that the guest is told from now on.
    pub fn set_dns(&mut self, advertised: Vec<Addr>, search: Vec<String>) {
        let guest = &mut self.state.config.guest;
        (guest.dns, guest.search) = (advertised.clone(), search.clone());
        self.state.responder.set_dns(advertised, search);
    }

    /// Changes the address whose DNS ports lead to the host's resolvers.
    pub fn set_dns_forward(&mut self, family: Family, addr: Option<Addr>) {
        self.state.config.translation.aliases[family].dns_forward = addr;
    }
}
