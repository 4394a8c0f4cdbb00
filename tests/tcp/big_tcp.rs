//! Downloads cross the tap in frames above 64 KiB, where the kernel takes them.

use std::net::IpAddr;

use passt_testkit::*;

/// Counts the packets above 64 KiB that enter `net`, per IP version.
fn count_big_packets(net: &Net) {
    net.sh(
        "nft 'add table inet big; add counter inet big v4; add counter inet big v6
            add chain inet big in { type filter hook prerouting priority -400; }
            add rule inet big in meta nfproto ipv4 meta length > 65535 counter name v4
            add rule inet big in meta nfproto ipv6 meta length > 65535 counter name v6'",
    );
}

fn saw_big_packets(net: &Net, far: IpAddr) -> bool {
    let name = if far.is_ipv4() { "v4" } else { "v6" };
    !net.sh(&format!("nft list counter inet big {name}"))
        .contains("packets 0 ")
}

/// The kernel's own ability decides what is right, so old kernels test the fallback.
fn assert_big_packets_if_supported(net: &Net, far: IpAddr) {
    let release = sh("uname -r");
    let mut numbers = release
        .split(['.', '-'])
        .map(|number| number.parse::<u32>().unwrap());
    let version = (numbers.next().unwrap(), numbers.next().unwrap());
    match (far, saw_big_packets(net, far)) {
        // Distributions have brought it to older kernels.
        (IpAddr::V4(_), saw) => assert!(saw || version < (6, 6)),
        (IpAddr::V6(_), saw) => assert_eq!(saw, version >= (7, 0)),
    }
}

fn download(net: &Net, far: IpAddr) {
    let (near, far) = net.pair(REMOTE, (far, 7000));
    transfer(&far, &near, 16 * MIB);
}

/// A container behind a bridge in `guest`, with masquerading, as Podman's networks have it.
fn behind_bridge(guest: &Guest, mtu: u16) -> Container {
    let container = Container::start();
    guest.sysctl("net.ipv4.ip_forward", "1");
    guest.sysctl("net.ipv6.conf.all.forwarding", "1");
    for net in [&**guest, &*container] {
        net.sysctl("net.ipv6.conf.default.accept_dad", "0");
    }
    let pid = container.holder.pid;
    guest.ip(&format!(
        "link add br0 mtu {mtu} up type bridge mcast_snooping 0
         link add port mtu {mtu} master br0 up type veth peer eth0 mtu {mtu} netns {pid}
         address add 10.88.0.1/24 dev br0; address add fd88::1/64 dev br0"
    ));
    container.ip(
        "link set eth0 up; address add 10.88.0.2/24 dev eth0; address add fd88::2/64 dev eth0
         route add default via 10.88.0.1; route add default via fd88::1",
    );
    guest.sh("nft 'add table inet nat; add chain inet nat out { type nat hook postrouting priority 100; }
              add rule inet nat out oifname eth0 masquerade'");
    container
}

#[test]
#[ignore = "needs root, for a lab"]
fn downloads_arrive_whole_in_big_frames() {
    lab(|| {
        let guest = Guest::pasta("");
        count_big_packets(&guest);
        for far in FAR {
            download(&guest, far);
            assert_big_packets_if_supported(&guest, far);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn big_frames_pass_a_bridge_and_nat() {
    lab(|| {
        let guest = Guest::pasta("");
        let container = behind_bridge(&guest, 65520);
        count_big_packets(&guest);
        for far in FAR {
            download(&container, far);
            assert_big_packets_if_supported(&guest, far);
        }
        for counter in [
            "IpInHdrErrors",
            "IpExtInTruncatedPkts",
            "IpFragFails",
            "Ip6InTooBigErrors",
        ] {
            assert_eq!(guest.counter(counter), 0, "{counter}");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_bridge_with_a_small_mtu_gets_frames_that_it_need_not_cut_up() {
    lab(|| {
        let guest = Guest::pasta("");
        let container = behind_bridge(&guest, 1500);
        count_big_packets(&guest);
        for far in FAR {
            download(&container, far);
            assert!(!saw_big_packets(&guest, far));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_capture_has_ordinary_frames_with_every_byte() {
    lab(|| {
        let guest = Guest::pasta("--pcap capture");
        download(&guest, FAR4);
        let lengths =
            sh("tcpdump -qnr - 'tcp src port 7000' <capture 2>/dev/null | awk '{ print $NF }'");
        let lengths: Vec<usize> = lengths.lines().map(|len| len.parse().unwrap()).collect();
        assert!(lengths.iter().all(|&len| len < 65535));
        assert!(lengths.iter().sum::<usize>() >= 16 * MIB);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_big_frame_that_the_kernel_refuses_is_not_lost() {
    lab(|| {
        let guest = without_large_pages(|| Guest::pasta(""));
        download(&guest, FAR4);
        assert_eq!(guest.counter("TcpExtTCPOFOQueue"), 0, "there was a gap");
    });
}
