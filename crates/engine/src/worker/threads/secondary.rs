//! A further thread's role: it hands all but its own connections over to the first thread.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use passt_tap::LinkEvent;
use passt_wire::Batch;

use super::mailbox::{Mail, Mailbox, Queue, lock};
use crate::io::{Counter, EntryId, Env, Task};
use crate::link::parse;
use crate::policy::Gatekeeper;
use crate::tcp::{End, Streams};
use crate::worker::by_flow::ByFlow;
use crate::worker::{Driver, Role, Worker};

/// What further threads tell the first.
#[derive(Debug)]
pub(super) enum Notice {
    /// This connection of the first thread's table is over, and is to be taken back and closed.
    Ended(EntryId),
    /// The guest has started or stopped using a queue.
    Queue { queue: Queue, is_up: bool },
}

/// How to reach the first thread.
pub(super) struct Home {
    pub(super) mailbox: Mailbox,
    pub(super) notices: Mutex<Vec<Notice>>,
}

impl Home {
    fn notify(&self, notice: Notice) {
        lock(&self.notices).push(notice);
        self.mailbox.wake();
    }
}

pub(super) struct Secondary {
    queue: Queue,
    home: Arc<Home>,
    mailbox: Arc<Mailbox>,
    /// Empty between rounds. It is here so that the first thread can free it before it trims the heap.
    mail: Mail,
    /// Each connection's id in the first thread's table, until that is told of its end.
    home_ids: HashMap<EntryId, EntryId>,
    /// The engine is gone, or has closed its link.
    is_dismissed: bool,
    wants_to_shrink: bool,
}

impl Secondary {
    /// Takes the segments of this thread's connections, and hands the other frames over.
    fn sort(&self, batch: &Batch<'_>, came_on: Queue, streams: &mut Streams, env: &mut Env) {
        let mut segments = ByFlow::new();
        for (frame, offload) in batch.iter() {
            let segment = parse::segment_in(frame).filter(|(_, segment)| !segment.is_opening());
            if let Some((id, segment)) =
                segment.and_then(|(key, segment)| Some((streams.find(&key)?, segment)))
            {
                env.count(Counter::FramesFromGuest, 1);
                segments.push(id, segment);
            } else if !self.home.mailbox.post(frame, offload, came_on) {
                env.count(Counter::WorkerBusy, 1);
            }
        }
        segments.drain(|id, segments| streams.on_segments(id, segments, env));
    }

    fn collect_mail(&mut self, streams: &mut Streams, env: &mut Env) {
        let mut mail = std::mem::take(&mut self.mail);
        self.mailbox.collect(&mut mail);
        mail.drain(|batch, came_on| self.sort(batch, came_on, streams, env));
        self.mail = mail;
    }
}

impl Role for Secondary {
    fn gatekeeper(&mut self) -> Option<&mut Gatekeeper> {
        None
    }

    fn on_batch(&mut self, batch: &Batch<'_>, streams: &mut Streams, env: &mut Env) {
        // What was handed over is older.
        self.collect_mail(streams, env);
        self.sort(batch, self.queue, streams, env);
    }

    fn on_link_event(&mut self, event: LinkEvent, _: &mut Streams, _: &mut Env) {
        let (queue, is_up) = (self.queue, matches!(event, LinkEvent::Up));
        self.home.notify(Notice::Queue { queue, is_up });
    }

    fn on_stream_end(&mut self, id: EntryId, _: End, _: &mut Streams, _: &mut Env) {
        if let Some(home_id) = self.home_ids.remove(&id) {
            self.home.notify(Notice::Ended(home_id));
        }
    }

    fn before_turns(&mut self, streams: &mut Streams, env: &mut Env) {
        self.collect_mail(streams, env);
    }

    fn after_turns(&mut self, streams: &mut Streams, env: &mut Env) {
        if env.schedule().blocked() > 2 * streams.len() {
            env.schedule()
                .retain_blocked(|task| matches!(*task, Task::Stream(id) if streams.contains(id)));
        }
    }
}

