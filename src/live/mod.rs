//! From a plan to a switched process, and back. docs/safety.md explains the protocol.

mod pending;
mod report;

pub use pending::{attach, detach, status};
pub use report::{Attached, Busy, Detached, Outcome, PatchState, PatchStatus, Straggler, Unfinished};

use crate::plan::Plan;
use anyhow::{Result, bail};
use hotfix_injector::{Module, Process};
use std::ffi::{OsStr, OsString};
use std::time::Duration;

/// How to attach a plan.
#[derive(Clone, Debug)]
pub struct Request {
    /// The patch's name: its file's name.
    pub name: OsString,
    /// How long to wait for calls in progress.
    pub timeout: Duration,
    /// Do not wait: calls in progress go on in old code, and call into new.
    pub allow_active: bool,
    /// For `hotfix_on_attach`.
    pub arg: Option<OsString>,
    /// Check all that can be checked, and change nothing.
    pub dry_run: bool,
    /// Whether a deployment asks for it, rather than a person.
    pub deployed: bool,
    /// Record the patch as the daemon's rather than as attached by hand.
    pub deployed: bool,
}

pub fn attach(_: &Process, _: &Module, _: &Plan, _: &Request) -> Result<Attached> {
    bail!("attach is not built yet")
}

pub fn detach(_: &Process, _name: Option<&OsStr>, _timeout: Duration, _allow_active: bool) -> Result<Detached> {
    bail!("detach is not built yet")
}

/// In order of precedence: the last wins.
pub fn status(_: &Process) -> Result<Vec<PatchStatus>> {
    Ok(Vec::new())
}
