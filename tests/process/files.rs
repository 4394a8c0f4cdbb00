//! The logs, the capture, the PID file and the sockets: who may use them, and what a start changes.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use passt_testkit::*;

/// Both logs, with what each must say about [`denied_command`].
const LOGS: [(&str, &str); 2] = [
    ("--flow-log", r#""event":"deny""#),
    ("--log-file", "pasta 0."),
];

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap()
}

/// Runs pasta with a command that tries one connection, which is denied.
fn denied_command(options: &str) -> String {
    let script = format!("! socat -u /dev/null TCP:{FAR4}:7000 2>/dev/null");
    format!("pasta --config-net --deny any {options} -- sh -c '{script}'")
}

#[test]
#[ignore = "needs root, for a lab"]
fn nothing_is_open_to_other_users_whatever_the_umask() {
    lab(|| {
        as_user(
            "mkdir d; cd d; umask 0
             passt --vhost-user -s vm -c control -P pid -p pcap -l log --flow-log flows",
        )
        .success();
        assert_eq!(sh("stat -c %a d/*"), "600\n".repeat(7));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn logs_are_appended_to() {
    lab(|| {
        for (option, line) in LOGS {
            let path = scratch("log");
            as_user(&format!("echo earlier >{path}")).success();
            for _ in 0..2 {
                as_user(&denied_command(&format!("{option} {path}"))).success();
            }
            assert!(read(&path).starts_with("earlier\n"));
            assert_eq!(read(&path).matches(line).count(), 2, "{option}");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_failed_start_changes_no_file_and_makes_none() {
    lab(|| {
        let _busy = HOST.listen(("0.0.0.0", 8000));
        as_user("mkdir old new; cd old; echo kept | tee pid pcap log flows").success();
        for program in ["passt -s vm", "passt -f -s vm", "pasta"] {
            for (mistake, cause) in [("-i missing0", "missing0"), ("-t 8000", "8000")] {
                let files = "-P pid -p pcap -l log --flow-log flows";
                let start = |folder| as_user(&format!("cd {folder}; {program} {files} {mistake}"));
                // A port in use is waited for, so both wait together.
                std::thread::scope(|scope| {
                    scope.spawn(|| start("old").failure(&[cause]));
                    start("new").failure(&[cause]);
                });
                assert_eq!(sh("cat old/*"), "kept\n".repeat(4), "{program} {mistake}");
                assert_eq!(sh("ls new"), "", "{program} {mistake}");
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_log_may_be_a_descriptor_and_keeps_what_others_write_there() {
    lab(|| {
        as_user("ln -s /dev/stdout linked").success();
        for (option, line) in LOGS {
            for (path, fd) in [
                ("/dev/stderr", 2),
                ("/dev/fd/7", 7),
                ("/proc/self/fd/3", 3),
                ("linked", 1),
            ] {
                let pasta = denied_command(&format!("{option} {path}"));
                let script = format!("echo before >&{fd}; {pasta}; echo after >&{fd}");
                let file = as_user(&format!("{{ {script}; }} {fd}>file; cat file")).success();
                // This pipe is root's, so that pasta could not open it anew.
                let piped = as_user(&format!("{{ {script}; }} {fd}>&1")).success();
                for text in [file, piped] {
                    assert!(
                        text.starts_with("before\n") && text.ends_with("\nafter\n"),
                        "{text}"
                    );
                    assert_eq!(text.matches(line).count(), 1, "{option} {path}: {text}");
                }
            }
            as_user(&format!("passt {option} /dev/fd/7")).failure(&["/dev/fd/7", "not open"]);
            as_user(&format!("passt {option} /dev/fd/7 7</dev/null"))
                .failure(&["only for reading"]);
        }
    });
}

/// As standard error is under systemd.
#[test]
#[ignore = "needs root, for a lab"]
fn a_log_may_be_a_socket() {
    lab(|| {
        for (option, line) in LOGS {
            let (mut ours, theirs) = UnixStream::pair().unwrap();
            let script = denied_command(&format!("{option} /dev/stderr"));
            let mut pasta = Process::spawn(user_shell(&script).stderr(OwnedFd::from(theirs)));
            let mut text = String::new();
            ours.read_to_string(&mut text).unwrap();
            assert_contains(&text, &[line]);
            assert_eq!(pasta.wait(), Some(0));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_does_not_inherit_a_logs_descriptor() {
    lab(|| {
        let open = as_user("pasta -q --flow-log /dev/fd/7 -l /dev/fd/7 -- ls /proc/self/fd 7>log");
        assert_eq!(open.success(), "0\n1\n2\n3\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_log_on_standard_output_lets_a_pipeline_end() {
    lab(|| {
        for (option, _) in LOGS {
            let script =
                format!("pasta -q --config-net {option} /dev/stdout -- yes | grep -m1 -x y");
            assert_eq!(as_user(&script).success(), "y\n");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_log_file_that_nobody_reads_holds_up_nothing_and_counts_its_gap() {
    lab(|| {
        as_user("mkfifo pipe").success();
        let (_passt, socket) = Link::Stream.passt("--trace -l pipe");
        (0..2000).for_each(|_| Frames::connect(&socket).assert_answers());
        spawn("cat pipe >log");
        eventually("the gap is counted", || {
            Frames::connect(&socket).assert_answers();
            fs::read_to_string("log").is_ok_and(|log| log.contains("lines could not be written"))
        });
    });
}
