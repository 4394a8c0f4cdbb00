//! The saved state as bytes. `docs/dev/state-format.md` describes them.
//!
//! Every release loads every earlier version. So the lists of fields below stay those of version 1,
//! and what later versions add to a connection follows them.

mod upstream;

use passt_inany::{Addr, Endpoint, Port};
use passt_linux::{Fin, TcpImage};
use passt_rules::Direction;
use passt_tap::Mac;
use passt_tcp::{Seq, Snapshot};
use siphasher::sip::SipHasher13;

use super::{FlowRecord, GuestRecord, HostRecord};

/// The most bytes in a saved state. Connections whose data would exceed it are reset.
pub const MAX_STATE: usize = 2 << 30;
/// Beyond this, flows are saved without data, in which form any number fit.
const MAX_DATA: usize = MAX_STATE - (256 << 20);

const MAGIC: [u8; 8] = *b"passt-rs";
const VERSION: u32 = 2;
/// Where the total length is.
const LENGTH: std::ops::Range<usize> = 12..20;

/// Why a saved state is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// It ends early.
    #[error("the saved state is truncated")]
    Truncated,
    /// It is not what was saved.
    #[error("the saved state is damaged")]
    Damaged,
    /// A later release saved it, in this version of the format.
    #[error("the saved state has version {0}, which is newer than {VERSION}: upgrade passt here")]
    Newer(u32),
    /// Upstream saved it, in this version of its own format.
    #[error(
        "the saved state is from the C implementation of passt, in version {0} of its format, \
         and only version {known} can be loaded",
        known = upstream::VERSION
    )]
    UpstreamVersion(u32),
}

pub(super) fn encode<'a>(
    guest: &GuestRecord,
    flows: impl Iterator<Item = &'a FlowRecord>,
) -> Vec<u8> {
    let mut out = Vec::from(MAGIC);
    VERSION.put(&mut out);
    out.resize(LENGTH.end, 0);
    guest.put(&mut out);
    for flow in flows {
        let start = out.len();
        put_flow(flow, &mut out);
        if out.len() > MAX_DATA {
            tracing::warn!(
                "cannot save the connection to {}: the state is full",
                flow.far
            );
            out.truncate(start);
            let mut bare = FlowRecord {
                host: None,
                snapshot: flow.snapshot.clone(),
                ..*flow
            };
            bare.snapshot.held.clear();
            put_flow(&bare, &mut out);
        }
    }
    let len = (out.len() + size_of::<u64>()) as u64;
    out[LENGTH].copy_from_slice(&len.to_be_bytes());
    checksum(&out).put(&mut out);
    out
}

pub(super) fn decode(state: &[u8]) -> Result<(GuestRecord, Vec<FlowRecord>), StateError> {
    if let Some(rest) = state.strip_prefix(&upstream::MAGIC) {
        return upstream::decode(rest);
    }
    let (version, mut body) = verify(state)?;
    let guest = Field::get(&mut body).ok_or(StateError::Damaged)?;
    let flows = std::iter::from_fn(|| (!body.is_empty()).then(|| get_flow(version, &mut body)));
    Ok((
        guest,
        flows.collect::<Option<_>>().ok_or(StateError::Damaged)?,
    ))
}

fn put_flow(flow: &FlowRecord, out: &mut Vec<u8>) {
    flow.put(out);
    flow.snapshot.timestamps.put(out);
}

fn get_flow(version: u32, input: &mut &[u8]) -> Option<FlowRecord> {
    let mut flow = FlowRecord::get(input)?;
    if version >= 2 {
        flow.snapshot.timestamps = Field::get(input)?;
    }
    // No frame could be made for a flow whose ends differ in IP version.
    (flow.guest.addr.family() == flow.far.addr.family()).then_some(flow)
}

