//! `--proxy`, against microsocks, tinyproxy and proxies that misbehave.

use super::*;

on_links!(microsocks_carries_names: tap Tap, stream Stream, vhost_user VhostUser);

const PORT: u16 = 3128;
const PASSWORD: &str = "s3cret-word";

/// Starts a proxy on the gateway. Only it can resolve names and reach port 7000.
fn start(command: &str) -> Process {
    internet();
    REMOTE.sh(
        "nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }
               add rule inet f in iifname eth0 th dport { 53, 7000 } drop'",
    );
    let proxy = REMOTE.spawn(&format!("{command} >/dev/null"));
    eventually("the proxy listens", || REMOTE.listens_on(PORT));
    proxy
}

fn microsocks() -> String {
    format!("microsocks -i {GATEWAY4} -p {PORT} -u me -P {PASSWORD}")
}

fn tinyproxy() -> String {
    let path = scratch("proxy.conf");
    fs::write(
        &path,
        format!("Port {PORT}\nListen {GATEWAY4}\nTimeout 60\nBasicAuth me {PASSWORD}\n"),
    )
    .unwrap();
    format!("tinyproxy -d -c {path}")
}

/// These proxies pass on no half-close. The server speaks first, right behind the proxy's reply.
#[track_caller]
fn assert_carried(guest: &Net, address: &str, real: impl ToString) {
    let (near, far) = guest.pair_via((address, 7000), REMOTE, (real.to_string(), 7000));
    assert_passes(&far, &near, &noise(MIB));
    assert_passes(&near, &far, &[&b"\0"[..], &noise(MIB)].concat());
}

fn carries_names(link: Link, command: &str, scheme: &str) {
    let mut proxy = start(command);
    let (log, flows, control) = (scratch("log"), scratch("flows"), scratch("control"));
    let url = format!("{scheme}://me:{PASSWORD}@{GATEWAY4}:{PORT}");
    let guest = fenced(
        link,
        &format!("--proxy {url} -l {log} --flow-log {flows} -c {control}"),
    );
    let synthetic = guest.ask(FORWARDER, "good.test");
    assert!(synthetic.starts_with("198.18.") || synthetic.starts_with("198.19."));
    assert_eq!(guest.ask_over_tcp(FAR4, "good.test"), synthetic);
    assert_eq!(guest.ask(FORWARDER, "good.test AAAA"), "");
    assert_carried(&guest, &synthetic, FAR4);
    assert_carried(&guest, OTHER4, OTHER4);
    assert!(
        guest.connect((&*synthetic, 7001)).is_err(),
        "nothing listens there"
    );

    proxy.kill();
    assert_refused(&guest, REMOTE, FAR4, 7001);
    eventually("all is logged", || logged(&flows, "close").len() >= 4);
    let shown = [log, flows]
        .map(|path| fs::read_to_string(path).unwrap())
        .concat()
        + &status(&control).to_string();
    assert_contains(
        &shown,
        &[
            "good.test:7001",
            "cannot be reached",
            &format!("{scheme}://{GATEWAY4}:{PORT}"),
        ],
    );
    assert!(!shown.contains(PASSWORD));
}

fn microsocks_carries_names(link: Link) {
    carries_names(link, &microsocks(), "socks5h");
}

