//! The token bucket. The reader fills it, so a call that is over budget need not look at the clock.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use core::time::Duration;

/// A value of [`Bucket::granted`] with which threads do not touch the bucket at all.
pub const UNLIMITED: u64 = u64::MAX;

/// Each side writes only its own count.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Bucket {
    pub granted: AtomicU64,
    pub spent: AtomicU64,
}

impl Bucket {
    #[inline]
    pub fn take(&self) -> bool {
        let granted = self.granted.load(Relaxed);
        granted == UNLIMITED || self.spent.load(Relaxed) < granted && self.spent.fetch_add(1, Relaxed) < granted
    }
}

/// The reader's side. The bucket starts full, and holds one second's tokens.
pub struct Refill {
    rate: u64,
    granted: u64,
    /// The tokens that had accrued at the last refill, whether or not they fitted.
    accrued: u64,
}

impl Refill {
    /// A `rate` of zero sets no limit.
    pub fn new(rate: u32) -> Self {
        Self { rate: rate.into(), granted: rate.into(), accrued: 0 }
    }

    /// The new value of [`Bucket::granted`], `elapsed` after the start.
    pub fn grant(&mut self, elapsed: Duration, spent: u64) -> u64 {
        if self.rate == 0 {
            return UNLIMITED;
        }
        let accrued = (elapsed.as_nanos() * u128::from(self.rate) / 1_000_000_000) as u64;
        let more = accrued.saturating_sub(core::mem::replace(&mut self.accrued, accrued));
        // Threads that race for the last token all count it as spent.
        self.granted = self.granted.max(spent).saturating_add(more).min(spent.saturating_add(self.rate));
        self.granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admits_the_rate_and_never_more_than_a_second_of_it_at_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let rate = random.u32(1..300);
            let (bucket, mut refill) = (Bucket::default(), Refill::new(rate));
            let (mut now, mut admitted, greedy) = (Duration::ZERO, 0, random.bool());
            for _ in 0..100 {
                bucket.granted.store(refill.grant(now, bucket.spent.load(Relaxed)), Relaxed);
                let asked = if greedy { 400 } else { random.usize(..400) * usize::from(random.u8(..8) == 0) };
                let burst = (0..asked).filter(|_| bucket.take()).count() as u128;
                admitted += burst;
                let allowed = u128::from(rate) + now.as_micros() * u128::from(rate) / 1_000_000;
                assert!(burst <= rate.into() && admitted <= allowed);
                assert!(!greedy || admitted == allowed);
                now += Duration::from_micros(random.u64(..200_000));
            }
        }
    }

    #[test]
    fn with_no_limit_nothing_is_written() {
        let bucket = Bucket::default();
        bucket.granted.store(Refill::new(0).grant(Duration::ZERO, 0), Relaxed);
        assert!((0..1000).all(|_| bucket.take()));
        assert_eq!(bucket.spent.load(Relaxed), 0);
    }
}
