//! Rootless Podman, using the pasta under test.

use std::fs;

use crate::{BIN, Ran, cache, sh, user_shell};

const HOME: &str = "/run/lab/podman";

/// The ordinary user's Podman, with throwaway storage and one image, `lab`.
///
/// The image has busybox, socat, `ip` and `ss`.
#[derive(Debug)]
pub struct Podman(());

impl Podman {
    /// Sets it up, once in a lab.
    pub fn start() -> Self {
        let config = format!("{HOME}/.config/containers");
        fs::create_dir_all(&config).expect("the scratch folder is writable");
        let policy = r#"{"default": [{"type": "insecureAcceptAnything"}]}"#;
        for (name, text) in [("policy.json", policy), ("containers.conf", &settings())] {
            fs::write(format!("{config}/{name}"), text).expect("the scratch folder is writable");
        }
        sh(&format!(
            "mkdir -m 700 {HOME}/run; chown -R lab: {HOME}; mount --make-rshared /"
        ));
        let podman = Self(());
        podman.sh(&format!(
            "import --quiet '{}' lab",
            cache::container_image().display()
        ));
        podman
    }

    /// Runs `podman ARGUMENTS`, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, arguments: &str) -> String {
        self.try_sh(arguments).success()
    }

    /// Runs `podman ARGUMENTS`.
    pub fn try_sh(&self, arguments: &str) -> Ran {
        let script = format!("exec '{}/podman' {arguments}", cache::tools().display());
        let mut command = user_shell(&script);
        command
            .env_clear()
            .current_dir(HOME)
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("XDG_RUNTIME_DIR", format!("{HOME}/run"))
            .envs([
                ("HOME", HOME),
                ("USER", "lab"),
                ("CONTAINERS_HELPER_BINARY_DIR", BIN),
            ])
            .env("PODMAN_IGNORE_CGROUPSV1_WARNING", "1");
        crate::shell::run(&mut command, &script)
    }
}

fn settings() -> String {
    let peers = cache::peers();
    let peers = peers.display();
    format!(
        r#"[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
helper_binaries_dir = ["{BIN}", "{peers}/lib/podman", "{peers}/libexec/podman", "{peers}/bin"]

[network]
network_backend = "netavark"
network_config_dir = "{HOME}/networks"
firewall_driver = "nftables"
"#
    )
}
