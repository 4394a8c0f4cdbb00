//! The command lines that the manual gives to those who come from slirp, or restart passt.

use std::io::ErrorKind::ConnectionRefused;
use std::io::Read;

use passt_testkit::*;

const LIKE_SLIRP4NETNS: &str =
    "--config-net -a 10.0.2.100/24 -g 10.0.2.2 --dns-forward 10.0.2.3 -I tap0 --no-map-gw";

#[test]
#[ignore = "needs root, for a lab"]
fn no_map_gw_closes_the_hosts_loopback_but_for_named_ports() {
    lab(|| {
        Dns::serve(REMOTE, FAR4, "203.0.113.1");
        let _service = HOST.listen("127.0.0.1:5432");
        let start = |options: &str| {
            let guest = Container::start();
            let pid = guest.holder.pid;
            daemon("pasta", &format!("{LIKE_SLIRP4NETNS} {options} {pid}"));
            assert_eq!(guest.lookup("10.0.2.3").unwrap(), "203.0.113.1");
            guest
        };
        let closed = start("");
        let refusal = closed.connect("127.0.0.1:5432").unwrap_err();
        assert_eq!(refusal.kind(), ConnectionRefused);
        assert!(closed.connect("10.0.2.2:5432").is_err());
        chat(&closed.pair(REMOTE, (FAR4, 7000)));

        start("-T 5432").connect("127.0.0.1:5432").unwrap();
    });
}

on_links!(qemu_reconnects_to_a_new_passt: stream Stream, vhost_user VhostUser);

fn qemu_reconnects_to_a_new_passt(link: Link) {
    let listener = REMOTE.listen((FAR4, 7000));
    let (mut passt, socket) = link.passt("");
    let network =
        Qemu::network(link, &socket).replace(&socket, &format!("{socket},reconnect-ms=200"));
    // The guest's connection is lost with passt, which it learns when it next sends.
    let script = format!(
        "while echo ping; do sleep 0.2; done | socat -u - TCP:{FAR4}:7000
         socat -t 60 TCP:{FAR4}:7000 EXEC:cat"
    );
    let vm = Qemu::start(&network, &script);
    vm.wait_for("JOB-START");
    let mut before = accept(&listener);
    before.read_exact(&mut [0; 5]).unwrap();

    passt.kill();
    let mode = if link == Link::Stream {
        ""
    } else {
        "--vhost-user"
    };
    daemon("passt", &format!("{mode} --socket {socket}"));
    let after = accept(&listener);
    transfer(&after, &after, MIB);
}
