//! Our checksum beside the `internet-checksum` crate's.

use std::hint::black_box;

use divan::Bencher;
use divan::counter::BytesCount;
use passt_checksum::Checksum;

/// An IPv4 header, a small packet, a full Ethernet frame and an offloaded segment.
const LENGTHS: [usize; 4] = [20, 64, 1500, 65_536];
/// Where a payload starts after Ethernet, IPv4 and TCP headers, which is not aligned.
const OFFSET: usize = 54;

fn measure(bencher: Bencher, len: usize, checksum: impl Fn(&[u8]) -> u16) {
    let mut frame = vec![0; OFFSET + len];
    fastrand::Rng::with_seed(1).fill(&mut frame);
    let payload = &frame[OFFSET..];
    bencher
        .counter(BytesCount::new(len))
        .bench_local(|| checksum(black_box(payload)));
}

#[divan::bench(args = LENGTHS)]
fn passt_checksum(bencher: Bencher, len: usize) {
    measure(bencher, len, |bytes| {
        let mut sum = Checksum::new();
        sum.add(bytes);
        sum.finish()
    });
}

#[divan::bench(args = LENGTHS)]
fn internet_checksum(bencher: Bencher, len: usize) {
    measure(bencher, len, |bytes| {
        u16::from_be_bytes(internet_checksum::checksum(bytes))
    });
}

fn main() {
    divan::Divan::default()
        .sample_count(2000)
        .config_with_args()
        .main();
}
