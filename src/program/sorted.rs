//! Values in address order, found in constant time. A large program makes millions of such look-ups.

use crate::address::{FileAddress, Span};

pub trait Placed {
    fn address(&self) -> FileAddress;
}

impl Placed for FileAddress {
    fn address(&self) -> FileAddress {
        *self
    }
}

pub struct Sorted<T> {
    values: Vec<T>,
    /// Where each stretch of `1 << shift` bytes from `base` starts in `values`. The last takes all that is beyond.
    buckets: Vec<u32>,
    base: u64,
    shift: u32,
}

impl<T> Default for Sorted<T> {
    fn default() -> Self {
        Self { values: Vec::new(), buckets: vec![0, 0], base: 0, shift: 0 }
    }
}

impl<T: Placed> Sorted<T> {
    /// Values of one address keep their order.
    pub fn new(mut values: Vec<T>) -> Self {
        values.sort_by_key(T::address);
        // The last few are left out of the measure, as thread-locals and large arrays lie far from the rest.
        let [base, top] = [0, values.len() * 15 / 16].map(|at| values.get(at).map_or(0, |value| value.address().0));
        let shift = ((top - base) / (values.len() as u64 + 1)).max(1).ilog2() + 1;
        let mut sorted = Self { buckets: vec![0; 2 * values.len() + 2], values, base, shift: shift.min(63) };
        for at in 0..sorted.values.len() {
            let bucket = sorted.bucket(sorted.values[at].address());
            sorted.buckets[bucket + 1] += 1;
        }
        (1..sorted.buckets.len()).for_each(|bucket| sorted.buckets[bucket] += sorted.buckets[bucket - 1]);
        sorted
    }

    fn bucket(&self, address: FileAddress) -> usize {
        ((address.0.saturating_sub(self.base) >> self.shift) as usize).min(self.buckets.len() - 2)
    }

    /// How many values are before `address`.
    pub fn before(&self, address: FileAddress) -> usize {
        let bucket = self.bucket(address);
        let (first, end) = (self.buckets[bucket] as usize, self.buckets[bucket + 1] as usize);
        first + self.values[first..end].partition_point(|value| value.address() < address)
    }

    /// How many values are at or before `address`.
    pub fn up_to(&self, address: FileAddress) -> usize {
        self.before(Span::new(address, 1).end)
    }

    pub fn within(&self, span: Span) -> &[T] {
        let first = self.before(span.start);
        &self.values[first..self.before(span.end).max(first)]
    }

    pub fn at(&self, address: FileAddress) -> Option<&T> {
        self.values.get(self.before(address)).filter(|value| value.address() == address)
    }

    pub fn extend(&mut self, more: impl IntoIterator<Item = T>) {
        let mut values = std::mem::take(&mut self.values);
        values.extend(more);
        *self = Self::new(values);
    }
}

impl<T> std::ops::Deref for Sorted<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_binary_search_however_addresses_are_spread() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut address = |bits| FileAddress(random.u64(..) >> random.u32(bits..64));
            let (bits, count) = (address(58).0 as u32, address(56).0);
            let sorted = Sorted::new((0..count).map(|_| address(bits)).collect());
            for probe in sorted.iter().copied().chain((0..20).map(|_| address(bits))) {
                assert_eq!(sorted.before(probe), sorted.partition_point(|&other| other < probe));
            }
        }
    }
}
