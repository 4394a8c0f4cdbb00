//! A web site with a Git repository and package indexes, for real clients.

use std::fs;

use crate::zone::Zone;
use crate::{FAR4, REMOTE, as_user, eventually, sh, user_shell};

const FOLDER: &str = "/run/lab/site";

/// Ports 80 and 443 of the remote machine. The lab trusts its certificate.
///
/// | Path | What is there |
/// |---|---|
/// | `/hello` | The line `hello` |
/// | `/redirect?URL` | A redirect to `URL` |
/// | `/sum` | The SHA-256 of the request's body |
/// | `/websocket` | An upgrade, after which every byte is echoed |
/// | `/tiny.git` | A repository with the file `hello`, which takes pushes |
/// | `/simple/` | An index for pip, whose package `tiny` lies on `files.example.org` |
/// | `/crates/` | The same for Cargo, as a sparse registry |
#[derive(Debug)]
pub struct Site {
    /// The host's resolver. `example.org`, `example.com` and `edge.example.net` lead to
    /// [`FAR4`], and `files.example.org` is an alias of the last.
    pub zone: Zone,
}

impl Site {
    /// The folder that is served.
    pub const ROOT: &str = "/run/lab/site/root";
    /// Starts a script afresh, without the proxies and mirrors of the machine that runs the tests.
    pub const CLEAN_SHELL: &str = "env -i PATH=/usr/bin:/usr/sbin HOME=$PWD PIP_CONFIG_FILE=/dev/null GIT_CONFIG_NOSYSTEM=1 sh -e";
    /// Downloads `tiny-1.0-py3-none-any.whl`, from `example.org` and `files.example.org`.
    pub const PIP_DOWNLOAD: &str = "python3 -m pip -q download --disable-pip-version-check --no-cache-dir --retries 0 --index-url https://example.org/simple/ tiny";

    /// Starts the site and the resolver, once in a lab.
    pub fn serve() -> Self {
        let far = FAR4.to_string();
        let records = [
            ("example.org", &*far),
            ("example.com", &far),
            ("edge.example.net", &far),
            ("files.example.org", "edge.example.net"),
        ];
        let zone = Zone::serve(REMOTE, FAR4, &records);
        let script = include_str!("site.sh");
        as_user(&format!("mkdir {FOLDER}; cd {FOLDER}\n{script}")).success();
        sh(&format!(
            "cp {FOLDER}/certificate.pem /etc/ssl/certs/ca-certificates.crt"
        ));
        REMOTE.sysctl("net.ipv4.ip_unprivileged_port_start", "0");
        let mut server = user_shell(r#"exec /usr/bin/python3 -c "$0""#);
        server.arg(include_str!("site.py")).current_dir(Self::ROOT);
        REMOTE.enter(|| crate::Process::spawn(&mut server));
        // The server wraps its second socket before it accepts anything.
        eventually("the site is up", || REMOTE.listens_on(443));
        Self { zone }
    }

    /// A line for each request that was answered: its `Host`, its method and its target.
    pub fn requests(&self) -> String {
        fs::read_to_string(format!("{FOLDER}/requests")).expect("it is made at the start")
    }
}
