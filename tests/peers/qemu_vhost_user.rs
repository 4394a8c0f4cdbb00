//! What QEMU and a real driver do to a vhost-user back end, beyond carrying traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};

use passt_testkit::*;

/// Compiles `source`, and sends the program to the next client of `listener`.
fn send_program(listener: &TcpListener, source: &str) {
    std::fs::write("program.c", source).unwrap();
    sh("cc -o program program.c");
    let download = accept(listener);
    send_all(&download, &std::fs::read("program").unwrap());
    download.shutdown(Shutdown::Write).unwrap();
}

fn boot(options: &str, arguments: &str, script: &str) -> Qemu {
    let (_, socket) = Link::VhostUser.passt(options);
    let network = Qemu::network(Link::VhostUser, &socket);
    let vm = Qemu::start(&format!("{network} {arguments}"), script);
    vm.wait_for("JOB-START");
    vm
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_guest_with_native_xdp_keeps_tcp_and_udp() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, "203.0.113.4");
        let listener = REMOTE.listen((FAR4, 7000));
        let script = format!(
            "socat -u TCP:{FAR4}:7000 CREATE:/xdp; chmod +x /xdp
             {{ /xdp & }} | cat
             nslookup -type=a name.lab.test
             socat -t 60 TCP:{FAR4}:7000 EXEC:cat"
        );
        let vm = boot("--mtu 1500", "", &script);
        send_program(&listener, include_str!("attach_xdp.c"));

        vm.wait_for("XDP-ATTACHED");
        let echo = accept(&listener);
        transfer(&echo, &echo, 4 * MIB);
        assert_contains(&vm.finish(), &["203.0.113.4"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn memory_comes_and_goes_in_more_than_eight_regions() {
    lab(|| {
        let listener = REMOTE.listen((FAR4, 7000));
        let script = format!("socat -t 60 TCP:{FAR4}:7000 EXEC:cat");
        let vm = boot("", "-m 256,slots=16,maxmem=4G", &script);
        let echo = accept(&listener);
        let transfer = Transfer::start(&echo, &echo, 4 * MIB);
        for slot in 0..12 {
            let backend = format!("memory-backend-memfd,id=m{slot},size=128M,share=on");
            assert_eq!(vm.monitor(&format!("object_add {backend}")), "");
            assert_eq!(
                vm.monitor(&format!("device_add pc-dimm,id=d{slot},memdev=m{slot}")),
                ""
            );
        }
        transfer.finish();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn connections_go_on_while_the_guest_changes_its_number_of_queues() {
    lab(|| {
        let listener = REMOTE.listen((FAR4, 7000));
        let script = format!(
            "socat -u TCP:{FAR4}:7000 CREATE:/channels; chmod +x /channels
             while /channels 1 && sleep 0.2 && /channels 2; do echo CHANGED; sleep 0.5; done &
             for cpu in 1 2; do taskset $cpu socat -t 60 TCP:{FAR4}:7000 EXEC:cat & jobs=\"$jobs $!\"; done
             wait $jobs"
        );
        let (_, socket) = Link::VhostUser.passt("--threads 2");
        let network = Qemu::network(Link::VhostUser, &socket)
            .replace("chardev=c", "chardev=c,queues=2")
            .replace("netdev=n", "netdev=n,mq=on");
        let vm = Qemu::start(&format!("{network} -smp 2"), &script);
        vm.wait_for("JOB-START");
        send_program(&listener, include_str!("set_channels.c"));

        let echoes = [accept(&listener), accept(&listener)];
        while vm.console().matches("CHANGED").count() < 4 {
            assert!(!vm.console().contains("FAILED"), "{}", vm.console());
            let data = noise(MIB / 4);
            for mut echo in &echoes {
                echo.write_all(&data).unwrap();
                let mut back = vec![0; data.len()];
                echo.read_exact(&mut back).unwrap();
                assert_same(&back, &data);
            }
        }
    });
}
