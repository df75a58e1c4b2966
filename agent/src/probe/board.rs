//! The memory that probes and hotfix share. None of it is ever unmapped or moved, so a thread that was held
//! up in the probes' code while one session gave way to the next still stays within bounds.

use super::bucket::Bucket;
use super::program::Probe;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

/// How many commands can probe one process at once.
pub const SESSIONS: usize = 4;
/// How many functions one of them can probe.
pub const PROBES: usize = 256;
/// How many places timed calls can return to, in the life of a process.
pub const LINKS: usize = 8192;
/// The size of the code of one link.
pub const STUB: usize = 16;
/// Threads are spread over lanes by their ids, so that they seldom share a cache line. Each of the first few lanes
/// belongs to the first thread that asks for it, which then counts there with no bus lock.
pub const LANES: usize = 32;
pub const OWNED_LANES: usize = LANES / 2;
pub const LANE_WORDS: usize = 1 << 17;
pub const CALL_WORDS: usize = 1 << 18;
/// How many calls can be in progress, if their records are small.
const MOST_CALLS: u64 = 8192;
/// Two threads whose ids differ by a multiple of this cannot be traced at once.
pub const TREES: usize = 1024;
/// How many calls below one traced call are recorded.
pub const LARGEST_TREE: u64 = 10_000;

/// One for the process. It starts where the links' code ends.
#[repr(C)]
pub struct Board {
    /// Each lies at the same distance from its code, which is how the unwind table finds it.
    pub links: [Link; LINKS],
    pub armed: Armed,
    /// Each is written before its session is first armed, and never changes.
    pub sessions: [*const Session; SESSIONS],
    /// Whether the compiler has used vector registers in the probes' code, so that they have to be saved.
    pub uses_vectors: bool,
    /// Where the target's unwinders keep their records of the probes' code.
    pub unwinders: Words<512>,
}

#[repr(C)]
pub struct Link {
    /// Zero while the link is free. It never changes afterwards.
    pub return_address: AtomicU64,
    /// What the link adds to its frame's address, from 7 down to 1 along a chain of tail calls. Unwinders
    /// tell frames apart by address, and a link's frame is empty.
    pub skew: AtomicU64,
}

/// Whether each session is recording: a byte, so that a write from outside changes it at once. A forked child gets this page zeroed.
#[repr(C, align(4096))]
pub struct Armed(pub [AtomicU8; SESSIONS]);

/// A function that is probed, or once was.
#[repr(C)]
pub struct Site {
    /// Where the address is kept of the code that is in force for the function.
    pub next: *const AtomicU64,
    /// For each session, one more than the index of its probe here; else zero.
    pub probes: [AtomicU16; SESSIONS],
}

/// The memory of one command.
#[repr(C)]
pub struct Session {
    pub settings: Settings,
    /// Past this tick, the reader is taken for dead and the session falls silent.
    pub lease: AtomicU64,
    pub bucket: Bucket,
    pub lanes: [Lane; LANES],
    pub probes: [Probe; PROBES],
    /// By thread id.
    pub trees: [Tree; TREES],
    /// The records of calls that have not returned.
    pub calls: Words<CALL_WORDS>,
    /// For each lane, a ring of records, or else a histogram for each probe.
    pub buffers: [Words<LANE_WORDS>; LANES],
}

#[repr(C, align(4096))]
pub struct Words<const N: usize>(pub [AtomicU64; N]);

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Settings {
    /// Tells this command from all others that have had the same memory. Never zero.
    pub owner: u64,
    /// The length of every record.
    pub record_words: u64,
    /// The distance between records in [`Session::calls`]: whole cache lines.
    pub call_words: u64,
    /// How many records fit there, and how many in a ring. Both are powers of two.
    pub call_capacity: u64,
    pub ring_capacity: u64,
    /// Where libc keeps a thread's id, from the thread pointer.
    pub tid_offset: u64,
    /// Zero if a seccomp filter might punish the system call that reads memory.
    pub may_read: u64,
}

#[repr(C, align(128))]
pub struct Lane {
    /// A thread's id.
    pub owner: AtomicU64,
    /// How many records have been begun in the ring. For histograms, non-zero once any is in use.
    pub head: AtomicU64,
    /// Calls that found no token.
    pub over_budget: AtomicU64,
    /// Calls that found no link, or no place among the calls in progress.
    pub no_room: AtomicU64,
    /// Calls that were left by an exception or `longjmp`, as shown by a later call in their place.
    pub unwound: AtomicU64,
}

/// The traced call that a thread is in.
#[repr(C, align(64))]
pub struct Tree {
    /// Zero if there is none.
    pub tid: AtomicU64,
    /// Where its return address lies. A link's address is there for as long as the call lasts.
    pub slot: AtomicU64,
    /// How many probed calls it has made.
    pub calls: AtomicU64,
}

/// The words with which every record begins.
pub mod field {
    /// Among the calls in progress, the call's key; in a ring, the record's seal.
    pub const KEY: usize = 0;
    /// A [`Who`](super::Who).
    pub const WHO: usize = 1;
    pub const START: usize = 2;
    /// Zero if the call did not return, or was recorded at its entry.
    pub const END: usize = 3;
    /// The first word that a probe's steps fill. For the root of a tree, [`Tree::calls`](super::Tree::calls).
    pub const VALUES: usize = 4;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Who {
    /// As the target's own pid namespace has it.
    pub tid: u32,
    pub probe: u8,
    pub role: u8,
    /// How far the filter got at the entry.
    pub node: u16,
}

impl Who {
    #[inline]
    pub fn pack(self) -> u64 {
        u64::from(self.tid) | u64::from(self.probe) << 32 | u64::from(self.role) << 40 | u64::from(self.node) << 48
    }

    #[inline]
    pub fn unpack(word: u64) -> Self {
        Self { tid: word as u32, probe: (word >> 32) as u8, role: (word >> 40) as u8, node: (word >> 48) as u16 }
    }
}

impl Settings {
    pub fn new(owner: u64, record_words: usize, tid_offset: u64, may_read: bool) -> Self {
        let call_words = record_words.next_multiple_of(8);
        let capacity = |room: usize, each: usize| 1_u64 << (room / each).ilog2();
        Self {
            owner,
            record_words: record_words as u64,
            call_words: call_words as u64,
            call_capacity: MOST_CALLS.min(capacity(CALL_WORDS, call_words)),
            ring_capacity: capacity(LANE_WORDS, record_words),
            tid_offset,
            may_read: may_read.into(),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: it consists of words alone.
        unsafe { core::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}
