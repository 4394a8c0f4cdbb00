//! The summary of denials, `--fail-on-deny`, `--audit`, and errors in the options.

use super::*;

#[test]
#[ignore = "needs root, for a lab"]
fn the_options_in_the_summary_allow_what_was_denied() {
    lab(|| {
        internet();
        sh("echo 'search corp.test' >>/etc/resolv.conf");
        let _listener = REMOTE.listen(("::", 7000));
        let script = format!(
            "for to in bad.test {OTHER4} {OTHER4} nas.test; do : >/dev/tcp/$to/7000 && echo $to; done 2>/dev/null; true"
        );
        let ran = command("-q --no-map-gw --allow nas.test --flow-log flows", &script);
        assert_eq!((ran.status, &*ran.stdout), (0, ""));
        let options = ran
            .stderr
            .lines()
            .map(|line| line.split_once("give ").unwrap().1);
        let options = options.collect::<Vec<_>>().join(" ");
        assert_eq!(
            options,
            format!(
                "--allow bad.test --allow tcp:{OTHER4}:7000 --allow 'tcp:nas.test:7000 in lan'"
            )
        );
        assert_contains(&ran.stderr, &["(2 times)", "the name led into the LAN"]);
        let denials = await_logged("deny", 4);
        assert_eq!(denials[0]["reason"], "not_allowed");
        assert_eq!(denials.last().unwrap()["reason"], "name_led_into_lan");

        let again = command(&format!("--no-map-gw --fail-on-deny {options}"), &script);
        assert_eq!(
            (again.status, again.stdout.lines().count(), &*again.stderr),
            (0, 4, "")
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_summary_is_bounded_and_plain_text() {
    lab(|| {
        internet();
        let script = format!(
            r#"getent hosts "$(printf "a\033[2Jb.test")"; for port in $(seq 7000 7099); do : >/dev/tcp/{FAR4}/$port; done 2>/dev/null; true"#
        );
        let told = command("--deny any", &script).stderr;
        assert_eq!(told.lines().count(), 21, "{told}");
        assert_contains(&told, &["more attempts", "before \"deny any\""]);
        assert!(!told.contains('\x1b'), "{told:?}");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_denial_can_fail_the_run() {
    lab(|| {
        internet();
        // The resolver then tries good.test.corp.test first, which is no fault of the command's.
        sh("printf 'search corp.test\noptions ndots:5\n' >>/etc/resolv.conf");
        let status = |script| command("--allow good.test --fail-on-deny", script).status;
        assert_eq!(status("getent hosts good.test"), 0);
        assert_eq!(status("getent hosts bad.test; true"), 1);
        assert_eq!(status("getent hosts bad.test; exit 7"), 7);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_audit_stops_nothing_and_says_so() {
    lab(|| {
        let _listener = REMOTE.listen(("::", 7000));
        let ran = command(
            "-q --audit --deny any --flow-log flows",
            &format!(": >/dev/tcp/{FAR4}/7000"),
        );
        let option = format!("--allow tcp:{FAR4}:7000");
        assert_contains(
            &ran.stderr,
            &["THE FENCE IS OPEN", "would have denied", &option],
        );
        ran.success();
        assert_eq!(await_logged("audit", 1)[0]["rule"], "deny any");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn bad_values_get_the_remedy_and_no_password_is_quoted() {
    lab(|| {
        for (options, told) in [
            ("--max-rate fast", "fast"),
            ("--max-flows 0", "from 1 to"),
            ("--unix-port web.socket", "web.socket:80"),
            ("--allow-from example.org", "example.org"),
            ("--sandbox none", "namespaces or landlock"),
            ("--ready-fd 9", "descriptor 9 is not open"),
            ("--learn rules --isolate", "add --audit"),
            ("--learn rules --allow any", "remove that rule"),
            ("--learn /dev/null", "regular file"),
            ("--vm-tap vm0 -T 80", "leave out"),
            ("--keep-id --netns-only", "give no"),
            ("--allow 'a.test via ftp://me:secret@192.0.2.1'", "socks5"),
            ("--deny='a.test via http://me:secret@192.0.2.1'", "a.test"),
            (
                "--allow 'a.test via http://me:secret@none.test:1'",
                "cannot resolve the proxy none.test",
            ),
        ] {
            let ran = command(options, "true");
            assert!(!ran.stderr.contains("secret"), "{}", ran.stderr);
            ran.failure(&[told]);
        }
        as_user("passt --fail-on-deny").failure(&["--foreground"]);
        let ran = as_user("pesto --allow 'a.test via ftp://me:secret@192.0.2.1' control");
        assert!(!ran.stderr.contains("secret"), "{}", ran.stderr);
        ran.failure(&["socks5"]);
    });
}
