//! What the shortest command line leaves open.

use std::os::unix::net::UnixStream;

use serde_json::json;

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn an_allow_alone_allows_nothing_else_but_an_exception_leaves_the_rest() {
    lab(|| {
        internet();
        let listed = informed(Link::Tap, "--allow good.test");
        chat(&listed.pair(REMOTE, (FAR4, 7000)));
        assert_refused(&listed, REMOTE, OTHER4, 7000);
        assert_eq!(listed.ask(FORWARDER, "bad.test"), REFUSED);

        let excepted = Guest::pasta(&format!("--no-map-gw --allow {GATEWAY4}:7000 --deny lan"));
        chat(&excepted.pair(REMOTE, (GATEWAY4, 7000)));
        assert_refused(&excepted, REMOTE, GATEWAY4, 7001);
        chat(&excepted.pair(REMOTE, (OTHER4, 7000)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_list_that_is_empty_allows_nothing() {
    lab(|| {
        fs::write("empty", "# good.test\n").unwrap();
        assert_refused(&Guest::pasta("--allow @empty"), REMOTE, FAR4, 7000);
        let ran = as_user("pasta --rules empty true");
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &["has no rules", "--deny any"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn isolation_opens_the_hosts_ports_that_are_named_while_they_are() {
    lab(|| {
        let guest = Guest::pasta("--isolate -c control -T 7000:7001");
        chat(&guest.pair_via("127.0.0.1:7000", HOST, "127.0.0.1:7001"));
        as_user("pesto -A -T 7002 -D -T 7000:7001 control").success();
        chat(&guest.pair(HOST, "[::1]:7002"));
        assert!(!status("control")["policy"].to_string().contains("7001"));

        as_user("pesto --allow any control").success();
        chat(&guest.pair(HOST, "127.0.0.1:7002"));
        assert_refused(&guest, REMOTE, GATEWAY4, 7000);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn late_rules_end_the_default_forwarding_and_the_guests_control() {
    lab(|| {
        let container = Container::start();
        as_user(&format!(
            "pasta -q --config-net -c control -u auto {}",
            container.holder.pid
        ))
        .success();
        let connect =
            || container.enter(|| UnixStream::connect(format!("{SCRATCH}/control")).unwrap());
        let mut early = connect();
        early.read_exact(&mut [0; 8]).unwrap();
        assert_contains(&status("control")["inbound"].to_string(), &["TCP", "UDP"]);

        as_user("pesto --deny any control").success();
        early.write_all(b"\xfe\0\0\0\x09allow any").unwrap();
        for mut client in [early, connect()] {
            let mut answer = Vec::new();
            _ = client.read_to_end(&mut answer);
            assert!(!String::from_utf8_lossy(&answer).contains("done"));
        }
        let status = status("control");
        assert_eq!(status["policy"], json!(["deny any"]));
        assert_eq!(status["outbound"], json!([]));
        let inbound = status["inbound"].to_string();
        assert!(
            inbound.contains("UDP") && !inbound.contains("TCP"),
            "{inbound}"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn an_allow_for_all_containers_does_not_beat_one_containers_deny() {
    lab(|| {
        let podman = Podman::start();
        let folder = format!("{SCRATCH}/podman/.config/containers/containers.conf.d");
        fs::create_dir(&folder).unwrap();
        let settings = "[network]\npasta_options = ['--allow', \"good.test\", {append=true}]\n";
        fs::write(format!("{folder}/fence.conf"), settings).unwrap();
        podman.sh("run --rm --network pasta:--allow,other.test lab true");
        let ran = podman.try_sh("run --rm --network pasta:--deny,any lab true");
        assert_ne!(ran.status, 0);
        assert_contains(&ran.stderr, &["allow good.test", "fence.conf", "deny any"]);

        fs::write(
            format!("{folder}/fence.conf"),
            settings.replace("good.test", "internet"),
        )
        .unwrap();
        let ran = podman.try_sh("run --rm --network pasta:--allow,other.test lab true");
        assert_ne!(ran.status, 0);
        assert_contains(&ran.stderr, &["allow internet", "allow other.test"]);

        fs::remove_dir_all(&folder).unwrap();
        podman.sh("run --rm --network pasta:--allow,good.test,--deny,any lab true");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn rules_that_do_not_fit_are_refused_and_those_that_do_can_be_reloaded() {
    lab(|| {
        for (file, count) in [("fits", 40_000), ("large", 150_000)] {
            let names = (0..count).map(|number| format!("host-{number}.example.org\n"));
            fs::write(file, names.collect::<String>()).unwrap();
        }
        let guest = limited(Link::Tap, 200, 32, "--threads 1 --deny @fits");
        let ran = as_user("pasta --deny @large true");
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &["large", "raise the limit"]);

        for _ in 0..3 {
            as_user("pesto --deny tcp:any:7001 --deny @fits control").success();
            let ran = as_user("pesto --deny @large control");
            assert_contains(&ran.stderr, &["nothing was changed", "raise the limit"]);
        }
        assert_eq!(
            status("control")["policy"].as_array().unwrap().len(),
            40_001
        );
        assert_refused(&guest, REMOTE, FAR4, 7001);
        chat(&guest.pair(REMOTE, (FAR4, 7000)));

        let memory = || {
            guest
                .daemon
                .status("RssAnon")
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let before = memory();
        as_user("pesto --deny lan control").success();
        eventually("the memory is returned", || memory() + 2048 < before);
    });
}
