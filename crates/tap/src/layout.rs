//! Laying out a burst in a link's own buffer.

use arrayvec::ArrayVec;
use passt_wire::{MAX_ROOM_SPANS, MIN_FRAME};

use crate::{Burst, Bytes, Full, Offload, Shape, SpanMut};

/// Fills `buffer` with as many of a burst's frames as fit, back to back.
///
/// `finish` gets each padded frame behind `prefix` bytes for the link's own header.
pub(crate) fn fill_frames(
    buffer: &mut [u8],
    prefix: usize,
    shape: Shape,
    burst: &mut dyn Burst,
    mut finish: impl FnMut(&mut [u8], Offload),
) -> Result<(), Full> {
    let frame_payload = shape.frame_payload.min(shape.total_payload);
    let start = prefix + shape.header_len;
    let slot_len = |payload: usize| (start + payload).max(prefix + MIN_FRAME);

    let mut wanted = shape.total_payload;
    let slots = buffer.chunks_exact_mut(slot_len(frame_payload));
    let mut room = ArrayVec::<SpanMut, MAX_ROOM_SPANS>::new();
    // `collect` would move the whole array, however little it holds.
    room.extend(slots.take(MAX_ROOM_SPANS).map_while(|slot| {
        let len = frame_payload.min(wanted);
        wanted -= len;
        (len > 0).then(|| SpanMut::from(&mut slot[start..start + len]))
    }));
    if room.is_empty() {
        return Err(Full);
    }
    let mut left = burst.fill(&room);
    drop(room);

    for slot in buffer.chunks_exact_mut(slot_len(frame_payload)) {
        let len = frame_payload.min(left);
        if len == 0 {
            break;
        }
        left -= len;
        let slot = &mut slot[..slot_len(len)];
        let (header, rest) = slot[prefix..].split_at_mut(shape.header_len);
        let (payload, padding) = rest.split_at_mut(len);
        padding.fill(0);
        let offload = burst.seal(header, Bytes::new(&[(&*payload).into()]));
        finish(slot, offload);
    }
    Ok(())
}
