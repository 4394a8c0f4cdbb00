//! UDP and ping sockets, each of which serves all the flows of one port.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use passt_inany::{Addr, Endpoint, Family, PerFamily, Port};
use passt_linux::{Envelope, IcmpError, Inbox, Interest, Received};
use passt_rules::{Forward, Protocol};
use passt_wire::Bytes;
use slab::Slab;

use super::asked::Asked;
use super::multicast::Echoes;
use crate::io::{Counter, EntryId, Env, HeldDatagram, Owner, Side, Socket, SocketId, Task};
use crate::link::{DatagramBatch, Fragmentation};

/// The receive buffer asked for on a UDP socket, which the system may cap. The
/// default holds a fraction of a millisecond of a fast flow.
const RECEIVE_BUFFER: i32 = 1 << 20;
/// The most memory in one socket's backlog.
const MAX_BACKLOG: usize = 4 << 20;

/// The client whose flows leave through one socket, so that all its peers see one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Client {
    /// Where the socket is.
    pub(super) side: Side,
    pub(super) port: Port,
    pub(super) addr: Addr,
    /// The socket's own address, which also tells its IP version.
    pub(super) bound_to: Addr,
    pub(super) is_bound_to_device: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Role {
    /// Opens flows by this rule.
    Listener(Arc<Forward>),
    /// Carries this client's flows.
    Client(Client),
    /// Carries one flow.
    Private,
    /// Carries this flow's queries, to any of the resolvers.
    Resolvers(EntryId),
}

#[derive(Debug)]
pub(super) struct SharedSocket {
    socket: Box<dyn Socket>,
    side: Side,
    protocol: Protocol,
    /// What it is bound to.
    local: Endpoint,
    role: Role,
    /// It is in one of the scheduler's queues.
    queued: bool,
    /// The error queue may hold something.
    has_errors: bool,
    /// When a flow last sent or received through it.
    last_active: Instant,
    asked: Asked,
    /// The flows that use it. All but listeners close with the last.
    users: u32,
    backlog: Option<Box<Backlog>>,
    /// Whether the host gets a copy of what it sends to a group.
    loops_back: bool,
    /// What it is set to, for each IP version.
    fragmentation: PerFamily<Fragmentation>,
}

/// Datagrams that wait for room in the send buffer. On the host their sender would block,
/// but nothing slows the guest down.
#[derive(Debug, Default)]
struct Backlog {
    queue: VecDeque<(Envelope, HeldDatagram)>,
    cost: usize,
}

impl SharedSocket {
    pub(super) fn new(
        socket: Box<dyn Socket>,
        side: Side,
        protocol: Protocol,
        local: Endpoint,
        role: Role,
        now: Instant,
    ) -> Self {
        Self {
            socket,
            side,
            protocol,
            local,
            role,
            queued: false,
            has_errors: false,
            last_active: now,
            asked: Asked::default(),
            users: 0,
            backlog: None,
            loops_back: true,
            fragmentation: PerFamily::default(),
        }
    }

    pub(super) fn side(&self) -> Side {
        self.side
    }

    pub(super) fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub(super) fn is_host_udp(&self) -> bool {
        (self.side, self.protocol) == (Side::Host, Protocol::Udp)
    }

    /// What it is bound to.
    pub(super) fn local(&self) -> Endpoint {
        self.local
    }

    pub(super) fn role(&self) -> &Role {
        &self.role
    }

    pub(super) fn set_rule(&mut self, rule: Arc<Forward>) {
        self.role = Role::Listener(rule);
    }

    pub(super) fn queued(&mut self) -> &mut bool {
        &mut self.queued
    }

    pub(super) fn last_active(&self) -> Instant {
        self.last_active
    }

    pub(super) fn note_active(&mut self, now: Instant) {
        self.last_active = now;
    }

    pub(super) fn bound_interface(&self) -> io::Result<u32> {
        bound_interface(&*self.socket)
    }

