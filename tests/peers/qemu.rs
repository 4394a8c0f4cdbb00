//! A Linux VM in QEMU, which configures itself and carries traffic.

use passt_testkit::*;

on_passt_links!(a_vm_configures_itself_and_carries_traffic);
on_links!(a_vm_with_an_ordinary_mtu_does_too: stream Stream, vhost_user VhostUser);

fn a_vm_configures_itself_and_carries_traffic(link: Link) {
    boot(link, 65520);
}

fn a_vm_with_an_ordinary_mtu_does_too(link: Link) {
    boot(link, 1500);
}

fn boot(link: Link, mtu: u16) {
    Dns::serve(REMOTE, FAR4, "203.0.113.4");
    Dns::serve(REMOTE, FAR6, "203.0.113.6");
    let listeners = FAR.map(|far| REMOTE.listen((far, 7000)));
    let (_, socket) = link.passt(&format!("--mtu {mtu} --hostname box -t 2222:22"));
    let script = format!(
        "cat /tmp/lease
         until ping -c 1 -W 1 {FAR6} 2>/dev/null; do sleep 0.2; done
         ping -c 1 {FAR4}
         nslookup -type=a name.lab.test; nslookup -type=a name.lab.test {FAR6}
         echo CONNECTING
         socat -t 60 TCP:{FAR4}:7000 EXEC:cat; socat -t 60 TCP:[{FAR6}]:7000 EXEC:cat
         socat -d -d -t 60 TCP-LISTEN:22 EXEC:cat 2>&1"
    );
    let vm = Qemu::start(&Qemu::network(link, &socket), &script);

    vm.wait_for("CONNECTING");
    for listener in &listeners {
        let echo = accept(listener);
        transfer(&echo, &echo, 2 * MIB);
    }
    vm.wait_for("listening on");
    let echo = REMOTE.connect((HOST4, 2222)).unwrap();
    transfer(&echo, &echo, MIB);

    let lease = format!(
        "ip={HOST4}/24 router={GATEWAY4} mtu={mtu} dns={FAR4} search=lab.test hostname=box"
    );
    let [ping4, ping6] = FAR.map(|far| format!("bytes from {far}"));
    assert_contains(
        &vm.finish(),
        &[&lease, &ping4, &ping6, "203.0.113.4", "203.0.113.6"],
    );
}
