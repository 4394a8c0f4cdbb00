//! Installing a list of allowed system calls.

use std::collections::BTreeMap;
use std::{env, io};

use nix::sys::prctl;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::Profile;
use crate::error::{Result, Step};
use crate::syscalls::Arguments;

/// Allows every thread only the system calls of `profile`; any other ends the process.
///
/// The process also becomes unable to gain privileges, to dump core, and to be
/// traced by its user's other processes.
pub fn restrict(profile: Profile) -> Result<()> {
    let step = "install the seccomp filter";
    prctl::set_dumpable(false).step("forbid tracing")?;
    let program = compile(profile).map_err(io::Error::other).step(step)?;
    seccompiler::apply_filter_all_threads(&program)
        .map_err(|error| match error {
            seccompiler::Error::Prctl(cause) | seccompiler::Error::Seccomp(cause) => cause,
            other => io::Error::other(other),
        })
        .policed_step(step)
        .map_err(|error| error.advise(&[libc::EINVAL], "The kernel needs CONFIG_SECCOMP_FILTER"))
}

fn compile(profile: Profile) -> Result<BpfProgram, BackendError> {
    let calls = profile
        .calls()
        .map(|call| Ok((call.number, rules(call.arguments)?)));
    let calls = calls.collect::<Result<BTreeMap<_, _>, BackendError>>()?;
    let architecture = env::consts::ARCH.try_into()?;
    SeccompFilter::new(
        calls,
        SeccompAction::KillProcess,
        SeccompAction::Allow,
        architecture,
    )?
    .try_into()
}

/// Alternatives, of which one must hold; none means any arguments.
fn rules(arguments: Arguments) -> Result<Vec<SeccompRule>, BackendError> {
    let rule = |index, comparison, value: u32| {
        let condition =
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value.into());
        SeccompRule::new(vec![condition?])
    };
    match arguments {
        Arguments::Any => Ok(Vec::new()),
        Arguments::OneOf { index, values } => values
            .iter()
            .map(|value| rule(index, SeccompCmpOp::Eq, *value))
            .collect(),
        Arguments::Without { index, bits } => {
            Ok(vec![rule(index, SeccompCmpOp::MaskedEq(bits.into()), 0)?])
        }
    }
}
