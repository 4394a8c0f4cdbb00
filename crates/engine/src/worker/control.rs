//! What the caller asks of the first thread between rounds, passed on to the owners concerned.

use std::io;
use std::os::fd::OwnedFd;

use passt_inany::{Addr, Endpoint, Family, Port};
use passt_rules::{Direction, Forward, HostView, Policy, PortSet};
use passt_wire::{Mac, Sink};

use super::primary::Vmm;
use super::threads::Threads;
use super::{Driver, Primary, QueueWorker, Worker};
use crate::api::{Answer, CloseReason, FlowId, FlowStatus, RequestId, Table, Verdict};
use crate::forward::{ForwardError, Forwards};
use crate::io::{Cause, Counter, Env, Network, Next, RESERVED_BY_FLOWS};
use crate::policy::{Arrival, Context, Gatekeeper, Origin, Settled};
use crate::state::{Migration, Owners, SavedState, TcpRepair};
use crate::tcp::{Drain, Streams, prepare_stream};
use crate::udp::Datagrams;

/// The most turns that a listener gets, at the start of a drain, for the clients that it has queued.
const MAX_ACCEPT_TURNS: usize = 256;

impl Worker<Primary> {
    fn owners(&mut self) -> (&mut Streams, &mut Datagrams, &mut Forwards, Context<'_>) {
        let Primary {
            gate,
            link,
            datagrams,
            forwards,
            ..
        } = &mut self.role;
        (
            &mut self.streams,
            datagrams,
            forwards,
            Context::new(gate, link, &mut self.env),
        )
    }

    /// Makes a worker for each of `drivers`, and returns what their threads are to run.
    pub(crate) fn add_threads(
        &mut self,
        own: &Driver,
        drivers: Vec<Driver>,
        parts: impl Fn(Box<dyn Network>) -> (Streams, Env),
    ) -> io::Result<Vec<QueueWorker>> {
        if drivers.is_empty() {
            return Ok(Vec::new());
        }
        self.streams.track_activity();
        let max_held = self.role.gate.topology().settings().max_held;
        let threads = self.role.threads.insert(Threads::new(own, max_held)?);
        drivers
            .into_iter()
            .map(|driver| threads.add(driver, &parts))
            .collect()
    }

    /// Brings every connection to the first thread.
    pub(crate) fn recall_all(&mut self) {
        self.role.recall_all(&mut self.streams, &mut self.env);
    }

    pub(crate) fn gatekeeper(&self) -> &Gatekeeper {
        &self.role.gate
    }

    /// For settings that concern only new flows and lookups.
    pub(crate) fn gatekeeper_mut(&mut self) -> &mut Gatekeeper {
        &mut self.role.gate
    }

    pub(crate) fn is_link_attached(&self) -> bool {
        self.role.vmm == Vmm::Attached
    }

    pub(crate) fn has_link(&self) -> bool {
        self.role.link.exists()
    }
}

/// Settings.
impl Worker<Primary> {
    pub(crate) fn set_policy(&mut self, policy: Policy) {
        self.change_rules(|gate| gate.set_policy(policy));
    }

    pub(crate) fn set_audit(&mut self, audits: bool) {
        self.change_rules(|gate| gate.set_audit(audits));
    }

    fn change_rules(&mut self, change: impl FnOnce(&mut Gatekeeper)) {
        self.recall_all();
        self.role
            .migration
            .iter_mut()
            .for_each(Migration::on_policy_changed);
        let (streams, datagrams, forwards, cx) = &mut self.owners();
        change(cx.gate);
        streams.review(cx);
        datagrams.review(cx);
        forwards.follow_policy(datagrams, cx);
    }

    pub(crate) fn set_host(&mut self, host: HostView) {
        let (_, datagrams, forwards, cx) = &mut self.owners();
        // Rules deny more while nothing is known of the host.
        let changes_rules = host.is_known() != cx.gate.topology().host().is_known();
        cx.gate.set_host(host);
        datagrams.on_host_changed(cx.env.now());
        if changes_rules {
            datagrams.stop_sharing(cx);
            forwards.follow_policy(datagrams, cx);
        }
    }

    pub(crate) fn set_neighbour(&mut self, addr: Addr, mac: Option<Mac>) {
        let Primary { gate, link, .. } = &mut self.role;
        gate.topology_mut().on_neighbour(addr, mac.is_some());
        if !gate.topology().is_alias(addr) {
            link.set_neighbour(addr, mac, &mut self.env);
        }
    }

