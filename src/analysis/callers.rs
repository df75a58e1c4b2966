//! Old callers that stay, and what they may have built in of the functions that are replaced.

use super::kind::Kind;
use super::matching::file_name;
use super::select::{Change, Selection};
use super::{Findings, Study, effects, listed, loose};
use crate::dwarf::{Entity, Language, UnitId};
use crate::elf::{Reach, demangle};
use crate::program::{Class, Id, names, source};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashMap;

struct Checker<'s, 'p, 'a> {
    study: &'s Study<'p, 'a>,
    selection: &'s Selection,
    /// The old callers of each unit, by address.
    staying: FxHashMap<UnitId, Vec<Id>>,
    /// Those of them that gcc's link-time optimisation made.
    linked_together: Vec<Id>,
    findings: &'s mut Findings,
}

/// What gcc calls the units of its link-time optimisation.
const LTO_UNIT: &str = "<artificial>";

pub fn check(study: &Study, selection: &Selection, findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, .. } = study;
    let mut staying = FxHashMap::<_, Vec<_>>::default();
    for id in old.ids().filter(|id| selection.staying.contains(id)) {
        if let Some(unit) = old.ask(|debug| debug.unit_at(old[id].span.start))? {
            staying.entry(unit).or_default().push(id);
        }
    }
    let mut linked_together = Vec::new();
    for (&unit, ids) in staying.iter().filter(|_| old.symbols.files().contains(&LTO_UNIT)) {
        if old.ask(|debug| Ok(debug.unit(unit)?.file == LTO_UNIT))? {
            linked_together.extend(ids);
        }
    }
    linked_together.sort_unstable();
    let mut checker = Checker { study, selection, staying, linked_together, findings };
    for change in &selection.changes {
        checker.check_change(change)?;
    }
    if study.kind != Kind::ForeignCrate {
        for id in new.of_class(Class::Code).filter(|&id| matching.old_of(id).is_none() && new.is_entry(id)) {
            checker.check_unmatched(id)?;
        }
    }
    checker.check_reachable()
}

