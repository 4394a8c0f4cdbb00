//! Everyday programs under a bare allow-list, with no further option.

mod squid;

use std::path::Path;

use super::*;

/// `example.com` has the same address, and stays denied.
const RULES: &str = "--allow .example.org";

/// A script, and what it prints.
type Case = (&'static str, &'static str);

/// `num_connects` is 0 for a request on a connection that was kept alive.
const CURL: Case = (
    r#"get() { curl -sS -w '%{num_connects} %{http_code}\n' "$@"; }
    head -c 3000000 /dev/urandom >upload
    for site in http://example.org https://example.org; do
        get $site/hello $site/hello
        get -L "$site/redirect?http://files.example.org/hello"
        for field in 'Transfer-Encoding: chunked' 'Expect: 100-continue'; do
            curl -sS --expect100-timeout 60 -H "$field" -T upload $site/sum -T upload $site/sum >sums
            grep -c "$(sha256sum upload | cut -c -64)" sums
        done
    done
    curl -sL 'http://example.org/redirect?http://example.com/hello' || echo lookup $?
    curl -s http://example.org/hello --next -sf -H 'Host: example.com' http://example.org/hello || echo second request"#,
    "hello\n1 200\nhello\n0 200\nhello\n2 200\n2\n2\n\
     hello\n1 200\nhello\n0 200\nhello\n2 200\n2\n2\n\
     lookup 6\nhello\nsecond request\n",
);

/// Above one mebibyte, Git pushes in chunks.
const GIT: Case = (
    r#"for url in http://example.org https://example.org example.org:$SITE ssh://example.org:2222$SITE; do
        rm -rf tiny; git clone -q $url/tiny.git; cat tiny/hello
        head -c 1500000 /dev/urandom >tiny/noise; git -C tiny add noise
        git -C tiny -c user.name=lab -c user.email=lab@example.org commit -qm noise
        git -C tiny push -q
    done
    git -C tiny rev-list --count origin/main
    git ls-remote https://example.com/tiny.git 2>/dev/null || echo denied"#,
    "hello\nhello\nhello\nhello\n5\ndenied\n",
);

const SSH: Case = (
    r#"head -c 3000000 /dev/urandom >sent
    ssh example.org cat <sent | cmp - sent && echo same
    ssh -p 2222 files.example.org exit 7 || echo $?
    ssh example.com true 2>/dev/null || echo $?"#,
    "same\n7\n255\n",
);

const PIP: Case = ("$PIP_DOWNLOAD; ls *.whl", "tiny-1.0-py3-none-any.whl\n");

