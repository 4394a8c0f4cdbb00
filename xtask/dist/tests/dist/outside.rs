//! The examples, built as projects outside the workspace, each on the one crate that it is about.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use passt_testkit::vmm::{BackEnd, Card, Profile};
use passt_testkit::*;
use xshell::{Shell, cmd};

use crate::{CARGO, WORKSPACE};

/// Each example, the one crate of ours that it may use, and its other dependencies.
const PROJECTS: [(&str, &str, &str); 8] = [
    (
        "embed",
        "engine",
        "nix = { version = '*', features = ['poll', 'signal'] }
         smoltcp = { version = '*', default-features = false, features = ['std', 'medium-ethernet', 'proto-ipv4', 'socket-dhcpv4', 'socket-dns', 'socket-tcp'] }
         tokio = { version = '*', features = ['macros', 'net', 'rt', 'time'] }
         [[bin]]
         name = 'embed-tokio'
         path = 'src/with_tokio.rs'",
    ),
    ("cable", "vhost-user", ""),
    ("echo", "wire", ""),
    ("funnel", "tcp", ""),
    ("ipgrep", "inany", ""),
    ("plug", "tap", ""),
    ("readdress", "checksum", ""),
    (
        "flows",
        "flow",
        "etherparse = '*'\npcap-parser = '*'",
    ),
];

/// The folder of the built examples.
pub(crate) static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| build().unwrap());

fn build() -> xshell::Result<PathBuf> {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("");
    if is_in_lab() {
        return Ok(target.join("debug"));
    }
    let sh = Shell::new()?;
    let outside = sh.create_temp_dir()?;
    sh.change_dir(outside.path());
    for (name, ours, others) in PROJECTS {
        let example = format!("{WORKSPACE}/crates/{ours}/examples/{name}");
        let source = sh.create_dir(format!("{name}/src"))?;
        match sh.read_dir(&example) {
            Ok(files) => files
                .iter()
                .try_for_each(|file| sh.copy_file(file, &source))?,
            Err(_) => sh.copy_file(example + ".rs", source.join("main.rs"))?,
        }
        let ours = format!("passt-{ours}.path = '{WORKSPACE}/crates/{ours}'\n");
        let manifest =
            format!("[package]\nname = '{name}'\nedition = '2024'\n[dependencies]\n{ours}{others}");
        sh.write_file(format!("{name}/Cargo.toml"), manifest)?;
    }
    // With our versions and settings, most dependencies are built already.
    let members = PROJECTS.map(|(name, ..)| name);
    let settings = "resolver = '3'\n[profile.dev]\ndebug = false\nincremental = false";
    sh.write_file(
        "Cargo.toml",
        format!("[workspace]\nmembers = {members:?}\n{settings}"),
    )?;
    sh.copy_file(format!("{WORKSPACE}/Cargo.lock"), "Cargo.lock")?;
    cmd!(sh, "{CARGO} build --offline --quiet --target-dir {target}").run()?;
    Ok(target.join("debug"))
}

/// An example, which is stopped if it hangs.
pub(crate) fn example(name: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("60").arg(EXAMPLES.join(name));
    command
}

fn embeds_the_engine(name: &str) {
    // Opened first, since the lab's own /tmp may hide it.
    let program = File::open(EXAMPLES.join(name)).unwrap();
    lab(|| {
        sh(&format!(
            "install /proc/{}/fd/{} {BIN}/vmm",
            std::process::id(),
            program.as_raw_fd()
        ));
        Dns::serve(REMOTE, FAR4, &FAR4.to_string());
        let (listener, vmm) = (
            REMOTE.listen((FAR4, 80)),
            background(|| as_user("vmm").success()),
        );

        let server = accept(&listener);
        send_all(&server, b"HTTP/1.0 204 No Content\r\n\r\n");
        assert!(read_all(&server).starts_with(b"HEAD / "));
        drop(server);

        // The guest refuses clients until it listens.
        eventually("the guest answers", || {
            let request = format!("echo GET | socat -t 10 - TCP:{HOST4}:8080");
            REMOTE
                .try_sh(&request)
                .stdout
                .contains("Hello from the guest")
        });
        let flows = ["outbound UDP flow", "outbound TCP flow", "inbound TCP flow"];
        let heard = [
            "example.org is 198.51.100.1",
            "it says HTTP/1.0 204",
            "the client says GET",
        ];
        assert_contains(&vmm.join(), &[flows, heard].concat());
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vmm_embeds_the_engine() {
    embeds_the_engine("embed");
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_vmm_embeds_the_engine_under_tokio() {
    embeds_the_engine("embed-tokio");
}

#[test]
fn a_back_end_joins_two_guests() {
    let folder = Shell::new().unwrap().create_temp_dir().unwrap();
    let sockets = ["first", "second"].map(|name| format!("{}/{name}", folder.path().display()));
    let mut cable = example("cable")
        .args(&sockets)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut events = BufReader::new(cable.stdout.take().unwrap()).lines();
    let mut cards = [0, 1].map(|number| {
        let back_end = eventually("it listens", || BackEnd::connect(&sockets[number]));
        let mut card = Card::new(back_end, [Profile::LINUX, Profile::PLAIN][number]).unwrap();
        card.replenish();
        card.receive.publish();
        card.start().unwrap();
        assert_eq!(events.next().unwrap().unwrap(), format!("VM {number}: Up"));
        card
    });

    const VIRTIO_HEADER: usize = 12;
    for len in [60, 9000] {
        let ([sender, receiver], frame) = (&mut cards, noise(len));
        sender.enqueue(&[&[0; VIRTIO_HEADER], &frame[..]].concat());
        sender.transmit.publish();
        assert_eq!(
            eventually("it arrives", || receiver.dequeue())[VIRTIO_HEADER..],
            frame
        );
        cards.reverse();
    }
    Process::new(cable.id().cast_signed()).signal(Signal::SIGTERM);
    cable.wait().unwrap();
}
