//! Compiling a profile into a seccomp filter.
//!
//! The kernel runs a new filter once for every system call that it has, to cache the verdicts.
//! So the filter is a binary search, which the kernel installs in 0.1 ms. The plain lists that
//! seccompiler makes take 0.7 ms, an eighth of pasta's start-up.

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};

use crate::Profile;
use crate::syscalls::{AUDIT_ARCH, Arguments, Call};

type BpfProgram = Vec<sock_filter>;

const REFUSE: u32 = SECCOMP_RET_ERRNO | libc::EACCES as u32;

/// Where a call is listed twice, the later entry holds.
pub(crate) fn compile(profile: Profile) -> io::Result<BpfProgram> {
    let mut program = Program::default();
    let [kill, refuse, allow] = [SECCOMP_RET_KILL_PROCESS, REFUSE, SECCOMP_RET_ALLOW]
        .map(|verdict| program.statement(BPF_RET, verdict));
    let refused = profile.refused().map(|call| (call, refuse));
    let allowed = profile.allowed().map(|call| (call, allow));

    program.finish(AUDIT_ARCH, refused.chain(allowed), kill)
}

/// A filter that passes `calls` to a supervisor, and allows all others.
pub(crate) fn compile_supervised(calls: impl Iterator<Item = Call>) -> io::Result<BpfProgram> {
    let mut program = Program::default();
    let [allow, notify] = [SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF]
        .map(|verdict| program.statement(BPF_RET, verdict));
    program.finish(AUDIT_ARCH, calls.map(|call| (call, notify)), allow)
}

/// A filter that fails the `calls` of `arch` with `EPERM`, and allows all others.
pub(crate) fn compile_refusing(
    arch: u32,
    calls: impl Iterator<Item = Call>,
) -> io::Result<BpfProgram> {
    let mut program = Program::default();
    let [allow, refuse] = [SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO | libc::EPERM as u32]
        .map(|verdict| program.statement(BPF_RET, verdict));
    program.finish(arch, calls.map(|call| (call, refuse)), allow)
}

/// An instruction's place, counted from the end.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Label(usize);

/// Instructions, last first. Jumps only go forward, so each target is known before its jump.
#[derive(Default)]
struct Program(Vec<sock_filter>);

impl Program {
    /// Sends each call to its verdict, and all else, another architecture included, to `other`.
    fn finish(
        mut self,
        arch: u32,
        calls: impl Iterator<Item = (Call, Label)>,
        other: Label,
    ) -> io::Result<BpfProgram> {
        // Each entry holds from its number up to the next entry's.
        let mut ranges = BTreeMap::from([(0, other)]);
        for (call, verdict) in calls {
            let number = call.number as u32;
            ranges.insert(number, self.check(call.arguments, verdict, other)?);
            ranges.entry(number + 1).or_insert(other);
        }
        let mut ranges = Vec::from_iter(ranges);
        ranges.dedup_by_key(|(_, target)| *target);
        self.search(&ranges)?;
        let native = self.load(offset_of!(seccomp_data, nr));
        self.jump(BPF_JEQ, arch, native, other)?;
        self.load(offset_of!(seccomp_data, arch));
        Ok(self.0.into_iter().rev().collect())
    }

    fn push(&mut self, code: u32, k: u32, [jt, jf]: [u8; 2]) -> Label {
        let code = code as u16;
        self.0.push(sock_filter { code, jt, jf, k });
        Label(self.0.len())
    }

    fn statement(&mut self, code: u32, k: u32) -> Label {
        self.push(code, k, [0, 0])
    }

    /// Reads a word of `seccomp_data`, and goes on with the instruction that was added last.
    fn load(&mut self, offset: usize) -> Label {
        self.statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
    }

    fn jump(&mut self, test: u32, k: u32, then: Label, otherwise: Label) -> io::Result<Label> {
        let distance = |to: Label| {
            u8::try_from(self.0.len() - to.0).map_err(|_| io::Error::other("it is too long"))
        };
        Ok(self.push(BPF_JMP | test, k, [distance(then)?, distance(otherwise)?]))
    }

    /// Goes to `pass` if a call's arguments meet the condition.
    fn check(&mut self, arguments: Arguments, pass: Label, fail: Label) -> io::Result<Label> {
        let index = match arguments {
            Arguments::Any => return Ok(pass),
            Arguments::OneOf { index, values } => {
                let mut next = fail;
                for value in values {
                    next = self.jump(BPF_JEQ, *value, pass, next)?;
                }
                index
            }
            Arguments::Without { index, bits } => {
                self.jump(BPF_JSET, bits, fail, pass)?;
                index
            }
        };
        let argument = offset_of!(seccomp_data, args) + size_of::<u64>() * usize::from(index);
        let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
        Ok(self.load(argument + low_half))
    }

