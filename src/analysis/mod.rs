//! From two files to a plan or a refusal: match, diff, select, check, link. No process is touched.

mod assumptions;
mod blocks;
mod bytes;
mod callers;
mod coverage;
mod diff;
mod edges;
mod effects;
mod imports;
mod initialisers;
mod kind;
mod lines;
mod link;
mod loose;
mod matching;
mod nothing;
mod once;
mod outline;
mod placements;
mod premises;
mod registers;
mod sections;
mod select;
mod storage;
mod trait_objects;
mod variables;
mod verdict;

pub use imports::find_imports;
pub use verdict::{Replaced, Rules, Verdict};

use crate::bundle::Libraries;
use crate::dwarf::{DebugFiles, DebugInfo, Search};
use crate::elf::Binary;
use crate::plan::{Plan, Replacement};
use crate::program::{Class, Id, Program};
use crate::refusal::{Refusal, Violation};
use anyhow::Result;
use diff::Diff;
use kind::Kind;
use matching::Matching;
use rustc_hash::FxHashSet;
use select::Selection;

/// What to analyse besides the two files.
pub struct Job<'a> {
    pub rules: &'a Rules,
    /// Where the module's debug info may be.
    pub search: Search,
    /// Names that later patches may use.
    pub exports: &'a [String],
    /// The patch's private libraries, whose names come before the process's.
    pub libraries: &'a Libraries,
    /// Whether calls in progress may go on into new code.
    pub calls_may_mix: bool,
    /// Functions that a thread was seen not to leave.
    pub lasting: &'a [String],
}

/// An accepted patch.
pub struct Analysis {
    pub verdict: Verdict,
    pub plan: Plan,
    /// Why the plan replaces nothing, if so. It may still undo an earlier patch.
    pub no_change: Option<Violation>,
}

/// The results of matching and diffing, which all later steps borrow.
struct Study<'p, 'a> {
    old: &'p Program<'a>,
    new: &'p Program<'a>,
    kind: Kind,
    matching: &'p Matching,
    diff: &'p Diff<'p, 'a>,
    job: &'p Job<'p>,
}

/// What the checks have to say.
#[derive(Default)]
struct Findings {
    violations: Vec<Violation>,
    notes: Vec<String>,
}

impl Findings {
    fn refuse(&mut self, violation: Violation) {
        self.violations.push(violation);
    }

    /// The notes, if there is no violation.
    fn settle(mut self, patch: &Binary) -> Result<Vec<String>> {
        let mut seen = FxHashSet::default();
        self.violations.retain(|violation| seen.insert((violation.summary.clone(), violation.place.clone())));
        self.violations.sort_by_key(|violation| violation.rule);
        if self.violations.is_empty() {
            return Ok(self.notes);
        }
        Err(Refusal { patch: patch.name(), violations: self.violations }.into())
    }
}

pub fn analyse(old: &Binary, new: &Binary, job: &Job) -> Result<Analysis> {
    let files = [DebugFiles::find(old, &job.search)?, DebugFiles::find(new, &Search::default())?];
    let is_large = is_large(new);
    let [old_debug, new_debug] = both(is_large, |side| DebugInfo::new(&files[side]))?;
    let symbols = both(is_large, |side| Ok(files[side].symbols()))?;
    let debug = [old_debug.as_ref(), new_debug.as_ref()];
    let [old, new] = both(is_large, |side| {
        debug[side].inspect(|debug| debug.index_dominant_unit());
        Program::read(files[side].module(), &symbols[side], debug[side])
    })?;
    if let Some(violation) = kind::other_program(&old, &new).or_else(|| coverage::unreadable(&old, &new, &files, job)) {
        return Err(violation.refuse(&new.binary.name()));
    }
    let kind = Kind::of(&old, &new);
    let matching = Matching::new(&old, &new, kind)?;
    let is_compared = |&(_, id): &(Id, Id)| kind != Kind::ForeignCrate || new.is_exported(id);
    let diff = Diff::new(
        &old,
        &new,
        &matching,
        job.libraries,
        matching.pairs(&old).filter(is_compared).chain(matching.split_pairs()),
    )?;
    Study { old: &old, new: &new, kind, matching: &matching, diff: &diff, job }.conclude()
}

fn is_large(patch: &Binary) -> bool {
    patch.data().len() > 1 << 18
}

/// Does `work` for the old side and the new, at once if that is worth a thread.
fn both<T: Send>(at_once: bool, work: impl Fn(usize) -> Result<T> + Sync) -> Result<[T; 2]> {
    if !at_once {
        return Ok([work(0)?, work(1)?]);
    }
    std::thread::scope(|scope| {
        let (new, old) = (crate::threads::spawn_aside(scope, || work(1))?, work(0));
        Ok([old?, new.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?])
    })
}

impl Study<'_, '_> {
    fn conclude(&self) -> Result<Analysis> {
        let mut findings = Findings::default();
        let selection = Selection::new(self, &mut findings)?;
        callers::check(self, &selection, &mut findings)?;
        variables::check(self, &selection, &mut findings)?;
        sections::check(self, &mut findings);
        trait_objects::check(self, &mut findings)?;
        once::check(self, &selection, &mut findings)?;
        let mut linked = link::link(self, &selection, &mut findings)?;
        storage::check(self, &selection, &linked.used.variables, &mut findings)?;
        coverage::check_types(self, &selection, &linked.used, &mut findings)?;
        let image = &linked.image;
        let does_something = !linked.entries.is_empty() || image.on_attach.is_some() || !image.exports.is_empty();
        if does_something {
            nothing::check_strays(self, &linked.used.added, &mut findings)?;
        }
        let notes = findings.settle(self.new.binary)?;

        premises::record(self, &selection.changes, &linked.used.added, &mut linked.image)?;
        let mut assumptions = assumptions::Assumptions::new(self, &linked.used.added);
        let (mut replacements, mut replaced) = (Vec::new(), Vec::new());
        for (change, entry) in selection.changes.iter().zip(linked.entries) {
            let (original, reason) = (self.old.original(change.old)?, change.reason.clone());
            replaced.push(Replaced {
                name: original.name.clone(),
                reason: reason.clone(),
                place: self.new.place(change.new)?,
            });
            replacements.push(Replacement {
                original,
                entry,
                reason,
                assumes: assumptions.of(change.old, change.new)?,
            });
        }
        let is_added = |&&id: &&Id| self.new.is_entry(id) || self.new[id].class == Class::Variable;
        let added = linked.used.added.iter().filter(is_added).map(|&id| self.new[id].name()).collect();
        let build_id = self.old.binary.build_id().into();
        let unchanged = selection.unchanged.iter().map(|&id| self.old[id].span.start).collect();
        Ok(Analysis {
            no_change: if does_something { None } else { Some(nothing::explain(self, &selection)) },
            verdict: Verdict { patch: self.new.binary.name(), module: self.old.binary.name(), replaced, added, notes },
            plan: Plan { build_id, replacements, unchanged, image: linked.image },
        })
    }
}

/// Names in backquotes, as in "`a`, `b` and 3 more".
fn listed(names: impl IntoIterator<Item = String>) -> String {
    const SHOWN: usize = 5;
    let mut seen = FxHashSet::default();
    let mut names: Vec<_> =
        names.into_iter().filter(|name| seen.insert(name.clone())).map(|name| format!("`{name}`")).collect();
    if names.len() > SHOWN + 1 {
        let more = names.drain(SHOWN..).count();
        names.push(format!("{more} more"));
    }
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}
