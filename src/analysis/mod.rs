//! From two files to a plan or a refusal.

mod verdict;

pub use verdict::{Replaced, Rules, Verdict};

use crate::dwarf::Search;
use crate::elf::Binary;
use crate::plan::Plan;
use crate::refusal::Violation;
use anyhow::{Result, bail};

/// An accepted patch.
pub struct Analysis {
    pub verdict: Verdict,
    pub plan: Plan,
    /// Why the plan replaces nothing, if so. It may still undo an earlier patch.
    pub no_change: Option<Violation>,
}

pub fn analyse(_: &Binary, _: &Binary, _: &Rules, _: &Search, _: &[String]) -> Result<Analysis> {
    bail!("the analysis is not written yet")
}

pub fn find_imports(_: &Binary, _: &Binary, _: &Plan) -> Result<()> {
    bail!("the analysis is not written yet")
}
