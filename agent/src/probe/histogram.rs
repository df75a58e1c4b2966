//! Durations, counted in eight bins for each power of two. A bin's middle is within 1/16 of all that it holds.

use core::ops::RangeInclusive;

pub const BINS: usize = 512;

#[inline]
pub fn bin(value: u64) -> usize {
    let shift = (value | 8).ilog2() - 3;
    (shift as usize) * 8 + (value >> shift) as usize
}

/// The values that fall into `bin`. The last few bins hold none, and answer for the largest.
pub fn values(bin: usize) -> RangeInclusive<u64> {
    let bin = bin.min(self::bin(u64::MAX));
    let shift = (bin / 8).saturating_sub(1);
    let low = ((bin - shift * 8) as u64) << shift;
    low..=low + ((1 << shift) - 1)
}

pub fn middle(bin: usize) -> u64 {
    values(bin).start().midpoint(*values(bin).end())
}

/// The value that `permille` thousandths of all counted do not exceed; `None` if nothing was counted.
pub fn percentile(counts: &[u64], permille: u64) -> Option<u64> {
    let total: u128 = counts.iter().map(|&count| u128::from(count)).sum();
    let (rank, mut seen) = ((total * u128::from(permille)).div_ceil(1000).max(1), 0);
    let reaches = |&count: &u64| {
        seen += u128::from(count);
        seen >= rank
    };
    counts.iter().position(reaches).map(middle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_cover_every_value_once() {
        let last = bin(u64::MAX);
        assert!(last < BINS && *values(0).start() == 0 && *values(last).end() == u64::MAX);
        for index in 0..last {
            assert_eq!(values(index).end() + 1, *values(index + 1).start());
            assert_eq!([bin(*values(index).start()), bin(*values(index).end())], [index; 2]);
        }
    }

    #[test]
    fn percentiles_are_within_a_sixteenth_of_the_exact_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!(percentile(&[0; BINS], 500), None);
        for _ in 0..200 {
            let mut samples = [0; 250].map(|_| random.u64(..) >> random.u32(..64));
            let mut counts = [0; BINS];
            samples.iter().for_each(|&sample| counts[bin(sample)] += 1);
            samples.sort_unstable();
            for (permille, index) in [(0, 0), (500, 124), (900, 224), (990, 247), (1000, 249)] {
                let exact = samples[index];
                assert!(percentile(&counts, permille).unwrap().abs_diff(exact) <= exact / 16);
            }
        }
    }
}
