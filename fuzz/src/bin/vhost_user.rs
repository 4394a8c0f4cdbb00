//! vhost-user requests in any order, changed, cut and with any descriptors.
//!
//! Replies are whole, the link comes to rest and keeps no descriptor, and the
//! next VMM is served.

#![no_main]

use std::io::Read;
use std::os::fd::AsRawFd;

use arbitrary::Arbitrary;
use passt_fuzz::vmm::{Machine, PAGE, Request, Rig, burst, pair};
use passt_fuzz::{Blob, Damage, Sample, Steps, pattern, pick, sealed_target, without_leaks};
use passt_tap::Link;

/// Version 1, mergeable buffers, logging and protocol features.
const FEATURES: u64 = 1 << 32 | 1 << 15 | 1 << 26 | 1 << 30;
const NEEDS_REPLY: u32 = 1 << 3;
/// Each step costs system calls, and a start a hundred. Short runs let the fuzzer try more.
const MAX_STEPS: usize = 32;
const MAX_STARTS: usize = 2;

#[derive(Arbitrary, Debug)]
enum Word {
    Pair(u8, u8),
    Add(i16),
    Pages(i8),
    Bit(u8),
    Any(u64),
}

impl Word {
    fn replacing(&self, old: u64) -> u64 {
        match *self {
            Self::Pair(first, second) => pair(first.into(), second.into()),
            Self::Add(more) => old.wrapping_add_signed(more.into()),
            Self::Pages(more) => old.wrapping_add_signed(i64::from(more) * PAGE as i64),
            Self::Bit(bit) => old ^ 1 << (bit % 64),
            Self::Any(word) => word,
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    Start,
    /// One request of a good start, with some of its words changed.
    Changed {
        which: u8,
        changes: Vec<(u8, Word)>,
        damage: Damage,
    },
    Other {
        code: u8,
        needs_reply: bool,
        words: Vec<Word>,
        fds: Blob<3>,
    },
    Raw {
        bytes: Blob<40>,
        fds: Blob<40>,
    },
    Resize {
        log: bool,
        pages: u8,
    },
    Traffic,
    Transferred(bool),
}

fn descriptors(machine: &Machine, choices: &[u8]) -> Vec<i32> {
    let fds: [&dyn AsRawFd; 4] = [
        &machine.memory,
        &machine.log,
        &machine.kicks[0],
        &machine.call,
    ];
    choices
        .iter()
        .map(|&index| pick(&fds, index).as_raw_fd())
        .collect()
}

fn take(step: Step, machine: &Machine, rig: &mut Rig) {
    match step {
        Step::Start => machine.start(FEATURES, 4, 0),
        Step::Changed {
            which,
            changes,
            damage,
        } => {
            let mut request = pick(&machine.set_up(FEATURES, 4, 0), which);
            for (index, change) in changes {
                let index = usize::from(index) % request.words.len();
                request.words[index] = change.replacing(request.words[index]);
            }
            machine.send(&damage.apply(request.bytes()), &request.fds);
        }
        Step::Other {
            code,
            needs_reply,
            words,
            fds,
        } => {
            let words: Vec<_> = words.iter().map(|word| word.replacing(0)).collect();
            let mut request =
                Request::new((code % 48).into(), &words, &descriptors(machine, &fds.0));
            request.flags |= u32::from(needs_reply) * NEEDS_REPLY;
            machine.send(&request.bytes(), &request.fds);
        }
        Step::Raw { bytes, fds } => machine.send(&bytes.0, &descriptors(machine, &fds.0)),
        Step::Resize { log, pages } => {
            let file = if log { &machine.log } else { &machine.memory };
            file.set_len(u64::from(pages) * PAGE).unwrap();
        }
        Step::Traffic => {
            machine.offer_both();
            burst(&mut rig.link, 20, 100, 0);
            rig.send(&pattern(0, 100));
        }
        Step::Transferred(success) => rig.link.state_transferred(success),
    }
}

fn check_replies(machine: &Machine) {
    let mut replies = Vec::new();
    // It ends with an error while the link is connected.
    let _ = (&machine.socket).read_to_end(&mut replies);
    let (replies, rest) = replies.as_chunks::<20>();
    assert!(rest.is_empty(), "a reply is cut short");
    for reply in replies {
        assert_eq!(
            reply[4..12],
            pair(5, 8).to_ne_bytes(),
            "the flags or the length of a reply"
        );
    }
}

sealed_target!(check: (Sample, Steps<Step>));

fn check((sample, steps): (Sample, Steps<Step>)) {
    without_leaks(|| {
        let mut rig = Rig::default();
        let machine = rig.connect();
        let mut starts = 0;
        for step in steps.0.into_iter().take(MAX_STEPS) {
            starts += usize::from(matches!(step, Step::Start));
            if starts > MAX_STARTS {
                break;
            }
            take(step, &machine, &mut rig);
            rig.settle();
        }
        check_replies(&machine);
        if sample.is_chosen() {
            rig.assert_recovers(machine);
        }
    });
}
