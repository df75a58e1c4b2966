//! Which of the functions that differ get replaced.

use super::diff::{Cause, Node};
use super::kind::Kind;
use super::{Findings, Study, initialisers, listed, loose, matching};
use crate::elf::SymbolKind;
use crate::plan::Reason;
use crate::program::{Class, Id, Program, Use, names};
use crate::refusal::{Rule, Violation};
use anyhow::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Change {
    pub old: Id,
    pub new: Id,
    pub reason: Reason,
}

#[derive(Default)]
pub struct Selection {
    /// By old address.
    pub changes: Vec<Change>,
    /// Old functions that the patch holds just as they are.
    pub unchanged: Vec<Id>,
    /// Old functions that differ and stay all the same.
    pub held: FxHashSet<Id>,
    /// Old code that can still run, and that the patch does not vouch for: the old callers.
    pub staying: FxHashSet<Id>,
}

impl Selection {
    pub fn new(study: &Study, findings: &mut Findings) -> Result<Self> {
        let Study { old, new, matching, diff, job, .. } = study;
        let wishes = Wishes::resolve(study)?;
        let mut selection = Self::default();
        let start_up = initialisers::start_up_code(old);
        for (old_id, new_id) in matching.pairs(old).filter(|&(id, _)| old[id].class == Class::Code) {
            let is_wanted = wishes.allow(old_id);
            let Some(cause) = diff.cause(old_id, new_id) else {
                let is_compared = study.kind != Kind::ForeignCrate || new.is_exported(new_id);
                selection.unchanged.extend((is_wanted && is_compared).then_some(old_id));
                continue;
            };
            if start_up.contains(&old_id) || loose::is_system_code(study, old_id, new_id)? {
                continue;
            }
            let is_main = is_main(old, old_id);
            let is_lasting = !job.lasting.is_empty() && old.loops(old_id) && job.lasting.contains(&old[old_id].name());
            let is_spared = is_wanted
                && (is_main || is_lasting || old.never_returns(old_id))
                && loose::is_same(study, (old_id, new_id), cause)?;
            if is_spared {
                let name = old[old_id].name();
                findings
                    .notes
                    .push(format!("`{name}` never returns, and differs only in how it was compiled; it stays."));
            } else if is_wanted && is_main {
                findings.refuse(changed_main(study, old_id, new_id)?);
                continue;
            } else if is_wanted {
                selection.changes.push(Change { old: old_id, new: new_id, reason: diff.reason(cause) });
                continue;
            }
            selection.held.insert(old_id);
        }
        if !job.rules.only.is_empty() || !job.rules.skip.is_empty() {
            let left = selection.held.iter().filter(|&&id| !wishes.allow(id));
            let mut left: Vec<_> = left.map(|&id| old[id].name()).collect();
            left.sort();
            findings
                .notes
                .extend((!left.is_empty()).then(|| format!("Changed, and left out as asked: {}.", listed(left))));
        }
        selection.staying = selection.find_staying(study, &start_up);
        selection.check_identities(study, &wishes, findings)?;
        Ok(selection)
    }

    pub fn replaces(&self, old: Id) -> bool {
        self.changes.binary_search_by_key(&old, |change| change.old).is_ok()
    }

    fn find_staying(&self, study: &Study, start_up: &FxHashSet<Id>) -> FxHashSet<Id> {
        let Study { old, matching, diff, .. } = study;
        let same = diff.results().filter_map(|result| match result {
            (Node::Items(id, _), None) => Some(id),
            _ => None,
        });
        let mut is_same = vec![false; old.ids().count()];
        same.for_each(|id| is_same[id.index()] = true);
        let is_loose = |&id: &Id| {
            let is_vouched_for =
                is_same[id.index()] || matching.new_of(id).is_some() && study.kind != Kind::ForeignCrate;
            old[id].class == Class::Code && !is_vouched_for && !self.replaces(id) && !start_up.contains(&id)
        };
        let is_root = |&id: &Id| {
            old.is_open(id)
                || old[id].span.contains(old.binary.entry())
                || study.kind != Kind::Rebuild && old.is_entry(id)
        };
        let mut work: Vec<_> = old.ids().filter(is_loose).filter(is_root).chain(self.held.iter().copied()).collect();
        let mut staying: FxHashSet<_> = work.iter().copied().collect();
        while let Some(id) = work.pop() {
            let callees = old.references(id).iter().filter_map(|reference| reference.item);
            work.extend(callees.filter(is_loose).filter(|&callee| staying.insert(callee)));
        }
        staying
    }

