//! Explores interleavings of threads, signal handlers and hotfix, one memory access at a time. Every decision is
//! made by the code that the gate and hotfix use; only the order of their loads and stores is written out again.

use fastrand::Rng;
use hotfix_agent::{Class, Entry, Phase, Pin, Slot, Version, Word};

const FUNCTIONS: usize = 3;
const THREADS: usize = 3;
const STACK: u64 = 0x10000;
const THREAD_POINTER: u64 = 0x20000;
/// Below the thread's own, in a variable of its first frame, and above.
const ALTERNATE_STACKS: [u64; THREADS] = [0x8000, 0x18000, 0x28000];
const SEEDS: u64 = 4000;
/// Far more than any change needs.
const STEPS: usize = 1_000_000;

/// Mistakes that the model must be able to find, to be worth anything.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    IgnoreTailCalls,
    IssueInHandlers,
    SkipTheReread,
    ReleaseUnwatched,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Site {
    Direct(Version),
    Gate,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    /// In a function that is not replaced.
    Elsewhere,
    In(usize, Version),
    /// On the way into a function, perhaps by a tail call from some version.
    Entering {
        function: usize,
        from: Option<Version>,
        progress: Progress,
    },
}

#[derive(Clone, Copy, Debug)]
enum Progress {
    AtSite,
    InGate,
    HasWord(Word),
    HasPhase(Word, Phase),
}

#[derive(Clone, Copy, Debug)]
struct Frame {
    slot: u64,
    place: Place,
}

/// A thread's own calls, or a signal handler's.
#[derive(Clone, Debug)]
struct Context {
    base: u64,
    frames: Vec<Frame>,
}

#[derive(Clone, Debug)]
struct Thread {
    contexts: Vec<Context>,
    /// Its record, which outlives it for the next thread that gets its stack. None until it passes a gate.
    word: Option<Word>,
    is_alive: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Task {
    Open(usize),
    Drain(Vec<(usize, Option<u64>)>),
    Poll(usize),
    Watch(usize),
    Look { thread: usize, tag: u8 },
    Release { thread: usize, tag: u8 },
    Close(usize, Version),
    Done(Version),
}

struct World {
    random: Rng,
    flaw: Option<Flaw>,
    tail_calls: [[bool; FUNCTIONS]; FUNCTIONS],
    sites: [Site; FUNCTIONS],
    phase: Phase,
    threads: Vec<Thread>,
    task: Task,
}

impl Context {
    fn next_slot(&self, random: &mut Rng) -> u64 {
        self.frames.last().map_or(self.base, |frame| frame.slot) - 16 * random.u64(1..3)
    }
}

impl World {
    fn new(seed: u64, flaw: Option<Flaw>) -> Self {
        let mut random = Rng::with_seed(seed);
        let tail_calls = [(); FUNCTIONS].map(|()| [(); FUNCTIONS].map(|()| random.u8(..4) == 0));
        let thread = Thread { contexts: vec![Context { base: STACK, frames: vec![] }], word: None, is_alive: true };
        let (sites, threads) = ([Site::Direct(Version::Old); FUNCTIONS], vec![thread; THREADS]);
        Self { random, flaw, tail_calls, sites, phase: Phase::Before, threads, task: Task::Open(0) }
    }

    /// Returns the version that is in force at the end, or what went wrong.
    fn run(mut self) -> Result<Version, String> {
        let (mut step, mut end) = (0, STEPS);
        while step < end {
            // Bursts, so that each party is at times held up for long in the middle of something.
            let (actor, burst) = (self.random.usize(..=THREADS), 1 << self.random.u8(..6));
            for _ in 0..burst {
                if actor < THREADS {
                    self.step_thread(actor)?
                } else if step > 100 {
                    self.step_hotfix()
                }
                step += 1;
            }
            if matches!(self.task, Task::Done(_)) {
                end = end.min(step + 200);
            }
            match self.random.u16(..600) {
                0 => self.recover(),
                1 => self.fork(),
                _ => {}
            }
        }
        if let Task::Done(version) = self.task { Ok(version) } else { Err(format!("stuck at {:?}", self.task)) }
    }

