//! A ring of records of one length. Any thread may write at any time, over the oldest record.
//!
//! The reader copies the memory from outside, in no particular order, and a writer may be held up for a whole
//! lap. So each record starts with a seal over its number and its contents, and only sealed records count.

use super::SCATTER;
use super::board::Settings;
use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Copies all but the first word of `record` into the ring in `buffer`. The writer has drawn `number` from its head.
#[inline]
pub fn put(settings: &Settings, number: u64, buffer: &[AtomicU64], record: &[AtomicU64]) {
    let place = buffer.get(offset(settings, number)..).and_then(|tail| tail.split_first());
    let Some((first, rest)) = place else { return };
    let copy = |(to, from): (&AtomicU64, &AtomicU64)| {
        let word = from.load(Relaxed);
        to.store(word, Relaxed);
        word
    };
    first.store(seal(settings, number, rest.iter().zip(record.get(1..).unwrap_or_default()).map(copy)), Relaxed);
}

/// Where record `number` lies in its buffer, in words.
#[inline]
pub fn offset(settings: &Settings, number: u64) -> usize {
    (number & settings.ring_capacity.wrapping_sub(1)).wrapping_mul(settings.record_words) as usize
}

#[inline]
fn seal(settings: &Settings, number: u64, words: impl Iterator<Item = u64>) -> u64 {
    let start = (settings.owner ^ number).wrapping_mul(SCATTER);
    words.fold(start, |sum, word| sum.rotate_left(29).wrapping_add(word.wrapping_mul(SCATTER)))
}

/// The reader's place in one ring. Every record that was begun is in the end either delivered or lost.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    next: u64,
    pub lost: u64,
}

impl Cursor {
    /// The records to copy now: those that are unread and not yet overwritten.
    pub fn unread(&mut self, settings: &Settings, head: u64) -> Range<u64> {
        let oldest = head.saturating_sub(settings.ring_capacity).max(self.next);
        self.lost += oldest - self.next;
        self.next = oldest;
        oldest..head
    }

    /// Judges the copy of the next record: true if it is whole, false if it is lost. `None` if it may still
    /// be being written and is not `overdue`. `head` was read after the copy.
    pub fn advance(&mut self, settings: &Settings, copy: &[u64], head: u64, overdue: u64) -> Option<bool> {
        let (&first, rest) = copy.split_first()?;
        let whole = first == seal(settings, self.next, rest.iter().copied());
        if !whole && self.next >= overdue && head.saturating_sub(self.next) <= settings.ring_capacity {
            return None;
        }
        self.next += 1;
        self.lost += u64::from(!whole);
        Some(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: Settings = Settings {
        owner: 7,
        record_words: 3,
        call_words: 0,
        call_capacity: 0,
        ring_capacity: 8,
        tid_offset: 0,
        may_read: 0,
    };

    #[test]
    fn every_record_is_delivered_whole_and_in_order_or_counted_as_lost() {
        let mut random = fastrand::Rng::with_seed(1);
        for eagerness in 1..100 {
            let (head, buffer) = (AtomicU64::new(0), [0; 24].map(AtomicU64::new));
            let (mut cursor, mut delivered, mut last, mut spoilt) = (Cursor::default(), 0, None, 0);
            let mut write = |random: &mut fastrand::Rng| {
                while random.u32(..100) < eagerness {
                    let number = head.fetch_add(1, Relaxed);
                    put(&SETTINGS, number, &buffer, &[0, number, !number].map(AtomicU64::new));
                    // A writer that was held up for a lap, and now finishes.
                    if random.u8(..50) == 0 {
                        buffer[random.usize(..24)].store(random.u64(..), Relaxed);
                        spoilt += 1;
                    }
                }
            };
            for round in (0..200).rev() {
                for number in cursor.unread(&SETTINGS, head.load(Relaxed)) {
                    let copy = [0, 1, 2].map(|word| {
                        (round > 0 && random.u8(..4) == 0).then(|| write(&mut random));
                        buffer[offset(&SETTINGS, number) + word].load(Relaxed)
                    });
                    let overdue = if round % 10 == 0 { u64::MAX } else { 0 };
                    let Some(whole) = cursor.advance(&SETTINGS, &copy, head.load(Relaxed), overdue) else { break };
                    if whole {
                        assert!(copy[1..] == [number, !number] && last.replace(number) < Some(number));
                        delivered += 1;
                    }
                }
                (round > 0).then(|| write(&mut random));
            }
            assert_eq!(delivered + cursor.lost, head.load(Relaxed));
            assert!(eagerness > 10 || cursor.lost <= spoilt);
        }
    }

    #[test]
    fn waits_for_a_record_that_is_being_written_and_rejects_an_earlier_sessions() {
        let buffer = [0; 24].map(AtomicU64::new);
        put(&Settings { owner: 6, ..SETTINGS }, 0, &buffer, &[0, 1, 2].map(AtomicU64::new));
        let (mut cursor, copy) = (Cursor::default(), [0, 1, 2].map(|word| buffer[word].load(Relaxed)));
        assert_eq!(cursor.advance(&SETTINGS, &copy, 1, 0), None);
        assert_eq!((cursor.advance(&SETTINGS, &copy, 1, 1), cursor.lost), (Some(false), 1));
    }
}