    /// A pointer that live data holds must go on meaning the same function.
    fn check_identities(&self, study: &Study, wishes: &Wishes, findings: &mut Findings) -> Result<()> {
        let Study { old, new, matching, diff, .. } = study;
        let mut doubtful: Vec<_> =
            matching.doubtful.iter().copied().filter(|&id| old[id].class == Class::Code).collect();
        doubtful.sort_unstable();
        for id in
            doubtful.into_iter().filter(|&id| study.kind == Kind::Rebuild || self.replaces(id) || is_closure(old, id))
        {
            let is_adrift = matching.new_of(id).is_none() || matching.displaced.contains(&id);
            let is_unsettled = self.replaces(id) || is_adrift && wishes.allow(id);
            if is_unsettled && may_be_held(study, id) {
                let name = old[id].name();
                let violation = Violation::new(Rule::Ambiguous, &name, format!("leaves open which function `{name}` has become"))
                    .at(old.place(id)?)
                    .because("Closures are told apart by position, some were added, removed or moved, and the process may hold this one.")
                    .advise("Add, remove or move no closure in the function that has the one that you fix; put new ones in a new function.");
                findings.refuse(violation);
            }
        }
        for (id, twins) in matching.split.iter().filter(|(id, _)| wishes.allow(*id)) {
            let changed = twins.iter().filter(|&&twin| diff.cause(*id, twin).is_some());
            let changed: Vec<_> = changed.map(|&twin| new[twin].name()).collect();
            if !changed.is_empty() && (old.is_open(*id) || old.users(*id).any(|user| self.staying.contains(&user))) {
                findings.refuse(folded(old, *id, changed, twins.iter().map(|&twin| new[twin].name()))?);
            }
        }
        // LLVM drops the name of a folded twin; it shows when a pointer to one function now leads to its old double.
        let mut doubles = FxHashMap::default();
        let open_changes: Vec<_> = self.changes.iter().filter(|change| old.is_address_taken(change.old)).collect();
        for id in new.of_class(Class::Code).filter(|&id| !open_changes.is_empty() && matching.old_of(id).is_none()) {
            if new.is_entry(id) && new.is_rust(Some(id)) && new.is_address_taken(id) {
                doubles.insert(matching::shape(new, id), id);
            }
        }
        for change in open_changes.into_iter().filter(|_| !doubles.is_empty()) {
            if let Some(&double) = doubles.get(&matching::shape(old, change.old)) {
                let name = old[change.old].name();
                findings.refuse(folded(old, change.old, vec![name.clone()], [name, new[double].name()])?);
            }
        }
        for change in self.changes.iter().filter(|change| old[change.old].symbols[0].kind == SymbolKind::Resolver) {
            let name = old[change.old].name();
            let violation =
                Violation::new(Rule::Unreachable, &name, format!("changes how the ifunc `{name}` is resolved"))
                    .because("The loader has made its choice, and does not ask again.")
                    .advise(format!(
                        "Fix the implementations themselves, and leave the resolver out with --skip {name}."
                    ));
            findings.refuse(violation);
        }
        Ok(())
    }
}

/// Whether the process may hold a pointer to doubtful function `id`, or to a doubtful wrapper of it.
fn may_be_held(study: &Study, id: Id) -> bool {
    let (mut work, mut seen) = (vec![id], FxHashSet::from_iter([id]));
    while let Some(id) = work.pop() {
        if study.old.is_address_taken(id) {
            return true;
        }
        work.extend(study.old.users(id).filter(|user| study.matching.doubtful.contains(user) && seen.insert(*user)));
    }
    false
}

