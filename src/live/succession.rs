//! What a patch takes over from the version that it replaces, and what it must not change. Pure.

use super::ledger::{Kept, Loaded};
use crate::plan::{Image, Premise, Topic, Variable};
use crate::refusal::{Rule, Violation};
use hotfix_injector::Address;
use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Succession {
    /// Where each of the image's variables is, if the earlier version has it.
    pub inherited: Vec<Option<Address>>,
    /// Whether its constructors would only reset what it inherits.
    pub is_constructed: bool,
    /// Whether it has the same hooks, so that what they have set up stays and neither runs.
    pub takes_hooks: bool,
}

impl Succession {
    pub fn none(image: &Image) -> Self {
        Self { inherited: vec![None; image.variables.len()], ..Self::default() }
    }

    /// `hooks` is as in [`Loaded`].
    pub fn new(earlier: &Loaded, image: &Image, hooks: u64, violations: &mut Vec<Violation>) -> Self {
        let kept = counterparts(&earlier.variables, &image.variables);
        let pairs = || image.variables.iter().zip(&kept);
        let is_retyped =
            |(variable, kept): &(&Variable, &Option<&Kept>)| kept.is_some_and(|it| it.layout != variable.layout);
        let retyped: Vec<_> = pairs().filter(is_retyped).map(|(variable, _)| retyped(&variable.name)).collect();
        violations.extend(if retyped.is_empty() { broken_premises(earlier, image) } else { retyped });

        let constructed =
            |is_kept| pairs().find(|(variable, kept)| variable.is_constructed && kept.is_some() == is_kept);
        let (old, new) = (constructed(true), constructed(false));
        violations.extend(old.zip(new).map(|(old, new)| merged(&old.0.name, &new.0.name)));

        let must_undo = earlier.is_hooked && earlier.on_detach.is_some();
        let has_libraries = !image.bundled_eh_frames.is_empty() || !image.unpacked.is_empty();
        let takes_hooks = must_undo && earlier.hooks == hooks && !has_libraries;
        if must_undo && !takes_hooks && (image.on_attach.is_some() || kept.iter().any(Option::is_some)) {
            violations.push(undone());
        }
        Self {
            inherited: kept.iter().map(|kept| kept.map(|it| it.at)).collect(),
            is_constructed: old.is_some(),
            takes_hooks,
        }
    }
}

/// Statics of two of the module's files are not the same variable. One of a part may be that of any file.
fn counterparts<'k>(kept: &'k [Kept], variables: &[Variable]) -> Vec<Option<&'k Kept>> {
    let mut left: HashMap<_, Vec<_>> = HashMap::new();
    kept.iter().for_each(|kept| left.entry(kept.identity).or_default().push(kept));
    let mut found = vec![None; variables.len()];
    for exactly in [true, false] {
        for (variable, found) in variables.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
            let fits = |it: &&Kept| it.file == variable.file || !exactly && it.file.zip(variable.file).is_none();
            let Some(namesakes) = left.get_mut(&variable.identity) else { continue };
            *found = namesakes.iter().position(fits).map(|index| namesakes.remove(index));
        }
    }
    found
}

/// Several things may share a name, so a premise is broken only if none of its namesakes is as before.
fn broken_premises(earlier: &Loaded, image: &Image) -> Vec<Violation> {
    let holding: HashSet<_> = image.premises.iter().map(|premise| (premise.identity, premise.digest)).collect();
    let mut broken: HashSet<_> = earlier.premises.iter().filter(|it| !holding.contains(it)).map(|it| it.0).collect();
    let matters = |premise: &&Premise| premise.topic == Topic::Layout || !image.keeps_values;
    image.premises.iter().filter(matters).filter(|premise| broken.remove(&premise.identity)).map(changed).collect()
}

fn changed(Premise { topic, name, .. }: &Premise) -> Violation {
    let (rule, what, because, otherwise) = match topic {
        Topic::Layout => (Rule::Layout, "", "The process may hold data that this version would misread.", "restart"),
        Topic::InitialValue => (
            Rule::InitialValue,
            "the initial value of ",
            "The variable keeps its value from one version to the next, so that would have no effect.",
            "accept that with --keep-values",
        ),
        Topic::Referent => (
            Rule::ConstantInUse,
            "",
            "The process may hold a pointer that leads to the earlier one.",
            "give --keep-values if no such pointer is kept",
        ),
    };
    Violation::new(rule, name, format!("changes {what}`{name}`, which its earlier version added"))
        .because(because)
        .advise(format!("Give it a new name, and convert what exists in `hotfix_on_attach`; or {otherwise}."))
}

fn retyped(name: &str) -> Violation {
    Violation::new(Rule::VariableType, name, format!("changes the type of `{name}`, which its earlier version added"))
        .because("The variable keeps its value from one version to the next, and this one would misread it.")
        .advise("Give the variable a new name, or detach the earlier version first.")
}

fn merged(old: &str, new: &str) -> Violation {
    Violation::new(Rule::Constructor, new, format!("constructs the new `{new}` together with `{old}`"))
        .because(format!("`{old}` comes from the earlier version and keeps its value, so that code cannot run again."))
        .advise(format!("Make `{new}` a static inside a function."))
}

fn undone() -> Violation {
    Violation::new(Rule::Constructor, "hotfix_on_detach", "has other hooks, or another --arg, than its earlier version")
        .because("That version's `hotfix_on_detach` would run after the switch, and undo what this one relies on.")
        .advise("Detach the earlier version first.")
}
