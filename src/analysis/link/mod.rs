//! Copies what the changed code reaches into an image, and binds all else to the module.
//!
//! Whatever is copied keeps its address in the patch file, so references among those parts stay
//! right as they are. What the linker itself adds goes into an annex after them.

mod annex;
mod bind;
mod constants;
mod edge;
mod image;
mod thunk;
mod tls;
mod unwind;

pub use bind::ambiguous;

use super::select::Selection;
use super::{Findings, Study, initialisers, sections};
use crate::address::{FileAddress, Span};
use crate::elf::{Form, Section};
use crate::plan::{Image, Value};
use crate::program::{Class, Id, Pointer, Program, Reference, Route, Target, Word, names};
use crate::refusal::{Rule, Violation};
use anyhow::{Result, bail};
use image::Builder;
use rustc_hash::FxHashSet;

pub struct Linked {
    pub image: Image,
    /// Where each change's calls go.
    pub entries: Vec<FileAddress>,
    pub used: Used,
}

/// What the image's code can touch. Pairs are old, then new.
#[derive(Default)]
pub struct Used {
    pub called: Vec<(Id, Id)>,
    pub variables: Vec<(Id, Id)>,
    /// Old items that the patch only imports.
    pub declared: Vec<Id>,
    /// New items that are copied and replace nothing.
    pub added: Vec<Id>,
}

/// An address as a process will have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Location {
    value: Value,
    addend: i64,
}

impl Location {
    fn offset(self, by: i64) -> Self {
        match self.value {
            Value::Image(address) => Value::Image(address.offset(by)).into(),
            Value::Module(address) => Value::Module(address.offset(by)).into(),
            value => Self { value, addend: self.addend.wrapping_add(by) },
        }
    }
}

impl From<Value> for Location {
    fn from(value: Value) -> Self {
        Self { value, addend: 0 }
    }
}

struct Linker<'s, 'p, 'a> {
    study: &'s Study<'p, 'a>,
    old: &'p Program<'a>,
    new: &'p Program<'a>,
    selection: &'s Selection,
    findings: &'s mut Findings,
    image: Builder,
    bindings: bind::Bindings,
    constants: constants::Constants<'a>,
    arrays: Vec<(&'p Section, Span)>,
    frames: Vec<unwind::Pending>,
    reached: FxHashSet<Id>,
    /// Items, and unnamed constants, that are yet to be copied.
    work: Vec<Work>,
    unnamed: FxHashSet<Span>,
    /// Functions that a short jump leads to.
    short_targets: Vec<Id>,
    /// Constants that the function being copied takes from the patch, though they are unchanged.
    copies: FxHashSet<Id>,
    /// The item that is being copied, for messages.
    current: Option<Id>,
    used: Used,
}

enum Work {
    Item(Id),
    Unnamed(Span),
}

pub fn link(study: &Study, selection: &Selection, findings: &mut Findings) -> Result<Linked> {
    let mut linker = Linker {
        study,
        old: study.old,
        new: study.new,
        selection,
        findings,
        image: Builder::new(study.new.binary),
        bindings: bind::Bindings::new(study.old),
        constants: constants::Constants::default(),
        arrays: sections::gathered(study.old, study.new),
        frames: Vec::new(),
        reached: FxHashSet::default(),
        work: Vec::new(),
        unnamed: FxHashSet::default(),
        short_targets: Vec::new(),
        copies: FxHashSet::default(),
        current: None,
        used: Used::default(),
    };
    selection.changes.iter().for_each(|change| _ = linker.reach(change.new));
    let replacing = linker.reached.clone();
    linker.add_roots()?;
    linker.add_veneers()?;
    let entries = selection.changes.iter().map(|change| linker.entry(change)).collect::<Result<_>>()?;
    linker.write_frames()?;

    let Linker { image, mut used, reached, .. } = linker;
    used.added = study.new.ids().filter(|id| reached.contains(id) && !replacing.contains(id)).collect();
    for pairs in [&mut used.called, &mut used.variables] {
        pairs.sort_unstable();
        pairs.dedup();
    }
    used.declared.sort_unstable();
    used.declared.dedup();
    let mut image = image.finish(study.new)?;
    let is_new = |name: &&&str| !study.old.dynamic.needed.contains(name) && study.old.dynamic.soname != Some(name);
    image.libraries = study.new.dynamic.needed.iter().filter(is_new).map(|&name| name.into()).collect();
    // The folder that a built patch was made in means nothing where it is attached.
    let origin = study.job.search.root.as_ref().map(|_| study.new.binary.path());
    image.search_path =
        study.new.dynamic.search_folders(origin).map(|folder| folder.to_string_lossy().into()).collect();
    image.unwinder = crate::loader::unwinder_in(study.old.symbols);
    Ok(Linked { image, entries, used })
}

