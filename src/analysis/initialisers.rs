//! Start-up code. None that has run is run again; a new constructor runs if it sets up only new variables.

use super::kind::Kind;
use super::outline::Outline;
use super::{Findings, Study, listed, loose};
use crate::program::{Class, Id, Program, names};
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

/// Whether the generated initialiser `news` does again what `olds` did. An object that only registers itself
/// has no variable to tell by.
fn repeats(study: &Study, olds: &[Id], news: &[Id]) -> Result<bool> {
    let (before, after) = (Outline::of(study.old, olds)?, Outline::of(study.new, news)?);
    Ok(variables(study.old, olds).into_iter().any(|id| study.matching.new_of(id).is_some())
        || !before.effects().is_disjoint(&after.effects()))
}

/// Whether an initialiser that will not run was meant to do anything that the module's have not done.
/// It sets up the variables `existing`, which the module has.
fn is_changed(study: &Study, olds: &[Id], news: &[Id], existing: &[Id]) -> Result<bool> {
    let Study { old, new, matching, diff, kind, .. } = study;
    let differs = |&piece: &Id| matching.old_of(piece).is_some_and(|other| diff.cause(other, piece).is_some());
    // A constructor of a new variable that nothing uses is not missed, unless it does more than build the variable.
    let acts = |program: &Program, pieces: &[Id]| {
        let built = variables(program, pieces).into_iter().map(|id| names::stem(program[id].symbol(), false));
        let built: Vec<_> = built.collect();
        anyhow::Ok(Outline::of(program, pieces)?.effects().iter().any(|name| !built.iter().any(|it| it == name)))
    };
    if !olds.is_empty() {
        let matters =
            || anyhow::Ok(!existing.is_empty() || !is_generated(new, news[0]) || acts(old, olds)? || acts(new, news)?);
        return Ok(news.iter().any(differs) && matters()? && !loose::is_same_set_up(study, olds, news)?);
    }
    if !is_generated(new, news[0]) {
        return Ok(false);
    }
    if existing.is_empty() {
        return acts(new, news);
    }
    // A part may repeat the definitions of variables that another file constructs.
    let constructed = variables(old, &Vec::from_iter(start_up_code(old)));
    let is_constructed = |&id: &Id| matching.old_of(id).is_some_and(|other| constructed.contains(&other));
    Ok(*kind == Kind::Rebuild && !matching.ambiguous.contains_key(&news[0]) || !existing.iter().all(is_constructed))
}

/// The patch's initialisers that must run, given a way to tell which new variables its code uses.
pub fn needed(study: &Study, is_used: impl Fn(Id) -> bool, findings: &mut Findings) -> Result<Vec<Id>> {
    let Study { old, new, matching, .. } = study;
    let mut needed = Vec::new();
    for id in new.initialisers() {
        let news = pieces(new, id);
        let olds = matching.old_of(id).map(|other| pieces(old, other)).unwrap_or_default();
        let (existing, added): (Vec<_>, Vec<_>) =
            variables(new, &news).into_iter().partition(|&id| matching.old_of(id).is_some());
        let added: Vec<_> = added.into_iter().filter(|&id| is_used(id)).collect();
        let names = |ids: &[Id]| listed(ids.iter().map(|&id| new[id].name()));
        let must_run = if is_generated(new, id) {
            !added.is_empty() && existing.is_empty() && !repeats(study, &olds, &news)?
        } else {
            // The C runtime's own initialisers have no debug info.
            olds.is_empty() && (!added.is_empty() || study.kind != Kind::ForeignCrate && new.entity(id)?.is_some())
        };
        if must_run {
            needed.push(id);
        } else if !added.is_empty() {
            let violation = Violation::new(
                Rule::Constructor,
                new[added[0]].name(),
                format!("adds {}, whose constructor is merged with old ones", names(&added)),
            )
            .at(new.place(added[0])?)
            .because(
                "To run it would construct existing variables again: they would lose their values, or register twice.",
            )
            .advise("Make it a static inside the function that uses it, which is constructed at first use.");
            findings.refuse(violation);
        } else if !study.job.rules.keep_values && is_changed(study, &olds, &news, &existing)? {
            let subject = if is_generated(new, id) && !existing.is_empty() { &existing[..] } else { &[id] };
            let (name, shown) = match is_generated(new, subject[0]) {
                true => (new.source_file(id)?, listed([new.source_file(id)?])),
                false => (new[subject[0]].name(), names(subject)),
            };
            let violation = Violation::new(Rule::InitialValue, name, format!("changes the start-up code of {shown}"))
                .at(new.place(subject[0])?)
                .because("Start-up is over and is not repeated, so that part of the fix would have no effect.")
                .advise("Do that work in `hotfix_on_attach`, and accept the change with --keep-values.");
            findings.refuse(violation);
        }
    }
    Ok(needed)
}
