//! What a guest is told by DHCP, DHCPv6, router advertisements and ARP.

mod dhcp;
mod neighbours;
mod resolvers;

use std::fs;

use passt_testkit::*;

const BOTH_RESOLVERS: &str =
    "nameserver 198.51.100.1\nnameserver 2001:db8:2::1\nsearch lab.test other.test\n";

/// A guest whose interface is up, with nothing but a link-local address.
fn bare_guest(link: Link, options: &str) -> Guest {
    let name = if link == Link::Tap { "-I eth0" } else { "" };
    let guest = Guest::attach(link, &format!("{name} {options}"));
    guest.sysctl("net.ipv6.conf.eth0.accept_dad", "0");
    guest.ip("link set eth0 up");
    eventually("a link-local address", || {
        guest
            .sh("ip -6 address show eth0 -tentative")
            .contains("fe80::")
    });
    guest
}

/// dhclient for one IP version, with a script that only records the lease.
struct Client {
    process: Process,
    record: String,
}

impl Client {
    fn start(guest: &Net, version: u8) -> Self {
        let [script, record, conf, leases] = ["script", "record", "conf", "leases"].map(scratch);
        let note = format!("env | sed -n 's/^new_//p' >{record}.new; mv {record}.new {record}");
        fs::write(
            &script,
            format!("#!/bin/sh\ncase $reason in BOUND*) {note};; esac\n"),
        )
        .unwrap();
        let wanted = "request subnet-mask, routers, domain-name-servers, domain-search, host-name,
            interface-mtu, dhcp6.name-servers, dhcp6.domain-search, dhcp6.fqdn;";
        fs::write(&conf, wanted).unwrap();
        sh(&format!("chmod +x {script}; touch {leases}"));
        let process = guest.spawn(&format!(
            "dhclient -{version} -d -q --no-pid -sf {script} -cf {conf} -lf {leases} eth0"
        ));
        Self { process, record }
    }

    fn lease(mut self) -> String {
        let lease = eventually("a lease", || fs::read_to_string(&self.record));
        self.process.kill();
        lease
    }
}

fn lease(guest: &Net, version: u8) -> String {
    Client::start(guest, version).lease()
}

/// Only the client of `version` gets a lease.
fn assert_only_lease(guest: &Net, version: u8) {
    let other = Client::start(guest, if version == 4 { 6 } else { 4 });
    lease(guest, version);
    outlast(
        "dhclient's random delays before it asks and before it binds",
        2500,
    );
    assert!(other.process.is_alive() && fs::metadata(other.record).is_err());
}

/// The IPv6 routes of a guest that has heard a router advertisement.
fn advertised_routes(guest: &Net) -> String {
    eventually("a router advertisement", || {
        Some(guest.sh("ip -6 route")).filter(|routes| routes.contains("default via fe80::"))
    })
}

/// The MAC address that the guest finds for `neighbour`, if any.
fn mac_of(guest: &Net, neighbour: std::net::IpAddr) -> Option<String> {
    guest.udp_to((neighbour, 9)).send(b"").unwrap();
    let entry = guest.ip(&format!("neighbour show {neighbour}"));
    let mut words = entry
        .split_whitespace()
        .skip_while(|word| *word != "lladdr");
    words.nth(1).map(String::from)
}
