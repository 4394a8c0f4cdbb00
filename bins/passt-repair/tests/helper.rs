//! The binary, as passt and KubeVirt use it.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::socket::{getsockopt, sockopt};
use passt_control::{Repair, RepairMode, listen};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(20);

fn start(paths: &[&Path]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_passt-repair"));
    command.args(paths).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn assert_exit(helper: Child, status: i32, message: &str) {
    let output = helper.wait_with_output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{printed}");
    assert!(printed.contains(message), "{printed}");
}

fn connected() -> (Repair, Child) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("vm.repair");
    let mut repair = Repair::new(listen(&path).unwrap());
    let helper = start(&[&path]);
    assert!(repair.connect(PATIENCE));
    (repair, helper)
}

#[test]
fn bad_usage_exits_2_and_a_missing_path_1() {
    assert_exit(start(&[]), 2, "Usage");
    assert_exit(
        start(&["/dev/null".as_ref()]),
        2,
        "/dev/null: neither a socket",
    );
    assert_exit(
        start(&[&TempDir::new().unwrap().path().join("missing")]),
        1,
        "missing",
    );
}

#[test]
fn it_waits_for_a_new_socket_in_a_directory() {
    let folder = TempDir::new().unwrap();
    let helper = start(&[folder.path()]);
    let is_watching = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", helper.id()))
            .unwrap()
            .flatten();
        descriptors
            .flat_map(|entry| fs::read_to_string(entry.path()))
            .any(|info| info.contains("wd:"))
    };
    while !is_watching() {
        thread::sleep(Duration::from_millis(5));
    }
    let _other = listen(&folder.path().join("vm.socket")).unwrap();
    let mut repair = Repair::new(listen(&folder.path().join("vm.socket.repair")).unwrap());
    assert!(repair.connect(PATIENCE));
    repair.release();
    assert_exit(helper, 0, "");
}

#[test]
fn a_request_without_sockets_exits_1() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("vm.repair");
    let listener = UnixListener::bind(&path).unwrap();
    let helper = start(&[&path]);
    listener.accept().unwrap().0.write_all(&[1]).unwrap();
    assert_exit(helper, 1, "bad request");
}

#[test]
fn a_refusal_by_the_kernel_exits_1_and_names_the_capability() {
    let (mut repair, helper) = connected();
    // Not even root may repair a listener.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(repair.set(RepairMode::On, &[listener.as_fd()]).is_err());
    assert_exit(helper, 1, "CAP_NET_ADMIN");
}

#[test]
#[ignore = "needs CAP_NET_ADMIN"]
fn it_switches_repair_mode_under_its_filter() {
    let (mut repair, helper) = connected();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    for mode in [
        RepairMode::On,
        RepairMode::Off,
        RepairMode::On,
        RepairMode::OffWithoutProbe,
    ] {
        repair.set(mode, &[socket.as_fd(); 300]).unwrap();
        assert_eq!(
            getsockopt(&socket, sockopt::TcpRepair),
            Ok((mode == RepairMode::On).into())
        );
    }
    let status = fs::read_to_string(format!("/proc/{}/status", helper.id())).unwrap();
    assert!(status.contains("Seccomp:\t2") && status.contains("NoNewPrivs:\t1"));
    repair.release();
    assert_exit(helper, 0, "");
}
