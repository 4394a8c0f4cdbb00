//! What a running passt or pasta has given up, and what it says when it cannot.

use std::fs;
use std::os::unix::fs::MetadataExt;

use passt_testkit::*;

const NO_CAPABILITIES: &str = "0000000000000000";
const LOW_PORTS: &str = "0000000000000400";

fn threads(process: &Process) -> Vec<Process> {
    let ids = sh(&format!("ls {}", process.proc("task")));
    ids.lines()
        .map(|id| Process::new(id.parse().unwrap()))
        .collect()
}

fn helper_of(daemon: &Process) -> Option<Process> {
    try_sh(&format!("pgrep -P {}", daemon.pid))
        .stdout
        .trim()
        .parse()
        .ok()
        .map(Process::new)
}

#[track_caller]
fn assert_restricted(thread: &Process, capabilities: &str) {
    let expected = [
        ("Seccomp", "2"),
        ("NoNewPrivs", "1"),
        ("CapEff", capabilities),
        ("CapPrm", capabilities),
        ("CapInh", NO_CAPABILITIES),
        ("CapBnd", NO_CAPABILITIES),
    ];
    for (field, value) in expected {
        assert_eq!(thread.status(field).unwrap(), value, "{field}");
    }
}

on_every_link!(every_thread_is_confined, error_paths_stay_within_the_filter);

fn every_thread_is_confined(link: Link) {
    let guest = Guest::start(link, "-t 8000");
    for thread in threads(&guest.daemon) {
        let binds = link == Link::Tap && thread.pid == guest.daemon.pid;
        assert_restricted(&thread, if binds { LOW_PORTS } else { NO_CAPABILITIES });
        assert_eq!(
            sh(&format!(
                "ls -A {}/ {}/../",
                thread.proc("root"),
                thread.proc("cwd")
            ))
            .lines()
            .count(),
            3
        );
        assert_eq!(
            sh(&format!("cut -d' ' -f2,3 {}", thread.proc("mounts"))),
            "/ tmpfs\n"
        );
        for kind in ["user", "mnt", "ipc", "uts", "pid"] {
            let of =
                |process: &Process| fs::read_link(process.proc(&format!("ns/{kind}"))).unwrap();
            assert_ne!(of(&thread), of(&Process::new(1)));
        }
    }
    let peek = as_user(&format!("cat {}", guest.daemon.proc("environ")));
    peek.failure(&["Permission denied"]);
}

fn error_paths_stay_within_the_filter(link: Link) {
    let options =
        "--trace -l log --log-size 40960 -p /dev/full -c control -t 8000 -u 8000 --deny tcp:any:25";
    let mut guest = Guest::start(link, options);
    HOST.ip("route add unreachable 203.0.113.0/24");
    for address in [
        "198.51.100.1:1",
        "[2001:db8:2::1]:1",
        "198.51.100.1:25",
        "203.0.113.1:1",
    ] {
        guest.connect(address).unwrap_err();
        guest.udp_to(address).send(&noise(3000)).unwrap();
    }
    for (net, address) in [(REMOTE, "192.0.2.2:8000"), (HOST, "127.0.0.1:8000")] {
        net.udp_to(address).send(b"nobody listens").unwrap();
        net.connect(address).inspect(assert_reset).ok();
    }
    let (near, far) = guest.pair(REMOTE, (FAR4, 7000));
    abort(far);
    assert_reset(&near);
    sh("echo nonsense | socat -u - UNIX:control; echo nameserver ::1 >/etc/resolv.conf");
    as_user("pesto --status control; pesto --add -t 8001 control").success();
    HOST.ip("address add 192.0.2.3/24 dev eth0");
    if link != Link::Tap {
        guest.disconnect_vmm();
        sh(&format!(
            "echo nonsense, and more of it | socat -u - UNIX:{}",
            guest.socket_path()
        ));
        eventually("it has closed that connection", || {
            sh(&format!(
                "ss -Hx state connected src {}",
                guest.socket_path()
            ))
            .is_empty()
        });
        guest.connect_vmm();
    }
    exchange(guest.pair(REMOTE, (FAR6, 7000)), MIB);
    assert!(guest.daemon.is_alive());
}