impl Worker<Secondary> {
    /// Takes connection `id` from the first thread. Returns its id here.
    pub(super) fn borrow_stream(
        &mut self,
        id: EntryId,
        first: &mut Streams,
        env: &mut Env,
    ) -> Option<EntryId> {
        let here = first.lend_to(id, env, &mut self.streams, &mut self.env)?;
        self.role.home_ids.insert(here, id);
        Some(here)
    }

    /// Gives the connection that is `here` back to the first thread, which knows it as `id`.
    pub(super) fn return_stream(
        &mut self,
        here: EntryId,
        id: EntryId,
        first: &mut Streams,
        env: &mut Env,
    ) {
        first.take_back(id, env, &mut self.streams, here, &mut self.env);
        self.role.home_ids.remove(&here);
    }
}

/// A further thread's worker, which the first thread reaches too.
pub(super) struct Shared {
    /// Taken on the way to `worker`, so that a busy thread cannot keep the first waiting.
    turnstile: Mutex<()>,
    worker: Mutex<Worker<Secondary>>,
    mailbox: Arc<Mailbox>,
    memory_in_use: AtomicUsize,
}

impl Shared {
    pub(super) fn new(
        queue: Queue,
        home: Arc<Home>,
        mailbox: Mailbox,
        streams: Streams,
        env: Env,
    ) -> Self {
        let mailbox = Arc::new(mailbox);
        let role = Secondary {
            queue,
            home,
            mailbox: mailbox.clone(),
            mail: Mail::default(),
            home_ids: HashMap::new(),
            is_dismissed: false,
            wants_to_shrink: false,
        };
        Self {
            turnstile: Mutex::default(),
            worker: Mutex::new(Worker::new(role, streams, env)),
            mailbox,
            memory_in_use: AtomicUsize::new(0),
        }
    }

    /// Waits for the end of the thread's round. It holds no lock while it sleeps.
    pub(super) fn lock(&self) -> MutexGuard<'_, Worker<Secondary>> {
        let _next = lock(&self.turnstile);
        lock(&self.worker)
    }

    pub(super) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// As of the thread's last round, so that asking does not wait.
    pub(super) fn memory_in_use(&self) -> usize {
        self.memory_in_use.load(Ordering::Relaxed)
    }

    pub(super) fn shrink_to_fit(&self) {
        let mut worker = self.lock();
        worker.shrink_own();
        worker.role.mail = Mail::default();
        worker.role.wants_to_shrink = true;
        self.mailbox.shrink_to_fit();
        self.mailbox.wake();
    }

    /// Ends the thread, which closes its queue. It must have no connection.
    pub(super) fn dismiss(&self) {
        self.lock().role.is_dismissed = true;
        self.mailbox.wake();
    }
}

/// Serves one further queue of the link; see [`Engine::take_workers`](crate::Engine::take_workers).
#[must_use = "frames on its queue wait until it runs"]
pub struct QueueWorker {
    driver: Driver,
    shared: Arc<Shared>,
}

impl QueueWorker {
    pub(super) fn new(driver: Driver, shared: Arc<Shared>) -> Self {
        Self { driver, shared }
    }

    /// Works until the engine is stopped or dropped. It fails only if epoll does.
    pub fn run(mut self) -> io::Result<()> {
        let driver = &mut self.driver;
        loop {
            let mut worker = self.shared.lock();
            if worker.role.is_dismissed {
                return Ok(());
            }
            driver.dispatch(&mut worker);
            driver.exchange(&mut worker);
            if std::mem::take(&mut worker.role.wants_to_shrink) {
                driver.shrink_to_fit();
            }
            let pause = driver.plan_wait(&mut worker, None);
            self.shared
                .memory_in_use
                .store(worker.own_memory(), Ordering::Relaxed);
            drop(worker);
            driver.wait(pause)?;
        }
    }
}
