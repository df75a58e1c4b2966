//! `monitor`: how often functions are called and how long they take, from histograms that the target keeps.

use super::expression::Condition;
use super::plan::Plan;
use super::session::Session;
use super::source::Sources;
use anyhow::Result;
use hotfix_agent::probe::board::Lane;
use hotfix_agent::probe::histogram::{self, BINS};
use hotfix_agent::probe::program::role;
use serde::Serialize;
use std::time::Instant;

pub struct Monitor {
    began: Instant,
    /// When the last interval ended, and every probe's counts then.
    ended: Instant,
    counts: Vec<u64>,
}

/// Of the calls that returned in some time. Durations are within a sixteenth of the exact ones.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub pid: i32,
    pub function: String,
    /// Whether it covers the whole run rather than one interval.
    pub total: bool,
    pub seconds: f64,
    pub calls: u64,
    pub calls_per_second: f64,
    pub mean_ns: Option<u64>,
    pub p50_ns: Option<u64>,
    pub p90_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub max_ns: Option<u64>,
    /// From the shortest calls to the longest, each bar twice as wide as the last.
    pub histogram: Vec<Bar>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bar {
    pub from_ns: u64,
    pub to_ns: u64,
    pub calls: u64,
}

impl Monitor {
    pub fn plan<'s>(sources: &'s Sources, patterns: &[String], when: Option<&Condition>) -> Result<Plan<'s>> {
        let mut plan = Plan::new(sources);
        for function in plan.choose(patterns)? {
            plan.add_plain(function, role::MONITOR, when)?;
        }
        Ok(plan)
    }

    pub fn new(session: &Session) -> Self {
        let began = session.began();
        Self { began, ended: began, counts: vec![0; session.names.len() * BINS] }
    }

    /// Ends an interval, and describes it.
    pub fn interval(&mut self, session: &Session) -> Result<Vec<Summary>> {
        let mut counts = vec![0_u64; self.counts.len()];
        let heads = session.lane_words(std::mem::offset_of!(Lane, head))?;
        // To read a lane that is not in use would give it memory.
        for lane in (0..heads.len()).filter(|&lane| heads[lane] != 0) {
            let more = session.buffer(lane, 0, counts.len())?;
            counts.iter_mut().zip(more).for_each(|(count, more)| *count = count.saturating_add(more));
        }
        let new: Vec<_> = counts.iter().zip(&self.counts).map(|(now, before)| now.saturating_sub(*before)).collect();
        let (now, before) = (Instant::now(), self.ended);
        (self.ended, self.counts) = (now, counts);
        Ok(summaries(session, &new, (now - before).as_secs_f64(), false))
    }

    /// Describes all the intervals together.
    pub fn total(&self, session: &Session) -> Vec<Summary> {
        summaries(session, &self.counts, (self.ended - self.began).as_secs_f64(), true)
    }
}

/// The clones of a function count as one.
fn summaries(session: &Session, counts: &[u64], seconds: f64, total: bool) -> Vec<Summary> {
    let mut by_name = std::collections::BTreeMap::new();
    for (name, counts) in session.probed().map(|probe| (&*session.names[probe], &counts[probe * BINS..][..BINS])) {
        let sums = by_name.entry(name).or_insert([0_u64; BINS]);
        sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(*count));
    }
    let summary = |(name, counts): (&str, [u64; BINS])| {
        let durations =
            || (0..BINS).map(|bin| (session.nanoseconds(histogram::middle(bin)), counts[bin])).filter(|it| it.1 > 0);
        let calls = counts.into_iter().fold(0, u64::saturating_add);
        let time: f64 = durations().map(|(ns, count)| ns as f64 * count as f64).sum();
        let percentile = |permille| histogram::percentile(&counts, permille).map(|ticks| session.nanoseconds(ticks));
        Summary {
            pid: session.process().pid(),
            function: name.into(),
            total,
            seconds,
            calls,
            calls_per_second: calls as f64 / seconds,
            mean_ns: (calls > 0).then(|| (time / calls as f64) as u64),
            p50_ns: percentile(500),
            p90_ns: percentile(900),
            p99_ns: percentile(990),
            max_ns: percentile(1000),
            histogram: bars(session, &counts),
        }
    };
    by_name.into_iter().map(summary).collect()
}

fn bars(session: &Session, counts: &[u64; BINS]) -> Vec<Bar> {
    let octaves = counts.chunks(8).enumerate().map(|(octave, counts)| Bar {
        from_ns: session.nanoseconds(*histogram::values(8 * octave).start()),
        to_ns: session.nanoseconds(histogram::values(8 * octave + 7).end().saturating_add(1)),
        calls: counts.iter().copied().fold(0, u64::saturating_add),
    });
    let mut bars: Vec<_> = octaves.skip_while(|bar| bar.calls == 0).collect();
    bars.truncate(bars.iter().rposition(|bar| bar.calls > 0).map_or(0, |last| last + 1));
    bars
}
