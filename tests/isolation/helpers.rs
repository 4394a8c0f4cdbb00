//! The helper processes, and what they share with the daemon.

use std::fs;
use std::io::Write;
use std::time::Duration;

use passt_testkit::*;

fn follower_of(daemon: &Process) -> Process {
    let pid = sh(&format!("pgrep -x resolv-follower -P {}", daemon.pid));
    Process::new(pid.trim().parse().unwrap())
}

/// pasta as Podman starts it, for a namespace in a file.
fn pasta_for_a_file(path: &str) -> (Container, Process) {
    let container = Container::start();
    sh(&format!(
        "touch {path}; mount --bind {} {path}",
        container.path()
    ));
    let user = container.holder.proc("ns/user");
    let pid_file = scratch("pid");
    // The limit is that of the container's user namespace alone.
    let script = format!(
        "echo 1 >/proc/sys/user/max_inotify_instances
         pasta -d -P {pid_file} --config-net --dns-forward 169.254.1.1 --netns {path}"
    );
    let ran = as_user(&format!(
        "nsenter --preserve-credentials --user={user} sh -ec '{script}'"
    ));
    assert!(!ran.stderr.contains("looking every second"));
    ran.success();
    (container, Process::from_pid_file(&pid_file))
}

#[test]
#[ignore = "needs root, for a lab"]
fn one_inotify_instance_watches_the_namespace_and_the_resolvers() {
    lab(|| {
        // In /etc, the two also share the watch on their directory.
        for (path, number) in [("/run/net", 1), ("/etc/net", 2)] {
            let (container, mut pasta) = pasta_for_a_file(path);
            let (resolver, answer) = (format!("127.0.0.{number}"), format!("203.0.113.{number}"));
            Dns::serve(HOST, &resolver, &answer);
            sh(&format!(
                "echo nameserver {resolver} >/etc/new; mv /etc/new /etc/resolv.conf"
            ));
            eventually("the new resolver answers", || {
                container.lookup("169.254.1.1").as_ref() == Some(&answer)
            });
            let watched = sh(&format!("cat {}/*", follower_of(&pasta).proc("fdinfo")));
            let inode = sh("printf %x $(stat -c %i /run)");
            assert!(
                watched.contains("inotify wd:")
                    && (number == 2 || watched.contains(&format!("ino:{inode} ")))
            );
            sh(&format!("umount {path}; rm {path}"));
            pasta.wait();
        }
        assert!(!syslog().contains("has ended"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_namespace_is_still_watched_when_the_follower_is_lost() {
    lab(|| {
        let (_container, mut pasta) = pasta_for_a_file("/run/net");
        follower_of(&pasta).signal(Signal::SIGTERM);
        eventually("the remedy is logged", || syslog().contains("systemd unit"));
        sh("umount /run/net; rm /run/net");
        pasta.wait();
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_follower_moves_to_the_daemons_control_group() {
    lab(|| {
        // A hierarchy without controllers, which limits nobody.
        let scope = sh(
            "mount -t tmpfs groups /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir lab
            mount -t cgroup -o none,name=lab groups lab; scope=$(mktemp -d $PWD/lab/scope.XXXXXX)
            chown -R lab $scope; printf %s $scope",
        );
        let mut guest = Guest::pasta("--dns-forward 169.254.1.1");
        let members = format!("{scope}/cgroup.procs");
        fs::write(&members, guest.daemon.pid.to_string()).unwrap();
        let follower = follower_of(&guest.daemon).pid.to_string();
        eventually("the follower has moved", || {
            let members = fs::read_to_string(&members).unwrap();
            members.lines().any(|pid| pid == follower)
        });
        guest.daemon.kill();
        eventually("the group is empty", || fs::remove_dir(&scope));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_socket_that_is_about_to_be_free_is_waited_for() {
    lab(|| {
        for option in [
            "-s",
            "-s $(mktemp -u) -c",
            "--vhost-user -s $(mktemp -u) --repair-path",
        ] {
            let arguments = format!("{option} {}", scratch("socket"));
            let mut old = daemon("passt", &arguments);
            let starting = background(move || daemon("passt", &arguments));
            outlast("the first attempt to take the socket", 300);
            old.kill();
            assert!(starting.join().is_alive());
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_capability_for_low_ports_is_enough_wherever_it_comes_from() {
    lab(|| {
        let user = format!("setpriv --reuid={USER} --regid={USER} --clear-groups");
        let ambient =
            format!("{user} --inh-caps=+net_bind_service --ambient-caps=+net_bind_service {BIN}");
        sh(&format!(
            "for flags in ep p; do
                 mkdir $flags; cp {BIN}/passt {BIN}/pasta $flags
                 setcap cap_net_bind_service=$flags $flags/passt cap_net_bind_service=$flags $flags/pasta
             done"
        ));
        for folder in [ambient, format!("{user} ep"), format!("{user} p")] {
            sh(&format!(
                "{folder}/passt -q -s vm -P pid -c control -t 22 -u '[{HOST6}]/53'"
            ));
            let mut passt = Process::from_pid_file("pid");
            assert_eq!(passt.status("CapPrm").unwrap(), "0000000000000000");
            as_user("pesto --add -t 23 control").success();
            assert!(HOST.listens_on(22) && HOST.listens_on(23));
            assert_contains(&sh("ss -lun"), &[":53 "]);
            passt.kill();

            let container = Container::start();
            sh(&format!(
                "{folder}/pasta -q --config-net -P pid -t 22 {}",
                container.holder.pid
            ));
            chat(&REMOTE.pair(&container, (HOST4, 22)));
            Process::from_pid_file("pid").kill();
            sh(&format!("{folder}/pasta -t 22 true"));
            eventually("the helpers end", || {
                try_sh("pgrep -x port-binder -r R,S,D").status == 1
            });
        }
        assert_contains(&as_user("passt -t 22").stderr, &["CAP_NET_BIND_SERVICE"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_successor_gets_the_sockets_while_a_slow_peer_is_waited_for() {
    lab(|| {
        for link in [Link::Stream, Link::VhostUser] {
            let options = format!("-c {}", scratch("control"));
            let guest = Guest::start(link, &options);
            let (mut near, _far) = guest.pair(REMOTE, (FAR4, 7000));
            near.set_write_timeout(Some(Duration::from_millis(300)))
                .unwrap();
            while near.write(&[0; 1 << 16]).is_ok() {}
            guest.daemon.signal(Signal::SIGTERM);
            daemon(
                "passt",
                &format!("--vhost-user -s {} {options}", guest.socket_path()),
            );
            assert!(guest.daemon.is_alive());
        }
    });
}
