//! `top`: a process's threads, memory, patches and probes, from `/proc` and the journal. It stops no thread.

use super::listing::{ProbeStatus, probes};
use crate::live::{self, PatchStatus};
use anyhow::Result;
use hotfix_injector::{Error, Listed, PAGE, Process, Tid};
use procfs::process::Stat;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::time::Instant;

#[derive(Clone, Debug, Serialize)]
pub struct Vitals {
    pub pid: i32,
    pub command: String,
    /// Of one processor, since the last sample.
    pub cpu_percent: f64,
    pub resident_bytes: u64,
    pub virtual_bytes: u64,
    /// Busiest first.
    pub threads: Vec<ThreadVitals>,
    pub patches: Vec<PatchStatus>,
    pub probes: Vec<ProbeStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ThreadVitals {
    pub tid: Tid,
    pub name: String,
    pub state: &'static str,
    pub cpu_percent: f64,
    pub user_seconds: f64,
    pub system_seconds: f64,
}

pub struct Sampler {
    process: Process,
    last: Reading,
}

struct Reading {
    time: Instant,
    whole: Stat,
    threads: FxHashMap<Tid, Stat>,
}

impl Sampler {
    pub fn new(process: &Process) -> Result<Self> {
        Ok(Self { process: process.clone(), last: Reading::of(process)? })
    }

    pub fn sample(&mut self) -> Result<Vitals> {
        let before = std::mem::replace(&mut self.last, Reading::of(&self.process)?);
        let Reading { time, whole, threads } = &self.last;
        let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
        let percent = |now: &Stat, then: Option<&Stat>| {
            let used = (now.utime + now.stime).saturating_sub(then.map_or(0, |then| then.utime + then.stime));
            100.0 * seconds(used) / (*time - before.time).as_secs_f64()
        };
        let mut threads = Vec::from_iter(threads.iter().map(|(&tid, stat)| ThreadVitals {
            tid,
            name: stat.comm.clone(),
            state: state(stat.state),
            // The kernel counts in whole ticks, which can add up to more than the interval.
            cpu_percent: percent(stat, before.threads.get(&tid)).min(100.0),
            user_seconds: seconds(stat.utime),
            system_seconds: seconds(stat.stime),
        }));
        threads.sort_by(|a, b| b.cpu_percent.total_cmp(&a.cpu_percent).then(a.tid.cmp(&b.tid)));
        // A main thread that has exited has no memory.
        let memory = self.last.threads.values().next().unwrap_or(whole);
        Ok(Vitals {
            pid: whole.pid,
            command: Listed::read(whole.pid).map(|it| it.command.to_string_lossy().into_owned()).unwrap_or_default(),
            cpu_percent: percent(whole, Some(&before.whole)),
            resident_bytes: memory.rss * PAGE,
            virtual_bytes: memory.vsize,
            threads,
            patches: live::status(&self.process)?,
            probes: probes(&self.process)?,
        })
    }
}

impl Reading {
    fn of(process: &Process) -> Result<Self> {
        let gone = |_| Error::Exited(process.pid());
        let (tids, folder) = (process.threads()?, procfs::process::Process::new(process.pid()).map_err(gone)?);
        let threads = tids.into_iter().filter_map(|tid| Some((tid, folder.task_from_tid(tid).ok()?.stat().ok()?)));
        Ok(Self { time: Instant::now(), whole: folder.stat().map_err(gone)?, threads: threads.collect() })
    }
}

fn state(letter: char) -> &'static str {
    match letter {
        'R' => "running",
        'S' => "sleeping",
        'D' => "blocked",
        'T' => "stopped",
        't' => "traced",
        _ => "other",
    }
}
