//! The host's memberships on the guest's behalf.
//!
//! Listeners do not join. A listener hears whatever group anyone on the host is in, so one
//! membership serves all forwarded ports, and sockets without a port hold it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use passt_autoconf::Membership;
use passt_inany::Family;
use passt_rules::Protocol;
use slab::Slab;

use crate::io::{Counter, Env, Side, Socket};

/// A membership on the interface with this index, or on the kernel's choice for index 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Join {
    pub(super) member: Membership,
    pub(super) interface: u32,
}

impl Join {
    fn kind(&self) -> HolderKind {
        HolderKind {
            family: self.member.group.family(),
            names_sources: self.member.source.is_some(),
        }
    }

    fn apply(&self, socket: &dyn Socket) -> io::Result<()> {
        let socket = socket.kernel().ok_or(io::ErrorKind::Unsupported)?;
        socket.join_group(self.member.group, self.member.source, self.interface)
    }
}

/// A socket cannot have one group both for any source and for named ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct HolderKind {
    family: Family,
    names_sources: bool,
}

/// A socket that holds as many memberships as the kernel lets it.
#[derive(Debug)]
struct Holder {
    socket: Box<dyn Socket>,
    kind: HolderKind,
    count: usize,
}

#[derive(Debug, Default)]
pub(super) struct Joins {
    /// Each with the index of its holder.
    joined: BTreeMap<Join, usize>,
    holders: Slab<Holder>,
}

impl Joins {
    /// Joins and leaves until the host has what is `wanted`, as far as it can be had.
    pub(super) fn set(&mut self, wanted: &BTreeSet<Join>, env: &mut Env) {
        let obsolete: Vec<_> = (self.joined)
            .extract_if(.., |join, _| !wanted.contains(join))
            .collect();
        for (join, holder) in obsolete {
            self.leave(&join, holder);
        }
        for join in wanted {
            if !self.joined.contains_key(join)
                && let Err(error) = self.join(join, env)
            {
                let group = join.member.group;
                let message = format_args!("the host cannot join {group} for the guest: {error}");
                env.note(Counter::GroupsRefused, message);
            }
        }
    }

    fn join(&mut self, join: &Join, env: &mut Env) -> io::Result<()> {
        let index = match self.join_with_a_holder(join)? {
            Some(index) => index,
            None => {
                let kind = join.kind();
                let socket = env.socket(Side::Host, kind.family, Protocol::Udp)?;
                join.apply(&*socket)?;
                let count = 0;
                self.holders.insert(Holder {
                    socket,
                    kind,
                    count,
                })
            }
        };
        self.holders[index].count += 1;
        self.joined.insert(*join, index);
        Ok(())
    }

    /// Returns the holder that had room, if any.
    fn join_with_a_holder(&self, join: &Join) -> io::Result<Option<usize>> {
        let suitable = self.holders.iter().filter(|(_, it)| it.kind == join.kind());
        for (index, holder) in suitable {
            match join.apply(&*holder.socket) {
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ENOMEM)) => {}
                result => return result.map(|()| Some(index)),
            }
        }
        Ok(None)
    }

    fn leave(&mut self, join: &Join, index: usize) {
        let holder = &mut self.holders[index];
        holder.count -= 1;
        if holder.count == 0 {
            self.holders.remove(index);
        } else if let Some(socket) = holder.socket.kernel() {
            // It fails only if the interface is gone, and the membership with it.
            let _ = socket.leave_group(join.member.group, join.member.source, join.interface);
        }
    }
}
