//! `stack`: who calls a function, and where every thread is now.

use super::arguments::Operands;
use super::capture::{Capture, Captured};
use super::decode::from;
use super::expression::Condition;
use super::plan::Plan;
use super::session::{Moment, Record, Session};
use super::source::Sources;
use crate::address::FileAddress;
use crate::elf::Symbols;
use crate::live::{self, Call, ledger::Ledger};
use crate::refusal::Place;
use anyhow::Result;
use hotfix_agent::probe::board::field;
use hotfix_agent::probe::program::{Step, place_of, role};
use hotfix_injector::{Address, Look, Process, Stack, Stop, Tid, Walker, trace};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::time::Duration;

/// By DWARF number: rsp, and the two that unwind tables use as frame pointers.
const REGISTERS: [u16; 3] = [7, 6, 3];
/// With the words before it, a record is 32 KiB.
const COPIED: u32 = 32 * 1024 - 8 * (field::VALUES + REGISTERS.len() + 1) as u32;
const DEEPEST: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Frame {
    pub address: String,
    pub function: Option<String>,
    /// The file of the module, or the name of the patch.
    pub module: Option<String>,
    pub place: Option<Place>,
    /// Whether the compiler has built it into the frame that follows.
    pub inlined: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Backtrace {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Whether it reaches the thread's first frame.
    pub complete: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct ThreadStack {
    pub pid: i32,
    pub tid: Tid,
    pub thread: String,
    #[serde(flatten)]
    pub backtrace: Backtrace,
}

/// The stacks of a probed function's calls. The target copies the top of its stack, and it is walked here.
pub struct Callers<'s> {
    namer: Namer<'s>,
    walker: Walker,
    entries: Vec<Address>,
    steps: Vec<Step>,
}

impl<'s> Callers<'s> {
    pub fn plan(sources: &'s Sources, patterns: &[String], when: Option<&Condition>) -> Result<(Self, Plan<'s>)> {
        let (mut plan, mut capture) = (Plan::new(sources), Capture::new(None));
        REGISTERS.into_iter().filter_map(place_of).for_each(|place| _ = capture.copy(place));
        capture.push(Step { from: 8 * field::VALUES as u32, length: COPIED, ..Step::default() });
        for function in plan.choose(patterns)? {
            let filter = plan.filter(&function, &Operands::of(&function)?, when)?;
            plan.add(function, role::ENTRY, filter, &capture, capture.steps.len())?;
        }
        let (namer, entries) =
            (Namer::new(sources)?, plan.probes.iter().map(|planned| planned.function.entry()).collect());
        let walker = namer.walker()?;
        Ok((Self { namer, walker, entries, steps: capture.steps }, plan))
    }

    pub fn backtrace(&mut self, session: &mut Session, record: &Record) -> Result<(Moment, Backtrace)> {
        let captured = Captured { steps: &self.steps, bytes: &record.bytes, may_read: true };
        let mut registers = [None; 17];
        for (register, step) in REGISTERS.into_iter().zip(&self.steps) {
            registers[usize::from(register)] = Some(captured.word_at(8 * step.to));
        }
        registers[16] = Some(self.entries[usize::from(record.who.probe)].0);
        let (start, count) = (Address(captured.word_at(8 * self.steps[0].to)), 8 * self.steps[REGISTERS.len()].to);
        let copy = from(&record.bytes, u64::from(count) + 8);
        let copy = copy.get(..captured.word_at(count) as usize).unwrap_or_default();
        let mut stack = self.walker.walk_copy(registers, start, copy);
        // A patch or another command's probes may have come since.
        if !stack.complete && self.namer.refresh()? {
            self.walker = self.namer.walker()?;
            stack = self.walker.walk_copy(registers, start, copy);
        }
        Ok((session.moment(record), self.namer.backtrace(&stack)))
    }
}

/// Sleeping threads are not woken if their stacks can be walked as they are. The others stop one at a time.
pub fn thread_stacks(sources: &Sources) -> Result<Vec<ThreadStack>> {
    let (process, mut namer) = (&sources.process, Namer::new(sources)?);
    let mut walker = namer.walker()?;
    let mut stacks = Vec::new();
    for tid in process.threads()? {
        match walker.look(tid)? {
            Look::Gone => {}
            Look::Running => stacks.push((tid, Stack::default())),
            Look::Asleep(snapshot) => stacks.push((tid, walker.walk_sleeper(&snapshot))),
        }
    }
    if stacks.iter().any(|(_, stack)| !stack.complete) {
        stacks = complete(process, &walker, stacks)?;
    }
    let named = |(tid, stack)| ThreadStack {
        pid: process.pid(),
        tid,
        thread: process.thread_name(tid),
        backtrace: namer.backtrace(&stack),
    };
    Ok(stacks.into_iter().map(named).collect())
}

fn complete(process: &Process, walker: &Walker, mut stacks: Vec<(Tid, Stack)>) -> Result<Vec<(Tid, Stack)>> {
    walker.warm();
    trace(process, 20 * TIMEOUT, |tracer| {
        for (tid, stack) in stacks.iter_mut().filter(|(_, stack)| !stack.complete && !tracer.abandoned()) {
            if let Stop::Stopped(thread) = tracer.stop(*tid, TIMEOUT)? {
                *stack = walker.walk(&thread);
            }
        }
        Ok(stacks)
    })
}

struct Namer<'s> {
    sources: &'s Sources,
    ledger: Ledger,
    /// By the module's bias.
    symbols: FxHashMap<Address, Symbols<'s>>,
    named: FxHashMap<Address, Vec<Frame>>,
}

