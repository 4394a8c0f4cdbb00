//! The recipes of `docs/sandboxing.md`, as they stand there, with curl, git and pip.

use super::*;

const PAGE: &str = include_str!("../../docs/sandboxing.md");

/// Serves a repository and a package index over HTTPS, with its certificate in `work`.
const SITE: &str = r#"
mkdir -p site/simple/tiny tiny-1.0.dist-info work
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out work/ca.pem -subj /CN=lab \
    -addext subjectAltName=DNS:packages.example.org,DNS:files.example.org,DNS:git.example.org,DNS:api.git.example.org,DNS:example.org
echo hello > site/hello
git init -q source; cp site/hello source; git -C source add hello
git -C source -c user.name=lab -c user.email=lab@lab.test commit -qm hello
git clone -q --bare source site/tiny.git; git -C site/tiny.git update-server-info
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' > tiny-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.0.dist-info/WHEEL
/usr/bin/python3 -m zipfile -c site/tiny-1.0-py3-none-any.whl tiny-1.0.dist-info
echo '<!DOCTYPE html><a href="https://files.example.org/tiny-1.0-py3-none-any.whl">tiny</a>' > site/simple/tiny/index.html
"#;

/// All these names have one address, so the last line fails by its ClientHello alone.
const UNTRUSTED: &str = r#"#!/usr/bin/env -S -i /bin/sh -e
export PATH=/usr/bin HOME=$PWD CURL_CA_BUNDLE=$PWD/ca.pem GIT_SSL_CAINFO=$PWD/ca.pem
curl -sS https://api.git.example.org/hello
git clone -q https://git.example.org/tiny.git; cat tiny/hello
python3 -m pip --isolated -q download --index-url https://packages.example.org/simple --cert ca.pem --disable-pip-version-check --no-cache-dir tiny; ls *.whl
curl -s https://example.org/hello || echo "lookup $?"
curl -s --connect-to ::packages.example.org: https://example.org/hello || echo "SNI $?"
"#;
const EXPECTED: &str = "hello\nhello\ntiny-1.0-py3-none-any.whl\nlookup 6\nSNI 35\n";

/// The first block of code after `heading`.
fn recipe(heading: &str) -> &'static str {
    let after = PAGE.split_once(&format!("{heading}\n")).expect(heading).1;
    let block = after.split("```").nth(1).expect("a block of code");
    block.split_once('\n').expect("its language").1.trim_end()
}

/// Starts the servers, and returns a folder with `rules` and `work/untrusted` in it.
fn prepare() -> String {
    let far = FAR4.to_string();
    let names = [
        "packages.example.org",
        "files.example.org",
        "git.example.org",
        "api.git.example.org",
        "example.org",
    ];
    Zone::serve(REMOTE, FAR4, &names.map(|name| (name, &*far)));
    let folder = scratch("project");
    as_user(&format!(
        "export PATH=/usr/bin; mkdir {folder}; cd {folder}; {SITE}"
    ))
    .success();
    fs::write(format!("{folder}/rules"), recipe("## Recipes")).unwrap();
    fs::write(format!("{folder}/work/untrusted"), UNTRUSTED).unwrap();
    sh(&format!("chmod +x {folder}/work/untrusted"));
    REMOTE.spawn(&format!(
        "busybox httpd -f -p 127.0.0.1:8080 -h {folder}/site"
    ));
    REMOTE.spawn(&format!(
        "socat -lf /dev/null OPENSSL-LISTEN:443,fork,reuseaddr,verify=0,cert={folder}/work/ca.pem,key={folder}/key.pem TCP:127.0.0.1:8080"
    ));
    eventually("the site is up", || {
        REMOTE.listens_on(443) && REMOTE.listens_on(8080)
    });
    folder
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_bare_command() {
    lab(|| {
        let (folder, command) = (prepare(), recipe("### A bare command"));
        let ran = as_user(&format!("cd {folder}/work; cp ../rules .; {command}"));
        assert_eq!(ran.success(), EXPECTED);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn bubblewrap() {
    lab(|| {
        let (folder, command) = (prepare(), recipe("### bubblewrap"));
        assert_eq!(
            as_user(&format!("cd {folder}; {command}")).success(),
            EXPECTED
        );
    });
}

/// The compiler and ssh find their parts through `/etc`, and Java through `/proc` too.
const TOOLS: &str = r#"#!/bin/sh -e
echo 'int main(void) { return 0; }' >main.c; cc main.c; ./a.out
ssh -G git.example.org | grep '^hostname'
java -XshowSettings:security -version 2>&1 | grep -o -m 1 SunJSSE
getent hosts "$(uname -n)" >/dev/null
! grep -a SECRET /proc/[0-9]*/environ"#;

#[test]
#[ignore = "needs root, for a lab"]
fn bubblewrap_runs_ordinary_tools_and_passes_no_variable() {
    lab(|| {
        let (folder, command) = (prepare(), recipe("### bubblewrap"));
        sh("mkdir -p /etc/ssh/ssh_config.d; echo 'Port 22' >/etc/ssh/ssh_config.d/lab.conf");
        fs::write(format!("{folder}/work/untrusted"), TOOLS).unwrap();
        let ran = as_user(&format!("cd {folder}; export SECRET=1; {command}"));
        assert_eq!(ran.success(), "hostname git.example.org\nSunJSSE\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_first_example() {
    lab(|| {
        let (folder, commands) = (prepare(), recipe("# Sandboxing"));
        let script = "#!/bin/sh\ncurl -sS --cacert ca.pem https://example.org/hello\ncurl -s https://packages.example.org || echo $?";
        fs::write(format!("{folder}/work/untrusted"), script).unwrap();
        let printed = as_user(&format!("set -e; cd {folder}/work; {commands}")).success();
        assert!(
            printed.starts_with("hello\n6\nhello\n6\npackages.example.org"),
            "{printed}"
        );
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn podman() {
    lab(|| {
        let (folder, command) = (prepare(), recipe("### Podman"));
        let with_tools = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro lab";
        let arguments = command
            .strip_prefix("podman ")
            .unwrap()
            .replace("IMAGE", with_tools);
        let arguments = arguments
            .replace("$PWD", &folder)
            .replace("./work", &format!("{folder}/work"));
        assert_eq!(Podman::start().sh(&arguments), EXPECTED);
    });
}

#[test]
#[ignore = "needs root, for a lab, and QEMU"]
fn a_vm_in_qemu() {
    lab(|| {
        let (folder, command) = (prepare(), recipe("### A VM"));
        as_user(&format!("cd {folder}; {command}")).success();
        let script = r"get() { printf 'GET /hello HTTP/1.0\r\n\r\n' | socat -t 30 - OPENSSL:$1:443,verify=0,snihost=$2,pf=ip4; }
            nslookup -type=a git.example.org; get 198.51.100.1 git.example.org
            nslookup -type=a example.org || echo lookup denied
            get 198.51.100.1 example.org || echo SNI denied";
        let vm = Qemu::start(
            &Qemu::network(Link::Stream, &format!("{folder}/vm.socket")),
            script,
        );
        let printed = vm.finish();
        assert_contains(&printed, &["lookup denied", "SNI denied"]);
        assert_eq!(printed.matches("200 OK").count(), 1, "{printed}");
    });
}