    fn step_thread(&mut self, index: usize) -> Result<(), String> {
        let (random, thread) = (&mut self.random, &mut self.threads[index]);
        let depth = thread.contexts.len();
        let context = thread.contexts.last_mut().unwrap();
        let (slot, function, top) =
            (context.next_slot(random), random.usize(..FUNCTIONS), context.frames.last().copied());
        let entering = |from| Place::Entering { function, from, progress: Progress::AtSite };
        match (random.u8(..20), top.map(|frame| frame.place)) {
            (roll, _) if !thread.is_alive => thread.is_alive = roll == 0,
            // An alternate stack is used by the first handler only.
            (0, _) if depth < 3 => {
                let base = if depth == 1 && random.bool() { ALTERNATE_STACKS[index] } else { slot };
                thread.contexts.push(Context { base, frames: vec![] });
            }
            (_, Some(Place::Entering { .. })) => return self.step_entry(index),
            (1, None) if depth == 1 => thread.is_alive = false,
            (..10, None) if depth > 1 => drop(thread.contexts.pop()),
            // `longjmp`, or an exception.
            (1, Some(_)) => context.frames.truncate(random.usize(..context.frames.len())),
            (2..6, Some(Place::In(caller, version))) if self.tail_calls[caller][function] => {
                context.frames.last_mut().unwrap().place = entering(Some(version));
            }
            (..13, Some(_)) => drop(context.frames.pop()),
            (13, _) => context.frames.push(Frame { slot, place: Place::Elsewhere }),
            _ => context.frames.push(Frame { slot, place: entering(None) }),
        }
        Ok(())
    }

    /// One access of the gate's loop.
    fn step_entry(&mut self, index: usize) -> Result<(), String> {
        let frame = *self.threads[index].contexts.last().unwrap().frames.last().unwrap();
        let Place::Entering { function, from, progress } = frame.place else { unreachable!() };
        let entry = self.entry(function, frame.slot);
        let thread = &mut self.threads[index];
        let outcome = match (progress, self.sites[function], self.phase) {
            (Progress::AtSite, Site::Direct(version), _) => Ok(version),
            (Progress::AtSite, Site::Gate, _) => Err(Progress::InGate),
            (Progress::InGate, _, Phase::Before) => Ok(Version::Old),
            (Progress::InGate, _, Phase::After) => Ok(Version::New),
            (Progress::InGate, _, Phase::Switched) if thread.word.is_none() => Ok(Version::New),
            (Progress::InGate, ..) => Err(Progress::HasWord(*thread.word.get_or_insert_default())),
            (Progress::HasWord(word), _, phase @ (Phase::Draining | Phase::Switched)) => {
                Err(Progress::HasPhase(word, phase))
            }
            (Progress::HasPhase(word, phase), ..) if thread.word == Some(word) => {
                let mut decision = word.pin().enter(phase, entry);
                if decision.1.is_none() && self.flaw == Some(Flaw::SkipTheReread) {
                    decision = decision.0.enter(phase, entry);
                }
                thread.word = Some(decision.0.into());
                decision.1.ok_or(Progress::InGate)
            }
            (Progress::HasWord(_) | Progress::HasPhase(..), ..) => Err(Progress::InGate),
        };
        let frames = &mut thread.contexts.last_mut().unwrap().frames;
        let place =
            outcome.map_or_else(|progress| Place::Entering { function, from, progress }, |it| Place::In(function, it));
        frames.last_mut().unwrap().place = place;
        let Ok(version) = outcome else { return Ok(()) };
        let is_other = |frame: &Frame| matches!(frame.place, Place::In(_, other) if other != version);
        if frames.iter().any(is_other) || from.is_some_and(|from| from != version) {
            return Err(format!("a mixed call: {frames:?}, from {from:?}"));
        }
        if version == Version::New && matches!(self.phase, Phase::Before | Phase::Draining) {
            return Err("new code ran with no switch".into());
        }
        Ok(())
    }

