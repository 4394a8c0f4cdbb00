//! Any contents of both virtqueues, under any features.
//!
//! Memory outside the regions is neither read nor written, bursts keep their
//! shape, the link comes to rest, and the next VMM is served.

#![no_main]

use arbitrary::Arbitrary;
use passt_fuzz::vmm::{BUFFERS, HOLES, MEMORY, Machine, PAGE, Rig, burst, layout};
use passt_fuzz::{Sample, Size, Steps, pattern, sealed_target, without_leaks};
use passt_testkit::vmm::{Features, Ring};

const LOG_ALL: u64 = 1 << 26;
/// Fills the holes in the guest's memory.
const CANARY: [u8; PAGE as usize] = [0xfd; _];
/// Where indirect tables are written.
const TABLES: u64 = 7 * PAGE;

#[derive(Arbitrary, Debug)]
enum Address {
    Buffer(u16),
    Table(u8),
    /// This far before the end of a page.
    Edge {
        page: u8,
        before: u8,
    },
    Any(u64),
}

impl Address {
    fn get(&self) -> u64 {
        match *self {
            Self::Buffer(offset) => BUFFERS + u64::from(offset),
            Self::Table(index) => TABLES + 16 * u64::from(index),
            Self::Edge { page, before } => {
                (u64::from(page) * PAGE % MEMORY + PAGE) - u64::from(before)
            }
            Self::Any(address) => address,
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// A good chain of `count` descriptors.
    Chain {
        transmit: bool,
        address: Address,
        len: Size,
        count: u8,
    },
    Describe {
        transmit: bool,
        indirect: bool,
        index: u8,
        address: Address,
        len: (Size, Option<u16>),
        flags: u8,
        next: u8,
    },
    Offer {
        transmit: bool,
        head: u16,
        times: u8,
    },
    Poke {
        at: u16,
        value: u8,
    },
    Send(Size),
    Burst([Size; 3]),
    Settle,
}

struct Driver {
    machine: Machine,
    size: u16,
    /// For each ring, the available index and the next descriptor.
    offered: [u16; 2],
    described: [u16; 2],
}

impl Driver {
    fn offer(&mut self, ring: usize, head: u16, times: u16) {
        let slot = self.offered[ring] % self.size;
        self.offered[ring] = self.offered[ring].wrapping_add(times);
        let before_wrap = times.min(self.size - slot);
        let after_wrap = (times - before_wrap).min(slot);
        for (slot, count) in [(slot, before_wrap), (0, after_wrap)] {
            self.machine.put_heads(ring, slot, head, count);
        }
        self.machine.publish(ring, self.offered[ring]);
    }

    fn chain(&mut self, ring: usize, address: u64, len: usize, count: u8) {
        let head = self.described[ring];
        let mut table = self
            .machine
            .read(layout(ring)[0], 16 * usize::from(self.size));
        for left in (0..=count).rev() {
            let entry = &mut table.as_chunks_mut::<16>().0[usize::from(self.described[ring])];
            self.described[ring] = (self.described[ring] + 1) % self.size;
            let flags = u16::from(ring == 0) * Ring::WRITE + u16::from(left > 0) * Ring::NEXT;
            let words = Ring::descriptor(address, len as u32, flags, self.described[ring]);
            entry.copy_from_slice(words.as_flattened());
        }
        self.machine.write(layout(ring)[0], &table);
        self.offer(ring, head, 1);
    }

    fn step(&mut self, step: Step, rig: &mut Rig) {
        match step {
            Step::Chain {
                transmit,
                address,
                len,
                count,
            } => self.chain(transmit.into(), address.get(), len.get(), count),
            Step::Describe {
                transmit,
                indirect,
                index,
                address,
                len,
                flags,
                next,
            } => {
                let table = if indirect {
                    TABLES
                } else {
                    layout(transmit.into())[0]
                };
                let len = len.0.get() as u32 | u32::from(len.1.unwrap_or(0)) << 16;
                self.machine.describe(
                    table + 16 * u64::from(index),
                    address.get(),
                    len,
                    flags.into(),
                    next.into(),
                );
            }
            Step::Offer {
                transmit,
                head,
                times,
            } => self.offer(transmit.into(), head, u16::from(times) + 1),
            Step::Poke { at, value } => self.machine.write(u64::from(at) % BUFFERS, &[value]),
            Step::Send(len) => rig.send(&pattern(0, len.get().max(14))),
            Step::Burst([frame, total, available]) => drop(burst(
                &mut rig.link,
                frame.get(),
                4 * total.get(),
                4 * available.get(),
            )),
            Step::Settle => settle(rig),
        }
    }
}

fn settle(rig: &mut Rig) {
    for frame in rig.settle() {
        let has_canary = frame
            .chunks_exact(32)
            .any(|chunk| CANARY.starts_with(chunk));
        assert!(!has_canary, "a hole was read");
    }
}

sealed_target!(check: (Sample, u64, u8, u16, Steps<Step>));

fn check((sample, features, size, base, steps): (Sample, u64, u8, u16, Steps<Step>)) {
    without_leaks(|| {
        let mut rig = Rig::default();
        let (machine, size) = (rig.connect(), 256 >> (size % 9));
        for hole in HOLES {
            machine.write(hole * PAGE, &CANARY);
        }
        for [_, used, available] in [0, 1].map(layout) {
            machine.write(used + 2, &base.to_le_bytes());
            machine.write(available + 2, &base.to_le_bytes());
        }
        machine.start(features & (Features::all().bits() | LOG_ALL), size, base);
        settle(&mut rig);
        assert!(matches!(rig.last_event(), Some(passt_tap::LinkEvent::Up)));

        let mut driver = Driver {
            machine,
            size,
            offered: [base; 2],
            described: [0; 2],
        };
        steps
            .0
            .into_iter()
            .for_each(|step| driver.step(step, &mut rig));
        settle(&mut rig);
        for hole in HOLES {
            assert!(
                driver.machine.read(hole * PAGE, CANARY.len()) == CANARY,
                "a hole was written"
            );
        }
        if sample.is_chosen() {
            rig.assert_recovers(driver.machine);
        }
    });
}
