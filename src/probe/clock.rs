//! The time-stamp counter's rate. Probes tell the time by that counter, which costs them no system call.

use hotfix_agent::probe::ticks;
use std::time::{Duration, Instant, SystemTime};

/// Long enough for an error of about a hundred-thousandth.
const CALIBRATION: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    ticks_per_nanosecond: f64,
}

impl Clock {
    pub fn measure() -> Self {
        let (first, began) = reading();
        std::thread::sleep(CALIBRATION);
        let (last, ended) = reading();
        Self { ticks_per_nanosecond: last.saturating_sub(first).max(1) as f64 / (ended - began).as_nanos() as f64 }
    }

    pub fn ticks_in(self, nanoseconds: f64) -> f64 {
        nanoseconds * self.ticks_per_nanosecond
    }

    pub fn duration(self, ticks: u64) -> Duration {
        Duration::from_nanos((ticks as f64 / self.ticks_per_nanosecond) as u64)
    }

    /// When the counter stood at `then`.
    pub fn time(self, then: u64) -> SystemTime {
        let ago = self.duration(ticks().saturating_sub(then));
        SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH)
    }
}

/// Both clocks at one instant: of several tries, the one that was least interrupted.
fn reading() -> (u64, Instant) {
    let tries = [(); 8].map(|()| (ticks(), Instant::now(), ticks()));
    let (before, now, after) =
        tries.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are some");
    (before.midpoint(after), now)
}
