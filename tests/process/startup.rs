//! Starting and stopping: readiness, descriptors, sockets, signals and mistakes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn everything_is_ready_when_the_launcher_exits() {
    lab(|| {
        as_user("echo a longer line than any PID >old.pid").success();
        as_user("passt -s vm -P old.pid -t 8000 -c control; passt -s other -P new.pid").success();
        let daemon = Process::from_pid_file("old.pid");
        assert_eq!(
            fs::read_to_string("old.pid").unwrap(),
            format!("{}\n", daemon.pid)
        );
        assert_eq!(fs::metadata("new.pid").unwrap().mode() & 0o777, 0o600);
        assert_eq!(daemon.status("Seccomp").unwrap(), "2");
        assert_eq!(daemon.status("NSsid").unwrap(), daemon.pid.to_string());
        assert!(HOST.listens_on(8000));
        UnixStream::connect("control").unwrap();
        Frames::connect("vm").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn being_told_to_quit_is_a_success_and_removes_no_file() {
    lab(|| {
        for signal in [Signal::SIGTERM, Signal::SIGQUIT] {
            let pid_file = scratch("pid");
            let mut process = spawn_as_user(&format!("passt -fq -s vm -P {pid_file}"));
            assert_eq!(Process::await_pid_file(&pid_file).pid, process.pid);
            process.signal(signal);
            assert_eq!(process.wait(), Some(0));
            assert!(fs::exists("vm").unwrap() && fs::exists(pid_file).unwrap());

            let mut daemon = daemon("passt", "-s vm");
            daemon.signal(signal);
            daemon.wait();
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn stopping_and_continuing_is_harmless() {
    lab(|| {
        let guest = Guest::pasta("-t 8000");
        guest.daemon.signal(Signal::SIGSTOP);
        eventually("it stops", || guest.daemon.status("State").unwrap() == "T");
        guest.daemon.signal(Signal::SIGCONT);
        chat(&HOST.pair_via(("127.0.0.1", 8000), &guest, (HOST4, 8000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn leaked_descriptors_are_closed() {
    lab(|| {
        // `cat` ends only when the daemon and its helper have let go of the pipe.
        as_user("passt -q -s vm 7>&1 9>&1 | cat").success();
        let open = as_user("pasta -q -- ls /proc/self/fd 7</dev/null").success();
        assert_eq!(open, "0\n1\n2\n3\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn closed_standard_streams_do_not_take_a_socket() {
    lab(|| {
        as_user("passt --trace -s vm <&- >&- 2>&-").success();
        Frames::connect("vm").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_link_may_be_any_descriptor() {
    lab(|| {
        for arguments in ["--fd 0", "--fd 1 >&0", "--fd 2 2>&0", "-F 9 9<&0"] {
            for foreground in ["", "-f"] {
                let pid_file = scratch("pid");
                let script = format!("exec passt --trace {foreground} -P {pid_file} {arguments}");
                let (_, link) = Frames::as_input_of(&script);
                let mut passt = Process::await_pid_file(&pid_file);
                link.assert_answers();
                drop(link);
                passt.wait();
            }
        }
        as_user("passt --fd 8").failure(&["descriptor 8"]);
        as_user("passt --fd 8 8</dev/null").failure(&["--fd", "stream socket"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn pasta_takes_a_socket_in_place_of_its_tap() {
    lab(|| {
        let container = Container::start();
        let (_, link) =
            Frames::as_input_of(&format!("exec pasta -q --fd 0 {}", container.holder.pid));
        link.assert_answers();
        assert!(!container.ip("link show").contains("eth0"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_a_one_off_quits_with_its_vmm() {
    lab(|| {
        let (mut one_off, link) = Frames::passt("--one-off");
        link.assert_answers();
        drop(link);
        one_off.wait();

        let (_, socket) = Link::Stream.passt("");
        Frames::connect(&socket).assert_answers();
        Frames::connect(&socket).assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_default_socket_is_the_first_free_one() {
    lab(|| {
        let mut first = daemon("passt", "");
        assert_contains(&as_user("passt").stderr, &["/tmp/passt_2.socket"]);
        first.kill();
        assert_contains(&as_user("passt").stderr, &["/tmp/passt_1.socket"]);
        Frames::connect("/tmp/passt_1.socket").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_socket_in_use_is_fatal_and_its_owner_undisturbed() {
    lab(|| {
        as_user("passt --one-off -s vm -P pid").success();
        let owner = Process::from_pid_file("pid");
        as_user("passt -s vm -P pid").failure(&["\"vm\"", "in use"]);
        as_user("passt -s /no/such/folder").failure(&["/no/such/folder"]);
        assert_eq!(Process::from_pid_file("pid").pid, owner.pid);
        Frames::connect("vm").assert_answers();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_repair_socket_is_where_it_was_asked_for() {
    lab(|| {
        as_user("mkdir d; cd d; passt --vhost-user -s a; passt --vhost-user -s b --repair-path r")
            .success();
        as_user("cd d; passt --vhost-user -s c --repair-path none; passt -s e").success();
        assert_eq!(sh("ls d"), "a\na.repair\nb\nc\ne\nr\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_failed_start_says_why_and_leaves_nothing() {
    lab(|| {
        let _busy = HOST.listen(("0.0.0.0", 8000));
        as_user("mkdir d").success();
        for (options, cause) in [
            ("-l log -t 70000", "70000"),
            ("-l log --mtu 99999", "99999"),
            ("-l log --no-such-option", "--no-such-option"),
            ("-i missing0", "missing0"),
            ("-t 8000", "8000"),
            ("-f -t 8000", "8000"),
            ("--runas 0", "0:0"),
        ] {
            let ran = as_user(&format!(
                "cd d; passt -q --vhost-user -s vm -P pid -c control -p pcap {options}"
            ));
            assert_eq!(ran.stderr.matches("passt: ").count(), 1, "{}", ran.stderr);
            ran.failure(&[cause]);
            assert_eq!(sh("ls d"), "", "{options}");
        }
        eventually("no process stays", || {
            try_sh("pgrep -u lab -r R,S,D").status == 1
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_port_that_is_about_to_be_free_is_waited_for() {
    lab(|| {
        let old = HOST.listen(("0.0.0.0", 8000));
        let starting = background(|| Guest::pasta("-t 8000"));
        eventually("it sleeps between two attempts", || {
            try_sh("for pid in $(pgrep -x pasta); do cat /proc/$pid/wchan; done")
                .stdout
                .contains("nanosleep")
        });
        drop(old);
        chat(&REMOTE.pair(&starting.join(), (HOST4, 8000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn questions_are_answered_on_standard_output() {
    lab(|| {
        assert!(as_user("pasta --version").success().starts_with("pasta "));
        assert_contains(
            &as_user("passt --help").success(),
            &["--vhost-user", "Examples:"],
        );
        assert_contains(
            &as_user("passt --print-capabilities").success(),
            &[r#""type": "net""#],
        );
        let linked = as_user(&format!("ln -s {BIN}/passt my-pasta; ./my-pasta -q id -u"));
        assert_eq!(linked.success(), "0\n");
    });
}
