//! A thread that lives in a guest's network namespace.

use std::sync::mpsc::{self, SyncSender};
use std::{io, thread};

use crate::Namespaces;
use crate::error::{Context, Result};

const STACK_SIZE: usize = 512 << 10;

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in a guest's network namespace, while the rest of the process stays in the host's.
///
/// A socket or a tap device belongs for good to the namespace it was made in, and
/// any thread can use it. Since this thread enters only once, the process need
/// not keep `CAP_SYS_ADMIN`. The thread ends when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct NamespaceThread {
    jobs: SyncSender<Job>,
}

impl NamespaceThread {
    /// Starts the thread. It has the caller's capabilities and signal mask.
    pub fn start(namespaces: Namespaces) -> Result<Self> {
        // A second arena would cost memory, and glibc opens a file when it first shrinks one.
        #[cfg(target_env = "gnu")]
        // SAFETY: this only sets a number.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
        let (jobs, queue) = mpsc::sync_channel::<Job>(1);
        let step = "cannot start a thread in the network namespace";
        thread::Builder::new()
            .stack_size(STACK_SIZE)
            .spawn(move || queue.into_iter().for_each(|job| job()))
            .context(step)?;
        let started = Self { jobs };
        started
            .run(move || namespaces.net.join_net())
            .context(step)??;
        Ok(started)
    }

    /// Runs `job` on the thread, and waits for its result.
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let (answer, answered) = mpsc::sync_channel(1);
        // If the thread is gone, the job is dropped with its end of the channel.
        drop(self.jobs.send(Box::new(move || drop(answer.send(job())))));
        answered
            .recv()
            .map_err(|_| io::Error::other("the thread in the namespace has ended"))
    }
}
