//! Closing the Unix sockets of other processes with Landlock, which can since Linux 7.1.
//!
//! Abstract sockets need nothing: each network namespace has its own.

use std::io;
use std::path::PathBuf;

use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError,
};

pub(super) fn can_close_sockets() -> bool {
    ruleset().is_ok()
}

/// Sockets that this process and its descendants make stay open to them.
pub(super) fn close_sockets_but(allowed: &[PathBuf]) -> io::Result<()> {
    let restrict = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        // Unless it is allowed, any ruleset forbids moving a file to another folder.
        let mut rules =
            ruleset()?.add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?;
        for path in allowed {
            rules = rules.add_rule(PathBeneath::new(PathFd::new(path)?, AccessFs::ResolveUnix))?;
        }
        rules.no_new_privs(false).restrict_self()?;
        Ok(())
    };
    restrict().map_err(io::Error::other)
}

fn ruleset() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::ResolveUnix | AccessFs::Refer)?
        .create()
}
