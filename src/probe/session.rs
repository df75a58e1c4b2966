//! The reader's side of some probes: keeps them going, and collects what they record. It stops no thread.

use super::clock::Clock;
use super::install::{self, Installed, LEASE};
use super::plan::Plan;
use crate::live;
use anyhow::{Result, ensure};
use hotfix_agent::probe::board::{self, LANE_WORDS, LANES, Lane, Settings, Who, field};
use hotfix_agent::probe::bucket::Refill;
use hotfix_agent::probe::ring::{self, Cursor};
use hotfix_agent::probe::ticks;
use hotfix_injector::{Address, Process, Tid};
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use std::collections::BTreeSet;
use std::mem::offset_of;
use std::time::{Duration, Instant, SystemTime};

/// How long to wait for a thread when probes go in or come out.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How often the slower checks are made. A record that has not been finished between two of them is lost.
const REVIEW: Duration = Duration::from_millis(500);

/// Dropping it removes the probes, but only [`Self::remove`] says whether that worked.
pub struct Session {
    process: Process,
    installed: Installed,
    settings: Settings,
    clock: Clock,
    refill: Refill,
    began: Instant,
    reviewed: Instant,
    rings: [Ring; LANES],
    /// Our ids of the target's threads, by those of its own pid namespace.
    tids: FxHashMap<Tid, Tid>,
    state: State,
    silences: u64,
    /// The name of each probe's function.
    pub(super) names: Vec<String>,
    /// What the user should know, in whole sentences.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Recording,
    Stopped,
    Removed,
}

#[derive(Clone, Copy, Default)]
struct Ring {
    cursor: Cursor,
    /// The head at the last review, and at the one before.
    heads: [u64; 2],
}

pub struct Record {
    pub(super) who: Who,
    pub(super) start: u64,
    /// `None` if the call did not return, or was recorded at its entry.
    pub(super) end: Option<u64>,
    pub(super) bytes: Vec<u8>,
}

/// Which call a result is about.
#[derive(Clone, Debug, Serialize)]
pub struct Moment {
    pub pid: i32,
    pub tid: Tid,
    /// When it began.
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    pub function: String,
}

/// Calls that passed the filter and gave no result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Losses {
    /// Beyond the rate that was allowed.
    pub over_rate: u64,
    /// Overwritten before they were read.
    pub overwritten: u64,
    /// Too many calls were in progress, or they return to too many places.
    pub no_room: u64,
    /// Left by an exception or `longjmp`, or still in progress at the end.
    pub not_returned: u64,
    /// How often the probes fell silent because this process was held up. Calls then are not counted.
    pub silences: u64,
}

impl Session {
    /// `rate` limits the results in a second; zero does not.
    pub fn start(mut plan: Plan, rate: u32) -> Result<Self> {
        let (process, originals, owner) = (&plan.sources.process, plan.originals()?, ticks());
        let installed = live::enter(process, TIMEOUT, |live| install::install(live, &plan, &originals, owner))?;
        for violation in &installed.left_out {
            plan.note(&format!("left out: the probe {}", violation.summary));
        }
        if plan.shows_pointers && !installed.may_read {
            plan.note("nothing behind a pointer is shown: the process's seccomp filter might forbid process_vm_readv");
        }
        let mut session = Self {
            process: process.clone(),
            settings: Settings::new(owner, plan.record_words, installed.tid_offset, installed.may_read),
            installed,
            clock: plan.clock,
            refill: Refill::new(rate),
            began: Instant::now(),
            reviewed: Instant::now(),
            rings: [Ring::default(); LANES],
            tids: FxHashMap::default(),
            state: State::Starting,
            silences: 0,
            names: plan.names(),
            notes: plan.notes,
        };
        session.renew()?;
        Ok(session)
    }

    pub fn began(&self) -> Instant {
        self.began
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The index of each probe that is in place.
    pub(super) fn probed(&self) -> impl Iterator<Item = usize> {
        self.installed.entries.iter().map(|&(probe, _)| probe)
    }

    /// The names of the functions that are probed, each once.
    pub fn functions(&self) -> BTreeSet<&str> {
        self.probed().map(|probe| self.names[probe].as_str()).collect()
    }

    /// Extends the lease and refills the bucket. Call it many times a second.
    pub fn renew(&mut self) -> Result<()> {
        const REMOVED: &str = "another hotfix command has removed the probes";
        let (process, Installed { resident, slot, memory, entries, .. }) = (&self.process, &self.installed);
        ensure!(process.read_u64(install::owner_of(*memory))? == self.settings.owner, REMOVED);
        let write = |at, word: u64| process.write(at, &word.to_le_bytes());
        let spent = process.read_u64(*memory + offset_of!(board::Session, bucket.spent) as u64)?;
        write(
            *memory + offset_of!(board::Session, bucket.granted) as u64,
            self.refill.grant(self.began.elapsed(), spent),
        )?;
        write(install::lease_of(*memory), ticks() + self.clock.ticks_in(LEASE.as_nanos() as f64) as u64)?;
        if process.read_array(resident.armed(*slot))? == [0] {
            self.silences += u64::from(self.state == State::Recording);
            self.state = State::Recording;
            process.write(resident.armed(*slot), &[1])?;
        }
        if self.reviewed.elapsed() > REVIEW {
            self.reviewed = Instant::now();
            let redirects = live::ledger(process)?.redirects;
            ensure!(
                entries.iter().any(|(_, entry)| redirects.get(entry).is_some_and(|it| it.probe.is_some())),
                REMOVED
            );
            let heads = self.lane_words(offset_of!(Lane, head))?;
            self.rings.iter_mut().zip(heads).for_each(|(ring, head)| ring.heads = [head, ring.heads[0]]);
            self.tids.clear();
        }
        Ok(())
    }

    /// Ends the recording. What has been recorded can still be read.
    pub fn stop(&mut self) -> Result<()> {
        self.state = State::Stopped;
        self.process.write(self.installed.resident.armed(self.installed.slot), &[0])
    }

    pub fn remove(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.state, State::Removed) == State::Removed {
            return Ok(());
        }
        let removed =
            live::enter(&self.process, TIMEOUT, |live| install::remove(live, &self.installed, self.settings.owner));
        removed.or_else(|error| if self.process.is_alive() { Err(error) } else { Ok(()) })
    }