#[test]
#[ignore = "needs root, for a lab"]
fn tinyproxy_carries_names() {
    lab(|| carries_names(Link::Tap, &tinyproxy(), "http"));
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_the_host_and_the_exempt_go_direct() {
    lab(|| {
        start(&microsocks());
        Zone::serve(
            HOST,
            "127.0.0.53",
            &[("good.test", &FAR4.to_string()), ("git.corp", OTHER4)],
        );
        let login = scratch("login");
        fs::write(&login, format!("me:{PASSWORD}\r\n")).unwrap();
        for scheme in ["socks5", "socks5h"] {
            let proxy = format!("--proxy {scheme}://{GATEWAY4}:{PORT} --proxy-auth {login}");
            let exempt = format!("--no-proxy '*.corp' --no-proxy udp:{FAR4}:123");
            let guest = fenced(
                Link::Tap,
                &format!("--dns-host 127.0.0.53 {proxy} {exempt}"),
            );
            let address = guest.ask(FORWARDER, "good.test");
            assert_eq!(address == FAR4.to_string(), scheme == "socks5");
            assert_carried(&guest, &address, FAR4);
            assert_carried(&guest, &FAR6.to_string(), FAR6);

            assert_eq!(guest.ask_over_tcp(FORWARDER, "git.corp"), OTHER4);
            let (_, far) = guest.pair(REMOTE, (OTHER4, 7001));
            assert_eq!(far.peer_addr().unwrap().ip(), HOST4);
            chat(&guest.pair_via((GATEWAY4, 7001), HOST, "127.0.0.1:7001"));
            round_trip(&guest.udp_to((FAR4, 123)), &REMOTE.udp((FAR4, 123)), 100);

            let (client, server) = (guest.udp_to((FAR4, 124)), REMOTE.udp((FAR4, 124)));
            client.send(b"hello").unwrap();
            assert_ne!(
                client.recv(&mut [0]).unwrap_err().kind(),
                ErrorKind::WouldBlock
            );
            assert_silent(server);
            assert_ne!(guest.try_sh(&format!("ping -c1 -W5 {FAR4}")).status, 0);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn rules_come_first_and_the_host_needs_no_resolver() {
    lab(|| {
        let listener = HOST.listen(("127.0.0.1", PORT));
        fs::write("/etc/resolv.conf", "").unwrap();
        let rules = "--no-map-gw --allow tcp:good.test:8000 --deny any";
        let control = scratch("control");
        let options = format!("--proxy http://localhost:{PORT} -c {control} {rules}");
        let guest = Guest::start(Link::Stream, &options);
        assert_eq!(status(&control)["configuration"]["dns"], FORWARDER);
        assert_eq!(guest.ask(FORWARDER, "bad.test"), REFUSED);
        let synthetic = guest.ask_over_tcp(FORWARDER, "good.test");
        assert_refused(&guest, REMOTE, &synthetic, 81);
        assert_refused(&guest, REMOTE, FAR4, 8000);
        assert_silent(&listener);

        let client = guest.container.clone();
        let connecting = background(move || client.connect((synthetic, 8000)).unwrap());
        let (mut proxy, mut head) = (accept(&listener), [0; 100]);
        let len = proxy.read(&mut head).unwrap();
        assert!(head[..len].starts_with(b"CONNECT good.test:8000 "));
        proxy.write_all(b"HTTP/1.1 200 OK\r\n").unwrap();
        assert_silent(&proxy);
        assert!(!connecting.is_finished());
        proxy.write_all(b"\r\nhello").unwrap();
        let mut near = connecting.join();
        near.read_exact(&mut head[..5]).unwrap();
        assert_eq!(&head[..5], b"hello");
        near.write_all(&request("bad.test")).unwrap();
        assert_reset(&proxy);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_bad_proxy_costs_only_that_flow_and_the_log_says_why() {
    lab(|| {
        let (listener, log) = (REMOTE.listen((GATEWAY4, PORT)), scratch("log"));
        let guest = fenced(
            Link::Tap,
            &format!("--proxy socks5://{GATEWAY4}:{PORT} -l {log}"),
        );
        let connect = || {
            let client = guest.container.clone();
            let connecting = background(move || client.connect((FAR4, 7000)));
            (connecting, accept(&listener))
        };
        let (stalled, stalling) = connect();
        for (reply, reason) in [
            (&b"HTTP/1.1 400 What\r\n\r\n"[..], "does not speak SOCKS5"),
            (b"\x05\xff", "--proxy-auth"),
            (b"\x05\0\x05\x02", "not allowed by ruleset"),
            (b"\x05", "closed the connection"),
        ] {
            let (connecting, proxy) = connect();
            (&proxy).write_all(reply).unwrap();
            // A reset may have come already.
            let _ = proxy.shutdown(std::net::Shutdown::Write);
            assert_eq!(
                connecting.join().unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
            assert_contains(&fs::read_to_string(&log).unwrap(), &[reason]);
        }
        send_all(&stalling, b"\x05\0\x05\0\0\x01\0\0\0\0\0\0late");
        assert_eq!(read_all(&stalled.join().unwrap()), b"late");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_bad_url_is_not_quoted() {
    lab(|| {
        for url in [
            "https://me:PASS@a.test",
            "me:PASS@a.test:80",
            "http://me:PASS@a.test:0",
            "http://me:PASS@missing.test",
        ] {
            let ran = as_user(&format!("RES_OPTIONS=timeout:1 pasta --proxy {url} true"));
            assert_eq!(ran.status, 1);
            assert!(
                ran.stderr.contains("--proxy") && !ran.stderr.contains("PASS"),
                "{}",
                ran.stderr
            );
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_cannot_read_the_password() {
    lab(|| {
        let script =
            "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; head -c1 /proc/1/maps || echo closed";
        let seen = as_user(&format!(
            "pasta --proxy http://me:{PASSWORD}@{GATEWAY4} sh -c '{script}'"
        ))
        .success();
        assert!(
            seen.ends_with("closed\n") && !seen.contains(PASSWORD),
            "{seen}"
        );
    });
}
