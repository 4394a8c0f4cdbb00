//! Starting and stopping: readiness, descriptors, sockets, signals and mistakes.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use passt_testkit::*;

/// Asks for the gateway's MAC address, and waits for the answer.
pub(crate) fn assert_answers(link: &Frames) {
    link.send(&frames::arp_request(HOST4, GATEWAY4));
    let is_reply = |frame: Vec<u8>| frame[12..14] == [8, 6] && frame[20..22] == [0, 2];
    while !is_reply(link.receive().expect("passt hung up")) {}
}

/// Starts `script` as the user, with one end of a link as its standard input.
pub(crate) fn with_link_as_input(script: &str) -> (Process, Frames) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let process = Process::spawn(user_shell(script).stdin(OwnedFd::from(theirs)));
    (process, Frames::new(ours))
}

/// The PID in `path`, once a process in the foreground has written it.
pub(crate) fn await_pid(path: &str) -> Process {
    eventually("the PID is written", || {
        fs::read_to_string(path).is_ok_and(|text| text.ends_with('\n'))
    });
    Process::from_pid_file(path)
}

#[track_caller]
pub(crate) fn assert_refused(ran: Ran, facts: &[&str]) {
    assert_eq!(ran.status, 1, "{}", ran.stderr);
    assert_contains(&ran.stderr, facts);
}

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
        assert_answers(&Frames::connect("vm"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn being_told_to_quit_is_a_success_and_removes_no_file() {
    lab(|| {
        for signal in [Signal::SIGTERM, Signal::SIGQUIT] {
            let pid_file = scratch("pid");
            let mut process = spawn_as_user(&format!("passt -fq -s vm -P {pid_file}"));
            assert_eq!(await_pid(&pid_file).pid, process.pid);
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
        assert_answers(&Frames::connect("vm"));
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
                let (_, link) = with_link_as_input(&script);
                let mut passt = await_pid(&pid_file);
                assert_answers(&link);
                drop(link);
                passt.wait();
            }
        }
        assert_refused(as_user("passt --fd 8"), &["descriptor 8"]);
        assert_refused(
            as_user("passt --fd 8 8</dev/null"),
            &["--fd", "stream socket"],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn pasta_takes_a_socket_in_place_of_its_tap() {
    lab(|| {
        let container = Container::start();
        let (_, link) =
            with_link_as_input(&format!("exec pasta -q --fd 0 {}", container.holder.pid));
        assert_answers(&link);
        assert!(!container.ip("link show").contains("eth0"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn only_a_one_off_quits_with_its_vmm() {
    lab(|| {
        let (mut one_off, link) = Frames::passt("--one-off");
        assert_answers(&link);
        drop(link);
        one_off.wait();

        let (_, socket) = Link::Stream.passt("");
        assert_answers(&Frames::connect(&socket));
        assert_answers(&Frames::connect(&socket));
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
        assert_answers(&Frames::connect("/tmp/passt_1.socket"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_socket_in_use_is_fatal_and_its_owner_undisturbed() {
    lab(|| {
        as_user("passt --one-off -s vm -P pid").success();
        let owner = Process::from_pid_file("pid");
        assert_refused(as_user("passt -s vm -P pid"), &["\"vm\"", "in use"]);
        assert_refused(as_user("passt -s /no/such/folder"), &["/no/such/folder"]);
        assert_eq!(Process::from_pid_file("pid").pid, owner.pid);
        assert_answers(&Frames::connect("vm"));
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
            assert_refused(ran, &[cause]);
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
        pause(700);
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