/// Returns the version, and what lies between the header and the checksum.
fn verify(state: &[u8]) -> Result<(u32, &[u8]), StateError> {
    use StateError::{Damaged, Newer, Truncated};
    let rest = &mut &*state;
    if <[u8; 8]>::get(rest).ok_or(Truncated)? != MAGIC {
        return Err(Damaged);
    }
    let version = u32::get(rest).ok_or(Truncated)?;
    if version > VERSION {
        return Err(Newer(version));
    }
    if u64::get(rest).ok_or(Truncated)? > state.len() as u64 {
        return Err(Truncated);
    }
    let (body, sum) = rest.split_last_chunk().ok_or(Damaged)?;
    let is_intact = checksum(&state[..state.len() - sum.len()]) == u64::from_be_bytes(*sum);
    is_intact.then_some((version, body)).ok_or(Damaged)
}

fn checksum(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

/// A value with a form in bytes.
trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut &[u8]) -> Option<Self>;
}

/// Gives types the form of another, by conversions there and back.
macro_rules! like {
    ($($type:ty as $form:ty: $there:expr, $back:expr;)*) => {$(
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let there: fn(Self) -> $form = $there;
                there(*self).put(out);
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                let back: fn($form) -> Option<Self> = $back;
                back(Field::get(input)?)
            }
        }
    )*};
}

/// Gives a structure the form of its fields, in the order given.
macro_rules! record {
    ($type:ident $(from $blank:ident)? { $($field:ident),* }) => {
        impl Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                $(let $field = Field::get(input)?;)*
                Some(record!(@build $($blank)? { $($field),* }))
            }
        }
    };
    (@build { $($field:ident),* }) => { Self { $($field),* } };
    (@build $blank:ident { $($field:ident),* }) => {{
        let mut record = Self::$blank();
        $(record.$field = $field;)*
        record
    }};
}

record!(GuestRecord { mac, addresses });
record!(FlowRecord {
    direction,
    guest,
    far,
    snapshot,
    host
});
record!(HostRecord { local, peer, image });
record!(Endpoint { addr, port });
record!(Snapshot from default {
    receive_next, receive_window, receive_scale, receive_mss, held, guest_closed, shut_down,
    send_first, in_flight, send_window, send_scale, send_mss, sack, peer_closed, peer_close_acked
});
record!(TcpImage from default {
    send_first, unacknowledged, unsent, fin, receive_next, unread, peer_closed, mss, scales, sack,
    timestamp, window
});

const DIRECTIONS: [Direction; 2] = [Direction::Inbound, Direction::Outbound];
const FINS: [Fin; 3] = [Fin::Unsent, Fin::Sent, Fin::Acknowledged];

like! {
    u16 as [u8; 2]: u16::to_be_bytes, |bytes| Some(u16::from_be_bytes(bytes));
    u32 as [u8; 4]: u32::to_be_bytes, |bytes| Some(u32::from_be_bytes(bytes));
    u64 as [u8; 8]: u64::to_be_bytes, |bytes| Some(u64::from_be_bytes(bytes));
    bool as u8: u8::from, |byte| [false, true].get(usize::from(byte)).copied();
    Direction as u8: |direction| direction as u8, |byte| DIRECTIONS.get(usize::from(byte)).copied();
    Fin as u8: |fin| fin as u8, |byte| FINS.get(usize::from(byte)).copied();
    Seq as u32: |seq| seq.0, |number| Some(Seq(number));
    Port as u16: |port| port.0, |number| Some(Port(number));
    Mac as [u8; 6]: |mac| mac.0, |bytes| Some(Mac(bytes));
    Addr as [u8; 16]: |addr| addr.octets(), |bytes| Some(bytes.into());
}

impl Field for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        input.split_off_first().copied()
    }
}

impl<T: Field + Copy + Default, const N: usize> Field for [T; N] {
    fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|item| item.put(out));
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let mut items = [T::default(); N];
        for item in &mut items {
            *item = T::get(input)?;
        }
        Some(items)
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        if bool::get(input)? {
            T::get(input).map(Some)
        } else {
            Some(None)
        }
    }
}

impl Field for Vec<u8> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        out.extend_from_slice(self);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        let len = u32::get(input)? as usize;
        input.split_off(..len).map(Vec::from)
    }
}

#[cfg(test)]
mod tests;
