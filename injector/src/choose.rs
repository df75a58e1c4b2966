//! Which thread to borrow: the one that will be missed least.

use crate::restart::Cost;
use crate::task::Activity;
use crate::tracer::Deadline;
use crate::{Error, Results, Script, Stop, Stopped, Tid, Tracer};
use anyhow::Result;
use std::time::Duration;

/// How many idle sleepers are compared, so that the choice costs the same however many threads there are.
const SHORTLIST: usize = 8;
/// How long to look for a thread that can be borrowed at all.
const PATIENCE: Duration = Duration::from_secs(2);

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
        let mut objection = None;
        let idle = |&tid: &Tid| self.cost_of_stop(tid) == Some(Cost::Nothing);
        let mut candidates = Vec::from_iter(self.last_borrowed.take().filter(idle));
        for round in 0u32.. {
            for tid in candidates {
                // Another thread may do, so one that cannot be stopped gets little time.
                let wait = if self.cost_of_stop(tid) == Some(Cost::Stuck) { Duration::ZERO } else { PATIENCE / 4 };
                match self.stop(tid, wait)? {
                    Stop::Stopped(mut thread) => match vet(&thread).and_then(|()| thread.run(script)) {
                        Err(error) if matches!(error.downcast_ref(), Some(Error::Unsafe { .. })) => {
                            objection = Some(error);
                        }
                        outcome => {
                            self.last_borrowed.set(Some(tid));
                            return outcome;
                        }
                    },
                    Stop::Stuck => objection = objection.or(Some(Error::Stuck(tid).into())),
                    Stop::Gone => {}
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
        Err(objection.unwrap_or_else(|| Error::Stuck(self.process().pid()).into()))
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
            idle += usize::from(cost <= Cost::LaterTimeout);
            if idle == enough_idle {
                break;
            }
        }
        ranked.sort_unstable();
        Ok(ranked.into_iter().map(|(.., tid)| tid).collect())
    }
}
