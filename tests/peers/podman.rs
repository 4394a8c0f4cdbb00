//! Rootless Podman 5, with our pasta in place of upstream's.

use std::net::IpAddr;

use passt_testkit::*;

/// Echoes TCP on ports 80 to 82 and UDP on port 80, over both IP versions.
const ECHO: &str = "sh -c 'socat -t 20 UDP6-RECVFROM:80,fork EXEC:cat &
    for port in 82 81 80; do socat -t 20 TCP6-LISTEN:$port,fork EXEC:cat & done; wait'";

fn start_echo(podman: &Podman, options: &str) {
    podman.sh(&format!("run --detach --name echo {options} lab {ECHO}"));
    eventually("the servers listen", || {
        podman.sh("exec echo ss -Hltun").lines().count() == 4
    });
}

fn assert_tcp_echo(client: &Net, address: IpAddr, port: u16) {
    let stream = client.connect((address, port)).unwrap();
    transfer(&stream, &stream, 300_000);
}

fn assert_udp_echo(client: &Net, address: IpAddr, port: u16) {
    let socket = client.udp_to((address, port));
    socket.send(b"echo").unwrap();
    assert_eq!(receive(&socket).0, b"echo");
}

/// Has a container with `options` fetch a greeting from each of `addresses`, and returns whom the server saw.
fn fetch(podman: &Podman, options: &str, server: &Net, addresses: &[&str]) -> Vec<IpAddr> {
    let (listener, count) = (server.listen(("::", 7000)), addresses.len());
    let greet = move |_| {
        let client = eventually("the container connects", || listener.accept());
        send_all(&client.0, b"hello\n");
        client.1.ip().to_canonical()
    };
    let clients = background(move || (0..count).map(greet).collect());
    let script: String = addresses
        .iter()
        .map(|address| format!("socat -u TCP:{address}:7000 -;"))
        .collect();
    assert_eq!(
        podman.sh(&format!("run --rm {options} lab sh -ec '{script}'")),
        "hello\n".repeat(count)
    );
    clients.join()
}

fn pastas() -> usize {
    sh("ps -eo args")
        .lines()
        .filter(|line| line.starts_with(&format!("{BIN}/pasta")))
        .count()
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn ports_and_ranges_are_published_until_the_container_is_removed() {
    lab(|| {
        let podman = Podman::start();
        start_echo(
            &podman,
            &format!("-p 8000-8002:80-82 -p 8000:80/udp -p {HOST4}:9004:80 -p [{HOST6}]:9006:80"),
        );
        for host in [HOST4, HOST6] {
            (8000..=8002).for_each(|port| assert_tcp_echo(REMOTE, host, port));
            assert_udp_echo(REMOTE, host, 8000);
        }
        for loopback in ["127.0.0.1", "::1"] {
            assert_tcp_echo(HOST, loopback.parse().unwrap(), 8000);
            assert_udp_echo(HOST, loopback.parse().unwrap(), 8000);
        }
        assert_tcp_echo(REMOTE, HOST4, 9004);
        assert_tcp_echo(REMOTE, HOST6, 9006);
        assert!(REMOTE.connect((HOST6, 9004)).is_err() && REMOTE.connect((HOST4, 9006)).is_err());

        assert!(pastas() > 0, "Podman runs another pasta");
        podman.sh("rm --force --time 0 echo");
        eventually("pasta quits", || pastas() == 0 && !HOST.listens_on(8000));
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn a_container_reaches_the_network_by_name_and_the_host_by_its_alias() {
    lab(|| {
        // A resolver that only pasta's forwarding can reach.
        sh("echo nameserver 127.0.0.53 >/etc/resolv.conf");
        Dns::serve(HOST, "127.0.0.53", &FAR4.to_string());
        let podman = Podman::start();
        let far6 = format!("[{FAR6}]");
        assert_eq!(
            fetch(&podman, "", REMOTE, &[&FAR4.to_string(), &far6]),
            [HOST4, HOST6]
        );
        assert_eq!(
            fetch(&podman, "", HOST, &["host.containers.internal"]),
            [HOST4]
        );
        assert_contains(
            &podman.sh("run --rm lab nslookup -type=a far.lab.test"),
            &[&FAR4.to_string()],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn options_for_pasta_take_effect_or_fail_the_container() {
    lab(|| {
        let podman = Podman::start();
        let network = "--network pasta:--mtu,1400,-I,net7,-a,10.0.2.15,-n,24,-g,10.0.2.2,-4";
        let state = podman.sh(&format!(
            "run --rm {network} lab sh -c 'ip address; ip route'"
        ));
        assert_contains(
            &state,
            &["mtu 1400", "10.0.2.15/24", "default via 10.0.2.2 dev net7"],
        );

        let _busy = HOST.listen(("::", 8000));
        let failed = podman.try_sh("run --rm -p 8000:80 lab true");
        assert_ne!(failed.status, 0);
        assert_contains(&failed.stderr, &["pasta failed", "8000"]);
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn the_containers_of_a_pod_share_its_ports() {
    lab(|| {
        let podman = Podman::start();
        podman.sh("pod create --name pod -p 8000:80 -p 8000:80/udp");
        start_echo(&podman, "--pod pod");
        for host in [HOST4, HOST6] {
            assert_tcp_echo(REMOTE, host, 8000);
            assert_udp_echo(REMOTE, host, 8000);
        }
        assert_eq!(
            fetch(&podman, "--pod pod", REMOTE, &[&FAR4.to_string()]),
            [HOST4]
        );
        podman.sh("pod rm --force --time 0 pod");
        eventually("pasta quits", || pastas() == 0);
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn a_bridge_network_has_names_ports_and_a_way_out() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, "203.0.113.1");
        let podman = Podman::start();
        podman.sh("network create --ipv6 bridged");
        start_echo(&podman, "--network bridged -p 8000:80");
        assert_tcp_echo(REMOTE, HOST4, 8000);

        let script = "echo neighbour | socat -t 20 - TCP4:echo:80; nslookup -type=a far.lab.test.";
        let printed = podman.sh(&format!("run --rm --network bridged lab sh -ec '{script}'"));
        assert_contains(&printed, &["neighbour\n", "203.0.113.1"]);
        let addresses = [&FAR4.to_string()[..], &format!("[{FAR6}]")];
        assert_eq!(
            fetch(&podman, "--network bridged", REMOTE, &addresses),
            [HOST4, HOST6]
        );

        assert!(pastas() > 0, "Podman runs another pasta");
        podman.sh("rm --force --time 0 echo");
        eventually("Podman stops pasta", || pastas() == 0);
    });
}
