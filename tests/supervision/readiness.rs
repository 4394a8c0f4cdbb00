//! `--ready-fd`, `NOTIFY_SOCKET`, a listening `--fd`, and port 0.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn the_descriptor_gets_a_line_and_is_closed_when_all_is_ready() {
    lab(|| {
        for (name, program) in [("a", "passt -f"), ("b", "passt")] {
            let (mut reader, writer) = std::io::pipe().unwrap();
            let script = format!(
                "exec {program} -q -s {name} -c {name}.control -P {name}.pid --ready-fd 3 3>&1 >/dev/null"
            );
            Process::spawn(user_shell(&script).stdout(writer));
            let mut told = String::new();
            reader.read_to_string(&mut told).unwrap();
            assert_eq!(told, "READY=1\n");
            assert!(Process::from_pid_file(&format!("{name}.pid")).is_alive());
            attach_and_leave(name, &format!("{name}.control"));
        }
        let failed = as_user("passt -s a --ready-fd 3 3>&1");
        assert_eq!((failed.status, &*failed.stdout), (1, ""));
        let ran = as_user("pasta --ready-fd 3 -- sh -c '! test -e /dev/fd/3' 3>&1");
        assert_eq!(ran.success(), "READY=1\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_service_manager_hears_only_from_the_process_that_it_started() {
    lab(|| {
        let manager = service_manager();
        let start = format!("export NOTIFY_SOCKET={SCRATCH}/notify;");
        let container = Container::start();
        as_user(&format!(
            "{start} SYSTEMD_EXEC_PID=1 passt -q -s other; pasta -q {}",
            container.holder.pid
        ))
        .success();
        as_user(&format!(
            "{start} SYSTEMD_EXEC_PID=$$ exec passt -q -s vm -P pid"
        ))
        .success();
        let passt = Process::from_pid_file("pid");
        assert_eq!(
            notification(&manager),
            format!("MAINPID={}\nREADY=1\n", passt.pid)
        );
        passt.signal(Signal::SIGTERM);
        assert_eq!(notification(&manager), "STOPPING=1\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_listening_descriptor_serves_one_vmm_after_another() {
    lab(|| {
        let listener = OwnedFd::from(UnixListener::bind("vm").unwrap());
        Process::spawn(user_shell("exec passt -qf --fd 0 -c control -P pid").stdin(listener));
        Process::await_pid_file("pid");
        attach_and_leave("vm", "control");
        attach_and_leave("vm", "control");
        assert_eq!(status("control")["sandbox"], "namespaces");

        let tcp = OwnedFd::from(HOST.listen(("127.0.0.1", 7000)));
        let refused = user_shell("passt --fd 0").stdin(tcp).output().unwrap();
        assert_contains(
            &String::from_utf8_lossy(&refused.stderr),
            &["not a Unix socket"],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_summary_and_the_status_show_the_port_that_was_picked() {
    lab(|| {
        let summary = as_user("passt -s vm -c control -t 0:80").stderr;
        let rule = status("control")["inbound"][0].as_str().unwrap().to_owned();
        let port = rule.split([':', ' ']).nth(2).unwrap().parse().unwrap();
        assert!(port != 0 && HOST.listens_on(port), "{rule}");
        assert_contains(&summary, &[&rule, "Sandbox: namespaces"]);
    });
}
