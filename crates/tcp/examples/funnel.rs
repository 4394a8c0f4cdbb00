//! Sends all of a VM's TCP connections to one server: `funnel OUR.socket VM.socket ADDRESS:PORT`.
//!
//! Each frame is a datagram, as with QEMU's `-netdev dgram,id=n,local.type=unix,local.path=VM.socket,
//! remote.type=unix,remote.path=OUR.socket`. Nothing answers ARP or NDP: give the guest a static
//! neighbour for its gateway. For brevity, each turn of the loop visits every connection.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};
use std::{env, error::Error, io};

use passt_tcp::wire::{Frame, MAX_FRAME, Mac, Offload};
use passt_tcp::{
    Addressing, Bytes, Connection, Endpoint, Full, GuestSink, HostSide, Interest, IsnGenerator,
    KernelSocket, Poller, Pool, Progress, Reset, Segment, Sink, Watcher, max_segment_size,
};

const OUR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const MTU: u16 = 1500;
const TCP: u8 = 6;
const MAX_FLOWS: usize = 1000;
/// No event tells an unconnected socket that its receiver has room.
const RETRY: Duration = Duration::from_millis(1);

struct Vm {
    socket: UnixDatagram,
    path: String,
}

impl Sink for Vm {
    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        let mut buffer = [0; MTU as usize + 14];
        match self.socket.send_to(frame.head(&mut buffer), &self.path) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Full),
            _ => Ok(()),
        }
    }
}

struct Flow {
    connection: Connection,
    socket: KernelSocket,
    addressing: Addressing,
    token: u64,
}

struct Funnel {
    vm: Vm,
    server: SocketAddr,
    /// By the guest's endpoint, and the one that it dialed.
    flows: HashMap<(Endpoint, Endpoint), Flow>,
    pool: Pool,
    isns: IsnGenerator,
    watcher: Watcher,
    last_token: u64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [ours, path, server] = <[String; 3]>::try_from(Vec::from_iter(env::args().skip(1)))
        .or(Err("expected the paths of two sockets, and ADDRESS:PORT"))?;
    let (socket, mut poller) = (UnixDatagram::bind(ours)?, Poller::new()?);
    socket.set_nonblocking(true)?;
    poller.watcher(0).add(&socket, 0, Interest::READ)?;
    let secret = u128::from(RandomState::new().hash_one(())).to_ne_bytes();
    let mut funnel = Funnel {
        vm: Vm { socket, path },
        server: server.parse()?,
        flows: HashMap::new(),
        pool: Pool::default(),
        isns: IsnGenerator::new(secret, Instant::now()),
        watcher: poller.watcher(0),
        last_token: 0,
    };
    let mut frame = vec![0; MAX_FRAME];
    loop {
        let now = Instant::now();
        let deadline = funnel.serve(now);
        for event in poller.wait(deadline.map(|due| due - now))? {
            let now = Instant::now();
            if let Some(flow) = funnel
                .flows
                .values_mut()
                .find(|flow| flow.token == event.token)
            {
                let host = &mut HostSide::new(&mut flow.socket, &mut funnel.pool, now);
                flow.connection.on_ready(event.ready, host);
            } else if let Ok(len) = funnel.vm.socket.recv(&mut frame) {
                funnel.on_frame(Bytes::new(&[frame[..len].into()]), now);
            }
        }
    }
}

impl Funnel {
    fn on_frame(&mut self, frame: Bytes<'_>, now: Instant) -> Option<()> {
        let (mac, Frame::Ip(packet)) = Frame::parse(frame).ok()? else {
            return None;
        };
        let is_tcp = packet.protocol == TCP && packet.fragment.is_none();
        let segment = Segment::parse(packet.payload).filter(|_| is_tcp)?;
        let guest = Endpoint::new(packet.from, segment.from);
        let peer = Endpoint::new(packet.to, segment.to);
        if let Some(flow) = self.flows.get_mut(&(guest, peer)) {
            let host = &mut HostSide::new(&mut flow.socket, &mut self.pool, now);
            match flow.connection.is_superseded_by(&segment) {
                // The guest repeats its SYN once this connection has ended.
                true => flow.connection.on_forgotten(),
                false => flow.connection.on_segments([&segment], host),
            }
            return Some(());
        }
        let addressing = Addressing::new((OUR_MAC, peer), (mac, guest));
        self.last_token += 1;
        let token = self.last_token;
        let socket = (segment.is_opening() && self.flows.len() < MAX_FLOWS)
            .then(|| KernelSocket::connect(self.server, self.watcher.clone(), token));
        let Some(Ok(socket)) = socket else {
            let wire = &mut GuestSink::new(&mut self.vm, &addressing);
            return Reset::answering(&segment)?.send(wire).ok();
        };
        let isn = self.isns.generate(guest, peer, now);
        let mss = max_segment_size(guest.addr.family(), Some(MTU));
        let connection = Connection::from_guest(&segment, isn, mss, now);
        self.flows.insert(
            (guest, peer),
            Flow {
                connection,
                socket,
                addressing,
                token,
            },
        );
        Some(())
    }

    /// Sends what is due, removes what has ended, and returns when to come again.
    fn serve(&mut self, now: Instant) -> Option<Instant> {
        let mut deadline = None;
        for flow in self.flows.values_mut() {
            let connection = &mut flow.connection;
            if connection.deadline().is_some_and(|due| due <= now) {
                connection.on_timer(&mut self.pool, now);
            }
            let wire = &mut GuestSink::new(&mut self.vm, &flow.addressing);
            let host = &mut HostSide::new(&mut flow.socket, &mut self.pool, now);
            let again = match connection.transmit(wire, host) {
                Progress::Idle => None,
                Progress::More => Some(now),
                Progress::Blocked => Some(now + RETRY),
            };
            deadline = [deadline, again, connection.deadline()]
                .into_iter()
                .flatten()
                .min();
        }
        for (_, flow) in self
            .flows
            .extract_if(|_, flow| flow.connection.ending().is_some())
        {
            if let Some(ending) = flow.connection.ending() {
                flow.socket.close(ending);
            }
            flow.connection.release(&mut self.pool);
        }
        deadline
    }
}