const CARGO: Case = (
    r#"export PATH=/run/lab/rust/bin:$PATH CARGO_REGISTRIES_LAB_INDEX=sparse+https://example.org/crates/
    export CARGO_HTTP_CAINFO=/etc/ssl/certs/ca-certificates.crt
    cargo new -q --vcs none program; cd program
    echo 'tiny = { version = "1", registry = "lab" }' >>Cargo.toml
    cargo fetch -q; basename ~/.cargo/registry/cache/*/*"#,
    "tiny-1.0.0.crate\n",
);

/// Starts the servers, and returns a folder with the script `run` in it.
fn prepare(script: &str) -> (Site, String) {
    let (site, folder) = (Site::serve(), scratch("work"));
    servers::sshd(FAR4);
    // The toolchain may lie in a home that the lab's user cannot enter.
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap();
    sh(&format!(
        "mkdir rust; mount --bind '{}' rust",
        toolchain.display()
    ));
    as_user(&format!("mkdir {folder}")).success();
    let variables = format!("SITE={} PIP_DOWNLOAD='{}'", Site::ROOT, Site::PIP_DOWNLOAD);
    fs::write(format!("{folder}/run"), format!("{variables}\n{script}")).unwrap();
    (site, folder)
}

#[track_caller]
fn assert_works((script, expected): Case) {
    let (site, folder) = prepare(script);
    let ran = as_user(&format!(
        "cd {folder}; pasta {RULES} -- {} run",
        Site::CLEAN_SHELL
    ));
    assert_eq!(ran.success(), expected);
    assert!(!site.zone.queries().contains("example.com"));
    assert!(
        !site
            .requests()
            .lines()
            .any(|line| line.starts_with("example.com"))
    );
}

#[test]
#[ignore = "needs root, for a lab"]
fn curl_keeps_alive_follows_redirects_and_uploads() {
    lab(|| assert_works(CURL));
}

#[test]
#[ignore = "needs root, for a lab"]
fn git_clones_and_pushes_over_http_and_ssh() {
    lab(|| assert_works(GIT));
}

#[test]
#[ignore = "needs root, for a lab"]
fn ssh_carries_data_and_the_status() {
    lab(|| assert_works(SSH));
}

/// It refuses included files of another owner, and finds the user's name and keys by the user ID.
#[test]
#[ignore = "needs root, for a lab"]
fn ssh_reads_the_same_settings_as_on_the_host() {
    lab(|| {
        sh("mkdir -p /etc/ssh/ssh_config.d; echo 'Port 2222' >/etc/ssh/ssh_config.d/lab.conf");
        as_user("mkdir -m 700 .ssh; echo 'Compression yes' >.ssh/config").success();
        let [outside, inside] = ["", &format!("pasta --keep-id {RULES} --")]
            .map(|prefix| as_user(&format!("{prefix} ssh -G example.org")).success());
        assert_contains(
            &outside,
            &["user lab\n", "port 2222\n", "compression yes\n"],
        );
        assert_eq!(inside, outside);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn pip_downloads() {
    lab(|| assert_works(PIP));
}

#[test]
#[ignore = "needs root, for a lab"]
fn cargo_fetches() {
    lab(|| assert_works(CARGO));
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn they_all_work_under_podman() {
    lab(|| {
        let (scripts, expected): (Vec<_>, String) =
            [CURL, GIT, SSH, PIP, CARGO].into_iter().unzip();
        let (_site, folder) = prepare(&scripts.join("\n"));
        let shared = [
            "/usr",
            "/etc/ssl",
            "/etc/ssh",
            "/run/lab/ssh",
            "/run/lab/rust",
        ];
        let volumes = shared.map(|path| format!("-v {path}:{path}:ro")).join(" ");
        let printed = Podman::start().sh(&format!(
            "run --rm --network pasta:{} {volumes} -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro \
             -v {folder}:/work -w /work lab /usr/bin/sh -c '{} run'",
            RULES.replace(' ', ","),
            Site::CLEAN_SHELL
        ));
        assert_eq!(printed, expected);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn unbound_in_the_guest_follows_an_allowed_alias() {
    lab(|| {
        let site = Site::serve();
        let guest = Guest::pasta("--allow files.example.org");
        servers::unbound(&guest, FAR4);
        assert_eq!(guest.ask("127.0.0.1", "example.com"), REFUSED);
        assert_refused(&guest, REMOTE, FAR4, 7000);
        assert_eq!(
            guest.ask("127.0.0.1", "files.example.org"),
            FAR4.to_string()
        );
        assert_contains(&site.zone.queries(), &["query[A] edge.example.net"]);
        assert!(!site.zone.queries().contains("example.com"));

        let get = |name| {
            guest.try_sh(&format!(
                "curl -fsS --noproxy '*' --connect-to ::{FAR4}: http://{name}/hello"
            ))
        };
        assert_eq!(get("files.example.org").success(), "hello\n");
        assert_ne!(get("edge.example.net").status, 0);
    });
}

/// A resolver that validates needs the keys of every zone above a name.
#[test]
#[ignore = "needs root, for a lab"]
fn the_chain_of_trust_of_an_allowed_name_is_looked_up() {
    lab(|| {
        let site = Site::serve();
        let guest = Guest::pasta("--allow files.example.org");
        assert_eq!(guest.ask(FAR4, "files.example.org"), FAR4.to_string());
        let zones = [".", "org", "example.org", "net", "example.net"];
        for zone in zones
            .into_iter()
            .chain(["secret.org", "secret.example.org"])
        {
            for kind in ["DS", "DNSKEY"] {
                guest.ask(FAR4, &format!("{zone} {kind}"));
                let is_asked = site
                    .zone
                    .queries()
                    .contains(&format!("query[{kind}] {zone} from"));
                assert_eq!(is_asked, zones.contains(&zone), "{zone} {kind}");
            }
        }
    });
}

/// Upgrades a connection to the site, and has frames and text that looks like HTTP echoed.
#[track_caller]
fn assert_websocket_echoes(guest: &Net) {
    let address = guest.ask(FAR4, "example.org");
    let mut stream = guest.connect((address, 80)).unwrap();
    // The key and its answer are the example of RFC 6455, section 1.3.
    let fields = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==";
    write!(
        stream,
        "GET /websocket HTTP/1.1\r\nHost: example.org\r\n{fields}\r\n\r\n"
    )
    .unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        assert_eq!(
            (&stream).take(1).read_to_string(&mut head).unwrap(),
            1,
            "{head}"
        );
    }
    assert_contains(&head, &["HTTP/1.1 101", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="]);
    for data in [b"\x89\x80mask".into(), request("example.com"), noise(MIB)] {
        assert_passes(&stream, &stream, &data);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_websocket_passes_untouched() {
    lab(|| {
        Site::serve();
        for rules in [RULES, "--deny example.com"] {
            assert_websocket_echoes(&Guest::pasta(rules));
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_tunnel_on_port_53_keeps_its_flow() {
    lab(|| {
        internet();
        let (server, listener) = (REMOTE.udp((OTHER4, 53)), REMOTE.listen((OTHER4, 53)));
        for rules in [
            "--allow bad.test",
            &format!("--allow good.test --allow {OTHER4}"),
            "--deny good.test",
        ] {
            let guest = Guest::pasta(rules);
            assert_eq!(
                guest.ask(FAR4, "bad.test") == OTHER4,
                !rules.contains(OTHER4)
            );
            let client = guest.udp_to((OTHER4, 53));
            // The types and sizes of WireGuard's handshake, keep-alive and data.
            let mut sources = [(1, 148), (4, 32), (4, 1400)]
                .map(|(kind, len)| {
                    let message = [&[kind, 0, 0, 0], &noise(len - 4)[..]].concat();
                    client.send(&message).unwrap();
                    let (got, source) = receive(&server);
                    assert_same(&got, &message);
                    server.send_to(&got, source).unwrap();
                    assert_same(&receive(&client).0, &message);
                    source
                })
                .to_vec();
            sources.dedup();
            assert_eq!(sources.len(), 1, "{rules}");

            let (near, far) = (guest.connect((OTHER4, 53)).unwrap(), accept(&listener));
            assert_passes(&far, &near, b"SSH-2.0-server\r\n");
            assert_passes(&near, &far, b"SSH-2.0-client\r\n");
            exchange((near, far), 300_000);
        }
    });
}