    pub(crate) fn set_dns(&mut self, servers: Vec<Addr>, search: Vec<String>) {
        self.role.gate.topology_mut().set_dns(&servers, &search);
        self.role.link.set_dns(servers, search);
    }

    pub(crate) fn forwards(&self, direction: Direction) -> &[Forward] {
        self.role.forwards.rules(direction)
    }

    pub(crate) fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), ForwardError> {
        let (_, datagrams, forwards, cx) = &mut self.owners();
        forwards.set_rules(inbound, outbound, datagrams, cx)
    }

    pub(crate) fn set_listening(&mut self, direction: Direction, tcp: &PortSet, udp: &PortSet) {
        let (_, datagrams, forwards, cx) = &mut self.owners();
        forwards.set_listening(direction, tcp, udp, datagrams, cx);
    }
}

/// Flows and totals.
impl Worker<Primary> {
    /// Returns whether a flow still waited for the verdict.
    pub(crate) fn decide(&mut self, request: RequestId, verdict: Verdict) -> bool {
        let settled = self.role.gate.on_verdict(request, verdict);
        self.settle(Vec::from_iter(settled))
    }

    /// Returns whether a flow still waited for the answer.
    pub(crate) fn answer(&mut self, request: RequestId, answer: Answer) -> bool {
        let settled = self.role.gate.on_answer(request, answer, &mut self.env);
        self.settle(settled)
    }

    pub(crate) fn set_asking(&mut self, has_user: bool) {
        let settled = self.role.gate.set_asking(has_user, &mut self.env);
        self.settle(settled);
    }

    /// Returns whether there were any.
    fn settle(&mut self, settled: Vec<Settled>) -> bool {
        let has_any = !settled.is_empty();
        self.role.settle(settled, &mut self.streams, &mut self.env);
        has_any
    }

    pub(crate) fn connect_to_guest(&mut self, socket: OwnedFd, port: Port) -> io::Result<()> {
        /// The source ports that the guest sees are taken in turn from the dynamic range (RFC 6335).
        const FIRST_DYNAMIC_PORT: u16 = 0xc000;
        let topology = self.role.gate.topology();
        if port == Port::ANY || !topology.settings().tcp {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a connection needs TCP, and a port from 1 to 65535",
            ));
        }
        if self.role.drain.is_some() || self.role.migration.is_some() {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionRefused,
                "the guest is stopping or migrating",
            ));
        }
        let family = if topology.is_on(Family::V4) {
            Family::V4
        } else {
            Family::V6
        };
        let source = Port(FIRST_DYNAMIC_PORT | self.env.take_serials(1) as u16);
        let client = Endpoint::new(Addr::loopback(family), source);
        let (streams, datagrams, _, cx) = &mut self.owners();
        datagrams.make_room(cx);
        let socket = cx.env.network().adopt(socket, client)?;
        cx.env.check_headroom(&*socket, RESERVED_BY_FLOWS)?;
        prepare_stream(&*socket)?;
        streams.on_accepted(
            Origin::Listener(Arrival::from_caller(client, port)),
            socket,
            cx,
        );
        Ok(())
    }

    /// Returns whether the flow was still there.
    pub(crate) fn close_flow(&mut self, flow: FlowId) -> bool {
        let (table, id) = flow.entry();
        if let (Table::Streams, Some(threads)) = (table, &mut self.role.threads) {
            threads.recall(id, &mut self.streams, &mut self.env);
        }
        let (streams, datagrams, _, cx) = &mut self.owners();
        match table {
            Table::Streams if streams.contains(id) => streams.close(id, CloseReason::Ended, cx),
            Table::Datagrams if datagrams.contains(id) => {
                datagrams.close(id, CloseReason::Ended, cx)
            }
            _ => return false,
        }
        true
    }

    /// The connections, and then the datagram flows.
    pub(crate) fn flows(&self, after: Option<FlowId>) -> impl Iterator<Item = FlowStatus> {
        let (now, (table, last)) = (self.now(), after.map(FlowId::entry).unzip());
        let is_past_streams = table == Some(Table::Datagrams);
        let ids = (!is_past_streams).then(|| self.streams.ids_after(last));
        let streams = ids.into_iter().flatten().filter_map(move |id| {
            let elsewhere = self
                .role
                .threads
                .as_ref()
                .and_then(|threads| threads.status(id, now));
            elsewhere.or_else(|| self.streams.status(id, id, now))
        });
        streams.chain(
            self.role
                .datagrams
                .statuses_after(last.filter(|_| is_past_streams), now),
        )
    }

    pub(crate) fn counter(&self, counter: Counter) -> u64 {
        self.own_counter(counter)
            + self
                .role
                .threads
                .as_ref()
                .map_or(0, |threads| threads.counter(counter))
    }

    pub(crate) fn memory_in_use(&self) -> usize {
        self.own_memory()
            + self.role.datagrams.memory_in_use()
            + self.role.threads.as_ref().map_or(0, Threads::memory_in_use)
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.role
            .threads
            .iter_mut()
            .for_each(Threads::shrink_to_fit);
        self.role.datagrams.shrink_to_fit();
        self.shrink_own();
    }
}

