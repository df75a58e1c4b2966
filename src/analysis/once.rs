//! Initialisers that run at a static's first use. Replacing one that has run does nothing.

use super::outline::Outline;
use super::select::{Change, Selection};
use super::variables::KEEP_VALUES;
use super::{Findings, Study, loose};
use crate::address::{FileAddress, Span};
use crate::program::{Class, Id, Program, Target};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use gimli::constants as dw;
use iced_x86::{FlowControl, Instruction, Mnemonic};
use rustc_hash::FxHashSet;

/// How many functions the standard library may put between a static and its initialiser.
const WRAPPERS: u32 = 6;

pub fn check(study: &Study, selection: &Selection, findings: &mut Findings) -> Result<()> {
    let old = study.old;
    if study.job.rules.keep_values {
        return Ok(());
    }
    let (rust, others): (Vec<_>, Vec<_>) = selection.changes.iter().partition(|change| old.is_rust(Some(change.old)));
    let mut changed = changed_lazies(study, &rust)?;
    for change in others {
        changed.extend(changed_guarded(study, change)?);
    }
    for id in changed {
        let name = old[id].name();
        let violation = Violation::new(Rule::InitialValue, &name, format!("changes how `{name}` is initialised"))
            .at(old.place(id)?)
            .because("That is done once, at first use. If it has been, that part of the fix would have no effect.")
            .advise(format!("Give the static a new name to have it initialised afresh, or {KEEP_VALUES}."));
        findings.refuse(violation);
    }
    Ok(())
}

/// The old static of a C++ function whose initialiser the change edits.
fn changed_guarded(study: &Study, change: &Change) -> Result<Option<Id>> {
    let Study { old, new, matching, .. } = study;
    let code = |program: &Program, id| [&[id][..], &program.parts(id)].concat();
    let (olds, news) = (code(old, change.old), code(new, change.new));
    let afters = guarded(new, &news);
    for (guard, before) in guarded(old, &olds) {
        let Some((_, after)) = afters.iter().find(|(other, _)| matching.new_of(guard) == Some(*other)) else {
            continue;
        };
        let before = Outline::of_some(old, &olds, |at| before.contains(&at))?;
        let after = Outline::of_some(new, &news, |at| after.contains(&at))?;
        // After an edit nearby, the static may be reached backwards from one of its fields.
        let sizes = |outline: &Outline| outline.numbers.iter().map(|number| number.unsigned_abs()).collect();
        if lacks(new, &news, &after, &before)? && lacks(old, &olds, &before, &after)?
            || before.calls == after.calls && !loose::nested(&sizes(&before), &sizes(&after))
            || !loose::has_same_values(study, (&olds, &before), (&news, &after))?
        {
            let variable = old.named(&old[guard].symbol().replacen("_ZGV", "_Z", 1)).next();
            return Ok(Some(variable.map_or(guard, |(id, _)| id)));
        }
    }
    Ok(None)
}

/// Whether `theirs` uses a name that is neither in `ours`, an outline from `code`, nor in what that may have inlined.
fn lacks(program: &Program, code: &[Id], ours: &Outline, theirs: &Outline) -> Result<bool> {
    let missing = &theirs.effects() - &ours.effects();
    Ok(!missing.is_empty() && !missing.is_subset(&Outline::of(program, &loose::with_callees(program, code))?.effects()))
}

/// The guard of each static that `code` initialises, with the instructions that run while it is held.
fn guarded(program: &Program, code: &[Id]) -> Vec<(Id, FxHashSet<FileAddress>)> {
    let mut found = Vec::new();
    for &id in code {
        let references = program.references(id);
        for (nth, call) in references.iter().enumerate() {
            if !is_call_to(program, program.target(call), "__cxa_guard_acquire") {
                continue;
            }
            let mut near = references[..nth].iter().rev().take_while(|other| call.at.since(other.at) < 48);
            let guard = near.find_map(|other| other.item.filter(|&to| program[to].symbol().starts_with("_ZGV")));
            found.extend(guard.zip(while_held(program, code, call.instruction())));
        }
    }
    found
}

fn is_call_to(program: &Program, target: Target, name: &str) -> bool {
    match target {
        Target::Import(symbol, _) => program.import_name(symbol) == name,
        target => target.item().is_some_and(|id| program[id].is_named(name)),
    }
}

