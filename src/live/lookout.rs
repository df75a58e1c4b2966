//! Finding out whether a thread is in certain code, disturbing it as little as possible.

use super::Session;
use super::ledger::Ledger;
use super::ranges::Ranges;
use anyhow::Result;
use hotfix_agent::Class;
use hotfix_injector::{Address, Look, Mapping, Process, Snapshot, Stack, Stop, Stopped, Tid, Tracer, Walker};
use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Bounds the time for which a thread is held while its stack is scanned.
const MOST_CANDIDATES: usize = 64;

/// The code that matters.
pub struct Zones {
    /// Code in which a call can last: its function's entry, and the class of its tail calls.
    pub old: Ranges<(Address, Class)>,
    /// Code that calls only pass through, and that may lead to any function.
    pub passages: Ranges<()>,
    /// Holes in the passages.
    pub elsewhere: Ranges<()>,
    /// Code to which probes divert returns, hiding the real return address from a scan.
    pub detours: Ranges<()>,
}

impl Zones {
    pub fn passages(passages: impl IntoIterator<Item = Range<Address>>) -> Self {
        let passages = passages.into_iter().map(|range| (range, ())).collect();
        Self { old: Ranges::default(), passages, elsewhere: Ranges::default(), detours: Ranges::default() }
    }

    pub fn is_passage(&self, at: Address) -> bool {
        self.passages.contains(at) && !self.elsewhere.contains(at)
    }

    fn may_return_to_old(&self, word: Address) -> bool {
        self.old.contains(word - 1) || self.detours.contains(word)
    }

    /// Whether a signal may have interrupted code that matters, or hides part of the stack. The frames of signals
    /// long past lie about in uninitialised variables, so their presence alone says little.
    fn may_be_interrupted(&self, snapshot: &Snapshot) -> bool {
        snapshot.interruptions().is_none_or(|pcs| pcs.into_iter().any(|pc| self.holds(pc)))
    }

    fn holds(&self, pc: Address) -> bool {
        self.is_passage(pc) || self.old.contains(pc)
    }

    fn judge(&self, stack: Stack, snapshot: &Snapshot, walker: &Walker) -> Seen {
        let (mut sight, mut function, mut is_passing) = (Sight::Clear, None, false);
        for frame in &stack.frames {
            // A frame of ours that is further out belongs to a probe, around a call that is judged on its own.
            is_passing = (is_passing || !frame.is_return_address) && self.is_passage(frame.site());
            let old = self.old.get(frame.site());
            function = old.map(|&(entry, _)| entry).or(function);
            if let Some(class) = if is_passing { Some(Class::ANY) } else { old.map(|&(_, class)| class) } {
                let slot = frame.return_slot.filter(|_| !frame.in_signal_handler);
                sight = slot.map_or(Sight::Unknown, |slot| Sight::Inside { slot, class });
            }
        }
        let mut seen = Seen { sight, function, stack };
        if !seen.stack.complete {
            self.scan_the_rest(&mut seen, snapshot, walker);
        }
        seen
    }

