use super::follow::{self, Batch, Calls, Names, brief};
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
    let sources = names.in_one()?;
    let plan = Monitor::plan(&sources, &functions, calls.when.as_ref())?;
    let (mut running, mut needs_heading) = (None, !output.json);
    follow::run(plan, 0, &calls, output, |session, batch| {
        let (monitor, due) = running.get_or_insert_with(|| (Monitor::new(session), session.began() + interval));
        if batch.wanted > 0 && Instant::now() >= *due {
            *due = (*due + interval).max(Instant::now() + interval / 2);
            if std::mem::take(&mut needs_heading) {
                let columns =
                    format!("{:>10} {:>8} {:>8} {:>8} {:>8} {:>8}", "CALLS/S", "MEAN", "P50", "P90", "P99", "MAX");
                batch.print((), format_args!("{HEADING}{columns}  FUNCTION{HEADING:#}"))?;
            }
            print(batch, &monitor.interval(session)?, row)?;
            batch.wanted -= 1;
        }
        if batch.is_last {
            monitor.interval(session)?;
            print(batch, &monitor.total(session), total)?;
        }
        Ok(())
    })
}

/// Of many functions, people are shown only those that were called.
fn print(batch: &mut Batch, all: &[Summary], draw: fn(&mut fmt::Formatter, &Summary) -> fmt::Result) -> Result<()> {
    let mut shown =
        all.iter().filter(|summary| summary.calls > 0 || all.len() <= 4 || batch.output.json).collect::<Vec<_>>();
    shown.sort_by_key(|summary| std::cmp::Reverse(summary.calls));
    shown.into_iter().try_for_each(|summary| batch.print(summary, fmt::from_fn(|f| draw(f, summary))))
}

fn times(summary: &Summary) -> [String; 5] {
    [summary.mean_ns, summary.p50_ns, summary.p90_ns, summary.p99_ns, summary.max_ns]
        .map(|ns| ns.map_or("-".into(), brief))
}

fn row(f: &mut fmt::Formatter, summary: &Summary) -> fmt::Result {
    let [mean, p50, p90, p99, max] = times(summary);
    let (rate, name) = (summary.calls_per_second, Plain(&summary.function));
    write!(f, "{rate:>10.*} {mean:>8} {p50:>8} {p90:>8} {p99:>8} {max:>8}  {name}", usize::from(rate < 10.0))
}

fn total(f: &mut fmt::Formatter, summary: &Summary) -> fmt::Result {
    let (calls, [mean, p50, _, p99, max]) = (count(summary.calls as usize, "call"), times(summary));
    write!(f, "\n{HEADING}{}{HEADING:#}: {calls} in {:.1} s", Plain(&summary.function), summary.seconds)?;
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