fn is_closure(program: &Program, id: Id) -> bool {
    names::is_positional(program[id].symbol())
}

fn folded(old: &Program, id: Id, changed: Vec<String>, all: impl IntoIterator<Item = String>) -> Result<Violation> {
    let summary = format!("changes {}, whose code the compiler shared among {}", listed(changed), listed(all));
    Ok(Violation::new(Rule::Ambiguous, old[id].name(), summary)
        .at(old.place(id)?)
        .because("They have one address, so a call through a pointer or from other code cannot be told apart.")
        .advise("Give them all the same fix, or fix their callers instead."))
}

/// C's `main`, or the Rust function that it starts.
fn is_main(program: &Program, id: Id) -> bool {
    let is_given_to_runtime = |(user, reference): (Id, &crate::program::Reference)| {
        program[user].is_named("main") && reference.how == Use::Address
    };
    program[id].is_named("main")
        || program.is_rust(Some(id))
            && program[id].name().ends_with("::main")
            && program.uses(id).any(is_given_to_runtime)
}

fn changed_main(study: &Study, old_id: Id, new_id: Id) -> Result<Violation> {
    let name = study.old[old_id].name();
    let mut advice = format!("Move the fix into a function that it calls, or leave it as it is with --skip {name}.");
    if let Some(command) = loose::compile_line(study, old_id)? {
        advice += &format!(" If you did not edit it, compile as the program was: {command}");
    }
    if study.old.is_rust(Some(old_id)) {
        advice += " If you did not edit it, keep the package's version number: a new one changes what rustc inlines.";
    }
    let reason =
        study.diff.cause(old_id, new_id).filter(|&cause| cause != Cause::Own).map(|cause| study.diff.reason(cause));
    let how = reason.filter(|reason| *reason != Reason::Code).map_or_else(String::new, |reason| format!(" ({reason})"));
    Ok(Violation::new(Rule::NeverReturns, &name, format!("changes `{name}`{how}"))
        .at(study.new.place(new_id)?)
        .because("It is running and will not be called again, so its new code would never run.")
        .advise(advice))
}

/// `--only` and `--skip`, as old functions.
struct Wishes {
    only: Option<FxHashSet<Id>>,
    skip: FxHashSet<Id>,
}

impl Wishes {
    fn resolve(study: &Study) -> Result<Self> {
        let (old, rules) = (study.old, study.job.rules);
        let wanted = old.of_class(Class::Code).filter(|_| !rules.only.is_empty() || !rules.skip.is_empty());
        let each_name = |id: Id| old[id].symbols.iter().map(move |symbol| (id, symbol.name));
        let names: Vec<_> = wanted
            .flat_map(each_name)
            .map(|(id, symbol)| (id, symbol, crate::elf::demangle(names::base(symbol))))
            .collect();
        let find = |typed: &[String], option: &str| {
            let mut found = FxHashSet::default();
            for typed in typed {
                let mut named = names
                    .iter()
                    .filter(|(_, symbol, shown)| symbol == typed || names::is_called(shown, typed))
                    .peekable();
                if named.peek().is_none() {
                    let nearest = super::nothing::nearest(
                        typed,
                        names.iter().map(|(.., shown)| names::without_parameters(shown)),
                    );
                    let hint = nearest.map_or("; an inlined one goes with its callers".into(), |name| {
                        format!("; did you mean `{name}`?")
                    });
                    bail!("{option} names `{typed}`, and {} has no such function{hint}", old.binary.name());
                }
                found.extend(named.map(|&(id, ..)| id));
            }
            Ok(found)
        };
        let only = Some(find(&rules.only, "--only")?).filter(|_| !rules.only.is_empty());
        Ok(Self { only, skip: find(&rules.skip, "--skip")? })
    }

    fn allow(&self, old: Id) -> bool {
        !self.skip.contains(&old) && self.only.as_ref().is_none_or(|only| only.contains(&old))
    }
}