    fn class(&self, function: usize) -> Class {
        if self.tail_calls[function].contains(&true) { Class(2 + function as u8) } else { Class::NONE }
    }

    fn entry(&self, function: usize, slot: u64) -> Entry {
        let callers = (0..FUNCTIONS).filter(|&caller| self.tail_calls[caller][function]);
        let callers = callers.filter(|_| self.flaw != Some(Flaw::IgnoreTailCalls));
        let tail_callers = callers.map(|caller| self.class(caller).bit()).sum();
        Entry {
            slot: Slot::at(slot),
            class: self.class(function),
            tail_callers,
            thread_pointer: Slot::at(THREAD_POINTER),
        }
    }

    /// The outermost frame in old code or on its way in, and whether that is in a signal handler.
    fn look(&self, index: usize) -> Option<(u64, Class, bool)> {
        let contexts = self.threads[index].contexts.iter().enumerate();
        let mut frames = contexts.flat_map(|(depth, context)| context.frames.iter().map(move |frame| (depth, frame)));
        frames.find_map(|(depth, frame)| match frame.place {
            Place::In(function, Version::Old) => Some((frame.slot, self.class(function), depth > 0)),
            Place::Entering { .. } => Some((frame.slot, Class::ANY, depth > 0)),
            _ => None,
        })
    }

    fn pin(&self, index: usize) -> Pin {
        self.threads[index].word.unwrap_or_default().pin()
    }

    /// Stops the thread, and brings its pin up to date. Returns the slot if the pin now covers its calls.
    fn stop_and_look(&mut self, index: usize) -> Option<u64> {
        self.threads[index].word?;
        let (pin, slot) = match self.look(index) {
            None => (Pin::Clear, None),
            Some((.., true)) if self.flaw != Some(Flaw::IssueInHandlers) => return None,
            Some((slot, class, _)) => (self.pin(index).issue(self.phase, Slot::at(slot), class), Some(slot)),
        };
        if pin != self.pin(index) {
            self.threads[index].word = Some(pin.into());
        }
        slot
    }

    fn mark(&mut self, index: usize, byte: u64, tag: u8) {
        if let Some(Word(word)) = &mut self.threads[index].word {
            *word = *word & !(0xff << (8 * byte)) | u64::from(tag) << (8 * byte);
        }
    }

    fn step_hotfix(&mut self) {
        self.task = match self.task.clone() {
            Task::Open(FUNCTIONS) => {
                self.phase = Phase::Draining;
                Task::Drain((0..THREADS).filter(|&it| self.threads[it].is_alive).map(|it| (it, None)).collect())
            }
            Task::Open(function) => {
                self.sites[function] = Site::Gate;
                Task::Open(function + 1)
            }
            Task::Drain(waiting) => self.step_drain(waiting),
            Task::Poll(THREADS) => {
                self.phase = Phase::After;
                Task::Close(0, Version::New)
            }
            Task::Poll(thread) if self.pin(thread) == Pin::Clear => Task::Poll(thread + 1),
            Task::Poll(thread) => Task::Watch(thread),
            Task::Watch(thread) => {
                let tag = self.threads[thread].word.unwrap_or_default().fresh_tag();
                self.mark(thread, Word::WATCH, tag);
                Task::Look { thread, tag }
            }
            Task::Look { thread, .. } if self.threads[thread].is_alive && self.random.bool() => {
                self.stop_and_look(thread);
                Task::Poll(0)
            }
            Task::Look { thread, tag } if self.look(thread).is_none() => Task::Release { thread, tag },
            Task::Look { .. } => Task::Poll(0),
            Task::Release { thread, tag } => {
                if self.flaw == Some(Flaw::ReleaseUnwatched) {
                    self.mark(thread, Word::WATCH, tag);
                }
                self.mark(thread, Word::RELEASE, tag);
                Task::Poll(0)
            }
            Task::Close(FUNCTIONS, version) | Task::Done(version) => Task::Done(version),
            Task::Close(function, version) => {
                self.sites[function] = Site::Direct(version);
                Task::Close(function + 1, version)
            }
        };
    }

