//! Several workers for one guest, one on each queue of its link.
//!
//! The first worker opens and closes every flow, and carries all datagrams, so that rules,
//! limits and ports need no lock. A connection that has carried bulk moves to the least busy
//! worker, and keeps its place in the first one's table. A frame that comes to the wrong
//! worker is handed over. Replies on the owner's queue steer a tap there; a VM picks its
//! queue by processor, so a connection follows a guest that keeps sending on another.

mod mailbox;
mod secondary;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use passt_wire::{Batch, Bytes};

pub(super) use self::mailbox::Queue;
use self::mailbox::{Mail, Mailbox, lock};
pub use self::secondary::QueueWorker;
use self::secondary::{Home, Notice, Shared};
use super::Driver;
use crate::api::FlowStatus;
use crate::io::{Counter, EntryId, Env, Network};
use crate::link::parse;
use crate::tcp::Streams;

/// Takes the frames that are for the first thread.
type Deliver<'a> = dyn FnMut(&Batch<'_>, &mut Streams, &mut Env) + 'a;

/// A connection that has carried this many bytes is worth moving.
const BULK: u64 = 1 << 20;
/// A connection moves to the queue on which this many bytes in a row had to be handed over.
const FOLLOW_AFTER: usize = 8 << 20;
/// The most connections that are spread over the workers. Others stay with the first.
const MAX_PLACED: usize = 4096;
/// How often places of ended connections are looked for, once all are taken.
const PURGE_INTERVAL: Duration = Duration::from_secs(1);

/// Where a bulk connection is.
#[derive(Clone, Copy, Debug)]
struct Placement {
    /// The further worker that has it, and its id there.
    away: Option<(Queue, EntryId)>,
    /// The other queue that its frames have lately come on, and their bytes.
    stray: (Queue, usize),
}

impl Placement {
    const HOME: Self = Self {
        away: None,
        stray: (Queue::FIRST, 0),
    };

    fn queue(&self) -> Queue {
        self.away.map_or(Queue::FIRST, |(queue, _)| queue)
    }
}

struct Member {
    shared: Arc<Shared>,
    /// The guest uses its queue.
    is_up: bool,
}

/// The further workers, as the first sees them.
pub(super) struct Threads {
    members: Vec<Member>,
    home: Arc<Home>,
    mail: Mail,
    placed: HashMap<EntryId, Placement>,
    next_purge: Option<Instant>,
    /// The limit on the pool, which also bounds the mailboxes.
    max_held: usize,
}

impl Threads {
    /// `first` is the first thread's driver.
    pub(super) fn new(first: &Driver, max_held: usize) -> io::Result<Self> {
        let home = Home {
            mailbox: Mailbox::new(&first.wakeup_watcher(), max_held)?,
            notices: Mutex::default(),
        };
        Ok(Self {
            members: Vec::new(),
            home: Arc::new(home),
            mail: Mail::default(),
            placed: HashMap::new(),
            next_purge: None,
            max_held,
        })
    }

    /// Makes the worker that `driver` is to run.
    pub(super) fn add(
        &mut self,
        driver: Driver,
        parts: impl Fn(Box<dyn Network>) -> (Streams, Env),
    ) -> io::Result<QueueWorker> {
        let (streams, env) = parts(driver.network(None));
        let (queue, mailbox) = (
            Queue(self.members.len() + 1),
            Mailbox::new(&driver.wakeup_watcher(), self.max_held)?,
        );
        let shared = Arc::new(Shared::new(queue, self.home.clone(), mailbox, streams, env));
        self.members.push(Member {
            shared: shared.clone(),
            is_up: false,
        });
        Ok(QueueWorker::new(driver, shared))
    }

    fn shared(&self, queue: Queue) -> &Shared {
        &self.members[queue.0 - 1].shared
    }

    /// Hands over the frames of `batch` that are for other workers, and passes the rest to `deliver`.
    pub(super) fn sort(
        &mut self,
        batch: &Batch<'_>,
        came_on: Queue,
        streams: &mut Streams,
        env: &mut Env,
        deliver: &mut Deliver<'_>,
    ) {
        let mut ours = Batch::new();
        for (frame, offload) in batch.iter() {
            let tcp = (!self.placed.is_empty())
                .then(|| parse::segment_in(frame))
                .flatten();
            let found = tcp.and_then(|(key, segment)| Some((streams.find(&key)?, segment)));
            let owner = match found {
                Some((id, segment)) if segment.is_opening() => {
                    self.place(id, Queue::FIRST, streams, env)
                }
                Some((id, _)) => self.note_frame(id, frame.len(), came_on),
                None => self.recall_for_error(frame, streams, env),
            };
            if owner == Queue::FIRST {
                // It holds as much as `batch`.
                let _ = ours.push(offload, frame.spans());
            } else if !self.shared(owner).mailbox().post(frame, offload, came_on) {
                env.count(Counter::WorkerBusy, 1);
            }
            if let Some((id, _)) = found.filter(|_| owner != came_on) {
                streams.note_active(id);
            }
        }
        deliver(&ours, streams, env);
    }

    /// Only the first worker reads ICMP, so it needs the connection that an error is about.
    fn recall_for_error(
        &mut self,
        frame: Bytes<'_>,
        streams: &mut Streams,
        env: &mut Env,
    ) -> Queue {
        if !self.placed.is_empty()
            && let Some(id) = parse::error_in(frame).and_then(|key| streams.find(&key))
        {
            self.recall(id, streams, env);
        }
        Queue::FIRST
    }

    /// Returns who has the flow.
    fn note_frame(&mut self, id: EntryId, len: usize, came_on: Queue) -> Queue {
        let Some(placement) = self.placed.get_mut(&id) else {
            return Queue::FIRST;
        };
        let (queue, bytes) = placement.stray;
        placement.stray = (came_on, if queue == came_on { bytes + len } else { len });
        placement.queue()
    }