#[test]
#[ignore = "needs root, for a lab"]
fn root_opens_its_files_and_becomes_nobody() {
    lab(|| {
        let started = try_sh(
            "mkdir -m 700 d; cd d; setpriv --groups 5 passt -s vm -P pid -l log -p pcap -t 80",
        );
        assert_contains(&started.stderr, &["nobody"]);
        let passt = Process::from_pid_file("d/pid");
        for field in ["Uid", "Gid"] {
            assert_eq!(passt.status(field).unwrap(), "65534");
        }
        assert_eq!(passt.status("Groups"), None);
        assert_restricted(&passt, NO_CAPABILITIES);
        assert_eq!(fs::metadata("d/pcap").unwrap().uid(), 0);
        assert!(HOST.listens_on(80));
        Frames::connect("d/vm").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn root_becomes_the_user_it_names() {
    lab(|| {
        for (identity, uid, gid) in [
            ("lab", "1000", "1000"),
            ("7:lab", "7", "1000"),
            ("0", "0", "0"),
        ] {
            sh(&format!("passt -q --runas {identity} -P pid"));
            let passt = Process::from_pid_file("pid");
            assert_eq!(
                [passt.status("Uid").unwrap(), passt.status("Gid").unwrap()],
                [uid, gid]
            );
            assert_restricted(&passt, NO_CAPABILITIES);
            let map = sh(&format!(
                "pasta -q --runas {identity} cat /proc/self/uid_map"
            ));
            assert_eq!(Vec::from_iter(map.split_whitespace()), ["0", uid, "1"]);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_private_tun_node_serves_root_and_is_explained_to_others() {
    lab(|| {
        sh("chmod 600 /dev/net/tun");
        assert_contains(
            &sh("pasta -q --config-net ip -brief address"),
            &["192.0.2.2/24"],
        );
        let container = Container::start();
        sh(&format!(
            "pasta -q --config-net -P pid {}",
            container.holder.pid
        ));
        chat(&container.pair(REMOTE, (FAR4, 7000)));
        assert_restricted(&Process::from_pid_file("pid"), NO_CAPABILITIES);
        as_user("pasta true").failure(&["/dev/net/tun", "0666"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_limit_on_namespaces_is_named() {
    lab(|| {
        let script = "echo 0 >/proc/sys/user/max_user_namespaces; pasta true";
        as_user(&format!("unshare -r sh -c '{script}'")).failure(&["user.max_user_namespaces"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn chroot_replaces_an_impossible_pivot_only_if_asked() {
    lab(|| {
        // pivot_root refuses a root whose parent mount is shared.
        sh("mkdir /run/root; mount --rbind / /run/root; mount --make-shared /run");
        let passt = "chroot /run/root passt -q -s /run/lab/vm -P /run/lab/pid";
        try_sh(passt).failure(&["--chroot-fallback"]);
        assert!(!fs::exists("vm").unwrap());
        sh(&format!("{passt} --chroot-fallback"));
        assert_eq!(
            sh(&format!(
                "ls -A {}/",
                Process::from_pid_file("pid").proc("root")
            )),
            ""
        );
        Frames::connect("vm").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_resolver_helper_is_confined_and_runs_only_while_needed() {
    lab(|| {
        assert!(helper_of(&Guest::pasta("").daemon).is_none());
        assert!(helper_of(&daemon("passt", "-D 192.0.2.9 -S none")).is_none());

        let mut passt = spawn_as_user("passt -fq -l log");
        let mut helper = eventually("the helper starts", || helper_of(&passt));
        eventually("it is confined", || {
            helper.status("Seccomp").unwrap() == "2"
        });
        assert_restricted(&helper, NO_CAPABILITIES);
        assert_eq!(
            sh(&format!(
                "ls -l {} | grep -c -e socket: -e log",
                helper.proc("fd")
            )),
            "1\n"
        );
        passt.kill();
        helper.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn losing_the_resolver_helper_costs_only_a_warning() {
    lab(|| {
        let (passt, link) = Frames::passt("");
        helper_of(&passt).unwrap().kill();
        eventually("it is noticed", || syslog().contains("follows resolv.conf"));
        link.assert_answers();
        passt.assert_idle();
    });
}
