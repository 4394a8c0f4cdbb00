//! A command that keeps its user, or stays among the host's processes.

use passt_testkit::*;

fn sleepers() -> usize {
    try_sh("pgrep -x sleep").stdout.lines().count()
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_keeps_its_user_and_can_still_ping_and_serve() {
    lab(|| {
        for rules in ["", "--allow 198.51.100.1"] {
            let script = format!(
                "id -u; id -g; grep CapPrm /proc/self/status; ping -qc1 {FAR4} >/dev/null && echo pinged
                 busybox httpd -p 80 && echo bound; unshare -Urm mount -t tmpfs own /mnt && echo nested"
            );
            assert_eq!(
                as_user(&format!("pasta --keep-id {rules} -- sh -c '{script}'")).success(),
                format!("{USER}\n{USER}\nCapPrm:\t0000000000000000\npinged\nbound\nnested\n")
            );
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn without_a_pid_namespace_nothing_outlives_the_command_or_us() {
    lab(|| {
        let own = as_user("pasta --no-pidns readlink /proc/self/ns/pid").success();
        assert_eq!(own, sh("readlink /proc/self/ns/pid"));

        let start = "trap \"\" TERM HUP; (setsid sh -c \"sleep 100 & sleep 100; :\" &)";
        let await_both = "until test $(pgrep -cx sleep) = 2; do :; done";
        let ran = as_user(&format!(
            "pasta --no-pidns sh -c '{start}; {await_both}; exit 7'"
        ));
        assert_eq!((ran.status, sleepers()), (7, 0));

        let mut pasta = spawn_as_user(&format!("pasta --no-pidns sh -c '{start}; sleep 100'"));
        eventually("all run", || sleepers() == 3);
        pasta.kill();
        eventually("nothing of the user's runs", || {
            try_sh("pgrep -u lab -r R,S,D").status == 1
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_under_rules_signals_and_inspects_only_its_own() {
    lab(|| {
        let script = "sleep 100 & kill $! && echo own
            for pid in $PPID $(cat pid); do kill -0 $pid && echo signalled; ls /proc/$pid/fd/ && echo read; done; true";
        let fenced = format!("pasta --no-pidns --isolate -P pid sh -c '{script}'");
        assert_eq!(as_user(&fenced).success(), "own\n");
        as_oldest_kernel(|| as_user(&fenced)).failure(&["Linux 6.12", "--no-pidns"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn ssh_accepts_the_files_that_its_settings_include() {
    lab(|| {
        sh(
            "mount -t tmpfs -o mode=755 lab /etc/ssh; mkdir /etc/ssh/ssh_config.d; cd /etc/ssh
            echo 'Include /etc/ssh/ssh_config.d/*.conf' >ssh_config
            echo 'Port 2022' >port; ln -s ../port ssh_config.d/a.conf",
        );
        for options in ["", "--isolate", "--keep-id"] {
            let settings = as_user(&format!("pasta {options} -- ssh -G example.org")).success();
            assert_contains(&settings, &["\nport 2022\n"]);
        }
    });
}
