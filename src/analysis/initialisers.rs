//! Start-up code. None that has run is run again; a new constructor runs if it sets up only new variables.

use super::kind::Kind;
use super::{Findings, Study, listed, loose};
use crate::program::{Class, Id, Program};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashSet;

/// Whether the compiler wrote this function, to construct a file's variables.
fn is_generated(program: &Program, id: Id) -> bool {
    let marks = ["_GLOBAL__sub_I", "__static_initialization_and_destruction", "__cxx_global_var_init"];
    marks.iter().any(|mark| program[id].symbol().contains(mark))
}

/// An initialiser, and the generated pieces that it calls.
fn pieces(program: &Program, initialiser: Id) -> Vec<Id> {
    let mut pieces = vec![initialiser];
    let mut next = 0;
    while let Some(&id) = pieces.get(next) {
        next += 1;
        let called = program.references(id).iter().filter_map(|reference| reference.item);
        for piece in called.filter(|&piece| is_generated(program, piece)).chain(program.parts(id)) {
            pieces.extend((!pieces.contains(&piece)).then_some(piece));
        }
    }
    pieces
}

/// The code that runs only before `main`.
pub fn start_up_code(program: &Program) -> FxHashSet<Id> {
    let only_at_start = program.initialisers().into_iter().filter(|&id| program.users(id).next().is_none());
    let entry = program.item_at(program.binary.entry()).filter(|_| program.dynamic.is_executable);
    only_at_start.flat_map(|id| pieces(program, id)).chain(entry).collect()
}

fn variables(program: &Program, pieces: &[Id]) -> Vec<Id> {
    let used = pieces.iter().flat_map(|&id| program.references(id)).filter_map(|reference| reference.item);
    let is_state =
        |&id: &Id| program[id].class == Class::Variable && !program[id].symbol().starts_with("_ZStL8__ioinit");
    used.filter(is_state).collect()
}

/// The patch's initialisers that must run, given a way to tell which new variables its code uses.
pub fn needed(study: &Study, is_used: impl Fn(Id) -> bool, findings: &mut Findings) -> Result<Vec<Id>> {
    let Study { old, new, matching, diff, .. } = study;
    let mut needed = Vec::new();
    for id in new.initialisers() {
        let pieces = pieces(new, id);
        let (existing, added): (Vec<_>, Vec<_>) =
            variables(new, &pieces).into_iter().partition(|&id| matching.old_of(id).is_some());
        let added: Vec<_> = added.into_iter().filter(|&id| is_used(id)).collect();
        let names = |ids: &[Id]| listed(ids.iter().map(|&id| new[id].name()));
        let counterpart = matching.old_of(id);
        let is_own_work = if is_generated(new, id) { existing.is_empty() } else { counterpart.is_none() };
        // The C runtime's own initialisers have no debug info.
        let is_written =
            || anyhow::Ok(!is_generated(new, id) && study.kind != Kind::ForeignCrate && new.entity(id)?.is_some());
        if is_own_work && (!added.is_empty() || is_written()?) {
            needed.push(id);
        } else if !added.is_empty() {
            let violation = Violation::new(
                Rule::Constructor,
                new[added[0]].name(),
                format!("adds {}, whose constructor is merged with old ones", names(&added)),
            )
            .at(new.place(added[0])?)
            .because("To run it would construct existing variables again, and lose their values.")
            .advise("Make it a static inside the function that uses it, which is constructed at first use.");
            findings.refuse(violation);
        } else if let Some(other) = counterpart.filter(|_| !study.job.rules.keep_values) {
            let differs = |&piece: &Id| matching.old_of(piece).is_some_and(|other| diff.cause(other, piece).is_some());
            let is_stateless = existing.is_empty() && is_generated(new, id);
            if !is_stateless
                && pieces.iter().any(differs)
                && !loose::is_same_set_up(study, &self::pieces(old, other), &pieces)?
            {
                let subject = if is_generated(new, id) { &existing[..] } else { &[id] };
                let summary = format!("changes the start-up code of {}", names(subject));
                let violation = Violation::new(Rule::InitialValue, new[subject[0]].name(), summary)
                    .at(new.place(subject[0])?)
                    .because("It has run already and never runs again, so that part of the fix would have no effect.")
                    .advise("Set the values in `hotfix_on_attach`, and accept the change with --keep-values.");
                findings.refuse(violation);
            }
        }
    }
    Ok(needed)
}
