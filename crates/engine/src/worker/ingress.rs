//! Sorting the guest's frames by flow, so that each flow's share goes to its socket in one call.

use passt_rules::Protocol;
use passt_tcp::Segment;
use passt_wire::Batch;

use super::by_flow::ByFlow;
use crate::io::{Counter, EntryId, LinkKey, Side};
use crate::link::icmp::GuestError;
use crate::link::{Coalescer, DatagramBatch, Input};
use crate::policy::Context;
use crate::tcp::Streams;
use crate::udp::Datagrams;

pub(super) fn on_batch(
    batch: &Batch<'_>,
    streams: &mut Streams,
    datagrams: &mut Datagrams,
    cx: &mut Context<'_>,
) {
    cx.env.count(Counter::FramesFromGuest, batch.len() as u64);
    let mut sorter = Sorter::new(streams, datagrams);
    for (frame, offload) in batch.iter() {
        let input = cx.link.read_frame(frame, offload, cx.env);
        if let Err(reason) = input.and_then(|input| sorter.add(input, cx)) {
            cx.env.note(
                reason,
                format_args!("dropped a frame of {} bytes: {reason:?}", frame.len()),
            );
        }
    }
    sorter.deliver(cx);
}

/// Gathers what a batch holds for each flow.
struct Sorter<'frames, 'a> {
    streams: &'a mut Streams,
    datagrams: &'a mut Datagrams,
    for_streams: ByFlow<Segment<'frames>>,
    for_datagrams: ByFlow<DatagramBatch<'frames>>,
    /// The last look-up, which mostly serves the next frame too.
    last: Option<(LinkKey, EntryId)>,
}

impl<'frames, 'a> Sorter<'frames, 'a> {
    #[inline]
    fn new(streams: &'a mut Streams, datagrams: &'a mut Datagrams) -> Self {
        Self {
            streams,
            datagrams,
            for_streams: ByFlow::new(),
            for_datagrams: ByFlow::new(),
            last: None,
        }
    }

    /// An error is the reason for which the frame is dropped.
    #[inline]
    fn add(&mut self, input: Input<'frames>, cx: &mut Context<'_>) -> Result<(), Counter> {
        match input {
            Input::Segment(key, syn) if syn.is_opening() => self.on_syn(&key, &syn, cx),
            Input::Segment(key, segment) => match self.find(&key) {
                Some(id) => self.for_streams.push(id, segment),
                None => {
                    Streams::reject(&key, &segment, cx.link, cx.env);
                    return Err(Counter::NoFlow);
                }
            },
            Input::Datagrams(key, batch) => {
                match self.find(&key).or_else(|| self.open(&key, &batch, cx)) {
                    // Echo requests cannot be joined.
                    Some(id) if key.protocol == Protocol::Icmp => {
                        self.datagrams.relay(id, Side::Guest, batch, None, cx)
                    }
                    Some(id) => self.for_datagrams.push(id, batch),
                    None => {}
                }
            }
            Input::Error(key, error) => self.on_error(&key, error, cx),
            Input::Membership(packet) => self.datagrams.on_membership(&packet, cx.env),
            Input::Fragment(fragment) => {
                self.deliver(cx);
                return cx.link.reassemble(&fragment, cx.env, |input, link, env| {
                    let (mut sorter, cx) = (
                        Sorter::new(self.streams, self.datagrams),
                        &mut Context::new(cx.gate, link, env),
                    );
                    sorter.add(input, cx).map(|()| sorter.deliver(cx))
                });
            }
            Input::Handled => {}
        }
        Ok(())
    }

    #[inline]
    fn find(&mut self, key: &LinkKey) -> Option<EntryId> {
        if self.last.is_none_or(|(last, _)| last != *key) {
            let found = match key.protocol {
                Protocol::Tcp => self.streams.find(key),
                _ => self.datagrams.find(key),
            };
            self.last = found.map(|id| (*key, id));
        }
        self.last.map(|(_, id)| id)
    }

    /// Hands over all that has gathered.
    fn deliver(&mut self, cx: &mut Context<'_>) {
        self.for_streams
            .drain(|id, segments| self.streams.on_segments(id, segments, cx.env));
        self.for_datagrams.drain(|id, batches| {
            let mut send =
                |joined: DatagramBatch<'_>| self.datagrams.relay(id, Side::Guest, joined, None, cx);
            let mut coalescer = Coalescer::new();
            for batch in batches {
                batch
                    .split()
                    .for_each(|payload| coalescer.add(payload.spans(), batch.marks, &mut send));
            }
            coalescer.finish(send);
        });
        self.last = None;
    }

    fn on_syn(&mut self, key: &LinkKey, syn: &Segment<'_>, cx: &mut Context<'_>) {
        // The end of an earlier connection with these endpoints may be waiting here.
        if !self.for_streams.is_empty() && self.find(key).is_some() {
            self.deliver(cx);
        }
        self.deliver_before_eviction(cx);
        self.datagrams.make_room(cx);
        self.streams.on_syn(key, syn, cx);
        self.last = None;
    }

    fn open(
        &mut self,
        key: &LinkKey,
        first: &DatagramBatch<'_>,
        cx: &mut Context<'_>,
    ) -> Option<EntryId> {
        self.deliver_before_eviction(cx);
        self.datagrams
            .open_from_guest(key, first.payload.take(first.segment), cx)
    }

    /// A flow whose datagrams wait here must not be taken for idle.
    fn deliver_before_eviction(&mut self, cx: &mut Context<'_>) {
        if self.datagrams.must_make_room(cx.env) {
            self.deliver(cx);
        }
    }

    #[cold]
    fn on_error(&mut self, key: &LinkKey, error: GuestError, cx: &mut Context<'_>) {
        let Some(id) = self.find(key) else { return };
        self.deliver(cx);
        match key.protocol {
            Protocol::Tcp => self.streams.on_guest_error(id, error, cx.env),
            _ => self.datagrams.on_guest_error(id, error, cx),
        }
    }
}
