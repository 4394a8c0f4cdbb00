//! Learning, asking, routing and rationing for a real container and a real VM.

use std::io::Write;

use super::asking::Prompt;
use super::routing::listen;
use super::*;

/// Prints what each of three servers says.
const SCRIPT: &str =
    "for to in good.test:7000 db.internal:5432 bad.test:7000; do socat -u TCP4:$to -; done";

/// `run` gets the options, and returns what the guest printed for a script.
fn learn_and_enforce(run: impl Fn(&[String], &str) -> String) {
    internet();
    REMOTE.spawn("socat TCP-LISTEN:7000,fork,reuseaddr 'SYSTEM:echo site'");
    eventually("the site is up", || REMOTE.listens_on(7000));
    let printed = run(
        &[format!("--learn={SCRATCH}/rules")],
        "socat -u TCP4:good.test:7000 -",
    );
    assert_eq!(printed, "site\n");
    eventually("the rule is learned", || {
        fs::read_to_string("rules").unwrap() == "allow tcp:good.test:7000\n"
    });

    let database = listen("db");
    background(move || database.accept().unwrap().0.write_all(b"database\n"));
    let asked = background(|| {
        within(
            std::time::Duration::from_secs(60),
            "pesto is served",
            || as_user("pesto control").status == 0,
        );
        let mut prompt = Prompt::start("--json");
        REMOTE.spawn("socat TCP-LISTEN:7001,fork,reuseaddr SYSTEM:true");
        let question = prompt.question();
        let quotas = status("control")["quotas"].take();
        prompt.answer(&question, "once");
        (question, quotas, prompt)
    });
    let options = [
        format!("--rules={SCRATCH}/rules"),
        format!("--allow=tcp:db.internal:5432 to unix:{SCRATCH}/db upload 1K"),
        format!("--allow=tcp:{FAR4}:7001"),
        "--ask=bad.test".into(),
        "--max-rate=10M".into(),
        format!("--conf-path={SCRATCH}/control"),
    ];
    // Port 7001 opens once somebody is there to ask.
    let script = format!("socat -u TCP4:{FAR4}:7001,retry=300,interval=0.1 -; {SCRIPT}");
    assert_eq!(run(&options, &script), "site\ndatabase\nsite\n");
    let (question, quotas, _prompt) = asked.join();
    assert_eq!(
        (&question["name"], &quotas[0]["bytes_left"]),
        (&"bad.test".into(), &1024.into())
    );
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn under_podman() {
    lab(|| {
        let podman = Podman::start();
        learn_and_enforce(|options, script| {
            podman.sh(&format!(
                "run --rm --network 'pasta:{}' lab sh -c '{script}'",
                options.join(",")
            ))
        });
    });
}

#[test]
#[ignore = "needs root, for a lab, and QEMU"]
fn for_a_vm() {
    lab(|| {
        learn_and_enforce(|options, script| {
            let options = format!("--one-off '{}'", options.join("' '"));
            let resolver = format!("echo nameserver {FAR4} >/etc/resolv.conf");
            Qemu::run(Link::VhostUser, &options, &format!("{resolver}; {script}"))
        });
    });
}
