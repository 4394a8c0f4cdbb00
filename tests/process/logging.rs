//! What passt and pasta tell: the summary, logs, counters and captures.

use std::fs;

use passt_testkit::*;

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_summary_says_what_the_guest_gets_and_reaches() {
    lab(|| {
        let told = as_user("passt -s vm -t 2222:22 --map-guest-addr 169.254.1.2").stderr;
        let gets = [
            "192.0.2.2/24 via 192.0.2.1",
            "2001:db8:1::2/64",
            "eth0",
            "198.51.100.1",
            "lab.test",
        ];
        assert_contains(&told, &gets);
        assert_contains(
            &told,
            &[
                "2222",
                "host's loopback at: 192.0.2.1",
                "169.254.1.2",
                "--isolate",
            ],
        );

        let told = as_user("pasta -d true").stderr;
        let automatic = "to the guest, where it listens: TCP 1-32767, 61000-65535, UDP 1-32767";
        assert_contains(&told, &[automatic]);
        assert_eq!(told.matches("Forwarded").count(), 2);

        let told = as_user("passt --isolate").stderr;
        assert_contains(&told, &["deny host, deny lan"]);
        assert!(!told.contains("can reach"), "{told}");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn quiet_keeps_only_warnings() {
    lab(|| {
        assert_eq!(as_user("passt -q -e").stderr, "");
        assert_contains(&as_user("passt -q --mtu 1000").stderr, &["warning", "1280"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_daemon_logs_to_syslog_but_not_its_debugging() {
    lab(|| {
        let (mut passt, _link) = Frames::passt("--debug");
        passt.signal(Signal::SIGTERM);
        passt.wait();
        let (_, link) = Frames::passt("--debug --one-off");
        link.assert_answers();
        drop(link);
        eventually("the end is logged", || {
            syslog().contains("<30>passt: Quitting")
        });
        assert_contains(&syslog(), &["192.0.2.2/24"]);
        assert!(!syslog().contains("SIGTERM"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_log_file_replaces_syslog_and_takes_debugging() {
    lab(|| {
        let (mut passt, _link) = Frames::passt("--debug --log-file log");
        passt.signal(Signal::SIGTERM);
        passt.wait();
        assert_contains(&read("log"), &["passt 0.", "192.0.2.2/24", "SIGTERM"]);
        assert_eq!(syslog(), "");
    });
}

/// Logs a few lines each time.
fn reconnect(socket: &str, times: usize) {
    (0..times).for_each(|_| Frames::connect(socket).assert_answers());
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_log_file_stays_under_its_limit() {
    lab(|| {
        let (_, socket) = Link::Stream.passt("--trace -l log --log-size 40960");
        eventually("the oldest entries go", || {
            reconnect(&socket, 200);
            assert!(read("log").len() <= 40960);
            !read("log").contains("192.0.2.2/24")
        });
        assert!(read("log").starts_with("passt 0."));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_full_disk_or_a_size_limit_is_harmless() {
    lab(|| {
        sh("mkdir d; mount -t tmpfs -o size=8k,mode=777 small d");
        as_user("passt --trace -l d/log -p d/pcap -s one").success();
        as_user("ulimit -f 8; passt --trace -l log -p pcap -s two").success();
        for (socket, log) in [("one", "d/log"), ("two", "log")] {
            reconnect(socket, 300);
            eventually("whole lines are left", || read(log).ends_with('\n'));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn control_characters_forge_no_line() {
    lab(|| {
        let ran = as_user(r#"passt -l log -s "$(printf 'a\nERROR b\033[2J')""#);
        for told in [ran.stderr, read("log")] {
            assert_contains(&told, &[r"a\nERROR b\u{1b}[2J"]);
        }
        assert!(
            !as_user(r#"passt -m "$(printf '1\033[2J')""#)
                .stderr
                .contains('\x1b')
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn standard_error_is_the_commands_once_it_runs() {
    lab(|| {
        let script = format!("socat -u /dev/null TCP:{FAR4}:1 2>/dev/null; echo last >&2");
        let told = as_user(&format!("pasta --config-net --deny any sh -c '{script}'")).stderr;
        assert!(
            told.starts_with("last\npasta: warning: denied TCP"),
            "{told}"
        );
        assert_eq!(told.lines().count(), 2, "{told}");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn counters_are_printed_only_when_they_change() {
    lab(|| {
        spawn_as_user("passt -q --stats 1 -f -s vm -P pid 2>stats");
        Process::await_pid_file("pid");
        let link = Frames::connect("vm");
        link.assert_answers();
        eventually("they are printed", || read("stats").contains('='));
        let before = read("stats");
        outlast("two intervals of --stats", 2200);
        assert_eq!(read("stats"), before);
        link.assert_answers();
        eventually("they are printed again", || read("stats") != before);
    });
}

on_every_link!(a_capture_can_be_read_while_it_grows);

fn a_capture_can_be_read_while_it_grows(link: Link) {
    as_user("seq 100000 >capture").success();
    let guest = Guest::start(link, "--pcap capture");
    exchange(guest.pair(REMOTE, (FAR4, 7000)), 100);
    round_trip(&guest.udp_to((FAR6, 9001)), &REMOTE.udp((FAR6, 9001)), 333);
    let printed = eventually("the last frame is written", || {
        Some(HOST.try_sh("tcpdump -nr - <capture").stdout)
            .filter(|printed| printed.matches("UDP, length 333").count() == 2)
    });
    assert_contains(
        &printed,
        &["> 198.51.100.1.7000: Flags [S]", "Flags [S.]", "length 100"],
    );
}