/// The instructions from the call at `acquire`, if it succeeds, up to the guard's release.
fn while_held(program: &Program, code: &[Id], acquire: FileAddress) -> Option<FxHashSet<FileAddress>> {
    let from = |at: FileAddress| program.instructions(Span::new(at, 64));
    let (next, target) = (Instruction::next_ip, Instruction::near_branch_target);
    let test = from(acquire).skip(1).find(|test| test.flow_control() != FlowControl::Next)?;
    let start = match test.mnemonic() {
        Mnemonic::Je => next(&test),
        Mnemonic::Jne => target(&test),
        _ => return None,
    };
    // Each address comes with the number of other statics' guards that are held there too.
    let (mut work, mut held) = (vec![(FileAddress(start), 0u32)], FxHashSet::default());
    while let Some((at, mut depth)) = work.pop() {
        let Some((id, instruction)) = program.item_at(at).filter(|id| code.contains(id)).zip(from(at).next()) else {
            continue;
        };
        let reference = program.reference_in(id, &instruction);
        let calls = |name| reference.is_some_and(|call| is_call_to(program, program.target(call), name));
        if !held.insert(at) || depth == 0 && calls("__cxa_guard_release") {
            continue;
        }
        depth = depth + u32::from(calls("__cxa_guard_acquire")) - u32::from(calls("__cxa_guard_release"));
        let ways = match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => vec![next(&instruction)],
            FlowControl::ConditionalBranch => vec![next(&instruction), target(&instruction)],
            FlowControl::UnconditionalBranch => vec![target(&instruction)],
            // The walk has run on past a call that does not return, and into other code.
            FlowControl::Return => return None,
            _ => Vec::new(),
        };
        work.extend(ways.into_iter().map(|way| (FileAddress(way), depth)));
    }
    Some(held)
}

/// The old Rust statics whose initialisers the changes edit.
fn changed_lazies(study: &Study, changes: &[&Change]) -> Result<Vec<Id>> {
    let Study { old, new, matching, .. } = study;
    let (mut lazies, mut changes_more) = (Vec::new(), false);
    for change in changes {
        match initialised_by(old, change.old, WRAPPERS)?.filter(|&id| matching.new_of(id).is_some()) {
            Some(variable) => lazies.push((variable, [change.old], [change.new])),
            // A shim has a copy of its closure, and changes with it.
            None => changes_more |= !old[change.old].name().contains("shim"),
        }
    }
    let mut changed = Vec::new();
    for (variable, olds, news) in lazies {
        let (before, after) = (Outline::of(old, &olds)?, Outline::of(new, &news)?);
        // An edit elsewhere changes what rustc inlines here, and then nothing can be told.
        let may_be_same = before.calls != after.calls
            || loose::nested(&before.numbers, &after.numbers)
                && loose::has_same_values(study, (&olds, &before), (&news, &after))?;
        changed.extend((!changes_more || !may_be_same).then_some(variable));
    }
    Ok(changed)
}

/// The static that function `id` runs only to initialise.
fn initialised_by(program: &Program, id: Id, depth: u32) -> Result<Option<Id>> {
    // `Once` takes its closure as a trait object, in whose vtable this is the second method.
    if is_in(program, id, "std::sync::once::Once") {
        let vtables: Vec<_> = program.holders(id).map(|at| at.offset(-32)).collect();
        let uses_vtable = |&user: &Id| program.references(user).iter().any(|it| vtables.contains(&it.address));
        return static_used_by(program, program.ids().filter(uses_vtable).collect());
    }
    // A `LazyLock` holds a pointer to its function.
    if let Some(at) = program.holders(id).next() {
        let is_sole_use = program.holders(id).count() == 1 && program.users(id).next().is_none();
        return first_lazy(program, program.item_at(at).filter(|_| is_sole_use));
    }
    let mut found = None;
    for user in program.users(id).filter(|_| depth > 0 && !program.is_exported(id)) {
        found = initialised_by(program, user, depth - 1)?;
        if found.is_none() {
            break;
        }
    }
    Ok(found)
}

/// A lazy static that `functions` name, or else the nearest callers by way of the standard library.
fn static_used_by(program: &Program, mut functions: Vec<Id>) -> Result<Option<Id>> {
    for _ in 0..WRAPPERS {
        let named = functions.iter().flat_map(|&id| program.references(id)).filter_map(|reference| reference.item);
        if let Some(found) = first_lazy(program, named)? {
            return Ok(Some(found));
        }
        functions.retain(|&id| is_in(program, id, "std::sync::"));
        functions = functions.iter().flat_map(|&id| program.users(id)).collect::<FxHashSet<_>>().into_iter().collect();
    }
    Ok(None)
}

fn is_in(program: &Program, id: Id, path: &str) -> bool {
    program[id].name().trim_start_matches('<').starts_with(path)
}

/// The first of `items` that is a static which is initialised at first use.
fn first_lazy(program: &Program, items: impl IntoIterator<Item = Id>) -> Result<Option<Id>> {
    for id in items.into_iter().filter(|&id| program[id].class == Class::Variable) {
        let Some(variable) = program.entity(id)? else { continue };
        let is_lazy = program.ask(|debug| {
            let name = debug.node(variable.die)?.follow(dw::DW_AT_type)?.and_then(|node| node.name());
            Ok(matches!(name.and_then(|name| name.split('<').next()), Some("LazyLock" | "Lazy" | "OnceLock" | "Once")))
        })?;
        if is_lazy {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
