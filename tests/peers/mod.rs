//! Real QEMU and Podman.

pub(crate) mod podman;
pub(crate) mod qemu;
pub(crate) mod qemu_vhost_user;
