//! Probes: what runs at the entry and the return of a probed function, and what hotfix reads of it.
//!
//! No call ever waits here, for the reader or for another thread, so a signal handler may interrupt anywhere
//! and never come back. What cannot be recorded at once is counted instead.
//!
//! A timed call returns through a *link*: a stub that is bound for good to one return address. Where a call
//! goes back to thus depends on no state of the call or its thread, and exceptions, `longjmp`, coroutines and
//! `fork` need no bookkeeping. The most that they can lose is a record.

pub mod board;
pub mod bucket;
pub mod filter;
pub mod histogram;
pub mod program;
pub mod ring;

#[cfg(in_target)]
mod calls;
#[cfg(in_target)]
mod machine;
#[cfg(in_target)]
mod record;

/// The time-stamp counter, by which both sides tell the time.
#[inline]
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// An odd multiplier that spreads any bit of a word over the upper ones.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
