//! How long a migration keeps a VM's connections waiting.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use passt_testkit::vmm::BackEnd;
use passt_testkit::{BIN, FAR4, Guest, Link, REMOTE, SecondHost, accept, chat, outlast, spawn};

const CONNECTIONS: [usize; 2] = [1, 1000];
const RUNS: u16 = 7;

/// Prints the median pause of the binaries in `folder`.
pub(crate) fn measure(folder: &Path) -> Result<()> {
    passt_testkit::move_into_lab(folder, Duration::from_secs(600));
    // Upstream's package may come without the helper. Ours speaks the same protocol.
    let helper = Some(Path::new(BIN).join("passt-repair")).filter(|helper| helper.exists());
    let helper: PathBuf = helper.unwrap_or(crate::run::output_folder("dev")?.join("passt-repair"));
    let second = SecondHost::build();
    let mut ports = 7000..;
    for connections in CONNECTIONS {
        let runs = ports.by_ref().take(RUNS.into());
        let pauses = runs.map(|port| migrate_once(&second, &helper, port, connections));
        let mut pauses = pauses.collect::<Result<Vec<_>>>()?;
        pauses.sort();
        let [least, median, most] = [0, pauses.len() / 2, pauses.len() - 1].map(|run| pauses[run]);
        println!("{connections:>4} connections: {median:.1?} ({least:.1?} to {most:.1?})");
    }
    Ok(())
}

/// The time from stopping the rings until the newest connection has carried a message each way.
fn migrate_once(
    second: &SecondHost,
    helper: &Path,
    port: u16,
    connections: usize,
) -> Result<Duration> {
    let mut guest = Guest::start(Link::VhostUser, "");
    let (_, socket) = second.enter(|| Link::VhostUser.passt("--one-off"));
    for socket in [guest.socket_path(), &socket] {
        spawn(&format!("{} {socket}.repair", helper.display()));
    }
    let listener = REMOTE.listen((FAR4, port));
    let connect = |_| Ok((guest.connect((FAR4, port))?, accept(&listener)));
    let ends = (0..connections).map(connect).collect::<Result<Vec<_>>>()?;
    let back_end = BackEnd::connect(&socket)?;
    // The connections fall silent, so their packets can go to the target from now on.
    outlast("the connections' delayed acknowledgements", 300);
    second.take_addresses();
    second.sh(&format!("ping -c 1 {FAR4}"));

    let start = Instant::now();
    let _source = guest.vmm().migrate(back_end)?;
    guest.vmm().resume();
    chat(&ends[connections - 1]);
    let elapsed = start.elapsed();

    ends.iter().for_each(chat);
    drop(ends);
    guest.disconnect_vmm();
    second.return_addresses();
    Ok(elapsed)
}
