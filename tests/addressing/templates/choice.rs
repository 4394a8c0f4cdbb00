//! Choosing the template, and the addresses that come of it.

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn options_name_and_number_the_tap() {
    lab(|| {
        let guest = configured(
            "-I uplink --ns-mac-addr 02:00:00:00:00:07 -m 9000 -a 10.1.2.3 -n 20 -g 10.99.0.1 \
             -a 2001:db8:7::7 -g 2001:db8:99::1",
        );
        let state = state(&guest);
        assert_contains(
            &state,
            &[
                "uplink:",
                "mtu 9000",
                "link/ether 02:00:00:00:00:07",
                "inet6 fe80::ff:fe00:7/64",
                "inet 10.1.2.3/20",
                "default via 10.99.0.1",
                "inet6 2001:db8:7::7/64",
                "default via 2001:db8:99::1",
            ],
        );
        assert_lacks(&state, &["192.0.2.", "2001:db8:1:"]);
        assert_online(&guest);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_address_of_another_network_works_with_the_hosts_gateway() {
    lab(|| {
        for routes in ["", "--no-copy-routes"] {
            assert_online(&configured(&format!(
                "-a 10.1.2.3/24 -a 2001:db8:7::7 {routes}"
            )));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn one_ip_version_can_be_left_out() {
    lab(|| {
        for (option, present, absent) in [
            ("-4", "192.0.2.", "2001:db8:"),
            ("-6", "2001:db8:", "192.0.2."),
        ] {
            let state = state(&configured(option));
            assert_contains(&state, &[&format!("default via {present}")]);
            assert_lacks(&state, &[absent, "169.254.", LOCAL_MODE6]);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_mtu_too_small_for_ipv6_leaves_ipv4_working() {
    lab(|| {
        let (guest, warnings) = configured_with_warnings("-m 1000");
        assert_contains(&warnings, &["IPv6", "1280"]);
        exchange(guest.pair(REMOTE, (FAR4, 7000)), 10_000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn copies_of_leased_addresses_never_expire() {
    lab(|| {
        let lease = "dev eth0 valid_lft 600 preferred_lft 300";
        HOST.ip(&format!(
            "address change {HOST4}/24 {lease}; address change {HOST6}/64 {lease}"
        ));
        assert_contains(&state(HOST), &["dynamic"]);
        let state = state(&configured(""));
        assert_contains(&state, &["inet 192.0.2.2/24", "inet6 2001:db8:1::2/64"]);
        assert_lacks(&state, &["dynamic", "sec"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_tunnel_serves_as_the_template_and_lends_its_own_end() {
    lab(|| {
        HOST.ip(&format!(
            "tuntap add vpn0 mode tun; link set vpn0 up
             address add 10.8.0.2 peer 10.8.0.1 dev vpn0; address add 2001:db8:8::2 peer 2001:db8:8::1 dev vpn0 nodad
             route replace default dev vpn0; route replace ::/0 dev vpn0
             route add {FAR4} via {GATEWAY4}; route add {FAR6} via {GATEWAY6}"
        ));
        for options in ["", "--no-copy-addrs --no-copy-routes"] {
            let guest = configured(options);
            assert_contains(
                &state(&guest),
                &["inet 10.8.0.2", "inet6 2001:db8:8::2", "default dev vpn0"],
            );
            assert_online(&guest);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn each_ip_version_falls_back_by_itself() {
    lab(|| {
        HOST.ip("route delete default; route delete ::/0");
        assert_contains(
            &state(&configured("")),
            &["inet 192.0.2.2/24", "inet6 2001:db8:1::2/64"],
        );

        HOST.ip(&format!("address delete {HOST4}/24 dev eth0; address add 10.3.0.1/24 dev lo; route add default dev lo"));
        let without_ipv4 = state(&configured(""));
        assert_contains(&without_ipv4, &LOCAL_MODE4);
        assert_contains(&without_ipv4, &["eth0:", "inet6 2001:db8:1::2/64"]);
        assert_lacks(&without_ipv4, &["10.3.0."]);

        HOST.ip("link delete eth0");
        let offline = state(&configured(""));
        assert_contains(
            &offline,
            &["tap0:", LOCAL_MODE4[0], LOCAL_MODE4[1], LOCAL_MODE6],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_users_addresses_hold_on_a_host_without_a_network() {
    lab(|| {
        HOST.ip("link delete eth0");
        let state = state(&configured(
            "-a 10.0.2.100 -n 24 -g 10.0.2.2 -a 2001:db8:7::7 -g fe80::7",
        ));
        assert_contains(
            &state,
            &[
                "inet 10.0.2.100/24",
                "via 10.0.2.2",
                "inet6 2001:db8:7::7/64",
                "via fe80::7",
            ],
        );
        assert_lacks(&state, &["169.254."]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn no_address_is_tentative_when_the_command_starts() {
    lab(|| {
        let addresses = as_user("pasta -q --config-net -- ip -6 address").success();
        assert_contains(&addresses, &["inet6 2001:db8:1::2/64", "inet6 fe80::"]);
        assert_lacks(&addresses, &["tentative"]);
    });
}
