//! The user units that the packages ship.

use std::fs;

use super::*;

const SOCKET_UNIT: &str = include_str!("../../xtask/dist/systemd/passt@.socket");
const SERVICE_UNIT: &str = include_str!("../../xtask/dist/systemd/passt@.service");

/// The value of `key`, as it is for the instance `vm`.
fn setting(unit: &str, key: &str) -> String {
    let value = unit
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
        .unwrap();
    value
        .replace("%t", SCRATCH)
        .replace("%i", "vm")
        .replace("/usr/bin", BIN)
}

#[test]
#[ignore = "needs root, for a lab, and systemd's tools"]
fn the_units_are_valid() {
    lab(|| {
        fs::write("passt@.socket", SOCKET_UNIT).unwrap();
        fs::write("passt@.service", SERVICE_UNIT.replace("/usr/bin", BIN)).unwrap();
        let ran = as_user(
            "XDG_RUNTIME_DIR=$PWD systemd-analyze verify --user --man=no ./passt@vm.socket ./passt@vm.service",
        );
        assert!(!ran.stderr.contains("passt@"), "{}", ran.stderr);
        ran.success();
    });
}

#[test]
#[ignore = "needs root, for a lab, systemd's tools and QEMU"]
fn a_vm_activates_the_service() {
    lab(|| {
        let (manager, socket) = (service_manager(), setting(SOCKET_UNIT, "ListenStream"));
        let start = setting(SERVICE_UNIT, "ExecStart").replace("$PASST_OPTIONS", "--vhost-user");
        let mut passt = spawn_as_user(&format!(
            "systemd-socket-activate -l {socket} -E NOTIFY_SOCKET={SCRATCH}/notify {start}"
        ));
        eventually("the socket is there", || fs::exists(&socket).unwrap());
        let listener = REMOTE.listen((FAR4, 7000));
        let vm = Qemu::start(
            &Qemu::network(Link::VhostUser, &socket),
            &format!("socat -u TCP:{FAR4}:7000 -"),
        );
        assert_eq!(notification(&manager), "READY=1\n");
        vm.wait_for("JOB-START");
        send_all(&accept(&listener), b"hello\n");
        assert_eq!(vm.finish(), "hello\n");
        assert!(fs::exists(format!("{socket}.repair")).unwrap());
        passt.signal(Signal::SIGTERM);
        assert_eq!(notification(&manager), "STOPPING=1\n");
        assert_eq!(passt.wait(), Some(0));
    });
}