    /// Walks end early in code that has no unwind tables, such as musl's or a JIT's. Beyond that, every word that
    /// might be a return address into old code counts as one. A stale one only makes the ticket too cautious.
    fn scan_the_rest(&self, seen: &mut Seen, snapshot: &Snapshot, walker: &Walker) {
        if self.may_be_interrupted(snapshot) {
            seen.sight = Sight::Unknown;
        }
        let walked = seen.stack.frames.last().map_or(snapshot.sp, |last| last.sp);
        let places = (snapshot.sp.align_up(8).0..).step_by(8).map(Address);
        let rest = places.zip(snapshot.words()).filter(|&(at, word)| at >= walked && self.may_return_to_old(word));
        for (count, (at, word)) in rest.enumerate() {
            let old = self.old.get(word - 1);
            seen.function = old.map(|&(entry, _)| entry).or(seen.function);
            let frame = || walker.return_slot(snapshot, word, at + 8).zip(old);
            seen.sight = match (seen.sight, (count < MOST_CANDIDATES).then(frame).flatten()) {
                (Sight::Unknown, _) | (_, None) => Sight::Unknown,
                (Sight::Inside { slot, .. }, Some((other, _))) if other < slot => seen.sight,
                (Sight::Inside { slot, class }, Some((other, old))) if other == slot && old.1 != class => {
                    Sight::Inside { slot, class: Class::ANY }
                }
                (_, Some((slot, &(_, class)))) => Sight::Inside { slot, class },
            };
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sight {
    Clear,
    /// The outermost frame that matters has its return address at `slot`, and is in no signal handler.
    Inside {
        slot: Address,
        class: Class,
    },
    #[default]
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub sight: Sight,
    /// The entry of the outermost function that the thread is in.
    pub function: Option<Address>,
    pub stack: Stack,
}

impl Seen {
    fn clear() -> Self {
        Self { sight: Sight::Clear, ..Self::default() }
    }
}

type Visitor<'v> = dyn FnMut(Tid, Seen, Option<Address>) -> Result<()> + 'v;

/// A thread's pc, its stack pointer and the words above it.
type Posture = Vec<Address>;

pub struct Lookout<'t> {
    pub zones: Zones,
    tracer: &'t Tracer,
    walker: Walker,
    is_warm: bool,
    /// Where a thread may still be returning from a borrowing.
    vdso: Range<Address>,
    /// What a stop has shown of a sleeper, so that it need not be woken again until it has moved.
    walked: HashMap<Tid, (Posture, Seen)>,
    thread_pointers: HashMap<Tid, Address>,
}

impl<'t> Lookout<'t> {
    pub fn new(session: &Session<'t>, zones: Zones) -> Self {
        let vdso = session.mappings.iter().rfind(|mapping| mapping.is("[vdso]"));
        Self {
            zones,
            tracer: session.tracer,
            walker: session.ledger().walker(session.process(), session.mappings.to_vec()),
            is_warm: false,
            vdso: vdso.map(|mapping| mapping.range.clone()).unwrap_or_default(),
            walked: HashMap::new(),
            thread_pointers: HashMap::new(),
        }
    }

    /// Reads the unwind tables, so that no thread is held meanwhile.
    pub fn warm(&mut self) {
        if !std::mem::replace(&mut self.is_warm, true) {
            self.walker.warm();
        }
    }

    /// None if only a stop can tell.
    pub fn look_without_waking(&mut self, tid: Tid) -> Result<Option<Seen>> {
        let snapshot = match self.walker.look(tid)? {
            Look::Gone => return Ok(Some(Seen::clear())),
            Look::Running => return Ok(None),
            Look::Asleep(snapshot) if !self.is_suspect(&snapshot) => return Ok(Some(Seen::clear())),
            Look::Asleep(snapshot) => snapshot,
        };
        if let Some((_, seen)) = self.walked.get(&tid).filter(|(before, _)| *before == posture(&snapshot)) {
            return Ok(Some(seen.clone()));
        }
        let seen = self.zones.judge(self.walker.walk_sleeper(&snapshot), &snapshot, &self.walker);
        // A sleeper's frame pointer is not known, so its walk may end early and the scan find only a stale address.
        Ok((seen.sight == Sight::Clear || seen.stack.complete).then_some(seen))
    }

    /// Looks at each thread while it is stopped, and gives `visit` what was seen before the thread goes on, with its
    /// thread pointer. A thread that has gone, or would not stop, has none.
    pub fn stop_and_look(&mut self, tids: &[Tid], visit: &mut Visitor) -> Result<()> {
        let mut again = Vec::new();
        self.tracer.stop_each(tids, Pace::STOP, |tid, stop| {
            let thread = match stop {
                Stop::Stopped(thread) => thread,
                Stop::Gone => return visit(tid, Seen::clear(), None),
                Stop::Stuck => return visit(tid, Seen::default(), None),
            };
            self.thread_pointers.insert(tid, thread.thread_pointer());
            let snapshot = self.walker.snapshot(&thread)?;
            if self.is_warm || !self.is_suspect(&snapshot) {
                return visit(tid, self.judge_stopped(&thread, &snapshot), Some(thread.thread_pointer()));
            }
            // The first walk opens files and takes page faults, so rehearse it on the copy.
            drop(thread);
            self.warm();
            self.walker.walk_sleeper(&snapshot);
            again.push(tid);
            Ok(())
        })?;
        if again.is_empty() { Ok(()) } else { self.stop_and_look(&again, visit) }
    }

    pub fn look_at_stopped(&mut self, thread: &Stopped) -> Result<Seen> {
        let snapshot = self.walker.snapshot(thread)?;
        Ok(self.judge_stopped(thread, &snapshot))
    }

    fn judge_stopped(&mut self, thread: &Stopped, snapshot: &Snapshot) -> Seen {
        if !self.is_suspect(snapshot) {
            return Seen::clear();
        }
        let seen = self.zones.judge(self.walker.walk(thread), snapshot, &self.walker);
        if snapshot.syscall.is_some() {
            self.walked.insert(thread.tid(), (posture(snapshot), seen.clone()));
        }
        seen
    }

    /// Waits until each thread has once been seen clear. False if the time runs out.
    pub fn await_vacancy(mut self, timeout: Duration) -> Result<bool> {
        let (mut waiting, mut pace) = (self.tracer.process().threads()?, Pace::new(timeout));
        loop {
            let mut running = Vec::new();
            for tid in std::mem::take(&mut waiting) {
                match self.look_without_waking(tid)? {
                    Some(seen) => waiting.extend((seen.sight != Sight::Clear).then_some(tid)),
                    None => running.push(tid),
                }
            }
            self.stop_and_look(&running, &mut |tid, seen, _| {
                waiting.extend((seen.sight != Sight::Clear).then_some(tid));
                Ok(())
            })?;
            if waiting.is_empty() || !pace.wait(self.tracer) {
                return Ok(waiting.is_empty());
            }
        }
    }

    /// None if only a stop can tell.
    pub fn thread_pointer(&mut self, tid: Tid) -> Option<Address> {
        let pointer = self.thread_pointers.get(&tid).copied().or_else(|| self.tracer.process().thread_pointer(tid))?;
        Some(*self.thread_pointers.entry(tid).or_insert(pointer))
    }

    /// False only if the thread is certainly in no zone. Passages call nothing that could sleep or last, so a
    /// thread is in one only if its pc is, or a signal has come in between.
    fn is_suspect(&self, snapshot: &Snapshot) -> bool {
        self.zones.holds(snapshot.pc)
            || self.vdso.contains(&snapshot.pc)
            || self.zones.may_be_interrupted(snapshot)
            || snapshot.words().any(|word| self.zones.may_return_to_old(word))
    }
}

fn posture(snapshot: &Snapshot) -> Posture {
    [snapshot.pc, snapshot.sp].into_iter().chain(snapshot.words()).collect()
}

impl Ledger {
    /// One that also knows the code of the agent, the trampolines, the patches and the probes.
    pub fn walker(&self, process: &Process, mappings: Vec<Mapping>) -> Walker {
        let mut walker = Walker::with_mappings(process, mappings);
        let agents = self.agents.iter().map(|agent| (agent.code.clone(), agent.eh_frame.clone()));
        let images = self.images.iter().flat_map(|image| {
            let code = image.functions.first().zip(image.functions.last()).map(|(low, high)| low.1.start..high.1.end);
            let tables = image.bundled_eh_frames.iter().chain([&image.eh_frame]);
            tables.filter_map(move |table| Some((code.clone()?, table.clone())))
        });
        for (code, eh_frame) in agents.chain(images).chain(self.probe_code.iter().cloned()) {
            walker.add_eh_frame(code, eh_frame);
        }
        for &(pc, original) in self.redirects.values().flat_map(|it| it.copies.iter().chain(&it.hops)) {
            walker.add_alias(pc, original);
        }
        walker
    }
}

/// Rounds of looking: quick at first, and then slow enough not to be felt.
pub struct Pace {
    began: Instant,
    timeout: Duration,
    pub round: u32,
}

impl Pace {
    /// How long to wait for some thread to stop. On a loaded machine it must first get its turn to run.
    pub const STOP: Duration = Duration::from_secs(2);
    /// Enough to issue a ticket and see it redeemed, however short the timeout.
    const FEWEST_ROUNDS: u32 = 3;
    /// The same for a command that has been interrupted or killed.
    const ROUNDS_WHEN_ABANDONED: u32 = 12;

    pub fn new(timeout: Duration) -> Self {
        Self { began: Instant::now(), timeout, round: 0 }
    }

    /// Sleeps until the next round. False if there is to be none.
    pub fn wait(&mut self, tracer: &Tracer) -> bool {
        self.round += 1;
        let is_over = self.round >= Self::FEWEST_ROUNDS && self.began.elapsed() >= self.timeout
            || self.round >= Self::ROUNDS_WHEN_ABANDONED && tracer.abandoned();
        if !is_over {
            tracer.sleep(Duration::from_micros(25 << self.round.min(8)));
        }
        !is_over
    }
}
