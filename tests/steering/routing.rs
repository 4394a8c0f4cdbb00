//! `via`, `to` and `--unix-port`.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use super::*;

/// `me:secret` in Base64.
const AUTHORIZATION: &str = "Proxy-Authorization: Basic bWU6c2VjcmV0";

pub(super) fn listen(path: &str) -> UnixListener {
    let listener = UnixListener::bind(path).unwrap();
    sh(&format!("chown lab: {path}"));
    listener
}

fn assert_joined(mut near: impl Read + Write, mut far: impl Read + Write) {
    let mut got = [0; 4];
    near.write_all(b"ping").unwrap();
    far.read_exact(&mut got).unwrap();
    far.write_all(&got).unwrap();
    near.read_exact(&mut got).unwrap();
    assert_eq!(&got, b"ping");
}

#[test]
#[ignore = "needs root, for a lab"]
fn pesto_resolves_a_proxy_whose_credentials_only_that_sees() {
    lab(|| {
        internet();
        let proxy = REMOTE.listen((GATEWAY4, 3128));
        let guest = steered(Link::Tap, "--deny any --flow-log flows --log-file log");
        as_user("pesto -A --allow 'tcp:bad.test:7000 via http://me:secret@nas.test:3128' control")
            .success();
        let (net, address) = (guest.clone(), guest.ask(FORWARDER, "bad.test"));
        background(move || net.connect((address, 7000)));
        let lines = BufReader::new(accept(&proxy)).lines().map(Result::unwrap);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        assert_contains(&head, &["CONNECT bad.test:7000 ", AUTHORIZATION]);
        await_logged("rules", 1);
        let shown = as_user("pesto --status control; cat flows log").success();
        assert!(
            shown.contains("via http://nas.test:3128") && !shown.contains("secret"),
            "{shown}"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_cannot_read_the_credentials_of_a_rule() {
    lab(|| {
        internet();
        let url = "http://me:secret@nas.test:3128";
        as_user(&format!("echo 'allow bad.test via {url}' >rules")).success();
        let ran = as_user(&format!(
            "URL={url} pasta --debug --rules rules -- sh -c 'cat rules; env'"
        ));
        assert_contains(&ran.stderr, &["Hidden from the command"]);
        assert!(
            !format!("{ran:?}")
                .split_once("status")
                .unwrap()
                .1
                .contains("secret"),
            "{ran:?}"
        );
        let guest = steered(Link::Tap, &format!("--allow 'bad.test via {url}'"));
        assert!(
            !fs::read_to_string(guest.daemon.proc("cmdline"))
                .unwrap()
                .contains("secret")
        );
    });
}

on_links!(a_made_up_name_leads_to_just_that_socket: tap Tap, stream Stream);

fn a_made_up_name_leads_to_just_that_socket(link: Link) {
    let guest = steered(
        link,
        &format!("--allow 'tcp:db.internal:5432 to unix:{SCRATCH}/db'"),
    );
    let address = guest.ask(FORWARDER, "db.internal");
    let connect = || guest.connect((&*address, 5432));
    assert!(connect().is_err());
    // The server may start late, and again.
    for _ in 0..2 {
        let listener = listen("db");
        assert_joined(connect().unwrap(), listener.accept().unwrap().0);
        fs::remove_file("db").unwrap();
    }
    let _other = listen("other");
    for link in ["ln -s", "ln -f"] {
        sh(&format!("{link} other db"));
        assert!(connect().is_err());
    }
    as_user(&format!(
        "pesto -A --allow 'tcp:other.internal:1 to unix:{SCRATCH}/other' control"
    ))
    .failure(&["restart"]);
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_reaches_a_socket_only_by_its_name() {
    lab(|| {
        spawn_as_user("socat UNIX-LISTEN:db,fork 'SYSTEM:echo file'");
        spawn_as_user("socat ABSTRACT-LISTEN:cache,fork 'SYSTEM:echo abstract'");
        eventually("both listen", || {
            sh("ss -Hxl | grep -c ' db \\| @cache ' || true") == "2\n"
        });
        let rules = format!(
            "--allow 'tcp:db.internal:1 to unix:{SCRATCH}/db' --allow 'tcp:db.internal:2 to unix:@cache'"
        );
        let script = "cat </dev/tcp/db.internal/1; cat </dev/tcp/db.internal/2; ! rm db && ! socat -u UNIX:db -";
        assert_eq!(command(&rules, script).success(), "file\nabstract\n");
    });
}

on_links!(a_unix_socket_leads_to_a_port: tap Tap, vhost_user VhostUser);

fn a_unix_socket_leads_to_a_port(link: Link) {
    let guest = Guest::start(link, "--unix-port web:socket:80");
    let listener = guest.listen(("0.0.0.0", 80));
    let clients: Vec<_> = (0..40)
        .map(|_| UnixStream::connect("web:socket").unwrap())
        .collect();
    let _servers: Vec<_> = clients.iter().map(|_| accept(&listener)).collect();
    assert_joined(
        UnixStream::connect("web:socket").unwrap(),
        accept(&listener),
    );
    assert_eq!(sh("stat -c %a web:socket"), "600\n");
}
