//! What is kept of a call in progress: the link that it returns through, and its record.

use super::SCATTER;
use super::board::{Board, LINKS, Link, STUB, Session};
use super::program::Frame;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How many places are tried, in either table.
const TRIES: u64 = 16;

fn places(key: u64, capacity: u64) -> impl Iterator<Item = usize> {
    let first = key.wrapping_mul(SCATTER) >> 32;
    (first..first + TRIES).map(move |index| (index & capacity.wrapping_sub(1)) as usize)
}

impl Board {
    fn links_code(&self) -> u64 {
        (&raw const *self) as u64 - (LINKS * STUB) as u64
    }

    pub(super) fn link_at(&self, code: u64) -> Option<&Link> {
        self.links.get(code.wrapping_sub(self.links_code()) as usize / STUB)
    }

    /// The code of the link that goes back to `return_address`.
    #[inline(always)]
    pub(super) fn link(&self, return_address: u64) -> Option<u64> {
        // After a tail call from a timed function, the return address is itself a link's.
        let skew = self.link_at(return_address).map_or(8, |outer| outer.skew.load(Relaxed)).wrapping_sub(1);
        if skew == 0 || return_address == 0 {
            return None;
        }
        places(return_address, LINKS as u64).find_map(|index| {
            let link = self.links.get(index)?;
            let bound = match link.return_address.load(Relaxed) {
                0 => link.return_address.compare_exchange(0, return_address, Relaxed, Relaxed).err(),
                bound => Some(bound),
            };
            if bound.is_some_and(|bound| bound != return_address) {
                return None;
            }
            // Writing it each time would make all threads that call from one place contend.
            if link.skew.load(Relaxed) != skew {
                link.skew.store(skew, Relaxed);
            }
            Some(self.links_code() + (index * STUB) as u64)
        })
    }
}

impl Frame {
    /// The same at a call's entry and its return, and for no other call in progress.
    #[inline(always)]
    pub(super) fn key(&self) -> u64 {
        self.slot().wrapping_add(self.return_address.wrapping_mul(SCATTER))
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> u64 {
        (&raw const self.return_address) as u64
    }
}

impl Session {
    /// A record for a call that begins, and whether it still holds an earlier call with that key.
    #[inline(always)]
    pub(super) fn claim(&self, key: u64) -> Option<(&[AtomicU64], bool)> {
        self.records(key).find_map(|record| match record.first()?.load(Relaxed) {
            0 => record.first()?.compare_exchange(0, key, Relaxed, Relaxed).ok().map(|_| (record, false)),
            holder => (holder == key).then_some((record, true)),
        })
    }

    #[inline(always)]
    pub(super) fn find(&self, key: u64) -> Option<&[AtomicU64]> {
        self.records(key).find(|record| record.first().is_some_and(|holder| holder.load(Relaxed) == key))
    }

    #[inline(always)]
    fn records(&self, key: u64) -> impl Iterator<Item = &[AtomicU64]> {
        let (stride, length) = (self.settings.call_words as usize, self.settings.record_words as usize);
        let at = move |index: usize| self.calls.0.get(index.wrapping_mul(stride)..)?.get(..length);
        places(key, self.settings.call_capacity).map_while(at)
    }
}
