//! Which thread to borrow: the one that will be missed least.

use crate::restart::Cost;
use crate::task::Activity;
use crate::tracer::Deadline;
use crate::{Address, Error, Results, Script, Stop, Stopped, Tid, Tracer};
use anyhow::Result;
use std::collections::HashMap;
use std::time::Duration;

/// How many idle sleepers are compared, so that the choice costs the same however many threads there are.
const SHORTLIST: usize = 8;
/// How long to look for a thread that can be borrowed at all.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Search {
    objection: Option<anyhow::Error>,
    /// The stack pointer and pc at which each thread was turned down. While it sleeps there, it is not woken again.
    turned_down: HashMap<Tid, (Address, Address)>,
}

impl Tracer {
    /// Runs `script` on whichever thread suits best.
    pub fn run(&self, script: &Script) -> Result<Results> {
        self.run_where(script, PATIENCE, |_| Ok(()))
    }

    /// Runs `script` on a thread of which `vet` approves, trying for up to `patience` to find one.
    /// `vet` turns a thread down with [`Error::Unsafe`].
    pub fn run_where(
        &self,
        script: &Script,
        patience: Duration,
        mut vet: impl FnMut(&Stopped) -> Result<()>,
    ) -> Result<Results> {
        self.prepare_to_borrow()?;
        let deadline = Deadline::after(patience);
        let mut search = Search::default();
        // The last one may be running only because it has yet to get back to sleep.
        let will_do = |&tid: &Tid| matches!(self.cost_of_stop(tid), Some(Cost::Nothing | Cost::Delay));
        let mut candidates = Vec::from_iter(self.last_borrowed.take().filter(will_do));
        for round in 0u32.. {
            for tid in candidates {
                if let Some(outcome) = self.try_on(tid, script, &mut vet, &mut search).transpose() {
                    self.last_borrowed.set(Some(tid));
                    return outcome;
                }
                if round > 1 && deadline.has_passed() {
                    break;
                }
            }
            // Undoing needs no library, and so is never given up early.
            if round > 0 && (deadline.has_passed() || script.library.is_some() && self.abandoned()) {
                break;
            }
            // The threads must get on, and not spend their time stopped.
            self.sleep(Duration::from_micros(50) * round.min(8));
            candidates = self.candidates(if round == 0 { SHORTLIST } else { usize::MAX })?;
        }
        Err(search.objection.unwrap_or_else(|| Error::Stuck(self.process().pid()).into()))
    }

    /// `None` if this thread will not do.
    fn try_on(
        &self,
        tid: Tid,
        script: &Script,
        vet: impl FnOnce(&Stopped) -> Result<()>,
        search: &mut Search,
    ) -> Result<Option<Results>> {
        let task = self.process().task(tid);
        if let Some(&place) = search.turned_down.get(&tid)
            && matches!(task.activity(), Activity::Asleep { sp, pc, .. } if (sp, pc) == place)
        {
            return Ok(None);
        }
        // Another thread may do, so one that cannot be stopped gets little time.
        let wait = if task.state() == Some('D') { Duration::ZERO } else { PATIENCE / 4 };
        let mut thread = match self.stop(tid, wait)? {
            Stop::Stopped(thread) => thread,
            Stop::Gone => return Ok(None),
            Stop::Stuck => {
                search.objection.get_or_insert(Error::Stuck(tid).into());
                return Ok(None);
            }
        };
        match vet(&thread).and_then(|()| thread.run(script)) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsafe { .. })) => {
                search.turned_down.insert(tid, (thread.sp(), thread.pc()));
                search.objection = Some(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn cost_of_stop(&self, tid: Tid) -> Option<Cost> {
        let task = self.process().task(tid);
        match task.activity() {
            Activity::Gone => None,
            Activity::Running => Some(Cost::Delay),
            Activity::Asleep { .. } if task.state() == Some('D') => Some(Cost::Stuck),
            Activity::Asleep { syscall, .. } => Some(syscall.map_or(Cost::Delay, |call| call.cost_of_stop())),
        }
    }

    /// Best first. Among equals, a thread that has seldom woken is least likely to be needed soon.
    fn candidates(&self, enough_idle: usize) -> Result<Vec<Tid>> {
        let (mut ranked, mut idle) = (Vec::new(), 0);
        for tid in self.process().threads()? {
            let Some(cost) = self.cost_of_stop(tid) else { continue };
            ranked.push((cost, self.process().task(tid).turns(), tid));
            idle += usize::from(cost <= Cost::Slight);
            if idle == enough_idle {
                break;
            }
        }
        ranked.sort_unstable();
        Ok(ranked.into_iter().map(|(.., tid)| tid).collect())
    }
}
