//! What gates read: the state of the change, each function's route, and each thread's record.

use core::sync::atomic::AtomicU64;

/// Where a gate sends its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Phase {
    /// To the old code. This is also the state between changes.
    Before,
    /// To the old code, pinning the thread.
    Draining,
    /// To the old code if the thread is pinned, else to the new.
    Switched,
    /// To the new code.
    After,
}

impl Phase {
    /// The phase in a value of [`Control::state`].
    pub fn of(state: u64) -> Self {
        match state & 3 {
            0 => Self::Before,
            1 => Self::Draining,
            2 => Self::Switched,
            _ => Self::After,
        }
    }
}

/// One for the process, in the journal's header.
#[repr(C)]
pub struct Control {
    /// The [`Phase`] in the lowest byte, so that a write from outside changes it at once. The rest counts
    /// changes, so that a gate can tell whether all that it read belongs to one of them.
    pub state: AtomicU64,
    /// The address of the [`Record`]s. Like the next two fields, it is written only in [`Phase::Before`].
    pub records: AtomicU64,
    /// How many there are: a power of two.
    pub capacity: AtomicU64,
    /// Non-zero if the kernel allows `rdfsbase`, which works even in a thread that has no TLS.
    pub has_fsgsbase: AtomicU64,
    /// Names the command that may make stores. A killed command's call may run long after its death.
    pub session: AtomicU64,
    /// How many calls that make stores are in progress.
    pub storing: AtomicU64,
}

/// One for each function that has ever been redirected.
#[repr(C)]
pub struct Route {
    /// Where a probe goes on to: the gate while it is open, else the code in force.
    pub next: AtomicU64,
    /// The code in force.
    pub before: AtomicU64,
    /// The code that will be in force. Between changes it equals `before`.
    pub after: AtomicU64,
    /// The address of the [`Control`].
    pub control: AtomicU64,
    /// As in [`Entry`](crate::Entry).
    pub class: AtomicU64,
    pub tail_callers: AtomicU64,
}

/// One for each thread that has passed a gate during this change, in an open-addressed table.
#[repr(C)]
pub struct Record {
    /// Zero while the record is free, then its [`Record::key`] until the change is over.
    pub key: AtomicU64,
    /// A [`Word`](crate::Word).
    pub word: AtomicU64,
}

impl Record {
    /// The index of the record that is shared by all threads that find no room for their own.
    pub const CROWD: u64 = 0;

    pub fn key(thread_pointer: u64) -> u64 {
        thread_pointer | 1
    }

    /// The indices at which `key` may be, in order. A free record ends the search.
    pub fn places(key: u64, capacity: u64) -> impl Iterator<Item = u64> {
        let first = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (first..first + 64).map(move |index| index & (capacity - 1)).filter(|&index| index != Self::CROWD)
    }
}
