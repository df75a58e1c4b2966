//! Sets of address ranges with quick look-up.

use hotfix_injector::Address;
use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges, each with a value. Where they overlap, the one that starts first wins.
#[derive(Debug)]
pub struct Ranges<T>(Vec<(Range<Address>, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FromIterator<(Range<Address>, T)> for Ranges<T> {
    fn from_iter<I: IntoIterator<Item = (Range<Address>, T)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|(range, _)| range.start);
        let mut covered = Address(0);
        ranges.retain_mut(|(range, _)| {
            range.start = range.start.max(covered);
            covered = covered.max(range.end);
            range.start < range.end
        });
        Self(ranges)
    }
}

impl<T> Ranges<T> {
    pub fn get(&self, at: Address) -> Option<&T> {
        let index = self.0.partition_point(|(range, _)| range.end <= at);
        self.0.get(index).filter(|(range, _)| range.contains(&at)).map(|(_, value)| value)
    }

    pub fn contains(&self, at: Address) -> bool {
        self.get(at).is_some()
    }
}

/// The bytes that redirects have taken for their jumps, with what was there before.
#[derive(Default)]
pub struct Claims(BTreeMap<Address, Option<u8>>);

impl Claims {
    /// `original` is what has been, or may be, overwritten at the start of `range`.
    pub fn add(&mut self, range: Range<Address>, original: &[u8]) {
        let originals = original.iter().copied().map(Some).chain(std::iter::repeat(None));
        // No jump is longer, whatever a journal says.
        self.0.extend((range.start.0..range.end.0).take(16).map(Address).zip(originals));
    }

    pub fn is_free(&self, range: Range<Address>) -> bool {
        range.is_empty() || self.0.range(range).next().is_none()
    }

    /// Takes our jumps out of `bytes`, which were read at `at`.
    pub fn restore(&self, at: Address, bytes: &mut [u8]) {
        for (&address, original) in self.0.range(at..) {
            let Some(byte) = bytes.get_mut((address - at) as usize) else { break };
            *byte = original.unwrap_or(*byte);
        }
    }
}
