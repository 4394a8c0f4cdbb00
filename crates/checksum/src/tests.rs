//! Every implementation against an independent one, on seeded random input.

extern crate std;

use std::io::IoSlice;
use std::vec::Vec;

use fastrand::Rng;

use crate::blocks::{self, Kernel};
use crate::{Checksum, portable};

fn expected(bytes: &[u8]) -> u16 {
    u16::from_be_bytes(internet_checksum::checksum(bytes))
}

fn random(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = std::vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Random bytes, and those that carry most and least.
fn samples(len: usize) -> [Vec<u8>; 3] {
    [
        random(&mut Rng::with_seed(1), len),
        std::vec![0xff; len],
        std::vec![0; len],
    ]
}

fn check_kernel(kernel: Kernel) {
    let check = |bytes: &[u8]| {
        // SAFETY: a slice is readable, and callers pass a kernel that runs here.
        let sum = unsafe { blocks::sum(kernel, bytes.as_ptr(), bytes.len()) };
        let (at, len) = (bytes.as_ptr(), bytes.len());
        assert_eq!(
            Checksum { sum, odd: false }.finish(),
            expected(bytes),
            "{len} bytes at {at:?}"
        );
    };
    let mut rng = Rng::with_seed(2);
    // Long enough to take several calls of the kernel.
    for bytes in samples((2 << 20) + 333) {
        for start in 0..64 {
            (0..200).for_each(|len| check(&bytes[start..][..len]));
            check(&bytes[start..][..rng.usize(..70_000)]);
        }
        check(&bytes[1..]);
    }
}

#[test]
fn portable_kernel_is_right_for_every_length_and_alignment() {
    check_kernel(portable::sum_blocks);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_kernel_is_right_for_every_length_and_alignment() {
    assert_eq!(
        crate::avx2::is_present(),
        std::is_x86_feature_detected!("avx2")
    );
    if crate::avx2::is_present() {
        check_kernel(crate::avx2::sum);
    } else {
        std::eprintln!("This processor lacks AVX2, so only its detection was tested.");
    }
}

#[test]
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
fn neon_kernel_is_right_for_every_length_and_alignment() {
    check_kernel(crate::neon::sum);
}

#[test]
fn short_and_long_buffers_are_right_around_the_threshold() {
    for bytes in samples(2 * crate::LONG) {
        for len in 0..bytes.len() {
            let mut sum = Checksum::new();
            sum.add(&bytes[1..][..len]);
            assert_eq!(sum.finish(), expected(&bytes[1..][..len]), "{len} bytes");
            assert_eq!(sum.partial(), !sum.finish());
        }
    }
}

#[test]
fn splits_and_offsets_make_no_difference() {
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let longest = [2, 9, 70, 1500][rng.usize(..4)];
        let lens: Vec<usize> = (0..rng.usize(..8)).map(|_| rng.usize(..longest)).collect();
        let parts: Vec<Vec<u8>> = lens.into_iter().map(|len| random(&mut rng, len)).collect();
        let iovec: Vec<IoSlice> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let whole = parts.concat();
        let offset = rng.usize(..whole.len() + 3);

        let mut sum = Checksum::new();
        sum.add_vectored(&iovec, offset);
        assert_eq!(
            sum.finish(),
            expected(whole.get(offset..).unwrap_or_default()),
            "seed {seed}"
        );
    }
}

#[test]
fn an_update_gives_what_summing_again_would() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1000 {
        let mut bytes = random(&mut rng, 40);
        let (before, at) = (expected(&bytes), 2 * rng.usize(..17));
        let field: &mut [u8; 5] = bytes[at..].first_chunk_mut().unwrap();
        let old = *field;
        rng.fill(field);
        let updated = crate::update(before, &old, field);
        assert_eq!(updated, expected(&bytes));
    }
    // The case for which RFC 1624 corrects RFC 1141.
    assert_eq!(crate::update(0xdd2f, &[0x55, 0x55], &[0x32, 0x85]), 0);
}

#[test]
fn pseudo_headers_have_the_layouts_of_their_rfcs() {
    let v4 = Checksum::pseudo_header_v4([192, 0, 2, 1].into(), [192, 0, 2, 9].into(), 17, 0x1234);
    assert_eq!(
        v4.finish(),
        expected(&[192, 0, 2, 1, 192, 0, 2, 9, 0, 17, 0x12, 0x34])
    );
    let v6 = Checksum::pseudo_header_v6([7; 16].into(), [0xf1; 16].into(), 58, 0x1_2345);
    let header = [&[7; 16][..], &[0xf1; 16], &[0, 1, 0x23, 0x45, 0, 0, 0, 58]].concat();
    assert_eq!(v6.finish(), expected(&header));
}
