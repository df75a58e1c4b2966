//! Why a patch would change nothing.

use super::select::Selection;
use super::{Study, listed};
use crate::program::{Class, Id, names};
use crate::refusal::{Rule, Violation};
use anyhow::Result;

pub fn explain(study: &Study, selection: &Selection) -> Result<Violation> {
    let Study { old, new, matching, .. } = study;
    let module = old.binary.name();
    let is_stray = |&id: &Id| new.is_entry(id) && matching.old_of(id).is_none() && new.users(id).next().is_none();
    let strays = new
        .of_class(Class::Code)
        .filter(is_stray)
        .filter(|&id| study.kind != super::Kind::ForeignCrate || new.is_exported(id));
    let strays: Vec<_> = strays.map(|id| new[id].name()).collect();
    let violation = Violation::new(Rule::NoChange, new.binary.name(), "changes nothing");
    if let Some(stray) = strays.first() {
        let known: Vec<_> = old.of_class(Class::Code).filter(|&id| old.is_entry(id)).map(|id| old[id].name()).collect();
        let guess = |stray: &String| Some((stray.clone(), nearest(stray, known.iter().map(String::as_str))?));
        let advice = match strays.iter().take(16).find_map(guess) {
            Some((stray, nearest)) => format!("Did you mean `{nearest}` for `{stray}`?"),
            None => {
                "Check the spelling, and that this is the right process; `hotfix symbols` lists its functions.".into()
            }
        };
        let violation = Violation { subject: stray.clone(), ..violation };
        return Ok(violation.because(format!("{module} has no function {}.", listed(strays))).advise(advice));
    }
    let mut held: Vec<_> = selection.held.iter().map(|&id| old[id].name()).collect();
    held.sort();
    Ok(match held.is_empty() {
        true => violation
            .because(format!("Its functions are the same as those of {module}."))
            .advise("Check that the fix was saved and compiled, and that the process does not have it already."),
        false => violation.because(format!("It differs only in {}, which would stay.", listed(held))).advise(
            "Check --only and --skip. A fix in a function that never returns must move into one that it calls.",
        ),
    })
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'n>(name: &str, candidates: impl Iterator<Item = &'n str>) -> Option<&'n str> {
    let name = names::without_parameters(name);
    let limit = (name.len() / 3).clamp(1, 4);
    let close = candidates.filter(|candidate| {
        names::without_parameters(candidate).len().abs_diff(name.len()) <= limit && name.len() < 256
    });
    let scored = close.map(|candidate| (strsim::osa_distance(name, names::without_parameters(candidate)), candidate));
    scored.filter(|&(distance, _)| distance <= limit).min().map(|(_, candidate)| candidate)
}
