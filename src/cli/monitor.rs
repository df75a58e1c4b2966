use super::follow::{self, Batch, Calls, brief};
use super::names::Names;
use super::output::{HEADING, Output, count};
use super::time;
use anyhow::Result;
use hotfix::probe::{Bar, Monitor, Summary};
use hotfix::text::Plain;
use std::fmt;
use std::time::{Duration, Instant};

const BAR_WIDTH: u128 = 40;

/// Print how often functions are called and how long they take, and a histogram at the end
///
/// Every call that returns is counted, inside the target. Durations are within 7% of the exact ones.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix monitor --match shop cost checkout
  hotfix monitor --match shop 'Cart::*' --for 10s
  hotfix monitor --match shop cost --when 'return < 0'")]
pub struct Arguments {
    /// As in the source; outer scopes may be left out, and * and ? are wildcards
    #[arg(required = true, value_name = "FUNCTION")]
    functions: Vec<String>,
    /// The time between reports
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time::parse)]
    interval: Duration,
    #[command(flatten)]
    calls: Calls,
    #[command(flatten)]
    names: Names,
}

pub fn run(Arguments { functions, interval, calls, names }: Arguments, output: Output) -> Result<()> {
    let (all, mut needs_heading) = (names.in_all(output)?, !output.json);
    let plan = |sources| Ok((None, Monitor::plan(sources, &functions, calls.when.as_ref())?));
    follow::run((&all, 0), &calls, output, plan, |running, session, batch| {
        let (monitor, due) = running.get_or_insert_with(|| (Monitor::new(session), session.began() + interval));
        if batch.wanted > 0 && Instant::now() >= *due {
            *due = (*due + interval).max(Instant::now() + interval / 2);
            if std::mem::take(&mut needs_heading) {
                let columns =
                    format!("{:>10} {:>8} {:>8} {:>8} {:>8} {:>8}", "CALLS/S", "MEAN", "P50", "P90", "P99", "MAX");
                batch.print((), format_args!("{HEADING}{columns}  FUNCTION{HEADING:#}"))?;
            }
            print(batch, &monitor.interval(session)?, row)?;
            batch.wanted -= u64::from(batch.place.0 + 1 == batch.place.1);
        }
        if batch.is_last {
            monitor.interval(session)?;
            print(batch, &monitor.total(session), total)?;
        }
        Ok(())
    })
}

/// Of many functions, people are shown only those that were called.
fn print(
    batch: &mut Batch,
    all: &[Summary],
    draw: fn(&mut fmt::Formatter, &Summary, &str) -> fmt::Result,
) -> Result<()> {
    let mut shown = Vec::from_iter(all.iter().filter(|it| it.calls > 0 || all.len() <= 4 || batch.output.json));
    shown.sort_by_key(|summary| std::cmp::Reverse(summary.calls));
    shown.into_iter().try_for_each(|summary| {
        let place = if batch.place.1 > 1 { format!(" in {}", summary.pid) } else { String::new() };
        let name = format!("{}{place}", Plain(&summary.function));
        batch.print(summary, fmt::from_fn(|f| draw(f, summary, &name)))
    })
}

fn times(summary: &Summary) -> [String; 5] {
    [summary.mean_ns, summary.p50_ns, summary.p90_ns, summary.p99_ns, summary.max_ns]
        .map(|ns| ns.map_or("-".into(), brief))
}

fn row(f: &mut fmt::Formatter, summary: &Summary, name: &str) -> fmt::Result {
    let [mean, p50, p90, p99, max] = times(summary);
    let rate = summary.calls_per_second;
    write!(f, "{rate:>10.*} {mean:>8} {p50:>8} {p90:>8} {p99:>8} {max:>8}  {name}", usize::from(rate < 10.0))
}

fn total(f: &mut fmt::Formatter, summary: &Summary, name: &str) -> fmt::Result {
    let (calls, [mean, p50, _, p99, max]) = (count(summary.calls as usize, "call"), times(summary));
    write!(f, "\n{HEADING}{name}{HEADING:#}: {calls} in {:.1} s", summary.seconds)?;
    let Some(tallest) = summary.histogram.iter().map(|bar| bar.calls).max() else { return Ok(()) };
    write!(f, "; mean {mean}, p50 {p50}, p99 {p99}, max {max}")?;
    for &Bar { from_ns, to_ns, calls } in &summary.histogram {
        let eighths = (u128::from(calls) * 8 * BAR_WIDTH).div_ceil(tallest.into()) as usize;
        let tip = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
        let line =
            format!("{:>9} to {:>7} {calls:>10}  {}{tip}", brief(from_ns), brief(to_ns), "█".repeat(eighths / 8));
        write!(f, "\n{}", line.trim_end())?;
    }
    Ok(())
}
