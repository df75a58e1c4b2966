//! The debug info that a verdict needs, and the comparison of types by it.

use super::link::Used;
use super::select::Selection;
use super::{Findings, Job, Study, listed};
use crate::dwarf::{DebugFiles, Die, Entity};
use crate::program::{Id, Program};
use crate::refusal::{Rule, Violation};
use crate::types::{self, Touched};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

const UNCHECKED: &str = "Or go on with --unchecked, at the risk of corrupting memory.";
const BLIND: &str = "Without it, a changed layout or signature cannot be seen.";

/// Refuses files that say too little of themselves to begin.
pub fn unreadable(old: &Program, new: &Program, files: &[DebugFiles; 2], job: &Job) -> Option<Violation> {
    let module = old.binary.name();
    let no_debug_info = |subject: &str, summary: String| Violation::new(Rule::NoDebugInfo, subject, summary);
    let passed_over: String = files[0].passed_over().iter().map(|why| format!(" Passed over: {why}.")).collect();
    let how_to_get = "Install its debug package, set DEBUGINFOD_URLS, or give --debug-file FILE.";
    if !new.symbols.is_complete() {
        let violation = no_debug_info(&new.binary.name(), "is stripped of its symbols".into());
        Some(violation.advise("Build it with -g, and do not strip it. `hotfix build` makes a small file to ship."))
    } else if !old.symbols.is_complete() {
        let violation = no_debug_info(&module, format!("cannot be checked, because {module} is stripped"));
        let because =
            format!("Its private functions and variables cannot be found, even with --unchecked.{passed_over}");
        Some(
            violation
                .because(because)
                .advise(format!("{how_to_get} Or make the patch with `hotfix build` where the debug info is.")),
        )
    } else if !new.has_relocations() {
        let violation = Violation::new(
            Rule::Unsupported,
            new.binary.name(),
            "is a fixed-address executable without its relocations",
        );
        Some(
            violation
                .because("Its addresses cannot be told from numbers.")
                .advise("Link it again with -Wl,--emit-relocs."),
        )
    } else if job.rules.unchecked {
        None
    } else if new.debug.is_none() {
        let violation = no_debug_info(&new.binary.name(), "has no debug info".into());
        Some(violation.because(BLIND).advise(format!("Build it with -g (for cargo, `debug = true`). {UNCHECKED}")))
    } else {
        let violation = no_debug_info(&module, format!("cannot be checked, because {module} has no debug info"));
        old.debug
            .is_none()
            .then(|| violation.because(format!("{BLIND}{passed_over}")).advise(format!("{how_to_get} {UNCHECKED}")))
    }
}

pub fn check_types(study: &Study, selection: &Selection, used: &Used, findings: &mut Findings) -> Result<()> {
    let Study { old, new, job, .. } = study;
    let changes: Vec<_> = selection.changes.iter().map(|change| (change.old, change.new)).collect();
    // Reading a unit takes most of the time, and the two sides share nothing.
    let [(old_gap, olds), (new_gap, news)] = super::both(super::is_large(new.binary), |side| {
        let (program, own) = ([old, new][side], |&(old, new): &(Id, Id)| [old, new][side]);
        let described = |pairs: &[_]| pairs.iter().map(|pair| program.entity(own(pair))).collect::<Result<Vec<_>>>();
        let gap = undescribed(program, changes.iter().map(own))?;
        Ok((gap, [described(&changes)?, described(&used.called)?, described(&used.variables)?]))
    })?;
    let gaps: Vec<_> = old_gap.into_iter().chain(new_gap).collect();
    if !job.rules.unchecked {
        gaps.into_iter().for_each(|violation| findings.refuse(violation));
    } else if !gaps.is_empty() {
        findings.notes.push("Layouts and signatures were not checked where debug info is missing.".into());
    }
    let (Some(old_debug), Some(new_debug)) = (old.debug, new.debug) else { return Ok(()) };
    let [functions, called, variables] = [0, 1, 2]
        .map(|group| olds[group].iter().zip(&news[group]).filter_map(|(a, b)| a.clone().zip(b.clone())).collect());
    let touched = Touched {
        functions,
        called,
        added: entities(new, used.added.iter().copied().filter(|&id| new[id].class == crate::program::Class::Code))?,
        variables,
        declared: entities(old, used.declared.iter().copied())?,
        users: users(new, &changes, used)?,
        calls_may_mix: job.calls_may_mix,
    };
    findings.violations.extend(types::compare(old_debug, new_debug, &touched)?);
    Ok(())
}

/// A replaced function for each variable, so that a refusal can show the way from one to the other.
fn users(new: &Program, changes: &[(Id, Id)], used: &Used) -> Result<FxHashMap<Die, String>> {
    let mut unclaimed: FxHashSet<Id> = used.variables.iter().map(|&(_, id)| id).collect();
    let mut users = FxHashMap::default();
    for &(_, function) in changes {
        let items = new.references(function).iter().filter_map(|reference| reference.item);
        for variable in items.filter(|item| unclaimed.remove(item)) {
            users.extend(new.entity(variable)?.map(|entity| (entity.die, new[function].name())));
        }
    }
    Ok(users)
}

pub fn entities(program: &Program, ids: impl Iterator<Item = Id>) -> Result<Vec<Entity>> {
    ids.filter_map(|id| program.entity(id).transpose()).collect()
}

/// A violation if any of `functions` has no types in the debug info.
fn undescribed(program: &Program, functions: impl Iterator<Item = Id>) -> Result<Option<Violation>> {
    let (mut names, mut missing) = (Vec::new(), None);
    for id in functions {
        let unit = program.unit(id)?;
        if !unit.as_ref().is_some_and(|unit| unit.has_types) {
            names.push(program[id].name());
            missing = missing.or(unit.and_then(|unit| unit.missing));
        }
    }
    let Some(first) = names.first().cloned() else { return Ok(None) };
    let file = program.binary.name();
    let advice = match missing {
        Some(missing) => format!("Its types are in {missing}; put that file, or a .dwp, beside {file}. {UNCHECKED}"),
        None => format!("That code must be built with -g, not -g1 or line tables only. {UNCHECKED}"),
    };
    let summary = format!("cannot be checked, because {file} has no debug info for the types of {}", listed(names));
    Ok(Some(Violation::new(Rule::NoDebugInfo, first, summary).because(BLIND).advise(advice)))
}
