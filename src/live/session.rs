//! One command's turn at a target: the lock, the journal, and the clean-up after an earlier command.

use super::journal::{Header, Journal};
use super::ledger::Ledger;
use super::ranges::Claims;
use super::{Busy, Unfinished};
use crate::refusal::Refusal;
use anyhow::{Result, bail, ensure};
use hotfix_injector::{Address, Mapping, Process, Tracer, fail_point, trace};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::mem::offset_of;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long to wait for another command's turn to end, if the timeout is shorter.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Session<'t> {
    pub tracer: &'t Tracer,
    /// How long to wait for a thread.
    pub timeout: Duration,
    pub(super) journal: Journal,
    pub(super) mappings: Rc<[Mapping]>,
    pub(super) claims: Claims,
    /// As in [`hotfix_agent::Control`].
    pub(super) id: u64,
    /// False once the target has turned out to forbid writable code.
    pub(super) agent_can_store: bool,
    pub(super) has_stopped_all: bool,
}

/// The errors that keep their type on the way out of the tracing helper.
#[derive(Serialize, Deserialize)]
enum Setback {
    Refusal(Refusal),
    Busy(Busy),
    Unfinished(Unfinished),
}

/// Runs `work` in the tracing helper, after undoing or completing what a killed command has left. A change that is
/// switched but unfinished stays so. The target gets a journal only once `work` allocates something.
pub fn enter<T: Serialize + DeserializeOwned>(
    process: &Process,
    timeout: Duration,
    work: impl FnOnce(&mut Session) -> Result<T>,
) -> Result<T> {
    let outcome = trace(process, timeout.max(PATIENCE), |tracer| {
        let outcome = Session::open(tracer, timeout).and_then(|mut session| work(&mut session));
        outcome.map(Ok).or_else(|error| {
            let setback = error.downcast().map(Setback::Refusal);
            let setback = setback.or_else(|error| error.downcast().map(Setback::Busy));
            setback.or_else(|error| error.downcast().map(Setback::Unfinished)).map(Err)
        })
    });
    outcome?.map_err(|setback| match setback {
        Setback::Refusal(refusal) => refusal.into(),
        Setback::Busy(busy) => busy.into(),
        Setback::Unfinished(unfinished) => unfinished.into(),
    })
}

/// The journal, less what belonged to modules that have since been unloaded. Stops no thread.
pub(super) fn read_journal(process: &Process, mappings: &[Mapping]) -> Result<Journal> {
    let mut journal = Journal::read(process, mappings)?;
    let ledger = &journal.ledger;
    let is_mapped = |start, inode| Mapping::holding(mappings, start).is_some_and(|mapping| mapping.inode == inode);
    let mut gone: Vec<_> = ledger
        .modules
        .iter()
        .filter(|&(&start, home)| !is_mapped(start, home.inode))
        .map(|(&start, _)| start)
        .collect();
    // A library that is closed and opened again often comes back to the same address, without our jumps.
    let mut unchecked: Vec<_> = ledger.modules.keys().copied().collect();
    for (entry, _) in ledger.code_in_force(&ledger.patches) {
        let redirect = &ledger.redirects[&entry];
        if !ledger.unsettled.contains(&entry) && unchecked.contains(&redirect.module) {
            unchecked.retain(|&module| module != redirect.module);
            let now = process.read_vec(redirect.site.at, redirect.site.original.len());
            gone.extend(now.is_ok_and(|now| now == redirect.site.original).then_some(redirect.module));
        }
    }
    gone.into_iter().for_each(|module| journal.ledger.forget(module));
    Ok(journal)
}

impl<'t> Session<'t> {
    fn open(tracer: &'t Tracer, timeout: Duration) -> Result<Self> {
        let mappings = tracer.mappings()?;
        let journal = read_journal(tracer.process(), &mappings)?;
        let claims = journal.ledger.claims();
        let mut session =
            Self { tracer, timeout, journal, mappings, claims, id: 0, agent_can_store: true, has_stopped_all: false };
        if !session.journal.at.is_null() {
            session.take_over()?;
            session.recover()?;
        }
        Ok(session)
    }

    pub fn process(&self) -> &'t Process {
        self.tracer.process()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.journal.ledger
    }

    /// Changes count once they are committed.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.journal.ledger
    }

    pub fn commit(&mut self) -> Result<()> {
        while let Some(capacity) = self.journal.commit(self.tracer.process())? {
            let buffer = self.allocate_data(capacity, 8)?;
            self.journal.provide(buffer, capacity);
        }
        fail_point("committed");
        Ok(())
    }

    pub(super) fn refresh_mappings(&mut self) -> Result<()> {
        self.mappings = self.tracer.mappings()?;
        Ok(())
    }

    /// Disowns any call into the agent that a killed command has left a thread with, or waits for its end.
    pub(super) fn take_over(&mut self) -> Result<()> {
        let (process, pid) = (self.process(), self.process().pid() as u64);
        let field = |offset| self.journal.field(offset);
        let [owner, session, storing]: [Address; 3] =
            [offset_of!(Header, owner), offset_of!(Header, control.session), offset_of!(Header, control.storing)]
                .map(field);
        // The thread that was storing when the parent forked does not exist here.
        if process.read_u64(owner)? != pid {
            process.write(storing, &[0; 8])?;
            process.write(owner, &pid.to_le_bytes())?;
        }
        self.id = process.read_u64(session)?.wrapping_add(1);
        process.write(session, &self.id.to_le_bytes())?;
        let began = Instant::now();
        while process.read_u64(storing)? != 0 {
            ensure!(
                began.elapsed() < self.timeout.max(Duration::from_secs(1)),
                "a thread of process {pid} has yet to finish a step of a killed command; let it run, and try again"
            );
            self.tracer.sleep(Duration::from_micros(200));
            // That thread has made some code writable for the moment.
            self.refresh_mappings()?;
        }
        Ok(())
    }

    /// Fails once the command has died or was interrupted.
    pub(super) fn check_wanted(&self) -> Result<()> {
        if self.tracer.abandoned() {
            bail!("interrupted; nothing was switched");
        }
        Ok(())
    }
}
