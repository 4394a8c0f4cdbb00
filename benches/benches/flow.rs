//! The flow table, nearly empty and nearly full.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use divan::Bencher;
use fastrand::Rng;
use passt_flow::Table;
use passt_inany::{Endpoint, Port};

const FLOWS: [u32; 2] = [100, 100_000];

/// A flow's two ends.
type Key = (Endpoint, Endpoint);
/// About the size of a TCP connection.
type State = [u64; 40];

fn key(number: u32) -> Key {
    let guest = Endpoint::new(Ipv4Addr::new(192, 0, 2, 2).into(), Port(number as u16));
    let peer = Endpoint::new(Ipv4Addr::from_bits(0x0a00_0000 + number).into(), Port(443));
    (guest, peer)
}

fn table(flows: u32) -> Table<Key, State> {
    let mut table = Table::new(1 << 17, [7; 16]);
    let now = Instant::now();
    for number in 0..flows {
        let id = table
            .insert(key(number), None, [0; _])
            .expect("the table has room");
        table.wake_by(id, now + Duration::from_millis(number.into()));
    }
    table
}

/// Finds a random flow and reads its state, as each packet does.
#[divan::bench(args = FLOWS)]
fn lookup(bencher: Bencher, flows: u32) {
    let (table, mut rng) = (table(flows), Rng::with_seed(1));
    bencher.bench_local(|| Some(table.get(table.find(&key(rng.u32(..flows)))?)?[0]));
}

/// The whole life of one more flow.
#[divan::bench(args = FLOWS)]
fn insert_expire_remove(bencher: Bencher, flows: u32) {
    let now = Instant::now();
    let (mut table, mut rng) = (table(flows), Rng::with_seed(1));
    bencher.bench_local(|| {
        let id = table
            .insert(key(flows + rng.u32(..flows)), None, [0; _])
            .ok()?;
        table.wake_by(id, now);
        let due = table.pop_due(now)?;
        table.remove(due).map(|state| state[0])
    });
}

fn main() {
    divan::Divan::default()
        .sample_count(2000)
        .config_with_args()
        .main();
}
