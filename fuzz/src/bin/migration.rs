//! Saved states with a good checksum and any content, loaded into an engine that then runs.
//!
//! A well-formed state is taken, the engine comes to rest whatever that says, and
//! what it saves in turn is taken too.

#![no_main]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use arbitrary::Arbitrary;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use passt_engine::{Engine, TcpRepair};
use passt_fuzz::frames::address;
use passt_fuzz::guest::{self, Action, Guest, Setting};
use passt_fuzz::{Damage, Size, Steps, pattern, pick, sealed_target, without_leaks};
use passt_inany::Addr;
use siphasher::sip::SipHasher13;

/// Works this many times.
struct Helper(u8);

impl TcpRepair for Helper {
    fn set(&mut self, on: bool, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0 = self.0.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
        for socket in sockets {
            setsockopt(socket, sockopt::TcpRepair, &on.into())?;
        }
        Ok(())
    }
}

/// Writes fields as `docs/dev/state-format.md` gives them.
#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn numbers(&mut self, numbers: &[Number]) -> &mut Self {
        numbers
            .iter()
            .fold(self, |out, number| out.bytes(&number.get().to_be_bytes()))
    }

    fn flags(&mut self, flags: &[bool]) -> &mut Self {
        flags
            .iter()
            .fold(self, |out, &flag| out.bytes(&[flag.into()]))
    }

    fn data(&mut self, len: Option<Size>) -> &mut Self {
        let len = len.map_or(0, Size::get);
        self.numbers(&[Number::Any(len as u32)])
            .bytes(&pattern(0, len))
    }

    fn option(&mut self, value: Option<impl AsRef<[u8]>>) -> &mut Self {
        self.flags(&[value.is_some()])
            .bytes(value.as_ref().map_or(&[], AsRef::as_ref))
    }

    /// `odd` replaces the usual IP version, address and port.
    fn endpoint(&mut self, usual: (bool, u8, u16), odd: Odd) -> &mut Self {
        let (v6, index, port) = odd.unwrap_or(usual);
        self.bytes(&octets((v6, index))).bytes(&port.to_be_bytes())
    }
}

fn octets((v6, index): (bool, u8)) -> [u8; 16] {
    Addr::from(address(v6, index)).octets()
}

type Odd = Option<(bool, u8, u16)>;

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Number {
    Small(Size),
    Any(u32),
}

impl Number {
    fn get(self) -> u32 {
        match self {
            Self::Small(size) => size.get() as u32,
            Self::Any(number) => number,
        }
    }
}

#[derive(Arbitrary, Debug)]
struct Flow {
    outbound: bool,
    v6: bool,
    ends: [Odd; 2],
    /// For each direction: sequence numbers and windows, the window's shift, the segment size.
    receiving: ([Number; 2], u8, [u8; 2]),
    sending: ([Number; 3], u8, [u8; 2]),
    held: Option<Size>,
    flags: [bool; 5],
    socket: Option<Socket>,
    timestamps: Option<[u8; 8]>,
}

#[derive(Arbitrary, Debug)]
struct Socket {
    ends: [Odd; 2],
    numbers: [Number; 2],
    queues: [Option<Size>; 3],
    fin: u8,
    flags: [bool; 2],
    mss: [u8; 2],
    scales: Option<[u8; 2]>,
    timestamp: Option<[u8; 4]>,
    window: [Number; 5],
}

impl Flow {
    fn write(&self, out: &mut Writer, port: u16) {
        let (v6, receiving, sending) = (self.v6, self.receiving, self.sending);
        out.flags(&[self.outbound])
            .endpoint((v6, 0, port), self.ends[0])
            .endpoint((v6, 1, port ^ 1), self.ends[1]);
        out.numbers(&receiving.0)
            .bytes(&[receiving.1 % 16])
            .bytes(&receiving.2);
        out.data(self.held).flags(&self.flags[..2]);
        out.numbers(&sending.0)
            .bytes(&[sending.1 % 16])
            .bytes(&sending.2);
        out.flags(&self.flags[2..]).flags(&[self.socket.is_some()]);
        if let Some(socket) = &self.socket {
            // Two flows are each other's peers, so that the kernel need not reset them.
            out.endpoint((v6, 5, port), socket.ends[0])
                .endpoint((v6, 5, port ^ 1), socket.ends[1]);
            out.numbers(&socket.numbers[..1])
                .data(socket.queues[0])
                .data(socket.queues[1]);
            out.bytes(&[socket.fin % 3])
                .numbers(&socket.numbers[1..])
                .data(socket.queues[2]);
            out.flags(&socket.flags[..1])
                .bytes(&socket.mss)
                .option(socket.scales);
            out.flags(&socket.flags[1..])
                .option(socket.timestamp)
                .numbers(&socket.window);
        }
        out.option(self.timestamps);
    }
}

#[derive(Arbitrary, Debug)]
struct Input {
    mac: [u8; 6],
    addresses: [Option<(bool, u8)>; 3],
    flows: [Option<Flow>; 3],
    damage: Damage,
    helper: u8,
    linger: bool,
    actions: Steps<Action>,
}

impl Input {
    fn is_well_formed(&self) -> bool {
        let mut flows = self.flows.iter().flatten();
        matches!(self.damage, Damage::None) && flows.all(|flow| flow.ends == [None; 2])
    }

    fn state(&self) -> Vec<u8> {
        let mut body = Writer::default();
        body.bytes(&self.mac);
        for addr in self.addresses {
            body.option(addr.map(octets));
        }
        for (port, flow) in (4000..).zip(self.flows.iter().flatten()) {
            flow.write(&mut body, port);
        }
        let body = self.damage.apply(body.0);
        let len = (body.len() as u64 + 28).to_be_bytes();
        let state = [&b"passt-rs\0\0\0\x02"[..], &len, &body].concat();
        [&state[..], &SipHasher13::new().hash(&state).to_be_bytes()].concat()
    }
}

sealed_target!(check: Input);

/// Lets the engine work until it has nothing to do.
fn settle(engine: &mut Engine, guest: &mut Guest) {
    let comes_to_rest = (0..20_000).any(|_| {
        engine.poll().unwrap();
        guest.exchange(engine, Instant::now());
        let readiness = &mut [PollFd::new(engine.as_fd(), PollFlags::POLLIN)];
        poll(readiness, PollTimeout::ZERO) == Ok(0)
            && engine
                .next_deadline()
                .is_none_or(|due| due > Instant::now())
    });
    assert!(comes_to_rest, "the engine spins");
}

fn check(input: Input) {
    without_leaks(|| {
        // The sockets are real, because only the kernel's can be repaired.
        let mut engine = Engine::builder(Setting::default().config())
            .build()
            .unwrap();
        guest::settle_in(&mut engine);
        let guest = &mut Guest::default();
        let helper = &mut Helper(pick(&[u8::MAX, 0, 1, 2, 3, 4], input.helper));
        let loaded = engine.load_state(&input.state(), helper);
        assert!(loaded.is_ok() || !input.is_well_formed(), "{loaded:?}");
        engine.resume(helper);
        settle(&mut engine, guest);
        for action in input.actions.0 {
            guest.act(action);
            settle(&mut engine, guest);
        }
        let saved = engine.save_state(helper, input.linger);
        if !input.linger {
            engine
                .load_state(&saved, helper)
                .expect("our own state is refused");
        }
        engine.resume(helper);
        settle(&mut engine, guest);
    });
}
