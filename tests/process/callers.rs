//! The exact command lines of programs that run passt or pasta. Podman has a file of its own.

use std::io::{Read, Write};

use passt_testkit::*;

/// Sends a DHCP Discover with Rapid Commit and no hardware address, and returns the answer.
fn rapid_lease(link: &Frames, from: &str) -> Vec<u8> {
    let mut discover = vec![0; 236];
    discover[..3].copy_from_slice(&[1, 1, 6]);
    discover.extend([99, 130, 83, 99, 53, 1, 1, 80, 0, 255]);
    link.send(&frames::udp((from, 68), ("255.255.255.255", 67), &discover));
    link.udp_payload(68)
}

#[track_caller]
fn assert_lease(lease: &[u8], address: [u8; 4], options: &[(u8, &[u8])]) {
    assert_eq!(lease[16..20], address);
    for (code, value) in options {
        let option = [&[*code, value.len() as u8], *value].concat();
        assert!(
            lease[240..]
                .windows(option.len())
                .any(|found| found == option),
            "no {option:?}"
        );
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn rootlesskit() {
    lab(|| {
        as_user("pasta --version; pasta --host-lo-to-ns-lo --version").success();
        Dns::serve(REMOTE, FAR4, "203.0.113.1");
        let targets = ["PID", "--userns=/proc/PID/ns/user --netns=/proc/PID/ns/net"];
        for (target, port) in targets.into_iter().zip([8000, 8010]) {
            let guest = Container::start();
            let service = HOST.listen(("127.0.0.1", port));
            let target = target.replace("PID", &guest.holder.pid.to_string());
            as_user(&format!(
                "pasta --stderr --ns-ifname=tap0 --mtu=65520 --config-net --address=10.0.2.100 \
                 --netmask=24 --gateway=10.0.2.2 --dns-forward=10.0.2.3 --no-map-gw --ipv4-only \
                 --tcp-ports=auto --udp-ports=auto --host-lo-to-ns-lo {target}"
            ))
            .success();
            let state = guest.ip("address show tap0; route show");
            assert_contains(
                &state,
                &["10.0.2.100/24", "mtu 65520", "default via 10.0.2.2"],
            );
            assert_eq!(guest.lookup("10.0.2.3").unwrap(), "203.0.113.1");
            exchange(guest.pair(REMOTE, (FAR4, 7000)), MIB);
            // RootlessKit passes `--no-map-gw` to close the host's loopback.
            guest.connect(("127.0.0.1", port)).unwrap_err();
            drop(service);

            let published = guest.listen(("127.0.0.1", port + 1));
            let client = eventually("the port is forwarded", || {
                HOST.connect(("127.0.0.1", port + 1))
            });
            chat(&(client, accept(&published)));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn libvirt() {
    lab(|| {
        let options = "--one-off --socket vm --pid pid --mtu 1500 --interface eth0 --log-file log \
             --hostname vm --fqdn vm.lab.test --address 192.0.2.9 --netmask 24 \
             --address 2001:db8:1::9 --tcp-ports 192.0.2.2%eth0/2222:22,3000-3005:4000-4005,~3001 \
             --udp-ports %eth0/5000";
        // After a disconnect, libvirt runs the same command again.
        for mode in ["", "", "--vhost-user"] {
            as_user(&format!("passt {mode} {options}")).success();
            assert!(HOST.listens_on(2222) && HOST.listens_on(3002) && !HOST.listens_on(3001));
            let link = Frames::connect("vm");
            if mode.is_empty() {
                let told: [(u8, &[u8]); 3] =
                    [(1, &[255, 255, 255, 0]), (12, b"vm"), (26, &[5, 220])];
                assert_lease(&rapid_lease(&link, "0.0.0.0"), [192, 0, 2, 9], &told);
            }
            drop(link);
            Process::from_pid_file("pid").wait();
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn netdev_passt_with_every_option() {
    lab(|| {
        let (mut launcher, link) = Frames::as_input_of(
            "touch pid; exec passt --quiet --mtu 1500 --address 10.0.2.15 --netmask 255.255.255.0 \
             --mac-addr 52:55:0a:00:02:02 --gateway 10.0.2.2 --interface eth0 --outbound 192.0.2.2 \
             --outbound-if4 eth0 --outbound-if6 eth0 --dns 10.0.2.3 --fqdn vm.lab.test \
             --map-host-loopback 10.0.2.4 --map-guest-addr 10.0.2.5 --dns-forward 10.0.2.3 \
             --dns-host 198.51.100.1 --no-icmp --no-ndp --no-dhcpv6 --no-ra --freebind --ipv4-only \
             --search 'a b' --tcp-ports 8000,8001:81 --udp-ports 8000 --pid pid --fd 3 3<&0 </dev/null",
        );
        assert_eq!(launcher.wait(), Some(0));
        let told: [(u8, &[u8]); 3] = [
            (3, &[10, 0, 2, 2]),
            (6, &[10, 0, 2, 3]),
            (119, b"\x01a\0\x01b\0"),
        ];
        assert_lease(&rapid_lease(&link, "0.0.0.0"), [10, 0, 2, 15], &told);
        assert!(HOST.listens_on(8001));
        let mut passt = Process::from_pid_file("pid");
        passt.signal(Signal::SIGTERM);
        passt.wait();
        while link.receive().is_some() {}
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn netdev_passt_with_vhost_user() {
    lab(|| {
        let script = "touch pid; exec passt --vhost-user --quiet --pid pid --fd 3 3<&0 </dev/null";
        let (mut launcher, Frames(mut ours)) = Frames::as_input_of(script);
        assert_eq!(launcher.wait(), Some(0));
        let (get_features, mut reply) = ([1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0], [0; 20]);
        ours.write_all(&get_features).unwrap();
        ours.read_exact(&mut reply).unwrap();
        assert_eq!(reply[..12], [1, 0, 0, 0, 5, 0, 0, 0, 8, 0, 0, 0]);
        drop(ours);
        Process::from_pid_file("pid").wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn libkrun_and_muvm() {
    lab(|| {
        for options in [
            "-f --fd 5",
            "-q -f --fd 5 -t 127.0.0.1/8000-8000:80-80 -u 8000-8001:80-81",
        ] {
            let (mut passt, link) =
                Frames::as_input_of(&format!("exec passt {options} 5<&0 </dev/null"));
            let lease = rapid_lease(&link, "169.254.1.1");
            assert_lease(
                &lease,
                [192, 0, 2, 2],
                &[(53, &[5]), (80, &[]), (3, &[192, 0, 2, 1])],
            );

            // libkrun passes on frames whose checksums the guest has not finished.
            let server = REMOTE.udp((FAR4, 7000));
            let mut frame = frames::udp((HOST4, 4000), (FAR4, 7000), b"unfinished");
            frame[40] ^= 0x55;
            link.send(&frame);
            let (payload, from) = receive(&server);
            assert_eq!((&payload[..], from.ip()), (&b"unfinished"[..], HOST4));
            drop(link);
            assert_eq!(passt.wait(), Some(0));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn libguestfs() {
    lab(|| {
        as_user(
            "passt --help; passt --one-off --socket vm --pid pid --address 169.254.2.15 --netmask 16 \
             --mac-addr 52:56:00:00:00:02 --gateway 169.254.2.2",
        )
        .success();
        let mut passt = Process::from_pid_file("pid");
        assert!(passt.pid > 1);
        let link = Frames::connect("vm");
        let told: [(u8, &[u8]); 2] = [(1, &[255, 255, 0, 0]), (3, &[169, 254, 2, 2])];
        assert_lease(&rapid_lease(&link, "0.0.0.0"), [169, 254, 2, 15], &told);
        link.assert_answers();
        drop(link);
        passt.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_fixed_forwarding_address_can_be_pinned_to_the_other_ip_version() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, "203.0.113.4");
        Dns::serve(REMOTE, FAR6, "203.0.113.6");
        let guest = Guest::pasta(&format!("--dns-host {FAR6} --dns-forward 169.254.1.1"));
        assert_eq!(guest.lookup("169.254.1.1").unwrap(), "203.0.113.6");
    });
}
