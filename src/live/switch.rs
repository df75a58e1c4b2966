//! The protocol: open the gates, drain, switch, wait for the pins, and close the gates.

use super::drain::Drain;
use super::ledger::{Change, Patch};
use super::old_code::OldCode;
use super::{Busy, Session, Unfinished};
use crate::loader;
use anyhow::{Result, anyhow};
use hotfix_agent::Phase;
use hotfix_injector::{PAGE, fail_point};

impl<'t> Session<'t> {
    /// Puts `patches` in force instead of the present ones, all at once or not at all. `last_step` runs when
    /// nothing but its own failure can prevent that any more.
    pub(super) fn switch_to(
        &mut self,
        (patches, handover): (Vec<Patch>, Option<[usize; 2]>),
        allow_active: bool,
        last_step: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let threads = self.process().thread_count().unwrap_or(0);
        self.reserve_records(threads)?;
        let ledger = self.ledger_mut();
        let gated = ledger.differences(&ledger.patches, &patches);
        let must_drain = !allow_active && !gated.is_empty();
        ledger.unsettled.extend(&gated);
        ledger.change = Some(Change { patches, gated, handover });
        self.commit()?;

        let prepared = self.open_gates(must_drain).and_then(|drain| {
            last_step(self)?;
            self.check_wanted()?;
            Ok(drain)
        });
        match prepared {
            Ok(Some(drain)) => {
                self.enter_phase(Phase::Switched, "switched")?;
                self.finish_with(drain)
            }
            Ok(None) => self.complete(),
            Err(error) => {
                // The first failure is the one to report, and the next command would try again.
                let _ = self.abandon();
                Err(error)
            }
        }
    }

    fn open_gates(&mut self, must_drain: bool) -> Result<Option<Drain<'t>>> {
        self.check_wanted()?;
        self.journal.count_change(self.process())?;
        if !must_drain {
            return self.reroute().map(|()| None);
        }
        let old = OldCode::survey(self)?;
        old.publish(self)?;
        self.reset_records()?;
        let mut drain = Drain::new(self, old.zones(self))?;
        self.reroute()?;
        fail_point("gates-open");
        self.enter_phase(Phase::Draining, "draining")?;
        let holdouts = drain.await_ungated_calls()?;
        self.check_wanted()?;
        if !holdouts.is_empty() {
            return Err(Busy { threads: self.stragglers(holdouts), timeout: self.timeout }.into());
        }
        fail_point("drained");
        Ok(Some(drain))
    }

    /// Finishes a change that an earlier command left switched.
    pub(super) fn finish(&mut self, allow_active: bool) -> Result<()> {
        match self.ledger().change {
            None => Ok(()),
            Some(_) if allow_active => self.complete(),
            Some(_) => self.finish_with(Drain::new(self, OldCode::survey(self)?.zones(self))?),
        }
    }

    fn finish_with(&mut self, mut drain: Drain) -> Result<()> {
        match drain.await_pins()? {
            Some(holdouts) => Err(Unfinished { threads: self.stragglers(holdouts) }.into()),
            None => self.complete(),
        }
    }

    /// Does what needs no waiting of whatever a killed command, or the parent of a forked child, has left.
    pub(super) fn recover(&mut self) -> Result<()> {
        let ledger = self.ledger();
        match (&ledger.change, self.journal.phase()) {
            (Some(_), Phase::Before | Phase::Draining) => self.abandon(),
            (Some(_), Phase::Switched) => Ok(()),
            (Some(_), Phase::After) => self.complete(),
            (None, Phase::Before) if ledger.unsettled.is_empty() => self.run_detach_hooks(),
            (None, _) => self.close_gates(),
        }
    }

    fn abandon(&mut self) -> Result<()> {
        self.enter_phase(Phase::Before, "abandoned")?;
        self.ledger_mut().change = None;
        self.commit()?;
        self.close_gates()
    }

    fn complete(&mut self) -> Result<()> {
        self.enter_phase(Phase::After, "unpinned")?;
        let ledger = self.ledger_mut();
        if let Some(change) = ledger.change.take() {
            ledger.patches = change.patches;
            if let Some([from, to]) = change.handover {
                ledger.images[to].is_hooked = std::mem::take(&mut ledger.images[from].is_hooked);
                ledger.images[to].hooks = ledger.images[from].hooks;
            }
        }
        self.commit()?;
        self.close_gates()
    }

    /// Each route's two versions are made the same before the phase goes back, so it makes no difference.
    fn close_gates(&mut self) -> Result<()> {
        self.reroute()?;
        self.enter_phase(Phase::Before, "gates-closed")?;
        let records = self.ledger().records.clone();
        if records.end - records.start > PAGE {
            self.discard(records)?;
        }
        self.tidy()?;
        let hooks = self.run_detach_hooks();
        let ledger = self.ledger();
        if ledger.images.iter().any(|image| image.folder.is_some()) {
            let in_use = ledger.patches.iter().filter_map(|patch| ledger.images[patch.image].folder.clone());
            loader::remove_unpacked(self.process(), &Vec::from_iter(in_use));
        }
        hooks
    }

    /// For each image that has had its `hotfix_on_attach`, and is not in force. A hook never runs twice.
    fn run_detach_hooks(&mut self) -> Result<()> {
        for index in (0..self.ledger().images.len()).rev() {
            let ledger = self.ledger_mut();
            if ledger.images[index].is_hooked && ledger.patches.iter().all(|patch| patch.image != index) {
                ledger.images[index].is_hooked = false;
                let hook = ledger.images[index].on_detach;
                self.commit()?;
                let ran = hook.map(|hook| loader::on_detach(self.tracer, hook, self.timeout)).transpose();
                // As plain text, since no cause of this can be a refusal any more.
                ran.map_err(|error| anyhow!("a patch is off, but its hotfix_on_detach did not finish: {error:#}"))?;
            }
        }
        Ok(())
    }

    fn enter_phase(&mut self, phase: Phase, point: &str) -> Result<()> {
        self.journal.set_phase(self.process(), phase)?;
        fail_point(point);
        Ok(())
    }
}
