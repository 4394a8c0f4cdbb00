//! `--learn`.

use super::*;

fn rules() -> String {
    fs::read_to_string("rules").unwrap()
}

#[test]
#[ignore = "needs root, for a lab"]
fn from_learning_to_an_enforced_list_with_pip_and_git() {
    lab(|| {
        let _site = Site::serve();
        let build = format!(
            "rm -rf tiny *.whl; {}; git clone -q https://example.com/tiny.git; cat tiny/hello; ls *.whl",
            Site::PIP_DOWNLOAD
        );
        let run = |options: &str, script: &str| {
            as_user(&format!(
                "mkdir -p work; cd work; pasta {options} -- {} -c '{script}'",
                Site::CLEAN_SHELL
            ))
        };
        let built = run("--learn ../rules", &build).success();
        assert_contains(&built, &["hello", "tiny-1.0"]);
        assert_eq!(
            rules(),
            "allow tcp:example.com:443\nallow tcp:example.org:443\nallow tcp:files.example.org:443\n"
        );
        assert_eq!(
            run("--rules ../rules --fail-on-deny", &build).success(),
            built
        );
        let ran = run(
            "--rules ../rules",
            "git clone -q http://example.com/tiny.git other",
        );
        assert_ne!(ran.status, 0);
        assert_contains(&ran.stderr, &["--allow tcp:example.com:80"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn later_runs_add_to_the_file_and_leave_the_users_lines() {
    lab(|| {
        internet();
        let _listeners = [7000, 7001].map(|port| REMOTE.listen(("::", port)));
        command("--learn rules", "true").success();
        assert_eq!(rules(), "deny any\n");
        as_user(r"printf '# Mine\nallow *.test:7001\ndeny bad.test\ndeny any\n' >real; chmod 640 real; ln -sf real rules").success();
        let script = format!(
            "for to in good.test/7000 good.test/7001 nas.test/7000 {OTHER4}/7000; do : >/dev/tcp/$to; done; getent hosts other.example bad.test; true"
        );
        let expected = format!(
            "# Mine\nallow *.test:7001\ndeny bad.test\nallow tcp:{OTHER4}:7000\nallow tcp:good.test:7000\n\
             allow tcp:nas.test:7000 in lan\nallow dns:other.example\ndeny any\n"
        );
        for options in ["--learn rules", "--rules rules --learn rules"] {
            command(&format!("--no-map-gw {options}"), &script).success();
            assert_eq!(rules(), expected);
        }
        assert_eq!(
            sh("stat -c %a real; readlink rules; ls -A | grep -c learn || true"),
            "640\nreal\n0\n"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_command_cannot_write_its_own_rules() {
    lab(|| {
        let script = format!(
            ": >/dev/udp/{FAR4}/7; echo >/dev/udp/{FAR4}/7; sleep 1.5; echo allow any >new; ! cat new >>rules && ! mv new rules && ! rm rules"
        );
        command("--learn rules", &script).success();
        assert_eq!(rules(), format!("allow udp:{FAR4}:7\n"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_file_that_cannot_be_written_fails_the_run() {
    lab(|| {
        as_user("mkdir folder").success();
        let ran = command("--learn folder/rules", "chmod 500 folder");
        ran.failure(&["cannot write the learned rules"]);
        command("--learn folder/rules", "echo ran").failure(&["must be writable"]);
        as_user("mkdir own").success();
        try_sh("passt --learn own/rules").failure(&["must be writable"]);
        assert_eq!(sh("ls -A own"), "");
    });
}

on_links!(a_running_guest_is_learned: tap Tap, stream Stream);

fn a_running_guest_is_learned(link: Link) {
    internet();
    let mut guest = steered(link, "--learn rules");
    assert_eq!(guest.ask(FORWARDER, "good.test"), FAR4.to_string());
    eventually("the lookup is written", || {
        rules() == "allow dns:good.test\n"
    });
    chat(&guest.pair(REMOTE, (FAR4, 7000)));
    guest.daemon.signal(Signal::SIGTERM);
    guest.daemon.wait();
    assert_eq!(rules(), "allow tcp:good.test:7000\n");
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_resolvers_guesses_are_not_learned() {
    lab(|| {
        internet();
        sh("printf 'search corp.test\noptions ndots:5\n' >>/etc/resolv.conf");
        let _listener = REMOTE.listen(("::", 7000));
        for _ in 0..2 {
            command("--learn rules", ": >/dev/tcp/good.test/7000").success();
            assert_eq!(rules(), "allow tcp:good.test:7000\n");
        }
    });
}
