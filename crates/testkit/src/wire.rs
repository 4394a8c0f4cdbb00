//! A cable that loses and delays frames, made of two taps, for kernels without netem.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::Net;

/// The most frames on their way in one direction. Further ones wait in the tap's queue.
const CAPACITY: usize = 4096;
const LARGEST_FRAME: usize = 66_000;

/// What a [`Wire`] does to frames, in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Impairment {
    /// The chance that a frame is lost, from 0 to 1.
    pub loss: f64,
    /// The time that a frame is on its way.
    pub delay: Duration,
}

impl Impairment {
    /// Loses this share of the frames.
    pub fn loss(loss: f64) -> Self {
        Self {
            loss,
            ..Self::default()
        }
    }

    /// Adds this much to a round trip.
    pub fn round_trip(time: Duration) -> Self {
        Self {
            delay: time / 2,
            ..Self::default()
        }
    }
}

/// A cable between two namespaces. It stays when this is dropped.
#[derive(Clone, Debug, Default)]
pub struct Wire(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    loss_bits: AtomicU64,
    lost: AtomicU64,
}

impl Wire {
    /// Creates a named interface in each namespace, and joins them.
    ///
    /// A wire with a delay carries 64 KiB segments whole, to be fast. One without
    /// has the kernel cut them up first, so that each loss is of one packet.
    pub fn lay(a: (&Net, &str), b: (&Net, &str), impairment: Impairment) -> Self {
        let wire = Self::default();
        wire.set_loss(impairment.loss);
        let offloads = !impairment.delay.is_zero();
        let [a, b] = [a, b].map(|(net, name)| Arc::new(net.enter(|| open_tap(name, offloads))));
        for (seed, from, to) in [(1, a.clone(), b.clone()), (2, b, a)] {
            let wire = wire.clone();
            thread::spawn(move || wire.carry(&from, &to, impairment.delay, seed));
        }
        wire
    }

    /// Changes the chance that a frame is lost. At 1, the cable is cut.
    pub fn set_loss(&self, loss: f64) {
        self.0.loss_bits.store(loss.to_bits(), Ordering::Relaxed);
    }

    /// How many frames it has lost.
    pub fn lost(&self) -> u64 {
        self.0.lost.load(Ordering::Relaxed)
    }

    fn carry(&self, mut from: &File, mut to: &File, delay: Duration, seed: u64) {
        let mut chance = fastrand::Rng::with_seed(seed);
        let mut on_the_way = VecDeque::<(Instant, Vec<u8>)>::new();
        let mut buffer = vec![0; LARGEST_FRAME];
        loop {
            while let Some((due, frame)) = on_the_way.front()
                && *due <= Instant::now()
            {
                // An interface that is down loses the frame, as a real one would.
                let _ = to.write(frame);
                on_the_way.pop_front();
            }
            let next = on_the_way
                .front()
                .map(|(due, _)| due.saturating_duration_since(Instant::now()));
            if on_the_way.len() == CAPACITY {
                thread::sleep(next.unwrap_or_default());
                continue;
            }
            match from.read(&mut buffer) {
                Ok(_) if self.loses(&mut chance) => {}
                Ok(len) => on_the_way.push_back((Instant::now() + delay, buffer[..len].to_vec())),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    let readable = PollFd::new(from.as_fd(), PollFlags::POLLIN);
                    let _ = ppoll(&mut [readable], next.map(Into::into), None);
                }
                Err(_) => return,
            }
        }
    }

    fn loses(&self, chance: &mut fastrand::Rng) -> bool {
        let lost = chance.f64() < f64::from_bits(self.0.loss_bits.load(Ordering::Relaxed));
        self.0.lost.fetch_add(lost.into(), Ordering::Relaxed);
        lost
    }
}

#[expect(unsafe_code)]
fn open_tap(name: &str, offloads: bool) -> File {
    let tap = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .expect("the lab has a tun node");
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` is that large.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })
        .expect("cannot create a tap");
    if offloads {
        let all = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
        // SAFETY: this request takes its argument by value.
        Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, all) })
            .expect("cannot turn offloads on");
    }
    tap
}
