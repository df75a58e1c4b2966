//! Waiting for calls in old code: for those that predate the gates, and after the switch for the rest.

use super::Session;
use super::lookout::{Lookout, Pace, Seen, Sight, Zones};
use super::records::Records;
use anyhow::Result;
use hotfix_agent::{Phase, Pin, Record, Slot, Word};
use hotfix_injector::{Address, Tid, Tracer, fail_point};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// After so many rounds, a sleeper that always comes back before it can be released is stopped.
const GENTLE_ROUNDS: u32 = 3;
/// Busy threads release themselves at their next call, which costs less than any look.
const BREATH: Duration = Duration::from_micros(150);

/// The threads that held things up, each with the most telling look at it.
pub type Holdouts = BTreeMap<Tid, Seen>;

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
            for (tid, earlier) in std::mem::take(&mut waiting) {
                if let Some(seen) = self.ungated_call(tid)? {
                    waiting.insert(
                        tid,
                        if seen.function.is_none() && earlier.function.is_some() { earlier } else { seen },
                    );
                }
            }
            if waiting.is_empty() || self.tracer.abandoned() || !pace.wait(self.tracer) {
                return Ok(waiting);
            }
        }
    }

    /// None once the thread is known to be in no such call.
    fn ungated_call(&mut self, tid: Tid) -> Result<Option<Seen>> {
        if self.slots.contains_key(&tid) && self.own_record(tid)?.is_some_and(|(_, pin)| pin.is_drained()) {
            return Ok(None);
        }
        let (seen, pin) = self.examine(tid, Phase::Draining, false)?;
        let has_returned = match (seen.sight, pin) {
            (Sight::Clear, _) => true,
            // A call cannot move, and an older one cannot appear above it.
            (Sight::Inside { slot, .. }, Some(pin)) => {
                *self.slots.entry(tid).or_insert(slot) != slot || pin.vouches_for(Slot::at(slot.0))
            }
            _ => false,
        };
        Ok((!has_returned).then_some(seen))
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
        for tid in self.tracer.process().threads()? {
            if self.is_pinned(tid)? == Some(false) {
                continue;
            }
            let (seen, _) = self.examine(tid, Phase::Switched, insist && !known.contains_key(&tid))?;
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

    /// Looks at a thread, and brings its pin up to date. Returns the pin of a thread that is inside, if it has a
    /// record of its own. A sleeper is stopped only if that is of use, or if asked.
    fn examine(&mut self, tid: Tid, phase: Phase, must_stop: bool) -> Result<(Seen, Option<Pin>)> {
        if !must_stop && let Some(seen) = self.lookout.look_without_waking(tid)? {
            let Sight::Inside { slot, class } = seen.sight else { return Ok((seen, None)) };
            if self.lookout.thread_pointer(tid).is_some() {
                let (slot, pin) = (Slot::at(slot.0), self.own_record(tid)?.map(|(_, pin)| pin));
                if pin.is_none_or(|pin| pin.vouches_for(slot) || pin.issue(phase, slot, class) == pin) {
                    return Ok((seen, pin));
                }
            }
        }
        let (thread, seen) = self.lookout.stop_and_look(tid)?;
        let wanted = |pin: Pin| match seen.sight {
            Sight::Clear => Pin::Clear,
            Sight::Inside { slot, class } => pin.issue(phase, Slot::at(slot.0), class),
            Sight::Unknown => pin,
        };
        let Some((index, pin)) = self.own_record(tid)?.filter(|_| thread.is_some()) else { return Ok((seen, None)) };
        let wanted = wanted(pin);
        if wanted != pin {
            self.records.set_pin(index, wanted)?;
            fail_point("pin-set");
        }
        Ok((seen, Some(wanted)))
    }

    /// None if only a stop can tell.
    fn is_pinned(&mut self, tid: Tid) -> Result<Option<bool>> {
        let Some(pointer) = self.lookout.thread_pointer(tid) else { return Ok(None) };
        let pin = self.records.find(pointer)?.map(|index| self.records.pin(index)).transpose()?;
        Ok(Some(pin.is_some_and(|pin| pin != Pin::Clear)))
    }

    fn own_record(&mut self, tid: Tid) -> Result<Option<(u64, Pin)>> {
        let Some(pointer) = self.lookout.thread_pointer(tid) else { return Ok(None) };
        let index = self.records.find(pointer)?.filter(|&index| index != Record::CROWD);
        index.map(|index| Ok((index, self.records.pin(index)?))).transpose()
    }
}