    fn step_drain(&mut self, mut waiting: Vec<(usize, Option<u64>)>) -> Task {
        let Some((thread, first)) = waiting.pop() else {
            self.phase = Phase::Switched;
            return Task::Poll(0);
        };
        let vouches = |world: &Self, slot: u64| world.pin(thread).vouches_for(Slot::at(slot));
        let has_returned = match self.look(thread) {
            _ if first.is_some() && self.pin(thread).is_drained() => true,
            None => true,
            // As for a sleeper, which is left asleep.
            Some((slot, _, false)) if vouches(self, slot) && self.random.bool() => true,
            Some(_) => {
                let slot = self.stop_and_look(thread);
                waiting.insert(0, (thread, first.or(slot)));
                slot.is_some_and(|slot| first.is_some_and(|first| first != slot) || vouches(self, slot))
            }
        };
        waiting.retain(|&(other, _)| other != thread || !has_returned);
        Task::Drain(waiting)
    }

    /// hotfix is killed, and the next command knows only what is in the target.
    fn recover(&mut self) {
        self.task = match self.phase {
            _ if matches!(self.task, Task::Done(_) | Task::Open(0)) => return,
            Phase::Before | Phase::Draining => {
                self.phase = Phase::Before;
                Task::Close(0, Version::Old)
            }
            Phase::Switched => Task::Poll(0),
            Phase::After => Task::Close(0, Version::New),
        };
    }

    /// The story goes on in the child, which has one thread and every record.
    fn fork(&mut self) {
        let forker = self.random.usize(..THREADS);
        for (_, other) in self.threads.iter_mut().enumerate().filter(|(index, _)| *index != forker) {
            other.contexts.truncate(1);
            other.contexts[0].frames.clear();
            other.is_alive = false;
        }
        self.recover();
    }
}

#[test]
fn no_interleaving_mixes_versions_and_changes_end() {
    let run = |seed| World::new(seed, None).run().unwrap_or_else(|violation| panic!("seed {seed}: {violation}"));
    let ends: Vec<_> = (0..SEEDS).map(run).collect();
    assert!(ends.contains(&Version::New) && ends.contains(&Version::Old));
}

#[test]
fn the_model_finds_each_rule_to_be_needed() {
    for flaw in [Flaw::IgnoreTailCalls, Flaw::IssueInHandlers, Flaw::SkipTheReread, Flaw::ReleaseUnwatched] {
        assert!(
            (0..50 * SEEDS).any(|seed| World::new(seed, Some(flaw)).run().is_err_and(|it| it.contains("mixed"))),
            "{flaw:?} goes unnoticed"
        );
    }
}

#[test]
fn a_word_holds_its_pin_and_only_a_matching_tag_releases_it() {
    let mut random = Rng::with_seed(1);
    for _ in 0..1000 {
        let (slot, class) = (Slot::at(random.u64(..)), Class(random.u8(..Class::COUNT)));
        let entry = Entry { slot, class, tail_callers: 0, thread_pointer: slot };
        let (pin, _) = Pin::Entering.enter(Phase::Draining, entry);
        let stale = Word(Word::from(pin).0 | u64::from(random.u8(..)) << (8 * Word::RELEASE));
        let watched = Word(stale.0 | u64::from(stale.fresh_tag()));
        assert_eq!((stale.pin(), watched.pin()), (pin, pin));
        assert_eq!(Word(Word::from(pin).0 | (0x0101 * u64::from(stale.fresh_tag()))).pin(), Pin::Clear);
    }
}
