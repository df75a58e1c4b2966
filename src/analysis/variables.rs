//! Variables keep their values, so a fix must not depend on their starting afresh.

use super::diff::Cause;
use super::kind::Kind;
use super::matching::file_name;
use super::select::Selection;
use super::{Findings, Study, listed};
use crate::dwarf::Entity;
use crate::program::flow::Evidence;
use crate::program::{Class, Id, Program, Target, Use, names};
use crate::refusal::{Comparison, Row, Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashSet;

pub const KEEP_VALUES: &str = "accept the change with --keep-values";

pub fn check(study: &Study, selection: &Selection, findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, diff, job, .. } = study;
    for (old_id, new_id) in matching.pairs(old).filter(|&(id, _)| old[id].class != Class::Code) {
        let Some(cause) = diff.cause(old_id, new_id) else { continue };
        if new[new_id].class == Class::Constant {
            check_constant(study, selection, (old_id, new_id), findings)?;
        } else if old[old_id].span.len() != new[new_id].span.len() {
            findings.refuse(resized(study, old_id, new_id)?);
        } else if !job.rules.keep_values {
            findings.refuse(new_value(study, (old_id, new_id), cause)?);
        }
    }
    if study.kind == Kind::Excerpt {
        check_folded(study, selection, findings)?;
    }
    Ok(())
}

fn resized(study: &Study, old_id: Id, new_id: Id) -> Result<Violation> {
    let (before, after, name) = (study.old[old_id].span.len(), study.new[new_id].span.len(), study.new[new_id].name());
    Ok(Violation::new(
        Rule::VariableType,
        &name,
        format!("changes the size of `{name}` from {before} to {after} bytes"),
    )
    .at(study.new.place(new_id)?)
    .because("The process has the variable already, and it cannot move or grow.")
    .advise("Keep it as it is and add a variable with a new name; `hotfix_on_attach` can copy the values over."))
}

fn new_value(study: &Study, (old_id, new_id): (Id, Id), cause: Cause) -> Result<Violation> {
    let Study { old, new, diff, .. } = study;
    let name = new[new_id].name();
    let violation = match diff.reason(cause) {
        crate::plan::Reason::Constant(constant) => Violation::new(
            Rule::ConstantInUse,
            &name,
            format!("changes {constant} that `{name}` starts out pointing to"),
        ),
        _ => {
            let [running, patch] = [(old, old_id), (new, new_id)].map(|(program, id)| small_number(program, id));
            let row = running.zip(patch).map(|(running, patch)| Row {
                key: name.clone(),
                running,
                patch,
                note: String::new(),
            });
            let comparison = row.map(|row| Comparison { key: "initial value".into(), rows: vec![row] });
            Violation {
                comparison,
                ..Violation::new(Rule::InitialValue, &name, format!("changes the initial value of `{name}`"))
            }
        }
    };
    let hint =
        if study.kind == Kind::Excerpt { " To use the variable without a value, declare it `extern`." } else { "" };
    Ok(violation
        .at(new.place(new_id)?)
        .because("A running variable keeps its value, so that part of the fix would have no effect.")
        .advise(format!("Set it in `hotfix_on_attach` if it must change, and {KEEP_VALUES}.{hint}")))
}

/// The value of a scalar, if it reads well as an integer.
fn small_number(program: &Program, id: Id) -> Option<String> {
    let (span, mut value) = (program[id].span, [0; 8]);
    let bytes = program.bytes(span);
    let is_scalar = matches!(span.len(), 1 | 2 | 4 | 8) && program.words(span).is_empty();
    value.get_mut(..bytes.len()).filter(|_| is_scalar)?.copy_from_slice(bytes);
    let unused = 64 - 8 * span.len();
    Some(i64::from_le_bytes(value) << unused >> unused)
        .filter(|value| value.unsigned_abs() < 1 << 24)
        .map(|value| value.to_string())
}

