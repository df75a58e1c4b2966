//! What a patch leaves in the process besides its code, so that its next version can be held to it.
//!
//! Two versions are never at hand together. Each is therefore reduced to fingerprints that do not depend on where
//! the linker put things.

use super::Study;
use super::bytes::{is_text, location};
use super::coverage::entities;
use super::select::Change;
use crate::address::{FileAddress, Span};
use crate::plan::{Image, Premise, Topic, fingerprint};
use crate::program::{Class, Id, Program, Target, TlsVariable, Use, names};
use crate::types;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// Fills in `image`'s premises and hooks. `added` is what it holds besides the changed functions, sorted.
pub fn record(study: &Study, changes: &[Change], added: &[Id], image: &mut Image) -> Result<()> {
    let (new, own) = (study.new, Own { study, added });
    let functions =
        || changes.iter().map(|it| it.new).chain(added.iter().copied()).filter(|&id| new[id].class == Class::Code);
    let addressed = functions().flat_map(|id| new.references(id)).filter(|reference| reference.how == Use::Address);
    let addressed = addressed.map(|reference| new.target(reference)).flat_map(|target| own.handed_out(target));
    let variables = || added.iter().copied().filter(|&id| new[id].class == Class::Variable);
    for (id, digest) in own.closure(addressed.chain(variables())) {
        let topic = if new[id].class == Class::Variable { Topic::InitialValue } else { Topic::Referent };
        // Numbers tell statics apart within one build only.
        let symbol = names::without_number(new[id].symbol());
        image.premises.push(Premise::new(topic, new[id].name(), symbol, digest));
    }
    for id in variables() {
        let Some(entity) = new.entity(id)? else { continue };
        for (name, value) in new.ask(|debug| types::enumerators_of(debug, &entity))? {
            let (key, digest) = (format!("{} {name}", entity.name), fingerprint(&value.to_le_bytes()));
            image.premises.push(Premise::new(Topic::Layout, name, &key, digest));
        }
    }
    if let (Some(old), Some(debug)) = (study.old.debug, new.debug) {
        let replaced = entities(study.old, changes.iter().map(|change| change.old))?;
        for (name, digest) in types::added_records((old, &replaced), (debug, &entities(new, functions())?))? {
            image.premises.push(Premise::new(Topic::Layout, name.clone(), &name, digest));
        }
    }
    image.premises.sort_unstable();
    image.premises.dedup();

    let at = |entries: &[FileAddress]| own.closure(entries.iter().filter_map(|&entry| new.item_at(entry)));
    let hooks = at(&Vec::from_iter(image.on_attach.into_iter().chain(image.on_detach)));
    let is_variable = |id: Id| new[id].class == Class::Variable;
    let hooks = hooks.iter().filter(|&&(id, _)| !is_variable(id)).flat_map(|(_, digest)| digest.to_le_bytes());
    image.hooks = fingerprint(&Vec::from_iter(hooks));
    let constructed = FxHashSet::from_iter(at(&image.constructors).into_iter().map(|(id, _)| new[id].span.start));
    image
        .variables
        .iter_mut()
        .for_each(|variable| variable.is_constructed = constructed.contains(&variable.span.start));
    image.keeps_values = study.job.rules.keep_values;
    Ok(())
}

/// The items that only the patch has.
struct Own<'s, 'p, 'a> {
    study: &'s Study<'p, 'a>,
    added: &'s [Id],
}

/// An item's bytes, with each address replaced by what it names.
struct Description<'p, 'a> {
    program: &'p Program<'a>,
    text: Vec<u8>,
    named: Vec<Id>,
    constants: FxHashSet<FileAddress>,
    pending: Vec<Span>,
}

impl Own<'_, '_, '_> {
    fn contains(&self, id: Id) -> bool {
        self.added.binary_search(&id).is_ok() && self.study.matching.old_of(id).is_none()
    }

    /// The functions that whoever is given `target` can call: itself, or those of a table such as a vtable.
    fn handed_out(&self, target: Target) -> Vec<Id> {
        let new = self.study.new;
        let function = |target| match target {
            Target::Item(id, 0) if new[id].class == Class::Code => Some(id),
            _ => None,
        };
        let table = new.constant_at(target).map(|start| new.constant_extent(start, true));
        let held = table.into_iter().flat_map(|table| new.words(table)).filter_map(|word| function(new.follow(word)));
        held.chain(function(target)).collect()
    }

    /// Each own item that `roots` lead to, with its fingerprint.
    fn closure(&self, roots: impl Iterator<Item = Id>) -> Vec<(Id, u64)> {
        let (mut work, mut seen, mut found) = (Vec::from_iter(roots), FxHashSet::default(), Vec::new());
        while let Some(id) = work.pop() {
            if self.contains(id) && seen.insert(id) {
                let description = Description::of(self.study.new, id);
                found.push((id, fingerprint(&description.text)));
                work.extend(description.named);
            }
        }
        found
    }
}

impl<'p, 'a> Description<'p, 'a> {
    fn of(program: &'p Program<'a>, id: Id) -> Self {
        let (text, named, constants, pending) = Default::default();
        let mut description = Self { program, text, named, constants, pending };
        let fields = program.references(id).iter();
        let fields = fields.map(|it| (Span::new(it.at, it.form.width()), program.target(it), it.how));
        description.add(program[id].span, fields, program.is_rust(Some(id)));
        while let Some(span) = description.pending.pop() {
            description.add(span, std::iter::empty(), program.is_rust(Some(id)));
        }
        description
    }

    fn add(&mut self, span: Span, references: impl Iterator<Item = (Span, Target, Use)>, in_rust: bool) {
        let program = self.program;
        let mut bytes = program.bytes(span).to_vec();
        let words = program.words(span).iter().map(|word| (word.span(), program.follow(word), Use::Address));
        for (field, target, how) in references.chain(words) {
            bytes
                .iter_mut()
                .skip(field.start.since(span.start) as usize)
                .take(field.len() as usize)
                .for_each(|b| *b = 0);
            self.mention(target, how, in_rust);
        }
        // Padding follows a constant, and a variable that is all zero has no bytes in the file.
        self.text.extend(&bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]);
    }

    fn mention(&mut self, target: Target, how: Use, in_rust: bool) {
        let program = self.program;
        let (name, offset) = match target {
            Target::Item(id, offset) | Target::ThreadLocal(_, Some(TlsVariable::Item(id, offset))) => {
                self.named.push(id);
                (names::stem(program[id].symbol(), program[id].class == Class::Code), offset)
            }
            Target::Import(symbol, offset) => (program.import_name(symbol).into(), offset),
            Target::Unnamed(at) if location(program, at).is_none() && self.constants.insert(at) => {
                self.pending.extend(program.constant_at(target).map(|start| match how {
                    Use::Access(len) => Span::new(start, len.into()),
                    _ => match program.c_string(start).filter(|_| !in_rust) {
                        Some(string) if is_text(string) => Span::new(start, string.len() as u64),
                        _ => program.extent(start),
                    },
                }));
                return;
            }
            _ => return,
        };
        self.text.extend(name.bytes().chain(offset.to_le_bytes()));
    }
}