    /// Goes to the target of the range that holds the loaded number.
    fn search(&mut self, ranges: &[(u32, Label)]) -> io::Result<Label> {
        if let [(_, only)] = ranges {
            return Ok(*only);
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let (above, below) = (self.search(high)?, self.search(low)?);
        self.jump(BPF_JGE, high[0].0, above, below)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROFILES: [Profile; 11] = [
        Profile::Passt,
        Profile::VhostUser,
        Profile::Pasta,
        Profile::Follower,
        Profile::Repair,
        Profile::MovingFollower,
        Profile::Init,
        Profile::Binder,
        Profile::Broker,
        Profile::SocketBroker,
        Profile::RuleWriter,
    ];
    /// The x32 ABI has the architecture of x86-64, and this bit in its numbers.
    const X32: u32 = 1 << 30;

    /// Runs a filter as the kernel would. The high half of every argument is all ones.
    fn run(filter: &[sock_filter], arch: u32, number: u32, args: [u32; 6]) -> u32 {
        let mut data = vec![number, arch, 0, 0];
        for low in args {
            let bytes = (u64::MAX << 32 | u64::from(low)).to_ne_bytes();
            data.extend(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes));
        }
        let (mut next, mut loaded) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter[next];
            let mut holds = true;
            match code {
                0x06 => return k,
                0x20 => loaded = data[k as usize / 4],
                0x15 => holds = loaded == k,
                0x35 => holds = loaded >= k,
                0x45 => holds = loaded & k != 0,
                _ => unreachable!("opcode {code:#x}"),
            }
            next += 1 + usize::from(if holds { jt } else { jf });
        }
    }

    /// Each listed call by its number, with its verdict.
    fn verdicts(profile: Profile) -> BTreeMap<u32, (Call, u32)> {
        let refused = profile.refused().map(|call| (call, REFUSE));
        let allowed = profile.allowed().map(|call| (call, SECCOMP_RET_ALLOW));
        let entries = refused.chain(allowed);
        entries
            .map(|entry| (entry.0.number as u32, entry))
            .collect()
    }

    fn listed(entry: Option<&(Call, u32)>, args: [u32; 6]) -> u32 {
        let is_met = |call: Call| match call.arguments {
            Arguments::Any => true,
            Arguments::OneOf { index, values } => values.contains(&args[usize::from(index)]),
            Arguments::Without { index, bits } => args[usize::from(index)] & bits == 0,
        };
        let met = entry.filter(|(call, _)| is_met(*call));
        met.map_or(SECCOMP_RET_KILL_PROCESS, |(_, verdict)| *verdict)
    }

    /// Each single bit and each value that a profile names, in each place.
    fn telling_arguments(profile: Profile) -> Vec<[u32; 6]> {
        let mut values = Vec::from_iter((0..32).map(|bit| 1 << bit));
        for call in profile.allowed().chain(profile.refused()) {
            if let Arguments::OneOf { values: named, .. } = call.arguments {
                values.extend(named);
            }
        }
        let placed = |value, place| std::array::from_fn(|at| if at == place { value } else { 0 });
        let everywhere = |value| (0..6).map(move |place| placed(value, place));
        values.into_iter().flat_map(everywhere).collect()
    }

    #[test]
    fn a_filter_says_what_its_lists_say() {
        let arch = AUDIT_ARCH;
        for profile in PROFILES {
            let (filter, verdicts) = (compile(profile).unwrap(), verdicts(profile));
            let verify = |number, args| {
                let verdict = run(&filter, arch, number, args);
                let expected = listed(verdicts.get(&number), args);
                assert_eq!(verdict, expected, "{profile:?}: {number} with {args:?}");
            };
            for number in (0..1024).chain(X32..X32 + 1024).chain([u32::MAX]) {
                verify(number, [0; 6]);
            }
            for args in telling_arguments(profile) {
                for (number, (call, _)) in &verdicts {
                    if !matches!(call.arguments, Arguments::Any) {
                        verify(*number, args);
                    }
                }
            }
        }
    }

    #[test]
    fn another_architecture_may_call_nothing() {
        const I386: u32 = 0x4000_0003;
        let filter = compile(Profile::Pasta).unwrap();
        for number in 0..1024 {
            assert_eq!(run(&filter, I386, number, [0; 6]), SECCOMP_RET_KILL_PROCESS);
        }
    }
}