/// Stopping.
impl Worker<Primary> {
    pub(crate) fn start_drain(&mut self) -> &mut Drain {
        if self.role.drain.is_none() {
            self.recall_all();
            // The guest's kernel has accepted these for us, and perhaps has data for them.
            for id in self.role.forwards.tcp().in_guest() {
                let mut turn = || {
                    self.role
                        .accept(id, Cause::Continued, &mut self.streams, &mut self.env)
                };
                (0..MAX_ACCEPT_TURNS).find(|_| turn() != Next::Turn);
            }
            // Removing rules cannot fail.
            let _ = self.set_forwards(&[], &[]);
        }
        self.role
            .drain
            .get_or_insert_with(|| Drain::new(&mut self.streams, &self.env))
    }

    /// Drains, and takes nothing more from the guest. Returns whether the link is still needed.
    pub(crate) fn stop(&mut self) -> bool {
        self.start_drain();
        let waiting = self.role.gate.deny_waiting(&mut self.env);
        self.settle(waiting);
        self.role.gate.stop();
        if let Some(drain) = &self.role.drain {
            drain.dismiss_guest(&mut self.streams, &mut self.env);
        }
        // A spliced connection is reset later, perhaps at an address that is the link's.
        self.streams.has_splices()
    }

    /// Sends `link` its last frames.
    pub(crate) fn close_link(&mut self, link: &mut dyn Sink) {
        // A reset that does not fit is lost, as on any network.
        let _ = self.env.outbox().drain_into(link);
        self.link_full = false;
        self.role.link.close();
        self.role.threads.iter().for_each(Threads::dismiss);
    }

    /// Ends a drain that has taken too long. Returns how many connections have lost data.
    pub(crate) fn abort_drain(&mut self) -> usize {
        let drain = self.role.drain.take();
        let (streams, _, _, cx) = &mut self.owners();
        drain.map_or(0, |drain| drain.finish(streams, cx))
    }
}

/// Migration.
impl Worker<Primary> {
    /// Runs a step of the migration, which this starts if none is under way.
    fn migrate<T>(&mut self, step: impl FnOnce(&mut Migration, &mut Owners<'_>) -> T) -> T {
        self.recall_all();
        let mut migration = self.role.migration.take().unwrap_or_default();
        let (streams, datagrams, forwards, cx) = self.owners();
        let result = step(
            &mut migration,
            &mut Owners {
                streams,
                datagrams,
                forwards,
                cx,
            },
        );
        self.role.migration = Some(migration);
        result
    }

    pub(crate) fn save_state(&mut self, repair: &mut dyn TcpRepair, linger: bool) -> Vec<u8> {
        self.migrate(|migration, owners| migration.save(owners, repair, linger))
    }

    pub(crate) fn load_state(&mut self, saved: SavedState, repair: &mut dyn TcpRepair) {
        self.migrate(|migration, owners| migration.load(saved, owners, repair));
    }

    /// Returns whether a migration was under way.
    pub(crate) fn resume(&mut self, repair: &mut dyn TcpRepair) -> bool {
        if self.role.migration.is_some() {
            self.migrate(|migration, owners| migration.resume(owners, repair));
        }
        self.role.migration.take().is_some()
    }

    pub(crate) fn abandon(&mut self) {
        if let Some(migration) = &mut self.role.migration {
            migration.abandon(&mut self.streams, &mut self.env);
        }
    }

    pub(crate) fn has_saved_state(&self) -> bool {
        self.role
            .migration
            .as_ref()
            .is_some_and(Migration::is_source)
    }
}
