//! How patches stack: the latest to own a function decides its code. Pure.

use super::ledger::{Body, Ledger, Patch};
use crate::refusal::{Rule, Violation};
use hotfix_injector::Address;
use std::collections::{BTreeMap, BTreeSet};

/// The patch that decides a function's code.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub patch: &'a Patch,
    /// The patch's place in the stack.
    pub rank: usize,
    /// None if it restores the original.
    pub body: Option<&'a Body>,
}

impl Ledger {
    /// The functions that `patch` owns, unless a later one takes them.
    pub fn owned<'a>(&'a self, patch: &'a Patch) -> impl Iterator<Item = (Address, Option<&'a Body>)> {
        let bodies = self.images[patch.image].bodies.iter().map(|(&entry, body)| (entry, Some(body)));
        bodies.chain(patch.restores.iter().map(|&entry| (entry, None)))
    }

    pub fn owners<'a>(&'a self, patches: &'a [Patch]) -> BTreeMap<Address, Owner<'a>> {
        let mut owners = BTreeMap::new();
        for (rank, patch) in patches.iter().enumerate() {
            owners.extend(self.owned(patch).map(|(entry, body)| (entry, Owner { patch, rank, body })));
        }
        owners
    }

    /// The code of each function that does not run its original.
    pub fn code_in_force(&self, patches: &[Patch]) -> BTreeMap<Address, Address> {
        self.owners(patches).into_iter().filter_map(|(entry, owner)| Some((entry, owner.body?.code))).collect()
    }

    /// The functions that run other code under one stack than under the other.
    pub fn differences(&self, one: &[Patch], other: &[Patch]) -> BTreeSet<Address> {
        let (one, other) = (self.code_in_force(one), self.code_in_force(other));
        one.keys().chain(other.keys()).copied().filter(|entry| one.get(entry) != other.get(entry)).collect()
    }

    /// All that would be wrong if `patches` were in force.
    pub fn conflicts(&self, patches: &[Patch]) -> Vec<Violation> {
        let owners = self.owners(patches);
        let mut violations = Vec::new();
        for (&caller, owner) in &owners {
            for callee in owner.body.iter().flat_map(|body| &body.assumes) {
                let Some(later) = owners.get(callee).filter(|later| later.rank > owner.rank) else { continue };
                let assumed = self.images[owner.patch.image].bodies.get(callee);
                if assumed.map(|body| body.code) != later.body.map(|body| body.code) {
                    violations.push(built_in(&self.name_of(caller), &self.name_of(*callee), owner.patch, later.patch));
                }
            }
        }
        for patch in patches {
            let is_missing = |&need: &usize| patches.iter().all(|other| other.image != need);
            let missing = self.images[patch.image].needs.iter().copied().filter(is_missing);
            let exporters = missing.filter_map(|need| self.patches.iter().find(|other| other.image == need));
            violations.extend(exporters.map(|exporter| still_needed(exporter, patch)));
        }
        violations
    }
}

fn built_in(caller: &str, callee: &str, earlier: &Patch, later: &Patch) -> Violation {
    let (earlier, later) = (earlier.name.display(), later.name.display());
    Violation::new(Rule::OldCaller, callee, format!("would leave `{caller}` of {earlier} with an outdated `{callee}`"))
        .because(format!("That `{caller}` may have its own `{callee}` built in, which {later} cannot replace."))
        .advise(format!("Put `{caller}` into {later} too, or detach {earlier} first."))
}

fn still_needed(exporter: &Patch, user: &Patch) -> Violation {
    let (exporter, user) = (exporter.name.display(), user.name.display());
    Violation::new(
        Rule::Target,
        exporter.to_string(),
        format!("would take from {user} the names that {exporter} exports"),
    )
    .advise(format!("Detach {user} first."))
}
