//! TFTP, and QEMU's iPXE booting by `--dhcp-boot`.

use std::fs::{self, File};
use std::time::Duration;

use passt_testkit::*;

const ROOT: &str = "/run/lab/boot";

on_every_link!(curl_fetches_by_tftp);
on_links!(qemu_boots_by_tftp: stream Stream, vhost_user VhostUser);
on_links!(qemu_boots_by_http: stream Stream, vhost_user VhostUser);

/// Serves [`ROOT`] by TFTP from `machine`. Each transfer comes from a port of its own.
fn serve_tftp(machine: &Net) {
    fs::create_dir_all(ROOT).unwrap();
    machine.sh(&format!(
        "dnsmasq -C /dev/null --port=0 --pid-file= --user=root --enable-tftp --tftp-root={ROOT}"
    ));
}

fn serve_http(machine: &Net) {
    fs::create_dir_all(ROOT).unwrap();
    machine.sh(&format!("busybox httpd -p 80 -h {ROOT}"));
}

/// Boots a VM without a disk, whose first file is a script that must load a second one whole.
fn assert_boots(link: Link, options: &str) {
    fs::write(format!("{ROOT}/payload"), noise(200_000)).unwrap();
    let script = "#!ipxe\nimgfetch payload\nimgstat payload\necho BOOTED\nprompt\n";
    fs::write(format!("{ROOT}/first.ipxe"), script).unwrap();

    let (_, socket) = link.passt(options);
    let network = Qemu::network(link, &socket).replace("romfile=,", "bootindex=0,");
    let console = scratch("console");
    let command = format!(
        "exec qemu-system-x86_64 -accel tcg -m 64 -nodefaults -nographic -serial stdio -no-reboot \
         -object memory-backend-memfd,id=m,share=on,size=64M -numa node,memdev=m {network}"
    );
    let qemu = Process::spawn(shell(&command).stdout(File::create(&console).unwrap()));
    let shown = || String::from_utf8_lossy(&fs::read(&console).unwrap()).into_owned();
    within(Duration::from_secs(100), "iPXE is done", || {
        !qemu.is_alive()
            || ["BOOTED", "No bootable device"]
                .iter()
                .any(|end| shown().contains(end))
    });
    assert_contains(&shown(), &["payload : 200000 bytes", "BOOTED"]);
}

fn qemu_boots_by_tftp(link: Link) {
    serve_tftp(REMOTE);
    assert_boots(link, &format!("-4 --dhcp-boot first.ipxe,{FAR4}"));
}

fn qemu_boots_by_http(link: Link) {
    serve_http(REMOTE);
    assert_boots(link, &format!("-4 --dhcp-boot http://{FAR4}/first.ipxe"));
}

#[test]
#[ignore = "needs root, for a lab"]
fn qemu_boots_from_the_hosts_loopback_if_no_server_is_named() {
    lab(|| {
        serve_tftp(HOST);
        assert_boots(Link::Stream, "--dhcp-boot first.ipxe");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn qemu_boots_by_dhcpv6() {
    lab(|| {
        serve_http(REMOTE);
        assert_boots(
            Link::Stream,
            &format!("-6 --dhcp-boot http://[{FAR6}]/first.ipxe"),
        );
    });
}

fn curl_fetches_by_tftp(link: Link) {
    serve_tftp(REMOTE);
    let file = noise(100_000);
    fs::write(format!("{ROOT}/file"), &file).unwrap();
    let guest = Guest::start(link, "");
    for server in [FAR4.to_string(), format!("[{FAR6}]")] {
        let copy = scratch("copy");
        guest.sh(&format!("curl -sS -m 30 -o {copy} 'tftp://{server}/file'"));
        assert_same(&fs::read(copy).unwrap(), &file);
    }
}
