//! Recording a link's frames in a pcap file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use arrayvec::ArrayVec;
use passt_linux::{Interest, Watcher, write_spans};
use zerocopy::{Immutable, IntoBytes};

use crate::{Batch, Burst, Bytes, Full, Link, LinkEvent, Offload, Offloads, Shape, Sink};
use crate::{Span, SpanMut};

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct FileHeader {
    magic: u32,
    version: [u16; 2],
    reserved: [u32; 2],
    snap_len: u32,
    link_type: u32,
}

/// Ethernet frames with timestamps in microseconds.
const FILE_HEADER: FileHeader = FileHeader {
    magic: 0xa1b2_c3d4,
    version: [2, 4],
    reserved: [0; 2],
    snap_len: 1 << 18,
    link_type: 1,
};

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RecordHeader {
    seconds: u32,
    microseconds: u32,
    captured_len: u32,
    frame_len: u32,
}

/// A file that only ever holds whole records.
#[derive(Debug)]
struct Recorder {
    file: File,
    /// What the file holds has yet to be removed.
    is_stale: bool,
    has_header: bool,
    failing: bool,
}

impl Recorder {
    /// Returns whether the file has its header, for which a full disk may have had no room.
    fn begin(&mut self) -> bool {
        if mem::take(&mut self.is_stale) {
            // A pipe has nothing to remove, and refuses.
            let _ = self.file.set_len(0);
        }
        self.has_header = self.has_header || self.append(&[FILE_HEADER.as_bytes().into()]);
        self.has_header
    }

    fn record(&mut self, header: &[u8], rest: Bytes<'_>) {
        if !self.begin() {
            return;
        }
        let frame_len = header.len() + rest.len();
        let kept = rest.take(FILE_HEADER.snap_len as usize - header.len());
        let kept = || kept.spans().take(Batch::MAX_SPANS - 2);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let record = RecordHeader {
            seconds: now.as_secs() as u32,
            microseconds: now.subsec_micros(),
            captured_len: (header.len() + kept().map(Span::len).sum::<usize>()) as u32,
            frame_len: frame_len as u32,
        };
        let headers = [record.as_bytes().into(), header.into()];
        let mut spans = ArrayVec::<_, { Batch::MAX_SPANS }>::new();
        spans.extend(headers.into_iter().chain(kept()));
        self.append(&spans);
    }

    /// Returns whether it was written.
    fn append(&mut self, spans: &[Span<'_>]) -> bool {
        let error = match write_spans(&self.file, spans) {
            Ok(written) if written == Bytes::new(spans).len() => return true,
            Ok(written) => {
                // A pipe cannot be cut back, but then it is not written to in part either.
                let start = self.file.seek(SeekFrom::Current(-(written as i64)));
                let _ = start.and_then(|start| self.file.set_len(start));
                io::ErrorKind::StorageFull.into()
            }
            Err(error) => error,
        };
        if !mem::replace(&mut self.failing, true) {
            tracing::warn!("frames are missing from the capture file: {error}");
        }
        false
    }
}

/// A pcap file for the frames of a link, in both directions.
///
/// Each frame is written at once, so the file can be read while it grows. Frames
/// are recorded as they cross: offloaded ones are long and have unfinished
/// checksums. They stay within 64 KiB, since not all readers know BIG TCP.
/// If the disk is full, frames are left out and traffic goes on.
#[derive(Clone, Debug)]
pub struct Capture(Arc<Mutex<Recorder>>);

impl Capture {
    /// Will write to `file` where it stands.
    pub fn new(file: File) -> Self {
        Self::with(file, false)
    }

    /// Will replace what `file` holds.
    pub fn replacing(file: File) -> Self {
        Self::with(file, true)
    }

    fn with(file: File, is_stale: bool) -> Self {
        let recorder = Recorder {
            file,
            is_stale,
            has_header: false,
            failing: false,
        };
        Self(Arc::new(recorder.into()))
    }

    /// Writes the file's header. Until this call or the first frame, the file is not touched.
    pub fn begin(&self) {
        self.lock().begin();
    }

    /// `link`, with its frames and those of its further queues recorded here.
    pub fn wrap(&self, link: Box<dyn Link>) -> Box<dyn Link> {
        let recorder = self.clone();
        Box::new(Captured { link, recorder })
    }

    fn record(&self, header: &[u8], rest: Bytes<'_>) {
        self.lock().record(header, rest);
    }

    fn lock(&self) -> MutexGuard<'_, Recorder> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Captured {
    link: Box<dyn Link>,
    recorder: Capture,
}

struct CapturedBurst<'a> {
    burst: &'a mut dyn Burst,
    recorder: &'a Capture,
}

impl Burst for CapturedBurst<'_> {
    fn fill(&mut self, room: &[SpanMut<'_>]) -> usize {
        self.burst.fill(room)
    }

    fn seal(&mut self, header: &mut [u8], payload: Bytes<'_>) -> Offload {
        let offload = self.burst.seal(header, payload);
        self.recorder.record(header, payload);
        offload
    }

    fn take_back(&mut self, count: usize) {
        self.burst.take_back(count);
    }
}

impl Link for Captured {
    fn attach(&mut self, watcher: Watcher) -> io::Result<()> {
        self.link.attach(watcher)
    }

    fn take_queues(&mut self) -> Vec<Box<dyn Link>> {
        let queues = self.link.take_queues().into_iter();
        queues.map(|link| self.recorder.wrap(link)).collect()
    }

    fn on_ready(&mut self, token: u64, ready: Interest) {
        self.link.on_ready(token, ready);
    }

    fn deadline(&self) -> Option<Instant> {
        self.link.deadline()
    }

    fn on_timer(&mut self) {
        self.link.on_timer();
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(&Batch<'_>)) -> bool {
        self.link.receive(&mut |batch| {
            batch
                .iter()
                .for_each(|(frame, _)| self.recorder.record(&[], frame));
            deliver(batch);
        })
    }

    fn flush(&mut self) {
        self.link.flush();
    }

    fn shrink_to_fit(&mut self) {
        self.link.shrink_to_fit();
    }

    fn next_event(&mut self) -> Option<LinkEvent> {
        self.link.next_event()
    }

    fn state_transferred(&mut self, success: bool) {
        self.link.state_transferred(success);
    }
}

impl Sink for Captured {
    fn offloads(&self) -> Offloads {
        self.link.offloads()
    }

    fn send(&mut self, frame: Bytes<'_>, offload: Offload) -> Result<(), Full> {
        self.link.send(frame, offload)?;
        self.recorder.record(&[], frame);
        Ok(())
    }

    fn send_burst(&mut self, shape: Shape, burst: &mut dyn Burst) -> Result<(), Full> {
        let recorder = &self.recorder;
        self.link
            .send_burst(shape, &mut CapturedBurst { burst, recorder })
    }
}
