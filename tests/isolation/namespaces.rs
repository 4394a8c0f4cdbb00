//! pasta's namespaces: making them for a command, joining them, and quitting with them.

use std::fs;

use passt_testkit::*;

const NO_PORTS: &str = "-t none -u none -T none -U none";

/// Binds the container's network namespace to a file, as Podman does.
fn bind(container: &Container, path: &str) -> String {
    sh(&format!(
        "touch {path}; mount --bind {} {path}",
        container.path()
    ));
    format!(
        "--config-net {NO_PORTS} --userns {} --netns ./{path}",
        container.holder.proc("ns/user")
    )
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_has_its_network_at_once_and_keeps_its_options() {
    lab(|| {
        let listener = REMOTE.listen((FAR4, 7000));
        as_user(&format!(
            "echo hello | pasta -q --config-net socat -u - TCP:{FAR4}:7000,shut-down"
        ))
        .success();
        assert_eq!(read_all(&accept(&listener)), b"hello\n");
        let echoed = as_user("pasta -q echo -q --fd 3 --vhost-user --help").success();
        assert_eq!(echoed, "-q --fd 3 --vhost-user --help\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_is_root_in_namespaces_of_its_own() {
    lab(|| {
        let script =
            "id -u; id -g; echo $$; hostname; cat /proc/1/comm /proc/sys/net/ipv4/ping_group_range";
        let seen = as_user(&format!("pasta -q sh -c '{script}'")).success();
        assert_eq!(seen, "0\n0\n2\npasta-lab\ninit\n0\t0\n");
        assert_eq!(as_user("pasta -q -H box hostname").success(), "box\n");
        for kind in ["user", "net", "mnt", "ipc", "uts", "pid"] {
            let show = format!("readlink /proc/self/ns/{kind}");
            assert_ne!(as_user(&format!("pasta -q {show}")).success(), sh(&show));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_inherits_none_of_our_own_restrictions() {
    lab(|| {
        let show = "grep -hE '^(SigBlk|SigIgn|NoNewPrivs|Seccomp|Max open)' /proc/self/status /proc/self/limits";
        let seen = |prefix| as_user(&format!("ulimit -Sn 500; {prefix} {show}")).success();
        assert_eq!(seen("pasta -q"), seen(""));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_default_command_is_a_login_shell() {
    lab(|| {
        assert_eq!(
            as_user("echo 'echo $0' | SHELL=/bin/dash pasta -q").success(),
            "-dash\n"
        );
        assert_eq!(
            as_user("unset SHELL; echo 'echo $0' | pasta -q").success(),
            "-sh\n"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_status_of_a_command_is_ours() {
    lab(|| {
        assert_eq!(as_user("pasta -q sh -c 'exit 42'").status, 42);
        assert_eq!(
            as_user("env --ignore-signal=CHLD pasta -q sh -c 'exit 42'").status,
            42
        );
        as_user("pasta -q no-such-program").failure(&["no-such-program"]);

        let mut pasta = spawn_as_user("pasta -q sleep 100");
        running_sleep().signal(Signal::SIGKILL);
        assert_eq!(pasta.wait(), Some(128 + 9));
    });
}

fn running_sleep() -> Process {
    let find = || try_sh("pgrep -x sleep").stdout.trim().parse().ok();
    Process::new(eventually("the command runs", find))
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_owner_of_a_network_namespace_is_found() {
    lab(|| {
        for target in ["PID", "--netns /proc/PID/ns/net"] {
            // As bubblewrap does, the process moves on to a user namespace that owns nothing.
            let holder = spawn_as_user("unshare --map-root-user --net unshare --user sleep 100");
            let mut holder = eventually("it has moved", || {
                (holder.status("Name")? == "sleep").then(|| Process::new(holder.pid))
            });
            let target = target.replace("PID", &holder.pid.to_string());
            daemon("pasta", &format!("--config-net {NO_PORTS} {target}"));
            chat(&Net::at(holder.proc("ns/net")).pair(REMOTE, (FAR4, 7000)));
            holder.kill();
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_neither_runs_nor_waits_if_start_up_fails() {
    lab(|| {
        // This returns only once the held process has released its output too.
        as_user("pasta -q -I lo touch ran").failure(&["\"lo\"", "--ns-ifname"]);
        assert!(!fs::exists("ran").unwrap());
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_can_run_in_an_existing_user_namespace() {
    lab(|| {
        let (container, show) = (Container::start(), "readlink /proc/self/ns/user");
        let user = container.holder.proc("ns/user");
        let expected = sh(&format!("readlink {user}"));
        assert_eq!(
            as_user(&format!("pasta -q --userns {user} {show}")).success(),
            expected
        );
        let inside =
            format!("nsenter --preserve-credentials --user={user} pasta -q --netns-only {show}");
        assert_eq!(as_user(&inside).success(), expected);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_namespace_is_joined_from_inside_its_user_namespace() {
    lab(|| {
        let container = Container::start();
        let (user, net) = (container.holder.proc("ns/user"), container.path());
        let enter = format!("nsenter --preserve-credentials --user={user}");
        as_user(&format!(
            "{enter} pasta -q --config-net -T 80 --netns {net}"
        ))
        .success();
        chat(&container.pair(REMOTE, (FAR4, 7000)));
        chat(&container.pair(HOST, ("127.0.0.1", 80)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn root_joins_a_namespace_by_name() {
    lab(|| {
        sh("chmod 600 /dev/net/tun; ip netns add box; pasta -q --config-net -P pid --netns box");
        chat(&Net::at("/run/netns/box").pair(REMOTE, (FAR4, 7000)));
        sh("ip netns delete box");
        Process::from_pid_file("pid").wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_namespace_that_cannot_be_joined_is_named() {
    lab(|| {
        let container = Container::start();
        as_user("pasta --netns missing").failure(&["/run/netns/missing"]);
        as_user("pasta 999999").failure(&["999999"]);
        as_user("pasta 1").failure(&["/proc/1/ns/net", "who owns it"]);
        try_sh("pasta --netns /etc/hosts").failure(&["/etc/hosts", "not a namespace"]);
        as_user(&format!("pasta --netns-only {}", container.holder.pid)).failure(&["--userns"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn we_quit_with_the_process_and_free_our_ports() {
    lab(|| {
        for target in [
            "PID",
            "--userns /proc/PID/ns/user --netns /proc/PID/task/PID/ns/net",
        ] {
            let mut container = Container::start();
            let target = target.replace("PID", &container.holder.pid.to_string());
            let pid_file = scratch("pid");
            let mut pasta = spawn_as_user(&format!("pasta -fq -t 8000 -P {pid_file} {target}"));
            Process::await_pid_file(&pid_file);
            outlast("a look at the namespace", 1200);
            assert!(HOST.listens_on(8000));
            container.holder.kill();
            assert_eq!(pasta.wait(), Some(0));
            assert!(!HOST.listens_on(8000));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn we_quit_with_the_file_among_many_others() {
    lab(|| {
        let mut pasta = daemon("pasta", &bind(&Container::start(), "net"));
        let churn = "touch $(seq -f net%g 2000); rm net?*";
        sh(churn);
        eventually("it has read the events", || {
            pasta.status("State").as_deref() != Some("R")
        });
        assert!(pasta.is_alive());
        pasta.signal(Signal::SIGSTOP);
        sh(&format!("{churn}; umount net; rm net; {churn}"));
        pasta.signal(Signal::SIGCONT);
        pasta.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn we_quit_with_the_file_when_inotify_is_exhausted() {
    lab(|| {
        let container = Container::start();
        bind(&container, "net");
        // The limit is that of the container's user namespace alone.
        let script = "echo 0 >/proc/sys/user/max_inotify_instances; pasta -d -P pid --netns ./net";
        let user = container.holder.proc("ns/user");
        let ran = as_user(&format!(
            "nsenter --preserve-credentials --user={user} sh -ec '{script}'"
        ));
        assert_contains(&ran.stderr, &["looking every second"]);
        let mut pasta = Process::from_pid_file("pid");
        outlast("a look at the file", 1200);
        assert!(pasta.is_alive());
        sh("umount net; rm net");
        pasta.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn we_stay_without_the_file_if_asked() {
    lab(|| {
        let container = Container::start();
        daemon(
            "pasta",
            &format!("--no-netns-quit {}", bind(&container, "net")),
        );
        sh("umount net; rm net");
        outlast("a look at the file", 1200);
        chat(&container.pair(REMOTE, (FAR4, 7000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_isolated_command_resolves_names_with_the_hosts_own_file() {
    lab(|| {
        let _service = HOST.listen(("127.0.0.53", 80));
        for (net, resolver) in [(HOST, "127.0.0.53"), (REMOTE, "192.0.2.1")] {
            Dns::serve(net, resolver, "203.0.113.1");
            fs::write("/etc/resolv.conf", format!("nameserver {resolver}\n")).unwrap();
            let isolated = |command| as_user(&format!("pasta -q --config-net --isolate {command}"));
            let found = isolated("getent ahostsv4 name.lab.test").success();
            assert_contains(&found, &["203.0.113.1"]);
            assert_ne!(isolated("socat -u /dev/null TCP:127.0.0.53:80").status, 0);
        }
    });
}
