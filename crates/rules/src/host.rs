//! What the rules need to know about the host.

use passt_inany::{Addr, PerFamily, Prefix};

/// The host's network at one moment.
///
/// The *template* is the interface whose configuration the guest is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostView {
    /// Every address that the host has, on any interface.
    pub addresses: Vec<Prefix>,
    /// Ranges that the host delivers to itself, such as a subnet on its loopback interface.
    pub local: Vec<Prefix>,
    /// The subnets that the host is attached to.
    pub on_link: Vec<Prefix>,
    /// The template's address.
    pub primary: PerFamily<Option<Addr>>,
    /// The template's index, or 0 without a template.
    pub interface_index: PerFamily<u32>,
    /// The host's resolvers, in order of preference.
    pub resolvers: Vec<Resolver>,
}

/// A DNS server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resolver {
    /// Its address.
    pub addr: Addr,
    /// The index of the interface that leads to a link-local address, otherwise 0.
    pub scope: u32,
}
