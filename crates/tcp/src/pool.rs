//! The memory that all connections share for data that their sockets cannot take yet.

/// The unit in which the pool's memory is lent.
pub(crate) const CHUNK: usize = 16 << 10;
/// Chunks kept for the next stall; the rest go back to the allocator.
const MAX_SPARE: usize = 256;

pub(crate) type Chunk = Box<[u8]>;

/// Holds what guests sent and sockets could not take yet. It starts out empty.
///
/// Half of the limit can be promised as credit for windows. The other half backs
/// what is not promised: the first window of a connection, that of one gone
/// quiet, and sockets that take less than they seemed to have room for. Only at
/// the limit itself is data left unacknowledged, for the guest to send again.
#[derive(Debug)]
pub struct Pool {
    limit: usize,
    held: usize,
    promised: usize,
    spare: Vec<Chunk>,
    refusals: u64,
}

impl Pool {
    /// The limit of [`Pool::default`], in bytes.
    pub const DEFAULT_LIMIT: usize = 128 << 20;

    /// A pool that grows to at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            held: 0,
            promised: 0,
            spare: Vec::new(),
            refusals: 0,
        }
    }

    /// The bytes of memory that hold data now.
    pub fn held(&self) -> usize {
        self.held
    }

    /// The bytes reserved for windows that are open now.
    pub fn promised(&self) -> usize {
        self.promised
    }

    /// How often data was turned away because the pool was full.
    pub fn refusals(&self) -> u64 {
        self.refusals
    }

    /// Frees the memory that holds no data.
    pub fn shrink_to_fit(&mut self) {
        self.spare = Vec::new();
    }

    /// What may still be promised, or spent on data that came out of order.
    pub(crate) fn available(&self) -> usize {
        (self.limit / 2).saturating_sub(self.held + self.promised)
    }

    /// Changes one connection's `promise`.
    pub(crate) fn promise(&mut self, promise: &mut usize, bytes: usize) {
        self.promised = self.promised - std::mem::replace(promise, bytes) + bytes;
    }

    pub(crate) fn take(&mut self) -> Option<Chunk> {
        if self.held + CHUNK > self.limit {
            self.refusals += 1;
            return None;
        }
        self.held += CHUNK;
        Some(self.spare.pop().unwrap_or_else(|| vec![0; CHUNK].into()))
    }

    pub(crate) fn give_back(&mut self, chunk: Chunk) {
        self.held -= CHUNK;
        if self.spare.len() < MAX_SPARE {
            self.spare.push(chunk);
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(Self::DEFAULT_LIMIT)
    }
}
