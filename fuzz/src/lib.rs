//! What the fuzz targets share. Each target is a file in `src/bin`.
//!
//! An input is read as a list of steps that are mostly well formed, so that the
//! fuzzer spends its time behind the parsers. A broken property is a panic.

pub mod frames;
pub mod guest;
pub mod network;
pub mod vmm;

use std::fs;
use std::process::Command;

use arbitrary::{Arbitrary, Unstructured};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};
use passt_tap::Bytes;

/// Keeps a run short enough for the fuzzer to try many.
const MAX_STEPS: usize = 300;

/// Declares a fuzz target that runs only in a network of its own.
#[macro_export]
macro_rules! sealed_target {
    ($check:ident: $input:ty) => {
        libfuzzer_sys::fuzz_target!(init: $crate::seal(), |input: $input| $check(input));
    };
}

/// Moves the process into a new network namespace that has only loopback, or panics.
///
/// The engine opens real sockets to whatever address the fuzzer makes up.
pub fn seal() {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)
        .expect("refusing to fuzz without a network namespace; allow user namespaces");
    for (file, value) in [
        ("self/setgroups", "deny"),
        ("self/uid_map", &format!("0 {user} 1")),
        ("self/gid_map", &format!("0 {group} 1")),
        ("sys/net/ipv4/ping_group_range", "0 0"),
    ] {
        fs::write(format!("/proc/{file}"), value).expect(file);
    }
    let up = Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .status();
    assert!(up.expect("install iproute2").success());
}

/// As many steps as the rest of the input holds. A `Vec` would mostly end after two.
#[derive(Debug)]
pub struct Steps<T>(pub Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Steps<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> arbitrary::Result<Self> {
        let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary()));
        steps.take(MAX_STEPS).collect::<Result<_, _>>().map(Self)
    }
}

/// Up to `MAX` bytes, after their count.
#[derive(Debug)]
pub struct Blob<const MAX: usize>(pub Vec<u8>);

impl<const MAX: usize> Arbitrary<'_> for Blob<MAX> {
    fn arbitrary(input: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        let len = input.int_in_range(0..=MAX)?.min(input.len());
        Ok(Self(input.bytes(len)?.into()))
    }
}

/// A length or a position, in which small and extreme values are likely.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Size {
    Small(u8),
    Any(u16),
    NearLargest(u8),
}

impl Size {
    pub fn get(self) -> usize {
        usize::from(match self {
            Self::Small(size) => size.into(),
            Self::Any(size) => size,
            Self::NearLargest(less) => u16::MAX - u16::from(less),
        })
    }
}

/// What happens to a well-formed message.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Damage {
    None,
    Byte { at: u8, value: u8 },
    Cut { by: u8 },
}

impl Damage {
    pub fn apply(self, mut message: Vec<u8>) -> Vec<u8> {
        match self {
            Self::None => {}
            Self::Byte { at, value } => {
                if let Some(byte) = message.get_mut(usize::from(at)) {
                    *byte = value;
                }
            }
            Self::Cut { by } => message.truncate(message.len().saturating_sub(by.into())),
        }
        message
    }
}

/// The choice that `index` stands for.
pub fn pick<T: Clone>(choices: &[T], index: u8) -> T {
    choices[usize::from(index) % choices.len()].clone()
}

/// `len` bytes from `start` on, of a stream whose bytes tell their place.
pub fn pattern(start: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    const CYCLE: [u8; PERIOD] = {
        let (mut cycle, mut index) = ([0; PERIOD], 0);
        while index < PERIOD {
            cycle[index] = index as u8;
            index += 1;
        }
        cycle
    };
    let mut cycle = CYCLE;
    cycle.rotate_left(start % PERIOD);
    let mut bytes = cycle.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

pub fn copy(bytes: Bytes<'_>) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    bytes.copy_to(&mut copy);
    copy
}

/// Asserts that `work` closes every descriptor that it opens or is sent.
pub fn without_leaks(work: impl FnOnce()) {
    let count = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = count();
    work();
    assert_eq!(count(), before, "descriptors have leaked");
}

/// Chooses one input in eight for a check that costs more than the rest of a run.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Sample(u8);

impl Sample {
    pub fn is_chosen(self) -> bool {
        self.0 % 8 == 7
    }
}
