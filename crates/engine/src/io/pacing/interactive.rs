//! Keeping bulk transfers out of the way of traffic that somebody waits for.

use std::time::{Duration, Instant};

use passt_inany::Family;
use passt_wire::{Burst, Bytes, Full, MAX_FRAME, Offload, Offloads, Shape, Sink};

use super::download_pause::DownloadPause;

/// The most payload that counts as a small message.
pub(crate) const SMALL: u64 = 1024;
/// The least payload of a burst that marks a download.
pub(crate) const LARGE: u64 = 32 << 10;
/// How long after a small message the next is expected.
const EXPECTED: Duration = Duration::from_millis(5);
/// Shorter bursts slow a download, and no longer speed a message up.
const SHORT_BURST: usize = 3 * MAX_FRAME;

/// When the guest last had traffic that suffers from delay.
#[derive(Debug, Default)]
pub(crate) struct Interactive {
    last_message: Option<Instant>,
    pause: DownloadPause,
}

impl Interactive {
    #[inline]
    pub(crate) fn download_pause(&mut self) -> &mut DownloadPause {
        &mut self.pause
    }

    /// A flow that carries no bulk has brought the guest a small message.
    #[inline]
    pub(crate) fn on_message(&mut self, now: Instant) {
        self.last_message = Some(now);
        self.pause.on_message(now);
    }

    #[inline]
    pub(crate) fn expects_message(&self, now: Instant) -> bool {
        self.last_message.is_some_and(|last| now < last + EXPECTED)
    }
}

/// A link that takes at most 192 KiB in a burst.
///
/// A message waits for the burst before it, and then for the program that reads that burst.
///
/// Gain: a request beside a download takes 0.75 of the time. Cost: more calls for each byte, but
/// only within `EXPECTED` of a message.
pub(crate) struct ShortBursts<'a>(pub(crate) &'a mut dyn Sink);

impl Sink for ShortBursts<'_> {
    fn offloads(&self) -> Offloads {
        self.0.offloads()
    }

    fn max_frame(&self, family: Family) -> usize {
        self.0.max_frame(family).min(SHORT_BURST)
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        self.0.send(frame, offload)
    }

    fn send_burst(&mut self, mut shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        let whole_frames = SHORT_BURST - SHORT_BURST % shape.frame_payload.max(1);
        shape.total_payload = shape.total_payload.min(whole_frames);
        self.0.send_burst(shape, burst)
    }
}

#[cfg(test)]
mod tests {
    use passt_wire::SpanMut;

    use super::*;

    struct Empty;

    impl Burst for Empty {
        fn fill(&mut self, _: &[SpanMut<'_>]) -> usize {
            0
        }

        fn seal(&mut self, _: &mut [u8], _: Bytes<'_>) -> Offload {
            Offload::default()
        }
    }

    struct Asked(usize);

    impl Sink for Asked {
        fn send(&mut self, _: Bytes<'_>, _: Offload) -> Result<(), Full> {
            Err(Full)
        }

        fn send_burst(&mut self, shape: Shape, _: &mut dyn Burst) -> Result<(), Full> {
            self.0 = shape.total_payload;
            Ok(())
        }
    }

    #[test]
    fn a_short_burst_is_whole_frames() {
        for (frame, total, asked) in [
            (1448, 1 << 20, 195_480),
            (65468, 1 << 20, 196_404),
            (1448, 9, 9),
        ] {
            let mut link = Asked(0);
            let sent = ShortBursts(&mut link).send_burst(Shape::new(66, frame, total), &mut Empty);
            assert_eq!((sent, link.0), (Ok(()), asked));
        }
    }
}
