//! Patches, and functions in them, that would have no effect.

use super::select::Selection;
use super::{Findings, Kind, Study, listed};
use crate::program::{Class, Id, names};
use crate::refusal::{Rule, Violation};
use anyhow::Result;

/// Why a patch that replaces nothing does so.
pub fn explain(study: &Study, selection: &Selection) -> Violation {
    let (module, strays) = (study.old.binary.name(), strays(study, &[]));
    let violation = Violation::new(Rule::NoChange, study.new.binary.name(), "changes nothing");
    let mut held: Vec<_> = selection.held.iter().map(|&id| study.old[id].name()).collect();
    held.sort();
    let (consequence, advice) = if !strays.is_empty() {
        let names = strays.iter().map(|&id| study.new[id].name());
        let check = "Check the spelling, and that this is the right process; `hotfix symbols` lists its functions.";
        let advice =
            misspelt(study, &strays).first().map_or(check.into(), |(id, meant)| did_you_mean(study, *id, meant));
        (format!("{module} has no function {}.", listed(names)), advice)
    } else if held.is_empty() {
        let advice = "Check that the fix was saved and compiled, and that the process does not have it already.";
        (format!("Its functions are the same as those of {module}."), advice.into())
    } else {
        let advice =
            "Check --only and --skip. A fix in a function that never returns must move into one that it calls.";
        (format!("It differs only in {}, which would stay.", listed(held)), advice.into())
    };
    violation.because(consequence).advise(advice)
}

/// One misspelt function among others that match would leave the fix half done.
pub fn check_strays(study: &Study, linked: &[Id], findings: &mut Findings) -> Result<()> {
    let Study { old, new, .. } = study;
    let strays = strays(study, linked).into_iter().filter(|&id| new.is_exported(id) && !new[id].symbols[0].weak);
    let strays: Vec<_> = strays.filter(|_| study.kind != Kind::Rebuild).collect();
    for (id, meant) in misspelt(study, &strays) {
        let name = new[id].name();
        // The linker drops a file's unused functions, yet their debug info stays.
        if old.ask(|debug| debug.functions_named(new[id].symbol()))?.is_empty() {
            let violation = Violation::new(Rule::Unreachable, &name, format!("adds `{name}`, which nothing calls"));
            findings.refuse(violation.at(new.place(id)?).advise(did_you_mean(study, id, &meant)));
        }
    }
    if !strays.is_empty() {
        let names = listed(strays.iter().map(|&id| new[id].name()));
        findings.notes.push(format!("Left out, as {} lacks them and nothing calls them: {names}.", old.binary.name()));
    }
    Ok(())
}

/// The patch's functions that match nothing, and that nothing in it uses.
fn strays(study: &Study, linked: &[Id]) -> Vec<Id> {
    let Study { new, matching, kind, .. } = study;
    let unmatched = new.of_class(Class::Code).filter(|&id| matching.old_of(id).is_none() && new.is_entry(id));
    let public = unmatched.filter(|&id| *kind == Kind::Rebuild || new.is_exported(id));
    let is_unused = |&id: &Id| new.users(id).next().is_none() && new.holders(id).next().is_none();
    public.filter(|id| linked.binary_search(id).is_err()).filter(is_unused).collect()
}

/// Those of `strays` that are close to the name of an old function which the patch lacks, with that name.
fn misspelt(study: &Study, strays: &[Id]) -> Vec<(Id, String)> {
    let Study { old, new, matching, .. } = study;
    let lacking = old.of_class(Class::Code).filter(|&id| !strays.is_empty() && matching.new_of(id).is_none());
    let known: Vec<_> = lacking.filter(|&id| old.is_entry(id)).map(|id| old[id].name()).collect();
    let guess = |&id: &Id| Some((id, nearest(&new[id].name(), known.iter().map(String::as_str))?.to_owned()));
    strays.iter().take(64).filter_map(guess).collect()
}

fn did_you_mean(study: &Study, stray: Id, meant: &str) -> String {
    format!("Did you mean `{meant}` for `{}`?", study.new[stray].name())
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'n>(name: &str, candidates: impl Iterator<Item = &'n str>) -> Option<&'n str> {
    let name = Some(names::without_parameters(name)).filter(|name| name.len() < 256)?;
    let limit = (name.len() / 3).clamp(1, 3);
    let bare = candidates.map(|candidate| (names::without_parameters(candidate), candidate));
    let close = bare.filter(|(bare, _)| bare.len().abs_diff(name.len()) <= limit);
    let scored = close.map(|(bare, candidate)| (strsim::osa_distance(name, bare), candidate));
    scored.filter(|&(distance, _)| distance <= limit).min().map(|(_, candidate)| candidate)
}
