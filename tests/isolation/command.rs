//! A spawned command: its signals, its end, and its name resolution.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use passt_testkit::*;

fn await_file(path: &str) -> String {
    let written = || {
        fs::read_to_string(path)
            .ok()
            .filter(|text| text.ends_with('\n'))
    };
    eventually(path, written)
}

fn sleepers() -> usize {
    try_sh("pgrep -x sleep").stdout.lines().count()
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_signal_does_to_the_command_what_it_would_without_us() {
    use Signal::*;
    lab(|| {
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM] {
            let number = signal as i32;
            let reraise = format!("trap - {number}; kill -{number} \\$\\$");
            for (action, status) in [("-", 128 + number), ("exit 7", 7), (&reraise, 128 + number)] {
                let ready = scratch("ready");
                let script = format!("trap \"{action}\" {number}; sleep 100 & echo >{ready}; wait");
                let mut pasta =
                    spawn_as_user(&format!("env --default-signal pasta sh -c '{script}'"));
                await_file(&ready);
                pasta.signal(signal);
                assert_eq!(pasta.wait(), Some(status), "{signal}, {action}");
                assert_eq!(sleepers(), 0);
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn nothing_survives_when_we_are_killed() {
    lab(|| {
        let mut pasta =
            spawn_as_user("pasta sh -c 'trap \"\" TERM HUP; setsid sleep 100 & sleep 100'");
        eventually("both run", || sleepers() == 2);
        pasta.kill();
        eventually("nothing of the user's runs", || {
            try_sh("pgrep -u lab -r R,S,D").status == 1
        });
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn orphans_are_collected() {
    lab(|| {
        let script =
            "orphan=$(sh -c \"true & echo \\$!\"); while test -e /proc/$orphan; do :; done";
        as_user(&format!("pasta sh -c '{script}'")).success();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_terminal_gets_the_summary_and_ctrl_c_arrives_once() {
    lab(|| {
        let script = "trap 'echo INT >>seen' INT; trap 'echo USR1 >>seen; exit 3' USR1
            echo >ready; while :; do sleep 100 & wait; done";
        fs::write("script", script).unwrap();
        let (keys, mut keyboard) = std::io::pipe().unwrap();
        let mut terminal = user_shell(
            "exec env --default-signal script -qec 'trap : INT; pasta -P pid sh script' shown",
        );
        let mut terminal = Process::spawn(terminal.stdin(keys).stdout(Stdio::null()));
        await_file("ready");
        let pasta = Process::from_pid_file("pid");
        // Held back, so that a second SIGINT could not merge with the first.
        pasta.signal(Signal::SIGSTOP);
        keyboard.write_all(b"\x03").unwrap();
        await_file("seen");
        pasta.signal(Signal::SIGCONT);
        pasta.signal(Signal::SIGUSR1);
        assert_eq!(terminal.wait(), Some(3));
        assert_eq!(await_file("seen"), "INT\nUSR1\n");
        assert_contains(&fs::read_to_string("shown").unwrap(), &["IPv4: "]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_script_gets_no_summary_unless_it_asks() {
    lab(|| {
        assert_eq!(as_user("pasta --config-net -l log true").stderr, "");
        assert_contains(&fs::read_to_string("log").unwrap(), &["IPv4: "]);
        assert_contains(&as_user("pasta -d true").stderr, &["IPv4: "]);
        let warned = as_user("pasta --splice-only -I eth1 --dns-host 192.0.2.9 true").stderr;
        assert_contains(
            &warned,
            &[
                "--ns-ifname) has no effect",
                "--dns-host 192.0.2.9 has no effect",
            ],
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn our_arguments_are_hidden_from_the_command() {
    lab(|| {
        let script = "tr -d \\\\0 </proc/1/cmdline; ! head -c0 /proc/1/mem";
        let seen = as_user(&format!("pasta --fqdn secret.test sh -c '{script}'"));
        assert_eq!(seen.success(), "init");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_interrupt_ends_us_only_in_the_foreground_and_if_it_is_not_ignored() {
    lab(|| {
        for (signal, status) in [(Signal::SIGINT, 130), (Signal::SIGHUP, 129)] {
            for (disposition, status) in [("default", status), ("ignore", 0)] {
                let pid_file = scratch("pid");
                let command =
                    format!("env --{disposition}-signal=INT,HUP passt -fq -s vm -P {pid_file}");
                let mut passt = spawn_as_user(&command);
                await_file(&pid_file);
                passt.signal(signal);
                passt.signal(Signal::SIGTERM);
                assert_eq!(passt.wait(), Some(status), "{signal}, {disposition}");
            }
            let guest = Guest::pasta("");
            guest.daemon.signal(signal);
            chat(&guest.pair(REMOTE, (FAR4, 7000)));
        }
    });
}

/// A lookup just as the host replaces its file may read that one, and get no answer.
const LOOK_UP: &str = "timeout 0.5 getent ahostsv4 name.lab.test";

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_resolves_names_under_any_rules_wherever_the_resolver_is() {
    lab(|| {
        let resolvers = [
            (HOST, "127.0.0.53"),
            (HOST, "192.0.2.2"),
            (REMOTE, "192.0.2.1"),
            (REMOTE, "2001:db8:2::1"),
        ];
        for (net, resolver) in resolvers {
            Dns::serve(net, resolver, "203.0.113.1");
            fs::write("/etc/resolv.conf", format!("nameserver {resolver}\n")).unwrap();
            for options in [
                "",
                "-T none -U none --no-map-gw",
                "--isolate",
                "--allow dns:any",
                "-6 --allow name.lab.test",
            ] {
                let found = as_user(&format!(
                    "pasta --config-net {options} getent hosts name.lab.test"
                ));
                assert_eq!(found.stderr, "");
                assert!(
                    found.stdout.contains("203.0.113.1"),
                    "{resolver}, {options}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_follows_the_hosts_resolver_however_its_file_is_replaced() {
    lab(|| {
        let script = format!(
            "while :; do {LOOK_UP} >next; cat /etc/resolv.conf >>next; mv next seen; sleep 0.05; done"
        );
        fs::write(
            "/etc/resolv.conf",
            "nameserver 127.0.0.1\noptions ndots:2 timeout:1\n",
        )
        .unwrap();
        spawn_as_user(&format!(
            "pasta --config-net --allow dns:any sh -c '{script}'"
        ));
        assert!(await_file("seen").contains("options ndots:2 timeout:1\n"));
        let replacements = [
            "cat new >/etc/resolv.conf",
            "cp new /etc/new; mv /etc/new /etc/resolv.conf",
            "mv /etc/resolv.conf /etc/old; cp new /etc/resolv.conf",
            "cp new /run/stub; rm /etc/resolv.conf; ln -s ../run/stub /etc/resolv.conf",
            "mv new /run/stub",
        ];
        for (replace, number) in replacements.into_iter().zip(2..) {
            let (resolver, answer) = (format!("127.0.0.{number}"), format!("203.0.113.{number}"));
            Dns::serve(HOST, &resolver, &answer);
            let search = format!("search number{number}.test\noptions ndots:{number}");
            fs::write("new", format!("nameserver {resolver}\n{search}\n")).unwrap();
            sh(replace);
            let facts = [&answer, &search];
            eventually(replace, || {
                let seen = await_file("seen");
                facts.iter().all(|fact| seen.contains(*fact))
            });
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_keeps_its_own_mounts_and_sees_no_other_of_ours() {
    lab(|| {
        sh("echo mine >mine; echo left >/tmp/left");
        let script = "mount --bind mine /etc/resolv.conf; echo lost >/dev/null; sleep 0.2
            cat /etc/resolv.conf /dev/null /tmp/left";
        let seen =
            |options| as_user(&format!("pasta --config-net {options} sh -ec '{script}'")).success();
        assert_eq!(seen(""), "mine\nleft\n");
        assert_eq!(seen("--isolate"), "mine\nleft\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_under_any_rule_cannot_use_the_control_socket() {
    lab(|| {
        for (options, later) in [
            // With the sockets in this folder allowed, it is up to the server to refuse.
            ("--isolate --allow unix:.", ""),
            ("--deny 10.0.0.1 --allow unix:.", ""),
            ("", "--deny any"),
        ] {
            let (control, go, done) = (scratch("control"), scratch("go"), scratch("done"));
            let script = format!(
                "until test -e {go}; do sleep 0.05; done
                 pesto --add -t 9000 {control} 2>{done}.told; echo $? >{done}; sleep 100"
            );
            let mut pasta = spawn_as_user(&format!(
                "pasta -t none -c {control} {options} sh -c '{script}'"
            ));
            eventually("pesto is served", || {
                as_user(&format!("pesto {later} {control}")).status == 0
            });
            fs::write(go, "").unwrap();
            assert_eq!(await_file(&done), "1\n", "{options}");
            assert_contains(&await_file(&format!("{done}.told")), &["network namespace"]);
            assert!(!HOST.listens_on(9000));
            as_user(&format!("pesto --add -t 9000 {control}")).success();
            pasta.kill();
        }
        as_user("pasta -t none -c open pesto --add -t 9000 open").success();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_denied_port_of_the_hosts_loopback_is_refused_at_once() {
    lab(|| {
        let _services = [5000, 5001].map(|port| HOST.listen(("::", port)));
        let ways = [
            "127.0.0.1:5000",
            "[::1]:5000",
            "127.0.0.1:5001",
            "[::1]:5001",
        ];
        let script = format!(
            "for to in {}; do socat -u /dev/null TCP:$to 2>&1 | grep -c refused; done; true",
            ways.join(" ")
        );
        for (rules, refused) in [
            ("--deny any", "1 1 1 1"),
            ("--deny tcp:host:5000", "1 1 0 0"),
            ("--deny tcp:127.0.0.1:5000", "1 0 0 0"),
            ("--allow tcp:127.0.0.1:5001 --deny any", "1 1 0 1"),
        ] {
            for ports in ["auto", "5000,5001"] {
                let seen =
                    as_user(&format!("pasta -T {ports} {rules} sh -fc '{script}'")).success();
                assert_eq!(
                    seen.trim().replace('\n', " "),
                    refused,
                    "-T {ports} {rules}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_resolves_names_in_unusual_company() {
    lab(|| {
        Dns::serve(HOST, "::1", "203.0.113.1");
        Dns::serve(REMOTE, FAR6, "203.0.113.2");
        sh("ip -6 route replace default via fe80::1 dev eth0");
        REMOTE.ip("address add fe80::1/64 dev eth0 nodad");
        fs::write("/etc/resolv.conf", "nameserver ::1\n").unwrap();
        let pinned = format!("--dns-forward 2001:db8:9::53 --dns-host {FAR6}");
        for (run, options, answer) in [
            (as_user as fn(&str) -> Ran, "-6 --isolate", "203.0.113.1"),
            (as_user, &pinned, "203.0.113.2"),
            (as_user, "--isolate pasta --allow dns:any", "203.0.113.1"),
            (try_sh, "--isolate", "203.0.113.1"),
            (try_sh, "--netns-only --isolate", "203.0.113.1"),
        ] {
            let found = run(&format!(
                "pasta --config-net {options} getent hosts name.lab.test"
            ));
            assert!(found.stdout.contains(answer), "{options}: {}", found.stderr);
        }
        fs::remove_file("/etc/resolv.conf").unwrap();
        assert_eq!(as_user("pasta --config-net --isolate true").stderr, "");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_resolves_its_own_host_name_without_asking_anybody() {
    lab(|| {
        let resolver = REMOTE.udp((FAR4, 53));
        let script = "for kind in hosts ahosts; do getent $kind $(hostname); done";
        for options in ["", "--config-net", "--isolate", "--deny any -H box"] {
            let found = as_user(&format!("pasta {options} sh -ec '{script}'"));
            assert_eq!(found.stderr, "");
            assert_contains(&found.success(), &["127.0.0.1", "::1"]);
        }
        assert_silent(&resolver);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_command_follows_the_hosts_file_however_it_is_replaced() {
    lab(|| {
        let script = "while :; do getent hosts box new.test >next; mv next seen; sleep 0.05; done";
        spawn_as_user(&format!("pasta -H box sh -c '{script}'"));
        await_file("seen");
        let replacements = [
            "cat new >/etc/hosts",
            "cp new /etc/new; mv /etc/new /etc/hosts",
            "mv /etc/hosts /etc/old; cp new /etc/hosts",
            "cp new /run/hosts; rm /etc/hosts; ln -s ../run/hosts /etc/hosts",
            "mv new /run/hosts",
        ];
        for (replace, number) in replacements.into_iter().zip(1..) {
            let addr = format!("203.0.113.{number}");
            fs::write("new", format!("{addr} new.test")).unwrap();
            sh(replace);
            eventually(replace, || {
                let seen = await_file("seen");
                seen.contains(&addr) && seen.contains("box")
            });
        }
    });
}