    /// The records that are new, in the order in which their calls ended.
    pub fn records(&mut self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for (lane, head) in self.lane_words(offset_of!(Lane, head))?.into_iter().enumerate() {
            self.read_ring(lane, head, &mut records)?;
        }
        records.sort_by_key(|record| record.end.unwrap_or(record.start));
        Ok(records)
    }

    fn read_ring(&mut self, lane: usize, head: u64, records: &mut Vec<Record>) -> Result<()> {
        let (settings, length) = (self.settings, self.settings.record_words as usize);
        let unread = self.rings[lane].cursor.unread(&settings, head);
        if unread.is_empty() {
            return Ok(());
        }
        let (first, wanted) = (ring::offset(&settings, unread.start), (unread.end - unread.start) as usize * length);
        let before_wrap = wanted.min(settings.ring_capacity as usize * length - first);
        let copy = [self.buffer(lane, first, before_wrap)?, self.buffer(lane, 0, wanted - before_wrap)?].concat();
        let head = self.lane_words(offset_of!(Lane, head))?[lane];
        let Ring { cursor, heads } = &mut self.rings[lane];
        let overdue = if self.state == State::Stopped { u64::MAX } else { heads[1] };
        for words in copy.chunks(length) {
            let Some(is_whole) = cursor.advance(&settings, words, head, overdue) else { break };
            let who = Who::unpack(words[field::WHO]);
            if is_whole && usize::from(who.probe) < self.names.len() {
                let bytes = words.iter().flat_map(|word| word.to_le_bytes()).collect();
                records.push(Record {
                    who,
                    start: words[field::START],
                    end: Some(words[field::END]).filter(|&end| end != 0),
                    bytes,
                });
            }
        }
        Ok(())
    }

    /// So far. Calls that are in progress count once the recording has stopped.
    pub fn losses(&self) -> Result<Losses> {
        let sum = |offset| self.lane_words(offset).map(|words| words.into_iter().fold(0, u64::saturating_add));
        let mut in_progress = 0;
        if self.state == State::Stopped {
            let (stride, count) = (self.settings.call_words as usize, self.settings.call_capacity as usize);
            let calls = self.words(offset_of!(board::Session, calls), stride * count)?;
            in_progress = calls.chunks(stride).filter(|record| record[field::KEY] != 0).count() as u64;
        }
        Ok(Losses {
            over_rate: sum(offset_of!(Lane, over_budget))?,
            overwritten: self.rings.iter().map(|ring| ring.cursor.lost).fold(0, u64::saturating_add),
            no_room: sum(offset_of!(Lane, no_room))?,
            not_returned: sum(offset_of!(Lane, unwound))?.saturating_add(in_progress),
            silences: self.silences,
        })
    }

    pub(super) fn moment(&mut self, record: &Record) -> Moment {
        let function = self.names[usize::from(record.who.probe)].clone();
        Moment {
            pid: self.process.pid(),
            tid: self.tid(record.who.tid as Tid),
            time: self.clock.time(record.start),
            function,
        }
    }

    /// A thread that has exited keeps the id that its own namespace gave it.
    fn tid(&mut self, own: Tid) -> Tid {
        if !self.tids.contains_key(&own) && install::own_id(&self.process, own) != Some(own) {
            let threads = self.process.threads().unwrap_or_default().into_iter();
            let is_nested = install::own_id(&self.process, self.process.pid()) != Some(self.process.pid());
            self.tids.extend(
                threads.filter(|_| is_nested).filter_map(|tid| Some((install::own_id(&self.process, tid)?, tid))),
            );
        }
        *self.tids.entry(own).or_insert(own)
    }

    pub(super) fn nanoseconds(&self, ticks: u64) -> u64 {
        self.clock.duration(ticks).as_nanos() as u64
    }

    pub(super) fn may_read(&self) -> bool {
        self.installed.may_read
    }

    /// One field of every lane.
    pub(super) fn lane_words(&self, offset: usize) -> Result<Vec<u64>> {
        let words = self.words(offset_of!(board::Session, lanes), LANES * size_of::<Lane>() / 8)?;
        Ok(words.into_iter().skip(offset / 8).step_by(size_of::<Lane>() / 8).collect())
    }

    pub(super) fn buffer(&self, lane: usize, first: usize, count: usize) -> Result<Vec<u64>> {
        self.words(offset_of!(board::Session, buffers) + 8 * (lane * LANE_WORDS + first), count)
    }

    fn words(&self, offset: usize, count: usize) -> Result<Vec<u64>> {
        let start: Address = self.installed.memory + offset as u64;
        Ok(self.process.read_vec(start, 8 * count)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        _ = self.remove();
    }
}

impl Record {
    pub(super) fn ticks(&self) -> Option<u64> {
        self.end.map(|end| end.saturating_sub(self.start))
    }
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_micros(*time))
}