impl Linker<'_, '_, '_> {
    /// Hooks, exports and constructors, and all that they and the replaced functions reach.
    fn add_roots(&mut self) -> Result<()> {
        let new = self.new;
        for id in new.of_class(Class::Code).filter(|&id| new[id].symbol().contains("hotfix_on_") && new.is_entry(id)) {
            match names::without_parameters(&new[id].name()) {
                "hotfix_on_attach" => self.image.plan.on_attach = Some(self.reach(id)),
                "hotfix_on_detach" => self.image.plan.on_detach = Some(self.reach(id)),
                _ => {}
            }
        }
        for name in self.study.job.exports {
            let is_it = |&id: &Id| {
                new[id].is_named(name) || !new[id].symbols.is_empty() && names::is_called(&new[id].name(), name)
            };
            let is_new = |&id: &Id| {
                self.study.matching.old_of(id).is_none() && (new.is_entry(id) || new[id].class != Class::Code)
            };
            let Some(id) = new.ids().filter(is_new).find(is_it) else {
                bail!("--export names `{name}`, and {} adds no such function or variable", new.binary.name());
            };
            self.own(id)?;
            self.image.plan.exports.push((new[id].symbol().into(), new[id].span.start));
        }
        self.copy_all()?;
        let reached = &self.reached;
        for id in initialisers::needed(self.study, |id| reached.contains(&id), self.findings)? {
            let entry = self.reach(id);
            self.image.plan.constructors.push(entry);
        }
        self.copy_all()
    }

    /// Has item `id` copied, and gives its address.
    fn reach(&mut self, id: Id) -> FileAddress {
        if self.reached.insert(id) {
            self.work.push(Work::Item(id));
        }
        self.new[id].span.start
    }

    fn reach_unnamed(&mut self, span: Span) {
        if self.unnamed.insert(span) {
            self.work.push(Work::Unnamed(span));
        }
    }

    fn copy_all(&mut self) -> Result<()> {
        while let Some(work) = self.work.pop() {
            match work {
                Work::Item(id) => {
                    self.current = Some(id);
                    if self.new[id].class == Class::Code {
                        self.copy_code(id)?
                    } else {
                        self.copy_data(self.new[id].span)?
                    }
                }
                Work::Unnamed(span) => self.copy_data(span)?,
            }
        }
        Ok(())
    }

    fn copy_code(&mut self, id: Id) -> Result<()> {
        let new = self.new;
        self.image.copy(new[id].span);
        self.image.name(crate::elf::demangle(new[id].symbol()), new[id].span);
        if new.instructions(new[id].span).any(|instruction| instruction.is_invalid()) {
            return self.unsupported("has bytes that are no instructions");
        }
        self.copies = self.constants_to_copy(id)?;
        for reference in new.references(id) {
            self.copy_reference(id, reference)?;
        }
        self.copies.clear();
        self.check_thread_pointer(id)?;
        self.add_frames(id)
    }

    fn copy_reference(&mut self, function: Id, reference: &Reference) -> Result<()> {
        let target = self.new.target(reference);
        let array_end = sections::end_of(self.new, &self.arrays, function, target).map(Value::Module);
        let location = match (reference.route, target) {
            (Route::Slot, _) if let Some(end) = array_end => self.image.slot(&[end.into()]),
            (Route::Direct, _) if let Some(end) = array_end => end.into(),
            (Route::Slot, Target::ThreadLocal(model, variable)) => self.thread_local_slot(model, variable)?,
            (Route::Slot, _) => {
                let value = self.pointer_to(target)?;
                self.image.slot(&[value])
            }
            _ if reference.form == Form::Relative8 => return self.short_jump(target),
            _ if reference.is_branch() => self.callee(target)?,
            // The address of a stub stands for the function's in a fixed-address executable.
            (Route::Stub, _) => self.callee(target)?,
            (Route::Direct, Target::Import(symbol, offset)) => match self.copied_variable(symbol) {
                Some(variable) => variable.offset(offset),
                None => return self.detour(reference, target),
            },
            (Route::Direct, _) => self.address_in_code(function, reference)?,
        };
        self.image.fix(reference.at, reference.form, location);
        Ok(())
    }

    /// A short jump cannot be aimed elsewhere, so its target's place in the image must lead on.
    fn short_jump(&mut self, target: Target) -> Result<()> {
        match target {
            Target::Item(id, 0) if self.new[id].span.len() >= 5 && self.study.matching.old_of(id).is_some() => {
                self.short_targets.push(id)
            }
            Target::Item(id, _) if self.new[id].class == Class::Code => _ = self.reach(id),
            _ => return self.unsupported("makes a short jump to code that has no name"),
        }
        Ok(())
    }

    fn add_veneers(&mut self) -> Result<()> {
        for id in std::mem::take(&mut self.short_targets) {
            if self.reached.insert(id) {
                let to = self.callee(Target::Item(id, 0))?;
                self.image.veneer(self.new[id].span.start, to)?;
            }
        }
        Ok(())
    }

    fn copy_data(&mut self, span: Span) -> Result<()> {
        self.image.copy(span);
        self.new.words(span).iter().try_for_each(|word| self.copy_word(span, word))
    }

    fn copy_word(&mut self, holder: Span, word: &Word) -> Result<()> {
        let location = match (word.pointer, self.new.follow(word)) {
            (Pointer::Address(address), Target::Item(..) | Target::Unnamed(_)) if word.symbol == 0 => {
                self.address_in_data(holder, address)?
            }
            (_, target) => self.pointer_to(target)?,
        };
        self.image.fix(word.at, word.form, location);
        Ok(())
    }

    /// Refuses the item that is being copied. `fault` continues "`f` ...".
    fn unsupported(&mut self, fault: &str) -> Result<()> {
        self.refuse(
            Rule::Unsupported,
            fault,
            "hotfix cannot move it and be sure that it is right. Leave it out with --skip, or restart.",
        )
    }

    fn refuse(&mut self, rule: Rule, fault: &str, advice: &str) -> Result<()> {
        let name = self.current.map_or_else(|| "a constant".into(), |id| self.new[id].name());
        let place = self.current.map(|id| self.new.place(id)).transpose()?.flatten();
        self.findings
            .refuse(Violation::new(rule, &name, format!("needs `{name}`, which {fault}")).at(place).advise(advice));
        Ok(())
    }
}

/// Stands in for an address once the patch has been refused.
const NOWHERE: Location = Location { value: Value::Module(FileAddress(0)), addend: 0 };
