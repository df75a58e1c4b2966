//! Waiting for calls in old code: for those that predate the gates, and after the switch for the rest.

use super::Session;
use super::lookout::{Lookout, Pace, Seen, Sight, Zones};
use super::records::Records;
use anyhow::Result;
use hotfix_agent::{Phase, Pin, Slot, Word};
use hotfix_injector::{Address, Tid, Tracer, fail_point};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// After so many rounds, a sleeper that always comes back before it can be released is stopped.
const GENTLE_ROUNDS: u32 = 3;
/// Busy threads release themselves at their next call, which costs less than any look.
const BREATH: Duration = Duration::from_micros(150);

/// The threads that held things up, each with the most telling look at it.
pub type Holdouts = BTreeMap<Tid, Seen>;

struct Finding {
    tid: Tid,
    seen: Seen,
    /// Of a thread that is inside, if it has a record of its own.
    pin: Option<Pin>,
}

pub struct Drain<'t> {
    tracer: &'t Tracer,
    lookout: Lookout<'t>,
    records: Records<'t>,
    timeout: Duration,
    /// For each thread that was found inside with a record, the slot of its outermost call at that time.
    slots: HashMap<Tid, Address>,
}

impl<'t> Drain<'t> {
    pub fn new(session: &Session<'t>, zones: Zones) -> Result<Self> {
        let (tracer, timeout, records) = (session.tracer, session.timeout, session.records()?);
        Ok(Self { tracer, lookout: Lookout::new(session, zones), records, timeout, slots: HashMap::new() })
    }

    /// Waits until every call that began before the gates were open has returned. From then on, each thread in
    /// old code has a pin. Returns the threads for which the time ran out.
    pub fn await_ungated_calls(&mut self) -> Result<Holdouts> {
        let mut waiting: Holdouts =
            self.tracer.process().threads()?.into_iter().map(|t| (t, Seen::default())).collect();
        let mut pace = Pace::new(self.timeout);
        loop {
            let mut unsure = Vec::new();
            for &tid in waiting.keys() {
                let is_drained = self.slots.contains_key(&tid) && self.own_pin(tid)?.is_some_and(Pin::is_drained);
                unsure.extend((!is_drained).then_some(tid));
            }
            let mut earlier = std::mem::take(&mut waiting);
            for Finding { tid, seen, pin } in self.examine(&unsure, Phase::Draining, |_| false)? {
                if !self.has_returned(tid, seen.sight, pin) {
                    let telling = earlier.remove(&tid).filter(|it| it.function.is_some() && seen.function.is_none());
                    waiting.insert(tid, telling.unwrap_or(seen));
                }
            }
            if waiting.is_empty() || self.tracer.abandoned() || !pace.wait(self.tracer) {
                return Ok(waiting);
            }
        }
    }

    /// Whether the thread is known to be in no such call.
    fn has_returned(&mut self, tid: Tid, sight: Sight, pin: Option<Pin>) -> bool {
        match (sight, pin) {
            (Sight::Clear, _) => true,
            // A call cannot move, and an older one cannot appear above it.
            (Sight::Inside { slot, .. }, Some(pin)) => {
                *self.slots.entry(tid).or_insert(slot) != slot || pin.vouches_for(Slot::at(slot.0))
            }
            _ => false,
        }
    }

    /// Waits, after the switch, until no thread has a pin. Returns the threads for which the time ran out.
    pub fn await_pins(&mut self) -> Result<Option<Holdouts>> {
        let (mut pace, mut holdouts) = (Pace::new(self.timeout), Holdouts::new());
        let mut pinned = self.pins_that_linger()?;
        while !pinned.is_empty() {
            holdouts = self.release(&pinned, &holdouts, pace.round >= GENTLE_ROUNDS)?;
            pinned = self.records.pinned()?;
            if !pinned.is_empty() && !pace.wait(self.tracer) {
                return Ok(Some(holdouts));
            }
        }
        Ok(None)
    }

    fn pins_that_linger(&self) -> Result<BTreeMap<u64, Word>> {
        let (mut pinned, mut before) = (self.records.pinned()?, usize::MAX);
        while (1..before).contains(&pinned.len()) {
            self.tracer.sleep(BREATH);
            before = std::mem::replace(&mut pinned, self.records.pinned()?).len();
        }
        Ok(pinned)
    }

