//! Squid as it is shipped, as `--proxy` and as a package cache.

use passt_testkit::servers::Squid;

use super::*;

const PASSWORD: &str = "s3cret-word";

/// Plain HTTP with keep-alive, uploads and HTTPS, and then a site that is not allowed.
const CLIENT: &str = r#"
curl -sS -w '%{num_connects}\n' http://example.org/hello http://example.org/hello
head -c 2000000 /dev/urandom >upload
for field in 'Transfer-Encoding: chunked' 'Expect: 100-continue'; do
    curl -sS --expect100-timeout 60 -H "$field" -T upload http://example.org/sum -T upload http://example.org/sum >sums
    grep -c "$(sha256sum upload | cut -c -64)" sums
done
curl -sS https://files.example.org/hello
for scheme in http https; do curl -sf $scheme://example.com/hello || echo denied; done"#;
const EXPECTED: &str = "hello\n1\nhello\n0\n2\n2\nhello\ndenied\ndenied\n";

/// Runs [`CLIENT`] under pasta, which inherits `variables`.
#[track_caller]
fn assert_served(site: &Site, squid: &Squid, variables: &str, options: &str) {
    fs::write("client", CLIENT).unwrap();
    let before = squid.log().len();
    let ran = as_user(&format!(
        "env -i PATH=$PATH {variables} pasta {options} -- sh -e client"
    ));
    assert_eq!(ran.success(), EXPECTED, "{variables} {options}");
    let requests = [
        "GET http://example.org/hello",
        "PUT http://example.org/sum",
        "CONNECT files.example.org:443",
    ];
    eventually("Squid has logged it all", || {
        requests
            .iter()
            .all(|request| squid.log()[before..].contains(request))
    });
    assert!(!(squid.log() + &site.requests()).contains("example.com"));
}

fn inherited(url: &str) -> String {
    format!("http_proxy={url} https_proxy={url}")
}

#[test]
#[ignore = "needs root, for a lab"]
fn as_the_proxy() {
    lab(|| {
        let (site, squid) = (Site::serve(), Squid::open());
        for server in [&FAR4.to_string(), "edge.example.net"] {
            let url = format!("http://{server}:{}", Squid::PORT);
            let options = format!("--proxy {url} --allow .example.org");
            assert_served(&site, &squid, "", &options);
            assert_served(&site, &squid, &inherited(&url), &options);
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn as_the_proxy_with_a_login() {
    lab(|| {
        let (site, squid) = (Site::serve(), Squid::with_login("me", PASSWORD));
        let server = format!("edge.example.net:{}", Squid::PORT);
        let (bare, full) = (
            format!("http://{server}"),
            format!("http://me:{PASSWORD}@{server}"),
        );
        for variables in [String::new(), inherited(&bare), inherited(&full)] {
            assert_served(
                &site,
                &squid,
                &variables,
                &format!("--proxy {full} --allow .example.org"),
            );
        }
        let get = "curl -s --noproxy '*' -o /dev/null -w %{http_code} http://example.org/hello";
        assert_eq!(
            as_user(&format!("pasta --proxy {bare} -- {get}")).success(),
            "407"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn as_a_cache_that_is_allowed_by_name() {
    lab(|| {
        let (site, squid) = (Site::serve(), Squid::open());
        let variables = inherited(&format!("http://edge.example.net:{}", Squid::PORT));
        assert_served(
            &site,
            &squid,
            &variables,
            "--allow edge.example.net --allow .example.org",
        );
    });
}

/// A WebSocket takes a `CONNECT`, which Squid allows only to the ports that it is told.
#[test]
#[ignore = "needs root, for a lab"]
fn a_websocket_takes_a_tunnel() {
    lab(|| {
        Site::serve();
        let squid = Squid::with_tunnels_to(80);
        let proxy = format!("--proxy http://{GATEWAY4}:{}", Squid::PORT);
        assert_websocket_echoes(&Guest::pasta(&format!("{proxy} --allow example.org")));
        eventually("Squid has logged it", || {
            squid.log().contains("CONNECT example.org:80")
        });
    });
}

/// In the guest, both addresses stand for other machines.
#[test]
#[ignore = "needs root, for a lab"]
fn inherited_from_the_gateway_or_the_hosts_loopback() {
    lab(|| {
        let (site, squid, port) = (Site::serve(), Squid::open(), Squid::PORT);
        spawn(&format!(
            "socat TCP-LISTEN:{port},bind=127.0.0.1,fork TCP:{FAR4}:{port}"
        ));
        eventually("the relay listens", || HOST.listens_on(port));
        for server in [&GATEWAY4.to_string(), "127.0.0.1", "localhost"] {
            let url = format!("http://{server}:{port}");
            let options = format!("--proxy {url} --allow .example.org");
            assert_served(&site, &squid, &inherited(&url), &options);
        }
    });
}
