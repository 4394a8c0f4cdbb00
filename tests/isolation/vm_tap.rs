//! A VMM that knows only taps.

use std::fs;
use std::os::unix::net::UnixListener;

use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn the_vmm_has_a_tap_and_no_way_out() {
    lab(|| {
        let _listeners = [REMOTE.listen((FAR4, 7000)), HOST.listen("127.0.0.1:7000")];
        let _socket = UnixListener::bind("outside").unwrap();
        sh("chmod 777 outside");
        let script = format!(
            "for to in TCP:{FAR4}:7000 TCP:127.0.0.1:7000 UNIX:outside; do socat -u /dev/null $to && echo $to; done
             ip address add 192.0.2.9/24 dev pasta-bridge && echo configured
             socat -u /dev/null TUN,tun-name=vm0,tun-type=tap 2>&1 | grep TUNSETIFF
             ip -brief address | grep -v ^lo | grep /; ip -brief link show vm0 | cut -c-3"
        );
        let ran = as_user(&format!("pasta --vm-tap vm0 -- sh -c '{script}'"));
        assert_eq!(ran.success(), "vm0\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn qemu_on_the_tap_is_the_guest() {
    lab(|| {
        let listeners = FAR.map(|far| REMOTE.listen((far, 7000)));
        let job = format!(
            "cat /tmp/lease; until ping -c 1 -W 1 {FAR6} 2>/dev/null; do sleep 0.2; done; echo CONNECTING
             socat -t 60 TCP:{FAR4}:7000 EXEC:cat; socat -t 60 TCP:[{FAR6}]:7000 EXEC:cat
             socat -d -d -t 60 TCP-LISTEN:22 EXEC:cat 2>&1"
        );
        fs::write("job", job).unwrap();
        sh(&format!(
            "install -m 644 {:?} kernel; install -m 644 {:?} initrd",
            cache::kernel(),
            cache::initrd()
        ));
        let mut pasta = spawn_as_user(
            "pasta --vm-tap vm0 -t 2222:22 -- qemu-system-x86_64 -accel tcg -cpu max -m 256 -nodefaults \
             -display none -no-reboot -serial file:console -kernel kernel -initrd initrd \
             -append \"console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check job=$(base64 -w0 job)\" \
             -netdev tap,id=n,ifname=vm0,script=no,downscript=no -device virtio-net-pci,netdev=n,romfile=",
        );
        let console = || fs::read_to_string("console").unwrap_or_default();
        let await_text = |text| {
            within(std::time::Duration::from_secs(100), text, || {
                console().contains(text)
            })
        };

        await_text("CONNECTING");
        for listener in &listeners {
            let echo = accept(listener);
            transfer(&echo, &echo, 2 * MIB);
        }
        await_text("listening on");
        // The guest has had a router advertisement, which must have given the VMM nothing.
        let addresses = sh("cat /proc/$(pgrep -u lab qemu-system)/net/if_inet6");
        assert_eq!(addresses.lines().count(), 1, "{addresses}");
        let echo = REMOTE.connect((HOST4, 2222)).unwrap();
        transfer(&echo, &echo, MIB);
        assert_eq!(pasta.wait(), Some(0));
        assert_contains(&console(), &[&format!("ip={HOST4}/24 router={GATEWAY4}")]);
    });
}