/// New code gets its own copy of a changed constant. That is whole only if nothing keeps to the old one.
fn check_constant(study: &Study, selection: &Selection, (id, new_id): (Id, Id), findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, job, .. } = study;
    let (name, is_vtable) = (old[id].name(), old[id].symbol().starts_with("_ZTV"));
    let stale: Vec<_> =
        old.users(id).filter(|user| selection.staying.contains(user) && !selection.held.contains(user)).collect();
    let holders = old
        .holders(id)
        .filter_map(|at| old.item_at(at))
        .filter(|&holder| holder != id && matching.new_of(holder).is_none());
    let holders: Vec<_> =
        holders.filter(|&holder| old[holder].class != Class::Constant || study.kind != Kind::Rebuild).collect();
    let has_functions = old
        .words(old[id].span)
        .iter()
        .any(|word| matches!(old.follow(word), Target::Item(to, 0) if old[to].class == Class::Code));
    let hands_out = |&(user, reference): &(Id, &_)| match old.evidence(user, reference) {
        Evidence::Stored => true,
        Evidence::Passed => has_functions,
        _ => false,
    };
    let givers = old.uses(id).filter(|(_, reference)| reference.how == Use::Address).filter(hands_out);
    let givers: Vec<_> = givers.map(|(user, _)| user).collect();
    let names = |ids: &[Id]| listed(ids.iter().map(|&id| old[id].name()));
    let (consequence, advice) = if is_vtable {
        (
            "Live objects point at the old one.".into(),
            "Keep the class's virtual functions and overrides; fix their bodies.".into(),
        )
    } else if !stale.is_empty() {
        (
            format!("Code that stays would go on reading the old one: {}.", names(&stale)),
            format!("Attach the rebuilt {}.", old.binary.name()),
        )
    } else if job.rules.keep_values {
        return Ok(());
    } else if !holders.is_empty() {
        (
            format!("Old data still points to the old one: {}.", names(&holders)),
            format!("Fix the code that reads it instead, or {KEEP_VALUES}."),
        )
    } else if !givers.is_empty() {
        let consequence =
            format!("Its address is handed out by {}, so live data may still point to the old one.", names(&givers));
        (consequence, format!("Fix the code that reads it instead, or {KEEP_VALUES} for what exists already."))
    } else {
        if old.is_exported(id) {
            findings.notes.push(format!("Other modules that read the constant `{name}` still see the old one."));
        }
        return Ok(());
    };
    let violation = Violation::new(Rule::ConstantInUse, &name, format!("changes the constant `{name}`"));
    findings.refuse(violation.at(new.place(new_id)?).because(consequence).advise(advice));
    Ok(())
}

/// A part that defines a static and never writes it has the initial value built in, not the live one.
fn check_folded(study: &Study, selection: &Selection, findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, .. } = study;
    let mut seen = FxHashSet::default();
    for change in &selection.changes {
        let Some(function) = new.entity(change.new)?.filter(|function| seen.insert(function.unit)) else { continue };
        if matching.homes.iter().any(|home| file_name(home) == file_name(&function.unit_file)) {
            continue;
        }
        let mut folded: Vec<Entity> = new.ask(|debug| debug.folded_variables(function.unit))?;
        for id in new.of_class(Class::Constant).filter(|&id| matching.old_of(id).is_none()) {
            folded.extend(new.entity(id)?);
        }
        for variable in folded {
            let spellings = [variable.name.clone(), names::as_static(&variable.name)];
            for (id, _) in
                spellings.iter().flat_map(|name| old.named(name)).filter(|&(id, _)| old[id].class == Class::Variable)
            {
                if matching.homes.contains(&old.source_file(id)?) {
                    let name = &variable.name;
                    let violation = Violation::new(
                        Rule::InitialValue,
                        name,
                        format!("has the initial value of `{name}` built in"),
                    )
                    .at(variable.place.clone())
                    .because(
                        "The patch defines it as a static that nothing writes, so its code never reads the live one.",
                    )
                    .advise("Declare it `extern` in the patch; hotfix finds the private variable.");
                    findings.refuse(violation);
                }
            }
        }
    }
    Ok(())
}
