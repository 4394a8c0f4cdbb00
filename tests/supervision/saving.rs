//! A VM is saved to a file, and restored with a new passt.

use std::io::{BufRead, BufReader, Write};

use super::*;

#[test]
#[ignore = "needs root, for a lab, and QEMU"]
fn a_saved_vm_comes_back_with_its_connection() {
    lab_within(Duration::from_secs(240), || {
        let listener = REMOTE.listen((FAR4, 7000));
        let start = |arguments: &str| {
            let passt = daemon("passt", "--vhost-user --one-off --socket vm.socket");
            start_repair_helper("vm.socket");
            let network = Qemu::network(Link::VhostUser, "vm.socket");
            let script = format!("socat -t 60 TCP:{FAR4}:7000 EXEC:cat");
            (
                passt,
                Qemu::start(&format!("{network} {arguments}"), &script),
            )
        };
        let (mut passt, vm) = start("");
        vm.wait_for("JOB-START");
        let peer = accept(&listener);
        peer.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let echo = |text: &str| {
            writeln!(&peer, "{text}").unwrap();
            assert_eq!(BufReader::new(&peer).lines().next().unwrap().unwrap(), text);
        };
        echo("before");
        vm.monitor("migrate_set_parameter max-bandwidth 2G");
        vm.monitor("migrate file:vm.state");
        within(Duration::from_secs(100), "the VM is saved", || {
            vm.monitor("info migrate").contains("completed")
        });
        vm.monitor("quit");
        passt.wait();

        let (_, vm) = start("-incoming file:vm.state");
        within(Duration::from_secs(100), "the VM runs", || {
            vm.monitor("info status").contains("running")
        });
        echo("after");
        vm.monitor("quit");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn one_off_ends_a_source_without_connections() {
    lab(|| {
        let mut vm = Move::prepare("--one-off");
        let source = vm.transfer_state();
        assert!(vm.guest.daemon.is_alive());
        drop(source);
        vm.guest.daemon.wait();
    });
}