    /// A flow now leads to `to`, so answers from elsewhere may come.
    pub(super) fn note_asked(&mut self, to: Endpoint, is_multipoint: bool) {
        self.asked.add(to, is_multipoint);
    }

    /// The destinations for which `sender` might be answering, the latest first.
    pub(super) fn answerable_by(&self, sender: Addr) -> impl Iterator<Item = Endpoint> {
        self.asked.answerable_by(sender)
    }

    pub(super) fn on_ready(&mut self, id: SocketId, ready: Interest, env: &mut Env) {
        self.has_errors |= ready.contains(Interest::ERROR);
        self.flush(id, env);
        env.schedule().wake(Task::Datagrams(id), &mut self.queued);
    }

    /// Fills `messages`, and returns whether there may be more.
    pub(super) fn receive<'a>(
        &self,
        inbox: &'a mut Inbox,
        messages: &mut ArrayVec<Received<'a>, { Inbox::CAPACITY }>,
    ) -> bool {
        match self
            .socket
            .receive(inbox, &mut |message| messages.push(message))
        {
            Ok(()) => messages.is_full(),
            // An ICMP error fails one call; its details are in the error queue.
            Err(error) => !matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory
            ),
        }
    }

    pub(super) fn has_errors(&self) -> bool {
        self.has_errors
    }

    /// The next entry of the error queue, if there is one and ICMP raised it.
    pub(super) fn receive_error<'a>(&mut self, quote: &'a mut [u8]) -> Option<IcmpError<'a>> {
        let entry = self.socket.receive_error(quote);
        self.has_errors = entry.is_ok();
        entry.ok().flatten()
    }

    pub(super) fn rule(&self) -> Option<&Arc<Forward>> {
        match &self.role {
            Role::Listener(rule) => Some(rule),
            _ => None,
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.users > 0
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    /// Asks for the address and the interface at which each datagram arrives.
    fn receive_destinations(&self) -> io::Result<()> {
        if self.local.addr.family() == Family::V6 {
            (self.socket).set_option(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
        // Only this one tells a broadcast to a subnet from unicast, on a dual-stack socket too.
        self.socket.set_option(libc::SOL_IP, libc::IP_PKTINFO, 1)
    }

    /// Lets it send to `to`, a group or a broadcast address, and tell the answers from its own copies.
    pub(super) fn prepare_for_multipoint(&self, to: Addr) -> io::Result<()> {
        self.receive_destinations()?;
        match to.is_multicast() {
            true => Ok(()),
            false => self
                .socket
                .set_option(libc::SOL_SOCKET, libc::SO_BROADCAST, 1),
        }
    }

    /// Says whether the host is to get a copy of the next datagrams to a group.
    pub(super) fn set_loop(&mut self, on: bool) -> io::Result<()> {
        // Datagrams in the backlog may be ones that the host must not get.
        if self.loops_back == on || (on && self.has_backlog()) {
            return Ok(());
        }
        // A dual-stack socket goes by the IPv6 option for IPv4 too.
        let (level, name) = match self.local.addr.family() {
            Family::V4 => (libc::SOL_IP, libc::IP_MULTICAST_LOOP),
            Family::V6 => (libc::SOL_IPV6, libc::IPV6_MULTICAST_LOOP),
        };
        self.socket.set_option(level, name, on.into())?;
        self.loops_back = on;
        Ok(())
    }

    /// It cannot be given for a single datagram, so it is set whenever it changes.
    #[inline]
    fn set_fragmentation(&mut self, family: Family, wanted: Fragmentation) -> io::Result<()> {
        if std::mem::replace(&mut self.fragmentation[family], wanted) == wanted {
            return Ok(());
        }
        // IPv6 has the same values.
        let mode = match wanted {
            Fragmentation::AtSource => libc::IP_PMTUDISC_WANT,
            Fragmentation::Anywhere => libc::IP_PMTUDISC_DONT,
            Fragmentation::Never => libc::IP_PMTUDISC_PROBE,
        };
        match family {
            Family::V4 => self
                .socket
                .set_option(libc::SOL_IP, libc::IP_MTU_DISCOVER, mode),
            Family::V6 => self
                .socket
                .set_option(libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, mode),
        }
    }

    /// Sends `batch`, or queues them behind those that the socket had no room for.
    #[inline]
    pub(super) fn send(
        &mut self,
        id: SocketId,
        envelope: Envelope,
        mut batch: DatagramBatch<'_>,
        env: &mut Env,
    ) -> io::Result<()> {
        self.last_active = env.now();
        self.set_fragmentation(envelope.to.addr.family(), batch.marks.fragmentation)?;
        if self.backlog.is_none() {
            match batch.send(&*self.socket, envelope) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            env.rewatch(
                &*self.socket,
                Owner::Datagrams(id),
                Interest::READ | Interest::WRITE,
            );
        }
        self.backlog
            .get_or_insert_default()
            .push(envelope, &batch, env)
    }

    /// Sends as much of the backlog as the socket takes.
    fn flush(&mut self, id: SocketId, env: &mut Env) {
        let Some(backlog) = &mut self.backlog else {
            return;
        };
        while let Some((envelope, held)) = backlog.queue.front() {
            let spans = held.spans();
            let mut datagram = DatagramBatch::one(Bytes::new(&spans));
            match datagram.send(&*self.socket, *envelope) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => env.count(Counter::SendFailed, 1),
                Ok(()) => self.last_active = env.now(),
            }
            backlog.cost -= held.cost();
            backlog.queue.pop_front();
        }
        self.backlog = None;
        env.rewatch(&*self.socket, Owner::Datagrams(id), Interest::READ);
    }
}

impl Backlog {
    #[cold]
    fn push(&mut self, envelope: Envelope, batch: &DatagramBatch<'_>, env: &Env) -> io::Result<()> {
        for payload in batch.split() {
            // Half of the budget stays free for lookups.
            let has_room = self.cost < MAX_BACKLOG && !env.budget().is_half_used();
            let held = has_room.then(|| env.budget().hold(payload)).flatten();
            let held = held.ok_or(io::ErrorKind::WouldBlock)?;
            self.cost += held.cost();
            self.queue.push_back((envelope, held));
        }
        Ok(())
    }
}

pub(super) fn bound_interface(socket: &dyn Socket) -> io::Result<u32> {
    socket.kernel().map_or(Ok(0), |it| it.bound_interface())
}

#[derive(Debug)]
pub(super) struct Sockets {
    open: Slab<SharedSocket>,
    /// The most that exist only for flows.
    limit: usize,
    clients: BTreeMap<Client, SocketId>,
    listeners: BTreeSet<(Side, Port, SocketId)>,
    echoes: Echoes,
}

impl Sockets {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            open: Slab::new(),
            limit,
            clients: BTreeMap::new(),
            listeners: BTreeSet::new(),
            echoes: Echoes::default(),
        }
    }

    /// Starts serving a bound socket.
    pub(super) fn add(&mut self, new: SharedSocket, env: &mut Env) -> io::Result<SocketId> {
        prepare_for_datagrams(&*new.socket, new.protocol, new.local.addr)?;
        if new.rule().is_some() {
            // Replies must come from the address that was asked.
            new.receive_destinations()?;
        }
        let id = SocketId(self.open.vacant_key() as u32);
        env.watch(&*new.socket, Owner::Datagrams(id), Interest::READ)?;
        match new.role {
            Role::Client(client) => _ = self.clients.insert(client, id),
            Role::Listener(_) => _ = self.listeners.insert((new.side, new.local.port, id)),
            Role::Private | Role::Resolvers(_) => {}
        }
        self.open.insert(new);
        Ok(id)
    }

    pub(super) fn echoes(&mut self) -> &mut Echoes {
        &mut self.echoes
    }

    /// How many more there may be for flows.
    pub(super) fn room(&self) -> usize {
        self.limit.saturating_sub(self.len_for_flows())
    }

    pub(super) fn ids_where(
        &self,
        is_wanted: impl Fn(&SharedSocket) -> bool,
    ) -> BTreeSet<SocketId> {
        self.iter()
            .filter(|(_, shared)| is_wanted(shared))
            .map(|(id, _)| id)
            .collect()
    }

    #[inline]
    pub(super) fn get(&self, id: SocketId) -> Option<&SharedSocket> {
        self.open.get(id.0 as usize)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: SocketId) -> Option<&mut SharedSocket> {
        self.open.get_mut(id.0 as usize)
    }

    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    /// The number of sockets that exist only for flows.
    pub(super) fn len_for_flows(&self) -> usize {
        self.open.len() - self.listeners.len()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.open.shrink_to_fit();
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (SocketId, &SharedSocket)> {
        let all = self.open.iter();
        all.map(|(index, shared)| (SocketId(index as u32), shared))
    }

    pub(super) fn of_client(&self, client: &Client) -> Option<SocketId> {
        self.clients.get(client).copied()
    }

    pub(super) fn listeners(&self) -> impl Iterator<Item = &SharedSocket> {
        self.listeners.iter().filter_map(|(.., id)| self.get(*id))
    }

    /// The host's listeners on `port`, whatever their address.
    pub(super) fn listeners_on(
        &self,
        port: Port,
    ) -> impl Iterator<Item = (SocketId, &SharedSocket)> {
        let on_port = self
            .listeners
            .range((Side::Host, port, SocketId(0))..=(Side::Host, port, SocketId(u32::MAX)));
        on_port.filter_map(|(.., id)| Some((*id, self.get(*id)?)))
    }

    /// A flow starts using the socket.
    pub(super) fn retain(&mut self, id: SocketId) {
        if let Some(shared) = self.get_mut(id) {
            shared.users += 1;
        }
    }

    /// A flow stops using the socket.
    pub(super) fn release(&mut self, id: SocketId) {
        let Some(shared) = self.get_mut(id) else {
            return;
        };
        shared.users -= 1;
        if shared.users == 0 && shared.rule().is_none() {
            self.close(id);
        }
    }

    /// Closes a socket that no flow uses.
    pub(super) fn close(&mut self, id: SocketId) {
        let Some(closed) = self.open.try_remove(id.0 as usize) else {
            return;
        };
        if closed.is_host_udp() {
            self.echoes.forget(closed.local.port);
        }
        if let Role::Client(client) = closed.role {
            self.clients.remove(&client);
        }
        self.listeners.remove(&(closed.side, closed.local.port, id));
    }
}

fn prepare_for_datagrams(socket: &dyn Socket, protocol: Protocol, local: Addr) -> io::Result<()> {
    let is_v6 = local.family() == Family::V6;
    if is_v6 {
        socket.set_option(libc::SOL_IPV6, libc::IPV6_RECVERR, 1)?;
    }
    let may_carry_v4 = !is_v6 || (local.is_unspecified() && protocol == Protocol::Udp);
    if may_carry_v4 {
        socket.set_option(libc::SOL_IP, libc::IP_RECVERR, 1)?;
    }
    if protocol == Protocol::Udp {
        if may_carry_v4 && is_v6 {
            // Unlike an IPv4 socket, a dual-stack one starts out deaf to IPv4 groups.
            socket.set_option(libc::SOL_IP, libc::IP_MULTICAST_ALL, 1)?;
        }
        if is_v6 {
            socket.set_option(libc::SOL_IPV6, libc::IPV6_RECVTCLASS, 1)?;
        }
        if may_carry_v4 {
            socket.set_option(libc::SOL_IP, libc::IP_RECVTOS, 1)?;
        }
        socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER)?;
        // Without it, which is before Linux 5.0, datagrams come one by one.
        let _ = socket.set_option(libc::SOL_UDP, libc::UDP_GRO, 1);
    }
    Ok(())
}
