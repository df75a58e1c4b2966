//! What is in force, from the journal alone.

use super::journal::{self, Journal};
use super::ledger::{Ledger, Patch};
use super::session::read_journal;
use super::{PatchState, PatchStatus};
use anyhow::Result;
use hotfix_agent::Phase;
use hotfix_injector::Process;
use std::time::{Duration, SystemTime};

/// The process's patches in order of precedence: the last wins. Stops no thread, and takes no lock.
pub fn status(process: &Process) -> Result<Vec<PatchStatus>> {
    let journal = peek(process)?;
    let ledger = &journal.ledger;
    let (old, new) = (&ledger.patches, ledger.change.as_ref().map_or(&ledger.patches, |change| &change.patches));
    let has_switched = matches!(journal.phase(), Phase::Switched | Phase::After);
    let owners = ledger.owners(if has_switched { new } else { old });
    let describe = |patch: &Patch, state| {
        let is_running = matches!(state, PatchState::InForce | PatchState::Unfinished);
        let is_taken = |entry| is_running && owners.get(&entry).is_some_and(|owner| owner.patch.name != patch.name);
        let (overridden, functions): (Vec<_>, Vec<_>) =
            ledger.owned(patch).map(|(entry, _)| entry).partition(|&entry| is_taken(entry));
        let image = &ledger.images[patch.image];
        PatchStatus {
            name: patch.name.to_string_lossy().into_owned(),
            digest: hex::encode(image.digest),
            time: SystemTime::UNIX_EPOCH + Duration::from_secs(patch.time.into()),
            user: patch.user.clone(),
            module: ledger.modules.get(&image.module).map(|home| home.path.clone()).unwrap_or_default(),
            functions: functions.into_iter().map(|entry| ledger.name_of(entry)).collect(),
            overridden: overridden.into_iter().map(|entry| ledger.name_of(entry)).collect(),
            state,
            deployed: patch.deployed,
        }
    };
    let leaving = if has_switched { PatchState::Detaching } else { PatchState::InForce };
    let coming = if has_switched { PatchState::Unfinished } else { PatchState::Attaching };
    let old_ones =
        old.iter().map(|patch| describe(patch, if new.contains(patch) { PatchState::InForce } else { leaving }));
    Ok(old_ones.chain(new.iter().filter(|patch| !old.contains(patch)).map(|patch| describe(patch, coming))).collect())
}

/// The ledger as it is now; empty if hotfix has never been in the process. Stops no thread, and takes no lock.
pub fn ledger(process: &Process) -> Result<Ledger> {
    Ok(peek(process)?.ledger)
}

pub(super) fn has_journal(process: &Process) -> Result<bool> {
    Ok(process.mappings_if_labelled(journal::LABEL)?.is_some())
}

/// Listings ask this of every process, and nearly all have no journal.
fn peek(process: &Process) -> Result<Journal> {
    process
        .mappings_if_labelled(journal::LABEL)?
        .map_or_else(|| Ok(Journal::default()), |all| read_journal(process, &all))
}
