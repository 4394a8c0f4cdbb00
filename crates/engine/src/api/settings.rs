//! What the caller can change while an engine runs.

use std::io;
use std::os::fd::OwnedFd;

use passt_inany::{Addr, Family, Port};
use passt_rules::{Direction, Forward, HostView, Policy, PortSet, Translation};
use passt_wire::Mac;

use super::{Answer, Config, Engine, FlowId, Request, RequestId, Verdict};
use crate::forward::ForwardError;

impl Engine {
    /// A copy of the settings in force.
    pub fn config(&self) -> Config {
        let gate = self.worker.gatekeeper();
        Config {
            policy: gate.policy().clone(),
            proxy: gate.proxy().cloned(),
            audit: gate.audits(),
            ..gate.topology().settings().clone()
        }
    }

    /// The addresses that have a special meaning now.
    pub fn translation(&self) -> &Translation {
        self.worker.gatekeeper().topology().translation()
    }

    /// The rules in force.
    pub fn policy(&self) -> &Policy {
        self.worker.gatekeeper().policy()
    }

    /// Replaces the rules, and ends the flows that the new ones deny. An engine that was
    /// [isolated](Policy::isolate) stays so.
    pub fn set_policy(&mut self, policy: Policy) {
        self.worker.set_policy(policy);
    }

    /// How many flows and lookups each rule of the policy has decided, since it was set.
    pub fn policy_counts(&self) -> &[u64] {
        self.worker.gatekeeper().rule_counts()
    }

    /// Gives the verdict that the hook has put off. Returns whether the flow still waited for it.
    pub fn decide(&mut self, request: RequestId, verdict: Verdict) -> bool {
        self.worker.decide(request, verdict)
    }

    /// Changes [`Config::audit`]. Turning it off ends the flows that the rules deny.
    pub fn set_audit(&mut self, audits: bool) {
        self.worker.set_audit(audits);
    }

    /// Says whether somebody answers [`Event::Asked`](crate::Event::Asked). While nobody does, as at the
    /// start, a flow that an `ask` rule matches is denied at once, and so are those that wait.
    pub fn set_asking(&mut self, has_user: bool) {
        self.worker.set_asking(has_user);
    }

    /// Answers an [`Event::Asked`](crate::Event::Asked). Returns whether the flow still waited for that.
    pub fn answer(&mut self, request: RequestId, answer: Answer) -> bool {
        self.worker.answer(request, answer)
    }

    /// The flows that wait for an [`answer`](Self::answer), oldest first. There are at most 256.
    pub fn questions(&self) -> impl Iterator<Item = &Request> {
        self.worker.gatekeeper().questions_for_user()
    }

    /// Changes an entry of [`Config::proxy_hosts`].
    pub fn set_proxy_host(&mut self, name: String, addresses: Vec<Addr>) {
        self.worker
            .gatekeeper_mut()
            .topology_mut()
            .set_proxy_host(name, addresses);
    }

    /// Joins `socket` to the guest's TCP `port`, as if a client on the host's loopback had reached a
    /// forwarded port. It is any connected stream socket, such as one end of a Unix socket pair.
    ///
    /// This returns at once. If the guest or the hook refuses the connection, `socket` is closed.
    pub fn connect_to_guest(&mut self, socket: OwnedFd, port: Port) -> io::Result<()> {
        self.worker.connect_to_guest(socket, port)
    }

    /// Ends a flow, and returns whether it was still there. A connection is reset on both
    /// sides. A client's next datagram opens a new flow, unless that is denied.
    pub fn close_flow(&mut self, id: FlowId) -> bool {
        self.worker.close_flow(id)
    }

    /// Replaces all forwarding rules, or on error none.
    ///
    /// They are checked as by a [`ForwardTable`](passt_rules::ForwardTable). Listeners that
    /// do not change stay open, and TCP connections carry on. Outbound rules need
    /// [`GuestSockets`](crate::GuestSockets).
    pub fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), ForwardError> {
        self.worker.set_forwards(inbound, outbound)
    }

    /// The rules in force, with the ports that were picked for those that asked for a free one.
    pub fn forwards(&self, direction: Direction) -> &[Forward] {
        self.worker.forwards(direction)
    }

    /// Tells `auto` rules which ports are served on `direction`'s destination side.
    ///
    /// `udp` has unconnected sockets. The engine's own sockets may be among them.
    pub fn set_listening(&mut self, direction: Direction, tcp: &PortSet, udp: &PortSet) {
        self.worker.set_listening(direction, tcp, udp);
    }

    /// Tells the engine what the host looks like now. New flows go by it.
    pub fn set_host(&mut self, host: HostView) {
        self.worker.set_host(host);
    }

    /// Shows the guest a host neighbour's own MAC address or, with `None`, ours again.
    pub fn set_neighbour(&mut self, addr: Addr, mac: Option<Mac>) {
        self.worker.set_neighbour(addr, mac);
    }

    /// Changes the resolvers and the search list that the guest is told from now on.
    ///
    /// The host's resolvers answer for those that it was told of before.
    pub fn set_dns(&mut self, advertised: Vec<Addr>, search: Vec<String>) {
        self.worker.set_dns(advertised, search);
    }

    /// Changes the address whose DNS ports lead to the host's resolvers.
    pub fn set_dns_forward(&mut self, family: Family, addr: Option<Addr>) {
        self.worker
            .gatekeeper_mut()
            .topology_mut()
            .set_dns_forward(family, addr);
    }
}
