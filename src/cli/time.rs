//! Times as people type and read them.

use std::time::Duration;

/// Far more than anyone waits, and far less than overflows a deadline.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// A `value_parser` for `5s`, `1.5s`, `500ms`, `2 min`, `1h 30m`, and a bare number of seconds.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let time = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text.starts_with('.') => humantime::parse_duration(&format!("0{text}")).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    match time {
        Some(time) if time <= LONGEST => Ok(time),
        Some(_) => Err("give a time of at most a year".into()),
        None => Err("give a time such as 5s, 1.5s, 500ms or 2min".into()),
    }
}

/// A measured time in its most readable unit, such as `42 µs` or `1.3 ms`.
pub fn brief(time: Duration) -> String {
    let nanoseconds = time.as_nanos() as f64;
    let mut units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")].into_iter();
    match units.find(|&(size, _)| nanoseconds >= size) {
        Some((size, unit)) if nanoseconds < 9.95 * size => format!("{:.1} {unit}", nanoseconds / size),
        Some((size, unit)) => format!("{:.0} {unit}", nanoseconds / size),
        None => format!("{nanoseconds} ns"),
    }
}

/// What an attach or a detach cost.
pub fn of_change(elapsed: Duration, longest_pause: Duration) -> String {
    format!("in {}; longest pause {}", brief(elapsed), brief(longest_pause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_times_as_people_type_them() {
        let typed = ["5s", "1.5s", "500ms", "2 min", "5", "0.25", ".5s", "0", " 1h 30m ", "3 Seconds", "2M"];
        let milliseconds = [5000, 1500, 500, 120_000, 5000, 250, 500, 0, 5_400_000, 3000, 120_000];
        assert_eq!(typed.map(|text| parse(text).unwrap().as_millis()), milliseconds);
    }

    #[test]
    fn rejects_what_is_no_time() {
        for text in ["", "soon", "-1", "-1s", "nan", "inf", "1e300", "5 parsecs", "99999999999999999999s", "2y"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn shows_two_or_three_figures() {
        let shown = [999, 1000, 42_400, 9_960_000, 1_340_000_000].map(|time| brief(Duration::from_nanos(time)));
        assert_eq!(shown, ["999 ns", "1.0 µs", "42 µs", "10 ms", "1.3 s"]);
    }
}