    /// Looks once at each thread that may own one of the pins, and releases all that no thread turns out to need.
    /// That includes those of threads that have exited, or that stayed behind in a parent process.
    fn release(&mut self, pinned: &BTreeMap<u64, Word>, known: &Holdouts, insist: bool) -> Result<Holdouts> {
        pinned.iter().try_for_each(|(&index, word)| self.records.mark(index, Word::WATCH, word.fresh_tag()))?;
        fail_point("pins-watched");
        let (mut holdouts, mut needed, mut all_known) = (Holdouts::new(), HashSet::new(), true);
        let mut owners = Vec::new();
        for tid in self.tracer.process().threads()? {
            owners.extend((self.is_pinned(tid)? != Some(false)).then_some(tid));
        }
        let must_stop = |tid| insist && !known.contains_key(&tid);
        for Finding { tid, seen, .. } in self.examine(&owners, Phase::Switched, must_stop)? {
            if seen.sight != Sight::Clear && self.is_pinned(tid)? != Some(false) {
                match self.lookout.thread_pointer(tid) {
                    Some(pointer) => needed.extend(self.records.find(pointer)?),
                    None => all_known = false,
                }
                holdouts.insert(tid, seen);
            }
        }
        for (&index, word) in pinned.iter().filter(|(index, _)| all_known && !needed.contains(*index)) {
            self.records.mark(index, Word::RELEASE, word.fresh_tag())?;
            fail_point("pin-released");
        }
        Ok(holdouts)
    }

    /// Looks at each thread, and brings its pin up to date. A sleeper is stopped only if that is of use, or if asked.
    fn examine(&mut self, tids: &[Tid], phase: Phase, must_stop: impl Fn(Tid) -> bool) -> Result<Vec<Finding>> {
        let (mut findings, mut to_stop) = (Vec::new(), Vec::new());
        for &tid in tids {
            match if must_stop(tid) { None } else { self.examine_sleeper(tid, phase)? } {
                Some(finding) => findings.push(finding),
                None => to_stop.push(tid),
            }
        }
        self.lookout.stop_and_look(&to_stop, &mut |tid, seen, thread_pointer| {
            let record = thread_pointer.map(|pointer| self.records.own(pointer)).transpose()?.flatten();
            let update = |(index, pin): (u64, Pin)| -> Result<Pin> {
                let wanted = match seen.sight {
                    Sight::Clear => Pin::Clear,
                    Sight::Inside { slot, class } => pin.issue(phase, Slot::at(slot.0), class),
                    Sight::Unknown => pin,
                };
                if wanted != pin {
                    self.records.set_pin(index, wanted)?;
                    fail_point("pin-set");
                }
                Ok(wanted)
            };
            let pin = record.map(update).transpose()?;
            findings.push(Finding { tid, seen, pin });
            Ok(())
        })?;
        Ok(findings)
    }

    /// None if the thread is running, or needs a ticket.
    fn examine_sleeper(&mut self, tid: Tid, phase: Phase) -> Result<Option<Finding>> {
        let Some(seen) = self.lookout.look_without_waking(tid)? else { return Ok(None) };
        let Sight::Inside { slot, class } = seen.sight else { return Ok(Some(Finding { tid, seen, pin: None })) };
        let (slot, pin) = (Slot::at(slot.0), self.own_pin(tid)?);
        let is_settled = self.lookout.thread_pointer(tid).is_some()
            && pin.is_none_or(|pin| pin.vouches_for(slot) || pin.issue(phase, slot, class) == pin);
        Ok(is_settled.then_some(Finding { tid, seen, pin }))
    }

    /// None if only a stop can tell.
    fn is_pinned(&mut self, tid: Tid) -> Result<Option<bool>> {
        let Some(pointer) = self.lookout.thread_pointer(tid) else { return Ok(None) };
        let pin = self.records.find(pointer)?.map(|index| self.records.pin(index)).transpose()?;
        Ok(Some(pin.is_some_and(|pin| pin != Pin::Clear)))
    }

    fn own_pin(&mut self, tid: Tid) -> Result<Option<Pin>> {
        let Some(pointer) = self.lookout.thread_pointer(tid) else { return Ok(None) };
        Ok(self.records.own(pointer)?.map(|(_, pin)| pin))
    }
}