impl<'s> Namer<'s> {
    fn new(sources: &'s Sources) -> Result<Self> {
        Ok(Self { sources, ledger: live::ledger(&sources.process)?, symbols: <_>::default(), named: <_>::default() })
    }

    fn walker(&self) -> Result<Walker> {
        Ok(self.ledger.walker(&self.sources.process, self.sources.process.mappings()?))
    }

    /// Whether hotfix has put more code into the process.
    fn refresh(&mut self) -> Result<bool> {
        let size = |ledger: &Ledger| ledger.images.len() + ledger.redirects.len() + ledger.probe_code.len();
        let before = std::mem::replace(&mut self.ledger, live::ledger(&self.sources.process)?);
        Ok(size(&before) != size(&self.ledger))
    }

    fn backtrace(&mut self, stack: &Stack) -> Backtrace {
        let mut frames = Vec::new();
        for frame in stack.frames.iter().take(DEEPEST) {
            // A link is no call of the program's.
            if frame.is_return_address && self.ledger.probe_code.iter().any(|(code, _)| code.contains(&frame.pc)) {
                continue;
            }
            if !self.named.contains_key(&frame.site()) {
                let named = self.name(frame.site(), frame.pc);
                self.named.insert(frame.site(), named);
            }
            frames.extend_from_slice(&self.named[&frame.site()]);
        }
        Backtrace { frames, complete: stack.complete && stack.frames.len() <= DEEPEST }
    }

    /// What cannot be read of a module's files just leaves its frames less well described.
    fn name(&mut self, site: Address, pc: Address) -> Vec<Frame> {
        let bare = Frame { address: pc.to_string(), function: None, module: None, place: None, inlined: false };
        let Some(Ok(source)) = self.sources.holding(site) else {
            let is_probe = self.ledger.probe_code.iter().any(|(code, _)| code.contains(&site));
            let probe = is_probe.then(|| Call { function: "a probe".into(), module: Some("hotfix".into()) });
            let (function, module) = self.ledger.describe(site).or(probe).map(|it| (it.function, it.module)).unzip();
            let module = module.flatten();
            return vec![Frame { function, module, ..bare }];
        };
        let (at, info) = (FileAddress(site - source.module.bias), source.info().ok().flatten());
        let bare = Frame { module: Some(source.module.name()), ..bare };
        let (mut frames, mut place) = (Vec::new(), info.and_then(|info| info.place_at(at).ok()?));
        for (function, call) in info.and_then(|info| info.inlined_at(at).ok()).unwrap_or_default() {
            let place = std::mem::replace(&mut place, call);
            frames.push(Frame { function: Some(function), place, inlined: true, ..bare.clone() });
        }
        let symbols = self.symbols.entry(source.module.bias).or_insert_with(|| source.symbols());
        frames.push(Frame { function: symbols.name_at(at), place, ..bare });
        frames
    }
}
