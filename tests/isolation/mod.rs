//! The sandbox, the helper processes, and a spawned command's namespaces.

pub(crate) mod command;
pub(crate) mod confinement;
mod helpers;
mod launch;
mod levels;
pub(crate) mod namespaces;
pub(crate) mod sandbox;
mod vm_tap;
