//! Signatures only; the bodies follow.

use super::{Attached, Detached, PatchStatus, Request};
use anyhow::{Result, bail};
use hotfix_injector::{Module, Process};

pub fn attach(_: &Process, _: &Module, _: &crate::plan::Plan, _: &Request) -> Result<Attached> {
    bail!("not written yet")
}

pub fn detach(_: &Process, _: Option<&std::ffi::OsStr>, _: std::time::Duration, _: bool) -> Result<Detached> {
    bail!("not written yet")
}

pub fn status(_: &Process) -> Result<Vec<PatchStatus>> {
    Ok(Vec::new())
}
