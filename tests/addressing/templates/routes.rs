//! Copying the template's routes.

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn the_templates_addresses_and_routes_are_copied_and_no_others() {
    lab(|| {
        add_second_interface();
        HOST.ip("address add 10.7.0.2/16 dev eth0 label eth0:1; address add 2001:db8:7::2/64 dev eth0 nodad
                 address add 10.8.0.2/16 dev eth0 preferred_lft 0
                 route add 10.9.0.0/16 via 10.7.0.1 metric 7 mtu 1400 congctl reno
                 route add 2001:db8:9::/48 via 2001:db8:7::1; route add 10.10.0.0/16 dev eth0 table 9");
        let guest = configured("");
        let state = state(&guest);
        assert_contains(
            &state,
            &[
                "LOOPBACK,UP",
                "eth0: <BROADCAST,MULTICAST,UP,LOWER_UP> mtu 65520",
                "inet 192.0.2.2/24",
                "inet 10.7.0.2/16",
                "inet6 2001:db8:1::2/64",
                "inet6 2001:db8:7::2/64",
                "default via 192.0.2.1",
                "default via 2001:db8:1::1",
                "10.9.0.0/16 via 10.7.0.1 dev eth0 metric 7 mtu 1400",
                "2001:db8:9::/48 via 2001:db8:7::1",
            ],
        );
        assert_lacks(
            &state,
            &["eth0:1", "10.8.0.2", "10.1.0.", "2001:db8:5:", "10.10."],
        );
        assert_online(&guest);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_way_to_pasta_is_not_paced() {
    lab(|| {
        let default = |net: &Net| net.sh("cat /proc/sys/net/ipv4/tcp_congestion_control");
        // A new namespace inherits from the machine's first, as the lab's host has.
        let inherited = default(HOST);
        let guest = configured("");
        let expected = if inherited.starts_with("bbr") {
            "reno\n"
        } else {
            &inherited
        };
        assert_eq!([default(&guest), default(HOST)], [expected, &inherited]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn copying_can_be_limited_to_one_address_or_one_route() {
    lab(|| {
        HOST.ip("address add 10.7.0.2/16 dev eth0; route add 10.9.0.0/16 via 192.0.2.9");
        let one_address = state(&configured("--no-copy-addrs"));
        assert_contains(
            &one_address,
            &["inet 192.0.2.2/24", "inet6 2001:db8:1::2/64", "10.9.0.0/16"],
        );
        assert_lacks(&one_address, &["inet 10.7.0.2"]);
        let one_route = state(&configured("--no-copy-routes"));
        assert_contains(
            &one_route,
            &[
                "inet 10.7.0.2/16",
                "default via 192.0.2.1",
                "default via 2001:db8:1::1",
            ],
        );
        assert_lacks(&one_route, &["10.9.0.0/16"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_template_has_the_best_default_route_unless_the_user_names_one() {
    lab(|| {
        add_second_interface();
        HOST.ip("route add default via 10.1.0.1 metric 2000");
        assert_contains(&state(&configured("")), &["eth0:", "inet 192.0.2.2/24"]);
        let named = state(&configured("-i eth1"));
        assert_contains(
            &named,
            &[
                "eth1:",
                "inet 10.1.0.2/16",
                "via 10.1.0.1",
                "inet6 2001:db8:5::2/64",
            ],
        );
        HOST.ip("route delete default via 192.0.2.1");
        assert_contains(
            &state(&configured("")),
            &["eth1:", "inet 10.1.0.2/16", "inet6 2001:db8:1::2/64"],
        );

        let ran = as_user("pasta -i eth9 true");
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &["eth9"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn routes_that_depend_on_each_other_arrive_in_working_order() {
    lab(|| {
        HOST.ip(&format!(
            "address flush dev eth0 scope global; route flush ::/0 dev eth0
             address add {HOST4}/32 dev eth0; route add {GATEWAY4} dev eth0; route add default via {GATEWAY4}
             address add {HOST6}/64 dev eth0 nodad noprefixroute
             route add {GATEWAY6} dev eth0; route replace default via {GATEWAY6}
             route add 10.9.0.0/16 via 10.99.0.1 dev eth0 onlink"
        ));
        let guest = configured("");
        let state = state(&guest);
        assert_contains(
            &state,
            &[
                "inet 192.0.2.2/32",
                "default via 192.0.2.1 dev eth0 \n",
                "10.9.0.0/16 via 10.99.0.1",
            ],
        );
        assert_lacks(&state, &["2001:db8:1::/64"]);
        assert_online(&guest);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn details_that_only_suit_the_host_are_left_behind() {
    lab(|| {
        add_second_interface();
        HOST.ip(&format!(
            "route add 10.21.0.0/16 via {GATEWAY4} src 10.1.0.2
             route add 10.22.0.0/16 nexthop via 10.1.0.1 nexthop via {GATEWAY4} nexthop via 192.0.2.9 weight 3
             route add 2001:db8:22::/48 nexthop via 2001:db8:5::1 nexthop via {GATEWAY6}
             route add 10.23.0.0/16 via inet6 {GATEWAY6}
             route add 2001:db8:24::/48 via {GATEWAY6} expires 600"
        ));
        // Without a carrier, the host's routes are flagged in a way that the kernel does not take back.
        REMOTE.ip("link set eth0 down");
        eventually("the carrier is lost", || state(HOST).contains("linkdown"));
        let state = state(&configured(""));
        assert_contains(
            &state,
            &[
                "10.21.0.0/16 via 192.0.2.1",
                "nexthop via 192.0.2.1 dev eth0 weight 1",
                "nexthop via 192.0.2.9 dev eth0 weight 3",
                "2001:db8:22::/48 via 2001:db8:1::1",
                "10.23.0.0/16 dev eth0",
                "2001:db8:24::/48 via",
            ],
        );
        assert_lacks(&state, &["10.1.0.", "2001:db8:5:", "linkdown", "expires"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn next_hop_objects_become_plain_gateways() {
    lab(|| {
        HOST.ip(&format!(
            "nexthop add id 4 via {GATEWAY4} dev eth0; nexthop add id 6 via {GATEWAY6} dev eth0
             nexthop add id 44 group 4; route replace default nhid 44; route replace ::/0 nhid 6"
        ));
        for spelled_out in ["1", "0"] {
            HOST.sysctl("net.ipv4.nexthop_compat_mode", spelled_out);
            let guest = configured("");
            assert_contains(
                &state(&guest),
                &["default via 192.0.2.1", "default via 2001:db8:1::1"],
            );
            assert_online(&guest);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_route_that_cannot_be_copied_is_named_and_skipped() {
    lab(|| {
        HOST.ip("route add 2001:db8:9::/48 via 2001:db8:1::9");
        let (guest, warnings) = configured_with_warnings("-a 2001:db8:1::9");
        assert_contains(&warnings, &["2001:db8:9::/48 via 2001:db8:1::9"]);
        assert_online(&guest);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn thousands_of_routes_and_restless_neighbours_do_not_upset_start_up() {
    lab(|| {
        let routes =
            (0..3000).map(|n| format!("route add 10.{}.{}.0/24 via {GATEWAY4};", n / 250, n % 250));
        std::fs::write("routes", routes.collect::<String>().replace(';', "\n")).unwrap();
        sh("ip -batch routes");
        let churn = "neighbour replace 192.0.2.9 dev eth0 lladdr 02:00:00:00:00:09\nneighbour delete 192.0.2.9 dev eth0";
        std::fs::write("churn", format!("{churn}\n").repeat(50_000)).unwrap();
        let mut churn = spawn("ip -batch churn");
        let guest = configured("");
        churn.kill();
        assert_eq!(
            guest.sh("ip route show root 10.0.0.0/8").lines().count(),
            3000
        );
        assert_online(&guest);
    });
}
