//! passt under a supervisor, in a container, and through a VM's life.

mod contained;
mod readiness;
mod saving;
mod systemd;

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use passt_testkit::*;

/// A socket for `NOTIFY_SOCKET=notify`.
fn service_manager() -> UnixDatagram {
    let socket = UnixDatagram::bind("notify").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(15)))
        .unwrap();
    sh("chown lab: notify");
    socket
}

fn notification(manager: &UnixDatagram) -> String {
    let mut message = [0; 100];
    let len = manager.recv(&mut message).expect("no notification");
    String::from_utf8_lossy(&message[..len]).into()
}

/// Connects to `socket` as a VMM, is seen in the status, and leaves again.
fn attach_and_leave(socket: &str, control: &str) {
    let is_attached = || status(control)["link"]["attached"].as_bool().unwrap();
    let vmm = std::os::unix::net::UnixStream::connect(socket).unwrap();
    eventually("the VMM is attached", is_attached);
    drop(vmm);
    eventually("the VMM has gone", || !is_attached());
}