impl Checker<'_, '_, '_> {
    fn check_change(&mut self, change: &Change) -> Result<()> {
        let Study { old, new, .. } = self.study;
        if self.staying.is_empty() {
            return Ok(());
        }
        let Some((function, unit)) = old.entity(change.old)?.zip(old.unit(change.old)?) else { return Ok(()) };
        // A header's function that PIC alone has changed leaves its copies in other files as right as they were.
        let cause = self
            .study
            .diff
            .cause(change.old, change.new)
            .filter(|_| new[change.new].symbols[0].weak && !is_own(&function));
        if let Some(cause) = cause
            && self.study.kind == Kind::Excerpt
            && loose::is_same_with_same_flags(self.study, (change.old, change.new), cause)?
        {
            return Ok(());
        }
        let name = old[change.old].name();
        let neighbours = self.neighbours(&function)?;
        let is_from_header =
            function.place.as_ref().is_none_or(|place| file_name(&place.file) != file_name(&unit.file));
        // gcc keeps to one unit unless its units say otherwise; LLVM's link-time inlining leaves no such mark.
        let may_travel = is_from_header || !source::is_gcc(&unit);
        if (may_travel || !neighbours.is_empty()) && self.check_copies(&name, &function, &neighbours)? {
            return Ok(());
        }
        if self.study.kind == Kind::Excerpt {
            self.check_helpers(change)?;
            self.check_aliases(change, &function)?;
        }
        let is_interposable = source::is_gcc(&unit)
            && !old.dynamic.is_executable
            && old.is_exported(change.old)
            && !unit.producer.contains("-fno-semantic-interposition");
        if neighbours.is_empty()
            || !unit.optimised
            || is_interposable
            || old[change.old].symbols[0].weak && unit.language == Language::C
        {
            return Ok(());
        }
        // What a rebuild no longer has was most likely renamed with its callee, and is no ground for a guess.
        let is_suspect = |id: &Id| self.study.kind != Kind::Rebuild || self.selection.held.contains(id);
        let neighbours: Vec<_> = neighbours.into_iter().filter(is_suspect).collect();
        let direct: Vec<_> = old.users(change.old).filter(|user| neighbours.contains(user)).collect();
        let (why, callers) = if neighbours.is_empty() {
            return Ok(());
        } else if effects::returns_constant(old, change.old) {
            ("returns a constant, which compilers build into callers without a trace", neighbours)
        } else if !source::is_gcc(&unit) && effects::is_pure(old, change.old) {
            ("has no side effects, so LLVM may have folded or dropped calls without a trace", neighbours)
        } else if !direct.is_empty()
            && (effects::has_private_convention(old, change.old)? || effects::has_private_convention(new, change.new)?)
        {
            ("was fitted by the compiler to the arguments that its callers pass", direct)
        } else {
            return Ok(());
        };
        self.suspect(&name, &function, why, &callers);
        Ok(())
    }

    /// The old callers that were optimised together with `function`.
    fn neighbours(&self, function: &Entity) -> Result<Vec<Id>> {
        let unit = self.study.old.ask(|debug| debug.unit(function.unit).map(Some))?;
        // After gcc's LTO, a file's own unit holds no code.
        let has_no_code = || self.study.old.ask(|debug| Ok(debug.functions_in(function.unit)?.is_empty()));
        if !self.linked_together.is_empty() && (unit.is_some_and(|unit| unit.file == LTO_UNIT) || has_no_code()?) {
            return Ok(self.linked_together.clone());
        }
        Ok(self.staying.get(&function.unit).cloned().unwrap_or_default())
    }

    /// Refuses if old callers have `function` inlined or cloned, and says whether it did.
    fn check_copies(&mut self, name: &str, function: &Entity, neighbours: &[Id]) -> Result<bool> {
        let old = self.study.old;
        let inlining = old.ask(|debug| debug.inlining(function))?;
        let stays = |id: &Id| self.selection.staying.contains(id);
        let holders: Vec<_> = inlining.callers.iter().filter_map(|&entry| old.item_at(entry)).filter(stays).collect();
        let symbol = function.linkage_name.as_ref().unwrap_or(&function.name);
        let is_clone = |&&id: &&Id| !old.is_entry(id) && names::base(old[id].symbol()) == symbol;
        let clone_users: Vec<_> =
            neighbours.iter().filter(is_clone).flat_map(|&clone| old.users(clone)).filter(stays).collect();
        let (fault, callers) = if !clone_users.is_empty() {
            ("call a specialised copy of it", &clone_users[..])
        } else if !holders.is_empty() {
            ("have it inlined", &holders[..])
        } else if inlining.declared && inlining.callers.is_empty() && !neighbours.is_empty() {
            ("may have it inlined, as the compiler did that somewhere and left no trace", neighbours)
        } else {
            return Ok(false);
        };
        let violation = Violation::new(
            Rule::OldCaller,
            name,
            format!("changes `{name}`, but not the callers that {fault}: {}", self.names(callers)),
        )
        .at(function.place.clone())
        .because("They would go on running the old code.")
        .advise(self.way_forward(function, callers));
        self.findings.refuse(violation);
        Ok(true)
    }

    /// A function that the patch seems to add may exist inlined or cloned, or with other parameters.
    fn check_unmatched(&mut self, id: Id) -> Result<()> {
        let Study { old, new, matching, .. } = self.study;
        let symbol = names::base(new[id].symbol());
        if symbol.starts_with("_Z") && !names::is_rust(symbol) && !new[id].symbols[0].weak {
            self.check_overload(id)?;
        }
        if let Some(rivals) =
            matching.ambiguous.get(&id).filter(|_| self.study.kind == Kind::Excerpt && !names::is_positional(symbol))
        {
            self.findings.refuse(super::link::ambiguous(self.study, id, rivals)?);
        } else if self.study.kind == Kind::Excerpt && !new[id].symbols[0].weak && !symbol.starts_with("hotfix_on_") {
            let is_stranger = self.is_stranger(id)?;
            let own_file = new.source_file(id)?;
            for function in old.ask(|debug| debug.functions_named(symbol))? {
                let is_it = is_stranger || file_name(&function.unit_file) == file_name(&own_file);
                if is_it && is_own(&function) {
                    let (name, neighbours) = (new[id].name(), self.neighbours(&function)?);
                    let has_vanished =
                        function.entry.is_none() && function.external && !self.linked_together.is_empty();
                    if !self.check_copies(&name, &function, &neighbours)? && has_vanished && !neighbours.is_empty() {
                        self.suspect(
                            &name,
                            &function,
                            "link-time optimisation dropped or built in without a trace",
                            &neighbours,
                        );
                    }
                }
            }
        }
        Ok(())
    }

    fn is_stranger(&self, id: Id) -> Result<bool> {
        let file = self.study.new.source_file(id)?;
        Ok(!self.study.matching.homes.iter().any(|home| file_name(home) == file_name(&file)))
    }

    /// In C++ a changed signature makes a new symbol, while the old one keeps its callers.
    fn check_overload(&mut self, id: Id) -> Result<()> {
        let Study { old, new, matching, .. } = self.study;
        let shown = new[id].name();
        let bare = names::without_parameters(&shown);
        let last = bare.rsplit("::").next().unwrap_or(bare);
        let is_called_anew = new.users(id).next().is_some();
        for other in old
            .of_class(Class::Code)
            .filter(|&other| old[other].symbol().contains(last) && matching.new_of(other).is_none())
        {
            let other_shown = old[other].name();
            let is_still_used =
                old.is_open(other) || old.users(other).any(|user| self.selection.staying.contains(&user));
            // A part may add an overload for its own use; a file that had the old one would still hold it.
            let is_dropped = self.study.kind == Kind::Rebuild
                || !is_called_anew
                || file_name(&old.source_file(other)?) == file_name(&new.source_file(id)?);
            if old.is_entry(other)
                && other_shown != shown
                && names::without_parameters(&other_shown) == bare
                && is_dropped
            {
                let consequence = if is_still_used {
                    "Its callers would go on running the old one."
                } else {
                    "Calls in progress were made with the old one."
                };
                let violation = Violation::new(
                    Rule::Signature,
                    bare,
                    format!("changes the signature of `{other_shown}` to `{shown}`"),
                )
                .at(new.place(id)?)
                .because(consequence)
                .advise("Keep the signature, and put the new code in a function with a new name that it calls.");
                self.findings.refuse(violation);
            }
        }
        Ok(())
    }

    /// A helper that a part defines and inlines may be a fixed version of one that other callers hold.
    fn check_helpers(&mut self, change: &Change) -> Result<()> {
        let Study { old, new, .. } = self.study;
        if !self.is_stranger(change.new)? {
            return Ok(());
        }
        for helper in new.ask(|debug| debug.inlined_in(new[change.new].span.start))?.into_iter().filter(is_own) {
            let symbol = helper.linkage_name.as_ref().unwrap_or(&helper.name);
            let originals = old.ask(|debug| debug.functions_named(symbol))?.into_iter();
            for original in originals.filter(|original| self.study.matching.homes.contains(&original.unit_file)) {
                let entry = original.entry.and_then(|entry| old.item_at(entry));
                if entry.is_some_and(|entry| self.study.matching.new_of(entry).is_some()) {
                    continue;
                }
                let inlined = old
                    .ask(|debug| debug.inlining(&original))?
                    .callers
                    .into_iter()
                    .filter_map(|entry| old.item_at(entry));
                let callers = inlined.chain(entry.into_iter().flat_map(|entry| old.users(entry)));
                let callers: Vec<_> = callers.filter(|id| self.selection.staying.contains(id)).collect();
                if !callers.is_empty() {
                    self.suspect(
                        &demangle(symbol),
                        &original,
                        "the patch has only inlined, so that a change to it cannot be seen",
                        &callers,
                    );
                }
            }
        }
        Ok(())
    }

    /// Code with several names may be several source functions that the compiler folded.
    fn check_aliases(&mut self, change: &Change, function: &Entity) -> Result<()> {
        let Study { old, new, .. } = self.study;
        let others = old[change.old].symbols.iter().map(|symbol| names::plain(symbol.name));
        for other in others.filter(|&name| !new[change.new].is_named(name) && !name.starts_with("_Z")) {
            if !old.ask(|debug| debug.functions_named(other))?.is_empty() {
                let why = format!("the compiler folded with `{other}`, which would change too");
                self.suspect(&new[change.new].name(), function, &why, &old.users(change.old).collect::<Vec<_>>());
            }
        }
        Ok(())
    }

    fn suspect(&mut self, name: &str, function: &Entity, why: &str, callers: &[Id]) {
        if self.study.job.rules.trust_callers {
            return;
        }
        let violation = Violation::new(Rule::OldCaller, name, format!("changes `{name}`, which {why}"))
            .at(function.place.clone())
            .because(format!("Code that stays may still act on the old one: {}.", self.names(callers)))
            .advise(self.way_forward(function, callers) + " If you know that none does, use --trust-callers.");
        self.findings.refuse(violation);
    }

    fn way_forward(&self, function: &Entity, callers: &[Id]) -> String {
        let is_kept = |&id: &Id| self.selection.held.contains(&id) || !self.study.old.is_entry(id);
        if callers.iter().all(is_kept) && !self.selection.held.is_empty() {
            "Replace those callers too; if one never returns, the fix needs a restart.".into()
        } else if self.study.kind == Kind::Rebuild {
            "The new build no longer has those callers, yet the process may call them. Keep them in it.".into()
        } else {
            format!(
                "Make the patch from the whole of {}, or attach the rebuilt {}.",
                file_name(&function.unit_file),
                self.study.old.binary.name()
            )
        }
    }

    fn names(&self, ids: &[Id]) -> String {
        listed(ids.iter().map(|&id| self.study.old[id].name()))
    }

    /// A fix that nothing calls would be a success that changes nothing.
    fn check_reachable(&mut self) -> Result<()> {
        let (old, changes) = (self.study.old, &self.selection.changes);
        let is_dead =
            |change: &&Change| !old.is_open(change.old) && old.users(change.old).all(|user| user == change.old);
        let all_dead = changes.iter().all(|change| is_dead(&change));
        for change in changes.iter().filter(is_dead) {
            let name = old[change.old].name();
            let is_public = old[change.old].symbols[0].reach != Reach::File;
            let is_alone = all_dead
                || is_public
                    && self.study.kind == Kind::Excerpt
                    && self.is_stranger(change.new)?
                    && self.study.new.users(change.new).next().is_none();
            if is_alone && !self.findings.violations.iter().any(|violation| violation.subject == name) {
                let violation =
                    Violation::new(Rule::Unreachable, &name, format!("changes `{name}`, which nothing calls"))
                        .at(old.place(change.old)?)
                        .because(
                            "It is unused, or the compiler built it into its callers, so the fix would have no effect.",
                        )
                        .advise(format!(
                            "Make the patch from its callers' files too, or attach the rebuilt {}.",
                            old.binary.name()
                        ));
                self.findings.refuse(violation);
            }
        }
        Ok(())
    }
}

/// Whether the function is written in the file that was compiled, rather than in a header.
fn is_own(function: &Entity) -> bool {
    function.place.as_ref().is_some_and(|place| file_name(&place.file) == file_name(&function.unit_file))
}