    /// Takes the frames that other workers have handed over.
    pub(super) fn collect_frames(
        &mut self,
        streams: &mut Streams,
        env: &mut Env,
        deliver: &mut Deliver<'_>,
    ) {
        let mut mail = std::mem::take(&mut self.mail);
        self.home.mailbox.collect(&mut mail);
        mail.drain(|batch, came_on| self.sort(batch, came_on, streams, env, deliver));
        self.mail = mail;
    }

    /// Takes back the connections that have ended, that the first worker needs, or whose queue has gone.
    pub(super) fn collect_notices(&mut self, streams: &mut Streams, env: &mut Env) {
        while let Some(id) = streams.take_missed() {
            self.recall(id, streams, env);
        }
        let notices = std::mem::take(&mut *lock(&self.home.notices));
        for notice in notices {
            match notice {
                Notice::Ended(id) => self.recall(id, streams, env),
                Notice::Queue { queue, is_up } => {
                    self.members[queue.0 - 1].is_up = is_up;
                    self.recall_all(streams, env);
                }
            }
        }
    }

    /// Moves those of the first worker's active connections that are better off elsewhere.
    pub(super) fn balance(&mut self, streams: &mut Streams, env: &mut Env) {
        while let Some(id) = streams.take_active() {
            let is_bulk = streams.bytes_if_movable(id) >= Some(BULK);
            match self.placed.get(&id).map(|placement| placement.stray) {
                Some(_) if !streams.contains(id) => _ = self.placed.remove(&id),
                Some((queue, FOLLOW_AFTER..)) => _ = self.place(id, queue, streams, env),
                None if is_bulk && self.has_room(streams, env.now()) => {
                    let queue = self.least_busy();
                    self.placed.insert(id, Placement::HOME);
                    self.place(id, queue, streams, env);
                }
                _ => {}
            }
        }
    }

    fn has_room(&mut self, streams: &Streams, now: Instant) -> bool {
        if self.next_purge.is_none_or(|due| due <= now) {
            self.next_purge = Some(now + PURGE_INTERVAL);
            self.placed.retain(|id, _| streams.contains(*id));
        }
        self.placed.len() < MAX_PLACED
    }

    fn is_up(&self, queue: Queue) -> bool {
        queue == Queue::FIRST || self.members[queue.0 - 1].is_up
    }

    /// Of equals, the last: the first worker has everything else to do.
    fn least_busy(&self) -> Queue {
        let mut loads = vec![0_usize; self.members.len() + 1];
        self.placed
            .values()
            .for_each(|placement| loads[placement.queue().0] += 1);
        let queues = (0..loads.len())
            .rev()
            .map(Queue)
            .filter(|queue| self.is_up(*queue));
        queues
            .min_by_key(|queue| loads[queue.0])
            .unwrap_or(Queue::FIRST)
    }

    /// Moves a bulk connection to `queue` if it can, and returns who has it now.
    fn place(&mut self, id: EntryId, queue: Queue, streams: &mut Streams, env: &mut Env) -> Queue {
        let Some(old) = self.placed.get(&id).copied() else {
            return Queue::FIRST;
        };
        let mut new = Placement {
            away: old.away,
            ..Placement::HOME
        };
        if old.queue() != queue && self.is_up(queue) {
            if let Some((from, there)) = new.away.take() {
                self.shared(from)
                    .lock()
                    .return_stream(there, id, streams, env);
            }
            if queue != Queue::FIRST {
                let shared = self.shared(queue);
                new.away = shared
                    .lock()
                    .borrow_stream(id, streams, env)
                    .map(|there| (queue, there));
                shared.mailbox().wake();
            }
        }
        self.placed.insert(id, new);
        new.queue()
    }

    pub(super) fn recall(&mut self, id: EntryId, streams: &mut Streams, env: &mut Env) {
        self.place(id, Queue::FIRST, streams, env);
    }

    /// Gives the first worker all connections. Those that stay busy spread out again.
    pub(super) fn recall_all(&mut self, streams: &mut Streams, env: &mut Env) {
        if self.placed.is_empty() {
            return;
        }
        let placed = std::mem::take(&mut self.placed);
        for (index, member) in self.members.iter().enumerate() {
            let mut secondary = member.shared.lock();
            for (id, placement) in &placed {
                if let Some((_, there)) = placement.away.filter(|(queue, _)| queue.0 == index + 1) {
                    secondary.return_stream(there, *id, streams, env);
                }
            }
        }
    }

    /// The status of a flow that another worker has.
    pub(super) fn status(&self, id: EntryId, now: Instant) -> Option<FlowStatus> {
        let (queue, there) = self.placed.get(&id)?.away?;
        self.shared(queue).lock().streams.status(there, id, now)
    }

    fn all(&self) -> impl Iterator<Item = &Shared> {
        self.members.iter().map(|member| &*member.shared)
    }

    /// The further workers' part of a total.
    pub(super) fn counter(&self, counter: Counter) -> u64 {
        self.all()
            .map(|shared| shared.lock().own_counter(counter))
            .sum()
    }

    pub(super) fn memory_in_use(&self) -> usize {
        self.all().map(Shared::memory_in_use).sum()
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.mail = Mail::default();
        self.home.mailbox.shrink_to_fit();
        self.placed.shrink_to_fit();
        self.all().for_each(Shared::shrink_to_fit);
    }

    /// Ends the workers, which close their queues. They must have no connection.
    pub(super) fn dismiss(&self) {
        self.all().for_each(Shared::dismiss);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.dismiss();
    }
}
