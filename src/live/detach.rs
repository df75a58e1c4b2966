//! Taking patches off. The journal has all that this needs.

use super::{Detached, enter, status};
use crate::refusal::Refusal;
use anyhow::Result;
use hotfix_injector::Process;
use std::ffi::OsStr;
use std::time::Duration;

/// Rolls back the patch of that name, or else all patches and probes. It is no error if there is none.
///
/// The error may hold a [`Refusal`], [`Busy`](super::Busy) or [`Unfinished`](super::Unfinished).
pub fn detach(process: &Process, name: Option<&OsStr>, timeout: Duration, allow_active: bool) -> Result<Detached> {
    if !status::has_journal(process)? {
        return Ok(Detached::default());
    }
    enter(process, timeout, |session| {
        let before = session.ledger().patches.clone();
        session.finish(allow_active)?;
        let ledger = session.ledger();
        let (leaving, staying): (Vec<_>, Vec<_>) =
            ledger.patches.iter().cloned().partition(|patch| name.is_none_or(|name| patch.name == name));
        // An unfinished detach that this one has completed counts as its work.
        let finished = before.iter().filter(|patch| ledger.patches.iter().all(|other| other.name != patch.name));
        let patches = finished.chain(&leaving).map(|patch| patch.name.to_string_lossy().into_owned()).collect();
        let changed = ledger.differences(&ledger.patches, &staying);
        let functions = changed.into_iter().map(|entry| ledger.name_of(entry)).collect();
        let violations = ledger.conflicts(&staying);
        if !violations.is_empty() {
            let patch = format!("detaching {}", name.unwrap_or_default().display());
            return Err(Refusal { patch, violations }.into());
        }

        let probed = ledger.redirects.iter().filter(|(_, redirect)| name.is_none() && redirect.probe.is_some());
        let probed: Vec<_> = probed.map(|(&entry, _)| (entry, None)).collect();
        let probes = probed.len();
        if probes > 0 {
            session.intercept(probed)?;
        }
        if !leaving.is_empty() {
            session.switch_to((staying, None), allow_active, |_| Ok(()))?;
        }
        Ok(Detached { patches, functions, probes, longest_pause: session.tracer.longest_pause() })
    })
}
