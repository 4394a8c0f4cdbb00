//! passt in an unprivileged container that may make no namespace.

use std::fs;

use super::*;

/// As Docker's default profile does.
const SECCOMP: &str = r#"{
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [
        {"names": ["unshare", "setns", "mount", "umount2", "pivot_root"], "action": "SCMP_ACT_ERRNO"},
        {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": 38},
        {"names": ["clone"], "action": "SCMP_ACT_ERRNO",
         "args": [{"index": 0, "value": 268435456, "valueTwo": 268435456, "op": "SCMP_CMP_MASKED_EQ"}]}
    ]
}"#;

#[test]
#[ignore = "needs root, for a lab, Podman and QEMU"]
fn passt_serves_qemu_from_a_container_in_which_unshare_is_refused() {
    lab(|| {
        let podman = Podman::start();
        fs::write("seccomp.json", SECCOMP).unwrap();
        let run = format!(
            "run --rm --cap-drop all --security-opt no-new-privileges --security-opt seccomp={SCRATCH}/seccomp.json \
             --userns keep-id -v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro -v {SCRATCH}:/work"
        );
        podman
            .try_sh(&format!("{run} lab /usr/bin/unshare --user true"))
            .failure(&["not permitted"]);
        podman
            .try_sh(&format!(
                "{run} lab /work/bin/passt -s /work/vm --sandbox namespaces"
            ))
            .failure(&["namespace"]);

        podman.sh(&format!("{run} -d lab /work/bin/passt -f -1 --vhost-user -s /work/vm -c /work/control -P /work/pid"));
        Process::await_pid_file("pid");
        assert_eq!(status("control")["sandbox"], "landlock");
        let listener = REMOTE.listen((FAR4, 7000));
        let vm = Qemu::start(
            &Qemu::network(Link::VhostUser, "vm"),
            &format!("socat -t 60 TCP:{FAR4}:7000 EXEC:cat"),
        );
        vm.wait_for("JOB-START");
        let peer = accept(&listener);
        transfer(&peer, &peer, MIB);
        vm.finish();
    });
}
