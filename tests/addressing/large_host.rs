//! A host with more routes and addresses than we keep, or whose other guests hold many ports.

use std::fs;
use std::net::Ipv4Addr;

use passt_testkit::*;

const ROUTES: u32 = 40_000;

fn nth(first: Ipv4Addr, number: u32) -> Ipv4Addr {
    (first.to_bits() + number).into()
}

fn ip_batch(lines: impl Iterator<Item = String>) {
    fs::write("batch", lines.map(|line| line + "\n").collect::<String>()).unwrap();
    sh("ip -batch batch");
}

fn is_denied(guest: &Net, addr: Ipv4Addr) -> bool {
    let outcome = guest.connect((addr, 7000));
    outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

#[test]
#[ignore = "needs root, for a lab"]
fn countless_routes_cost_bounded_memory_and_leave_no_gap_in_the_fence() {
    lab(|| {
        let first = Ipv4Addr::new(44, 0, 0, 0);
        let last = nth(first, 2 * (ROUTES - 1));
        let _server = REMOTE.listen(("0.0.0.0", 7000));
        REMOTE.ip("route add local 44.0.0.0/8 dev lo; route add local 45.0.0.0/8 dev lo");
        ip_batch((0..ROUTES).map(|n| format!("route add {} dev eth0", nth(first, 2 * n))));

        let container = Container::start();
        let pasta = format!(
            "pasta -q -P pid --config-net --isolate -t none -u none {}",
            container.holder.pid
        );
        as_user(&format!("prlimit --data={} {pasta}", 16 * MIB)).success();
        assert!(is_denied(&container, first) && is_denied(&container, last));

        // Both kinds of change are still seen.
        let (routed, own) = (Ipv4Addr::new(45, 0, 0, 1), Ipv4Addr::new(45, 1, 0, 1));
        let _service = HOST.listen(("0.0.0.0", 7000));
        assert!(!is_denied(&container, routed) && !is_denied(&container, own));
        HOST.ip(&format!(
            "route add {routed} dev eth0; address add {own} dev lo"
        ));
        eventually("both are denied", || {
            is_denied(&container, routed) && is_denied(&container, own)
        });
        chat(&container.pair(REMOTE, (FAR4, 7001)));
        let heap: usize = Process::from_pid_file("pid")
            .status("RssAnon")
            .unwrap()
            .parse()
            .unwrap();
        assert!(heap < 6 << 10, "{heap} KiB");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn addresses_past_the_limit_are_still_the_hosts_and_hide_no_template() {
    lab(|| {
        let first = Ipv4Addr::new(44, 0, 0, 0);
        ip_batch((0..2500).map(|n| format!("address add {} dev lo", nth(first, n))));
        let _service = HOST.listen(("0.0.0.0", 7000));
        let guest = Guest::pasta("--deny host");
        assert_contains(
            &guest.ip("address"),
            &[&HOST4.to_string(), &HOST6.to_string()],
        );
        assert!(is_denied(&guest, nth(first, 2499)));
        chat(&guest.pair(REMOTE, (FAR4, 7000)));
    });
}

fn udp_ports(net: &Net) -> String {
    net.sh("ss -Hlun")
}

#[test]
#[ignore = "needs root, for a lab"]
fn one_guests_client_ports_are_not_anothers_services() {
    lab(|| {
        let (first, second) = (Guest::pasta(""), Guest::pasta("-U auto"));
        let _clients = [(FAR4, 5300), (FAR6, 5301)].map(|(far, port)| {
            let client = first.udp((any(far), port));
            client.connect((far, 7000)).unwrap();
            assert_eq!(
                round_trip(&client, &REMOTE.udp((far, 7000)), 10).port(),
                port
            );
            client
        });
        let _service = HOST.udp(("0.0.0.0", 5400));
        eventually("the service is found", || {
            udp_ports(&second).contains(":5400 ")
        });
        assert!(!udp_ports(&second).contains(":530"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn automatic_forwarding_leaves_half_of_the_descriptors() {
    lab(|| {
        let _services: Vec<_> = (5000..5400)
            .map(|port| HOST.udp(("0.0.0.0", port)))
            .collect();
        let container = Container::start();
        let pasta = format!(
            "pasta -q -P pid -c control --config-net {}",
            container.holder.pid
        );
        let told = as_user(&format!("prlimit --nofile=400 {pasta}")).stderr;
        assert_contains(&told, &["no more than 200 ports"]);
        assert_eq!(udp_ports(&container).lines().count(), 200);
        as_user("pesto --add -t 40000 control").success();
        let pairs: Vec<_> = (0..100)
            .map(|n| container.pair(REMOTE, (FAR4, 7000 + n)))
            .collect();
        pairs.iter().for_each(chat);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn flows_hold_a_quarter_of_the_hosts_ephemeral_ports() {
    lab(|| {
        HOST.sysctl("net.ipv4.ip_local_port_range", "40000 40199");
        let (guest, server) = (Guest::pasta(""), REMOTE.udp((FAR4, 7000)));
        let clients: Vec<_> = (0..150).map(|_| guest.udp_to((FAR4, 7000))).collect();
        for client in &clients {
            round_trip(client, &server, 10);
        }
        assert!((25..=50).contains(&udp_ports(HOST).lines().count()));
    });
}
