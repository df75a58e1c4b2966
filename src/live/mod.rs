//! From a plan to a switched process, and back. docs/safety.md explains the protocol.

mod pending;
mod report;

pub use pending::{attach, detach, status};
pub use report::{Attached, Busy, Detached, Outcome, PatchState, PatchStatus, Straggler, Unfinished};

use std::ffi::OsString;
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
    /// Record the patch as the daemon's rather than as attached by hand.
    pub deployed: bool,
}
