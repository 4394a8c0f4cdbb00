//! `cargo xtask compat`: today's passt loads the state that each release saves.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use passt_testkit::{BIN, FAR, HOST4, HOST6, MIB, Move, REMOTE, Transfer, eventually};

use crate::released::Release;
use crate::run::{self, Run, cargo};
use crate::setup;

pub(crate) fn run() -> Result<()> {
    setup::ensure()?;
    cargo("build --workspace --bins --tests").run()?;
    for release in Release::ALL {
        let source = release.build("dev")?.join("passt");
        run::as_root(std::env::current_exe()?)
            .arg("migrate-from")
            .arg(source)
            .run()
            .with_context(|| format!("cannot migrate from the passt of {release}"))?;
        println!("A VM moves from the passt of {release} to today's, with its connections.");
    }
    Ok(())
}

/// Connections of both IP versions, opened from both sides, must arrive with their queued data.
pub(crate) fn migrate_from(source: &Path) -> Result<()> {
    // The lab has its own /tmp, where the checkout may be.
    let program = fs::read(source)?;
    passt_testkit::move_into_lab(&run::output_folder("dev")?, Duration::from_secs(120));
    let source = Path::new(BIN).join("released-passt");
    fs::write(&source, program)?;
    fs::set_permissions(&source, Permissions::from_mode(0o755))?;

    let mut vm = Move::from_other(&source, "-t 8080", "-t 8080");
    let outbound = FAR.map(|far| vm.connect(far, 7000));
    let inbound = [HOST4, HOST6].map(|host| REMOTE.pair_via((host, 8080), &vm.guest, (host, 8080)));
    let connections = outbound.iter().chain(&inbound);
    let transfers: Vec<_> = connections
        .flat_map(|(near, far)| [(near, far), (far, near)])
        .map(|(source, sink)| Transfer::start(source, sink, 24 * MIB))
        .collect();
    eventually("every stream has filled its receiver's window", || {
        [REMOTE, &vm.guest]
            .iter()
            .all(|net| net.counter("TcpExtTCPToZeroWindowAdv") >= 4)
    });
    vm.run();
    transfers.into_iter().for_each(Transfer::finish);
    vm.assert_no_resets();
    Ok(())
}
