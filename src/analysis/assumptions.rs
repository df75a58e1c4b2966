//! The module's functions that new code has built in, or whose use of registers it relies on. A later patch that
//! replaces one of them would not reach that code.

use super::Study;
use super::registers::{Bound, clobbered};
use crate::address::FileAddress;
use crate::dwarf::UnitId;
use crate::elf::Form;
use crate::program::{Id, Program, Route, source};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

pub struct Assumptions<'s, 'p, 'a> {
    study: &'s Study<'p, 'a>,
    /// The patch's own items, sorted.
    added: &'s [Id],
    by_function: FxHashMap<Id, Vec<Id>>,
    by_unit: FxHashMap<Option<UnitId>, Vec<Id>>,
}

impl<'s, 'p, 'a> Assumptions<'s, 'p, 'a> {
    pub fn new(study: &'s Study<'p, 'a>, added: &'s [Id]) -> Self {
        Self { study, added, by_function: FxHashMap::default(), by_unit: FxHashMap::default() }
    }

    /// Their entries, for a replacement and the patch's own functions that it calls.
    pub fn of(&mut self, old_id: Id, id: Id) -> Result<Vec<FileAddress>> {
        let Study { old, new, .. } = self.study;
        let (added, mut assumed) = (self.added, BTreeSet::new());
        for id in new.reached_from(&[id], |callee| added.binary_search(&callee).is_ok()) {
            if !self.by_function.contains_key(&id) {
                self.by_function.insert(id, self.made_by(id)?);
            }
            assumed.extend(&self.by_function[&id]);
        }
        let unit = unit_of(new, id)?;
        if !self.by_unit.contains_key(&unit) {
            self.by_unit.insert(unit, self.newly_inlined(old_id, id)?);
        }
        assumed.extend(&self.by_unit[&unit]);
        Ok(assumed.into_iter().filter(|&entry| entry != old_id).map(|entry: Id| old[entry].span.start).collect())
    }

    fn made_by(&self, id: Id) -> Result<Vec<Id>> {
        let Study { new, matching, .. } = self.study;
        let is_gcc = new.unit(id)?.is_some_and(|unit| unit.optimised && source::is_gcc(&unit));
        let calls = new.references(id).iter().filter(|call| call.is_branch() && call.route == Route::Direct);
        let relied_on = calls.filter_map(|call| {
            let is_short = call.form == Form::Relative8;
            call.item.filter(|&callee| is_short || is_gcc && !clobbered(new, callee, Bound::Least).is_all())
        });
        let mut entries: Vec<_> = relied_on.filter_map(|callee| matching.old_of(callee)).collect();
        for inlined in new.ask(|debug| debug.inlined_in(new[id].span.start))? {
            entries.extend(self.originals(inlined.linkage_name.as_ref().unwrap_or(&inlined.name)));
        }
        Ok(entries)
    }

    /// gcc may leave no trace of where it has inlined a function. The module's own callers account for those that
    /// it had inlined before.
    fn newly_inlined(&self, old_id: Id, id: Id) -> Result<Vec<Id>> {
        let Study { old, new, .. } = self.study;
        if !new.unit(id)?.is_some_and(|unit| unit.optimised && source::is_gcc(&unit)) {
            return Ok(Vec::new());
        }
        let (before, now) = (inlined_somewhere(old, old_id)?, inlined_somewhere(new, id)?);
        Ok(now.difference(&before).flat_map(|symbol| self.originals(symbol)).collect())
    }

    fn originals(&self, symbol: &str) -> Vec<Id> {
        let Study { old, new, matching, .. } = self.study;
        // The patch may have inlined every call, and kept no copy to match.
        match new.named(symbol).next() {
            None => old.named(symbol).map(|(callee, _)| callee).collect(),
            Some(_) => new.named(symbol).filter_map(|(callee, _)| matching.old_of(callee)).collect(),
        }
    }
}

fn unit_of(program: &Program, id: Id) -> Result<Option<UnitId>> {
    program.ask(|debug| debug.unit_at(program[id].span.start))
}

/// The symbols of the functions that are marked as inlined in the unit of function `id`.
fn inlined_somewhere(program: &Program, id: Id) -> Result<FxHashSet<String>> {
    let Some(unit) = unit_of(program, id)? else { return Ok(FxHashSet::default()) };
    program.ask(|debug| {
        let inlined = debug.functions_described_in(unit)?.into_iter().filter(|function| function.is_marked_inlined());
        Ok(inlined.filter_map(|it| it.linkage_name().or(it.name())).map(String::from).collect())
    })
}
