//! States of the C implementation: a real one, with any changes after its magic number.
//!
//! No state makes the reader panic. One that is taken is refused when cut short, and can be
//! saved in our own format and taken again. The `migration` target runs what was loaded.

#![no_main]

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;

use arbitrary::Arbitrary;
use passt_engine::{StateError, TcpRepair};
use passt_fuzz::guest::Setting;
use passt_fuzz::network::Network;
use passt_fuzz::{Blob, Steps, sealed_target};

const SAMPLE: &[u8] =
    include_bytes!("../../../crates/engine/src/state/format/upstream/version-2.bin");
const MAGIC_LEN: usize = 8;
const VERSION_2: [u8; 4] = [0, 0, 0, 2];

/// Keeps the kernel out of it.
struct NoHelper;

impl TcpRepair for NoHelper {
    fn set(&mut self, _: bool, _: &[BorrowedFd<'_>]) -> io::Result<()> {
        Err(io::ErrorKind::NotConnected.into())
    }
}

#[derive(Arbitrary, Debug)]
enum Edit {
    Overwrite(u16, Blob<4>),
    Insert(u16, Blob<128>),
    Remove(u16, u8),
}

impl Edit {
    fn apply(self, state: &mut Vec<u8>) {
        let (at, removed, inserted) = match self {
            Self::Overwrite(at, Blob(bytes)) => (at, bytes.len(), bytes),
            Self::Insert(at, Blob(bytes)) => (at, 0, bytes),
            Self::Remove(at, len) => (at, len.into(), Vec::new()),
        };
        let start = MAGIC_LEN + usize::from(at) % (state.len() - MAGIC_LEN + 1);
        state.splice(start..state.len().min(start + removed), inserted);
    }
}

thread_local! {
    /// Each load replaces the last, so one engine serves all runs.
    static NETWORK: RefCell<Network> = RefCell::new(Network::new(Setting::default(), 0));
}

sealed_target!(check: Steps<Edit>);

fn check(edits: Steps<Edit>) {
    let mut state = SAMPLE.to_vec();
    edits.0.into_iter().for_each(|edit| edit.apply(&mut state));
    NETWORK.with_borrow_mut(|Network { engine, .. }| {
        let loaded = engine.load_state(&state, &mut NoHelper);
        assert!(loaded.is_ok() || state != SAMPLE, "{loaded:?}");
        if loaded.is_err() {
            return;
        }
        // Later versions may have anything at their end.
        if state[MAGIC_LEN..].starts_with(&VERSION_2) {
            let cut = engine.load_state(&state[..state.len() - 1], &mut NoHelper);
            assert_eq!(cut, Err(StateError::Truncated));
        }
        let saved = engine.save_state(&mut NoHelper, true);
        assert_eq!(engine.load_state(&saved, &mut NoHelper), Ok(()));
    });
}
