//! The process that binds ports below 1024 for us.
//!
//! `CAP_NET_BIND_SERVICE` counts for the host's ports only in the caller's user namespace, which
//! the sandbox has to leave. This helper stays there with that one capability. It is handed a
//! socket and an address, and answers with the `errno` of `bind`.

use std::io::{self};
use std::net::SocketAddrV6;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use passt_inany::{Endpoint, Port};
use passt_linux::Socket;
use passt_sandbox::{Keep, Profile};

use super::channel::{self, Requester};
use crate::error::{Context, Result};

/// The helper ends when this is dropped.
pub(crate) struct Binder(Requester);

impl Binder {
    /// Moves the capability to a helper, if we have it and are going to lose it.
    #[allow(unsafe_code)]
    pub(crate) fn start_if_needed() -> Result<Option<Self>> {
        if passt_sandbox::is_namespace_admin() || !passt_sandbox::can_bind_low_ports() {
            return Ok(None);
        }
        let (ours, theirs) = channel::pair().context("cannot start the helper for low ports")?;
        let (name, kept) = (c"port-binder", [theirs.as_raw_fd()]);
        let body = move || theirs.serve(|request, socket| bind(request, socket).map(|()| None));
        // SAFETY: the body uses only its end of the channel and what arrives there.
        unsafe { passt_sandbox::fork_helper(name, Profile::Binder, Keep::LowPorts, &kept, body) }?;
        passt_sandbox::give_up_low_ports()?;
        Ok(Some(Self(ours)))
    }

    /// Without the helper, this fails as `bind` itself did.
    pub(crate) fn bind(
        &mut self,
        socket: BorrowedFd<'_>,
        local: Endpoint,
        scope: u32,
    ) -> io::Result<()> {
        let local = SocketAddrV6::new(local.addr.to_v6(), local.port.0, 0, scope);
        let outcome = self.0.ask(local.to_string().as_bytes(), Some(socket));
        outcome.ok_or(Errno::EACCES)?.map(drop)
    }
}

/// Takes only IP addresses: we still see the file system, where a Unix socket would be bound.
fn bind(request: &[u8], socket: Option<OwnedFd>) -> io::Result<()> {
    let local = str::from_utf8(request)
        .ok()
        .and_then(|text| text.parse::<SocketAddrV6>().ok());
    let (local, socket) = local.zip(socket).ok_or(Errno::EINVAL)?;
    let endpoint = Endpoint::new((*local.ip()).into(), Port(local.port()));
    Socket::from_fd(socket, endpoint.addr.family()).bind(endpoint, local.scope_id())
}
