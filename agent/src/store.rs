//! Stores that running threads see whole or not at all. The kernel promises that of no write from outside.

/// What `hotfix_store` returns if the bytes are not the expected ones, or a later command has taken over.
pub const CHANGED: i64 = -ESTALE;
const ESTALE: i64 = 116;

/// The argument of `hotfix_store` and `hotfix_discard`. `count` [`Store`]s follow it.
#[repr(C)]
pub struct Batch {
    /// The address of the [`Control`](crate::Control).
    pub control: u64,
    pub session: u64,
    /// The pages to make writable meanwhile, or to discard. `len` may be zero.
    pub start: u64,
    pub len: u64,
    /// Their protection, as `mprotect` takes it.
    pub protection: u64,
    pub count: u64,
}

/// Changes the bits of `mask` from `old` to `new`, in eight bytes that lie within one cache line.
#[repr(C)]
pub struct Store {
    pub at: u64,
    pub mask: u64,
    pub old: u64,
    pub new: u64,
}

#[cfg(in_target)]
mod calls {
    use super::{Batch, CHANGED, Store};
    use crate::Control;
    use crate::runtime::syscall;
    use core::arch::asm;
    use core::sync::atomic::Ordering::SeqCst;

    const SYS_MPROTECT: u64 = 10;
    const SYS_MADVISE: u64 = 28;
    const PROT_WRITE: u64 = 2;
    const MADV_DONTNEED: u64 = 4;

    /// Makes the stores in order, unless `earlier` is a failure. Returns zero or a negated `errno`.
    ///
    /// Taking the write permission away again makes the kernel interrupt every processor that runs the
    /// process, which serialises its instruction stream. `membarrier` would do the same, but registering for
    /// it holds the calling thread for a whole RCU grace period.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn hotfix_store(earlier: i64, batch: *const Batch) -> i64 {
        // SAFETY: hotfix put the batch and its stores on this thread's stack.
        let (batch, stores) =
            unsafe { (&*batch, core::slice::from_raw_parts(batch.add(1).cast::<Store>(), (*batch).count as usize)) };
        let protect = |protection| match batch.len {
            0 => 0,
            // SAFETY: the pages keep every permission that they had.
            len => unsafe { syscall(SYS_MPROTECT, batch.start, len, protection) },
        };
        in_session(earlier, batch, || {
            let result = match protect(batch.protection | PROT_WRITE) {
                // SAFETY: the batch names the pages of its stores, and they are writable now.
                0 if stores.iter().all(|store| unsafe { make(store) }) => 0,
                0 => CHANGED,
                failure => failure,
            };
            protect(batch.protection);
            result
        })
    }

    /// Gives the batch's pages back to the kernel, unless `earlier` is a failure.
    #[unsafe(no_mangle)]
    extern "C" fn hotfix_discard(earlier: i64, batch: &Batch) -> i64 {
        in_session(earlier, batch, || {
            // SAFETY: the pages are hotfix's own, and stay mapped. Locked pages refuse, which does no harm.
            unsafe { syscall(SYS_MADVISE, batch.start, batch.len, MADV_DONTNEED) };
            0
        })
    }

    /// A command writes its session and then waits for `storing` to be zero, so a call that an earlier
    /// command left behind either ends before that or does nothing.
    fn in_session(earlier: i64, batch: &Batch, work: impl FnOnce() -> i64) -> i64 {
        if earlier != 0 {
            return earlier;
        }
        // SAFETY: hotfix never unmaps the journal.
        let control = unsafe { &*(batch.control as *const Control) };
        control.storing.fetch_add(1, SeqCst);
        let result = if control.session.load(SeqCst) == batch.session { work() } else { CHANGED };
        control.storing.fetch_sub(1, SeqCst);
        result
    }

    /// Whether the bytes were as expected. `store.at` must be writable.
    unsafe fn make(store: &Store) -> bool {
        // SAFETY: the caller vouches for the address. Rust's atomics would need it to be aligned.
        unsafe {
            let around = (store.at as *const u64).read_unaligned() & !store.mask;
            let (old, new) = (around | store.old, around | store.new);
            let found: u64;
            asm!("lock cmpxchg [{}], {}", in(reg) store.at, in(reg) new, inout("rax") old => found, options(nostack));
            found == old
        }
    }
}
