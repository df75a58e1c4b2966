//! Where each name is in the process: in the module if it has it, else in a library, else in the image.

use super::{Linker, Location, NOWHERE};
use crate::address::{FileAddress, Span};
use crate::analysis::kind::Kind;
use crate::analysis::registers::{Bound, clobbered};
use crate::analysis::{Study, effects, listed};
use crate::elf::{Reach, SymbolKind, demangle};
use crate::plan::{self, Import, ImportKind, Value, Variable};
use crate::program::{Class, Id, Pointer, Program, Region, Route, Target, names, source};
use crate::refusal::{Rule, Violation};
use crate::types;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

/// How the module's own code reaches names, which new code does likewise: another module may interpose them.
pub struct Bindings {
    /// GOT slots that are filled at start-up, by dynamic symbol and by ifunc resolver.
    slots: FxHashMap<u32, FileAddress>,
    resolved: FxHashMap<FileAddress, FileAddress>,
    /// PLT stubs by dynamic symbol.
    stubs: FxHashMap<u32, FileAddress>,
    copies: FxHashMap<u32, FileAddress>,
    /// The old item for each of the patch's imports that was looked up.
    private: FxHashMap<u32, Option<Id>>,
    variables: FxHashMap<Id, u32>,
}

impl Bindings {
    pub fn new(old: &Program) -> Self {
        let (mut slots, mut resolved) = (FxHashMap::default(), FxHashMap::default());
        for word in old.all_words().iter().filter(|word| !word.lazy) {
            match word.pointer {
                Pointer::Address(_) if word.symbol == 0 => {}
                _ if !old.is_in(word.at, Region::Got) => {}
                Pointer::Resolved(resolver) => _ = resolved.insert(resolver, word.at),
                Pointer::Address(_) | Pointer::Import { addend: 0 } => _ = slots.insert(word.symbol, word.at),
                _ => {}
            }
        }
        let stubs = old.ids().flat_map(|id| old.references(id)).filter(|reference| reference.route == Route::Stub);
        let stubs: FxHashSet<_> = stubs.map(|reference| reference.address).collect();
        let copy =
            |id: Id| if let Class::Copy(symbol) = old[id].class { Some((symbol, old[id].span.start)) } else { None };
        Self {
            slots,
            resolved,
            stubs: stubs.into_iter().filter_map(|stub| Some((old.slot_of_stub(stub)?.symbol, stub))).collect(),
            copies: old.ids().filter_map(copy).collect(),
            private: FxHashMap::default(),
            variables: FxHashMap::default(),
        }
    }
}

impl Linker<'_, '_, '_> {
    /// The old item that new code must use for `id`; with none, it uses the patch's own.
    pub(super) fn bound(&self, id: Id) -> Option<Id> {
        let (new, old_id) = (self.new, self.study.matching.old_of(id)?);
        // The addresses of labels are of use only to the copy of the function that has them.
        let has_labels = || {
            let mut targets = new.words(new[id].span).iter().map(|word| new.follow(word));
            targets.any(|target| matches!(target, Target::Item(to, 1..) if new[to].class == Class::Code))
        };
        let is_own = new[id].class == Class::Constant && (self.study.diff.cause(old_id, id).is_some() || has_labels());
        (!is_own && !self.copies.contains(&id)).then_some(old_id)
    }

    /// The address of `offset` bytes into item `id`.
    pub(super) fn item(&mut self, id: Id, offset: i64) -> Result<Location> {
        let is_label = self.new[id].class == Class::Code && offset != 0;
        let Some(old_id) = self.bound(id).filter(|_| !is_label) else { return Ok(self.own(id)?.offset(offset)) };
        match self.new[id].class {
            Class::Code => self.used.called.push((old_id, id)),
            Class::Variable => self.used.variables.push((old_id, id)),
            _ => {}
        }
        Ok(self.old_address(old_id).offset(offset))
    }

    /// The address of the patch's own copy of `id`.
    pub(super) fn own(&mut self, id: Id) -> Result<Location> {
        let start = self.reach(id);
        if self.new[id].class != Class::Variable {
            return Ok(Value::Image(start).into());
        }
        if !self.bindings.variables.contains_key(&id) {
            if let Some(rivals) = self.study.matching.ambiguous.get(&id) {
                self.findings.refuse(ambiguous(self.study, id, rivals)?);
            }
            let variable = self.describe_variable(id)?;
            self.bindings.variables.insert(id, self.image.plan.variables.len() as u32);
            self.image.plan.variables.push(variable);
        }
        Ok(Value::Variable(self.bindings.variables[&id]).into())
    }

    fn describe_variable(&mut self, id: Id) -> Result<Variable> {
        let (new, span) = (self.new, self.new[id].span);
        let entity = new.entity(id)?;
        let scope = entity.as_ref().map(|entity| entity.qualified_name()).unwrap_or_default();
        let identity = plan::digest([scope.as_bytes(), names::stem(new[id].symbol(), false).as_bytes()]);
        let home = new[id].symbols.first().map(|symbol| symbol.file);
        let home =
            home.filter(|file| !file.is_empty() && !new.is_rust(None) && self.old.symbols.files().contains(file));
        let file = home.map(|file| plan::fingerprint(file.as_bytes()));
        let layout = entity.map(|entity| new.ask(|debug| types::layout_digest(debug, &entity))).transpose()?;
        let layout = plan::digest([&layout.unwrap_or_default()[..], &span.len().to_le_bytes()]);
        Ok(Variable { name: new[id].name(), identity, file, layout, is_constructed: false, span })
    }

    /// The address that the module's own code has for old item `id`.
    fn old_address(&mut self, id: Id) -> Location {
        let start = self.old[id].span.start;
        if self.old[id].symbols.iter().any(|symbol| symbol.kind == SymbolKind::Resolver) {
            return self.ifunc(id);
        }
        let slot = self.dynamic_symbols(id).find_map(|symbol| self.bindings.slots.get(&symbol));
        let own = slot.map(|&slot| Value::ModuleWord(slot).into());
        own.or_else(|| self.interposable(id)).unwrap_or(Value::Module(start).into())
    }

    /// A library's exported variable that its own code has never used. The executable may have a copy that counts.
    fn interposable(&mut self, id: Id) -> Option<Location> {
        let (old, new) = (self.old, self.new);
        if old.dynamic.is_executable || old[id].class != Class::Variable || old.users(id).next().is_some() {
            return None;
        }
        let mut symbols = self.dynamic_symbols(id).filter_map(|symbol| new.dynamic_index(old.import_name(symbol)));
        let symbol = symbols.find(|&symbol| new.all_words().iter().any(|word| word.symbol == symbol));
        drop(symbols);
        Some(self.library_symbol(symbol?, ImportKind::Address))
    }

    fn dynamic_symbols(&self, id: Id) -> impl Iterator<Item = u32> {
        let public = self.old[id].symbols.iter().filter(|symbol| symbol.reach == Reach::Everyone);
        public.filter_map(|symbol| self.old.dynamic_index(symbol.name))
    }

    fn ifunc(&mut self, resolver: Id) -> Location {
        let (name, start) = (self.old[resolver].symbol().into(), self.old[resolver].span.start);
        match self.bindings.resolved.get(&start) {
            Some(&slot) => Value::ModuleWord(slot).into(),
            None => self.image.import(Import {
                name,
                version: None,
                weak: false,
                kind: ImportKind::Address,
                resolver: Some(start),
            }),
        }
    }

    /// The value of a pointer to `target`.
    pub(super) fn pointer_to(&mut self, target: Target) -> Result<Location> {
        match target {
            Target::Item(id, offset) => self.item(id, offset),
            Target::Import(symbol, addend) => Ok(self.import(symbol)?.offset(addend)),
            Target::Unnamed(address) => self.unnamed(None, address),
            Target::Resolved(resolver) => match self.bound(resolver) {
                Some(resolver) => Ok(self.ifunc(resolver)),
                None => self.unsupported("uses a new ifunc").map(|()| NOWHERE),
            },
            Target::ThreadLocal(..) => self.unsupported("holds a thread-local's offset in data").map(|()| NOWHERE),
            Target::Unknown(kind) => self.unsupported(&format!("has a relocation of type {kind}")).map(|()| NOWHERE),
        }
    }

    /// Where a near call to `target` goes. Existing functions are entered by their old entries, and so by their gates.
    pub(super) fn callee(&mut self, target: Target) -> Result<Location> {
        let (old_id, symbol, name) = match target {
            Target::Item(id, 0) => (self.bound(id), None, self.new[id].symbol()),
            Target::Import(symbol, _) => {
                (self.private(symbol)?, self.module_symbol(symbol), self.new.import_name(symbol))
            }
            _ => (None, None, "ifunc"),
        };
        if let Some(code) = self.static_tls_get_addr(name)? {
            return Ok(code);
        }
        let symbols = old_id.into_iter().flat_map(|id| self.dynamic_symbols(id)).chain(symbol);
        let stub = symbols.into_iter().find_map(|symbol| self.bindings.stubs.get(&symbol).copied());
        if let Some(stub) = stub.filter(|_| old_id.is_none()) {
            return Ok(Value::Module(stub).into());
        }
        if let (Target::Item(id, _), Some(old_id)) = (target, old_id) {
            self.check_held_callee(old_id, id)?;
        }
        let address = self.pointer_to(target)?;
        let is_ifunc = |id: Id| self.old[id].symbols.iter().any(|symbol| symbol.kind == SymbolKind::Resolver);
        match (stub, old_id.filter(|&id| !is_ifunc(id)), address.value) {
            (Some(stub), ..) => Ok(Value::Module(stub).into()),
            (_, Some(id), _) => Ok(Value::Module(self.old[id].span.start).into()),
            (.., Value::Image(_) | Value::Module(_)) => Ok(address),
            _ => self.image.stub(&demangle(name), address),
        }
    }

    /// New code was compiled against the new version of a function that stays old.
    fn check_held_callee(&mut self, old_id: Id, id: Id) -> Result<()> {
        let Some(caller) = self.current.filter(|_| self.selection.held.contains(&old_id)) else { return Ok(()) };
        let is_gcc = self.new.unit(caller)?.is_none_or(|unit| unit.optimised && source::is_gcc(&unit));
        let is_direct = self.new.uses(id).any(|(user, call)| user == caller && call.route == Route::Direct);
        let overwrites_more =
            || !clobbered(self.old, old_id, Bound::Most).without(clobbered(self.new, id, Bound::Least)).is_empty();
        let is_private =
            effects::has_private_convention(self.old, old_id)? || effects::has_private_convention(self.new, id)?;
        if is_direct && is_gcc && overwrites_more() || is_private && !self.study.job.rules.trust_callers {
            let fault = format!("was compiled to suit the new `{}`, and the old one stays", self.new[id].name());
            self.refuse(Rule::OldCaller, &fault, "Replace both, or neither.")?;
        }
        Ok(())
    }

    /// The module's dynamic symbol for the patch's, if they ask for the same thing.
    pub(super) fn module_symbol(&self, symbol: u32) -> Option<u32> {
        let wanted = self.new.dynamic.version(symbol);
        let found = self.old.dynamic_index(self.new.import_name(symbol));
        found
            .filter(|_| !self.is_bundled(symbol))
            .filter(|&found| wanted.is_none() || wanted == self.old.dynamic.version(found))
    }

    fn is_bundled(&self, symbol: u32) -> bool {
        self.study.job.libraries.provides(self.new.import_name(symbol))
    }

    /// The executable's own copy of a library's variable.
    pub(super) fn copied_variable(&self, symbol: u32) -> Option<Location> {
        let name = Some(self.new.import_name(symbol)).filter(|_| !self.is_bundled(symbol))?;
        let by_symbol = self.old.dynamic_index(name).and_then(|symbol| self.bindings.copies.get(&symbol).copied());
        // A variable with several names is copied under any one of them.
        let by_alias = || self.old.named(name).find(|&(id, _)| matches!(self.old[id].class, Class::Copy(_)));
        Some(Value::Module(by_symbol.or_else(|| Some(self.old[by_alias()?.0].span.start))?).into())
    }

    fn import(&mut self, symbol: u32) -> Result<Location> {
        if let Some(id) = self.private(symbol)? {
            return Ok(self.old_address(id));
        }
        let slot = self.module_symbol(symbol).and_then(|symbol| self.bindings.slots.get(&symbol));
        let known = slot.map(|&slot| Value::ModuleWord(slot).into()).or_else(|| self.copied_variable(symbol));
        Ok(known.unwrap_or_else(|| self.library_symbol(symbol, ImportKind::Address)))
    }

    pub(super) fn library_symbol(&mut self, symbol: u32, kind: ImportKind) -> Location {
        let (name, version) = (self.new.import_name(symbol).into(), self.new.dynamic.version(symbol).map(String::from));
        let weak =
            self.new.dynamic.symbols.get(symbol as usize).is_some_and(|symbol| symbol.weak && !symbol.is_defined());
        self.image.import(Import { name, version, weak, kind, resolver: None })
    }

    /// The module's item that an excerpt imports as `symbol`, even if it is private.
    pub(super) fn private(&mut self, symbol: u32) -> Result<Option<Id>> {
        if let Some(&known) = self.bindings.private.get(&symbol) {
            return Ok(known);
        }
        let found =
            if self.study.kind == Kind::Rebuild || self.is_bundled(symbol) { None } else { self.find_private(symbol)? };
        if let Some(id) = found {
            self.used.declared.push(id);
            if self.old[id].class == Class::Code
                && !self.study.job.rules.trust_callers
                && effects::has_private_convention(self.old, id)?
            {
                let fault =
                    format!("calls `{}`, a function that the compiler fitted to its old callers", self.old[id].name());
                self.refuse(
                    Rule::OldCaller,
                    &fault,
                    "Define that function in the patch too, or make the patch from its whole file.",
                )?;
            }
        }
        self.bindings.private.insert(symbol, found);
        Ok(found)
    }

    fn find_private(&mut self, symbol: u32) -> Result<Option<Id>> {
        let (old, name) = (self.old, self.new.import_name(symbol));
        let as_static = names::as_static(name);
        let named =
            old.named(name).chain(old.named(&as_static)).filter(|&(id, _)| !matches!(old[id].class, Class::Copy(_)));
        let (statics, public): (Vec<_>, Vec<_>) = named.partition(|(_, symbol)| symbol.reach == Reach::File);
        let statics: Vec<_> = statics.into_iter().map(|(id, _)| id).collect();
        let mut at_home = Vec::new();
        for &id in &statics {
            at_home.extend(self.study.matching.homes.contains(&old.source_file(id)?).then_some(id));
        }
        let is_a_library_name = self.new.dynamic.version(symbol).is_some() || old.dynamic_index(name).is_some();
        let is_static_program = old.dynamic.needed.is_empty();
        Ok(match (&at_home[..], public.first(), &statics[..]) {
            ([id], ..) | (_, Some((id, _)), _) => Some(*id),
            (.., []) => None,
            _ if is_a_library_name && !is_static_program => None,
            (.., [id]) => Some(*id),
            _ => {
                let files = statics.iter().map(|&id| old.source_file(id)).collect::<Result<Vec<_>>>()?;
                let fault = format!("uses `{}`, a name that {} each have a static of", demangle(name), listed(files));
                self.refuse(Rule::Ambiguous, &fault, "Make the patch from the whole file that has the one you mean.")?;
                statics.first().copied()
            }
        })
    }

    /// The module's address for a symbol with no size, such as `__dso_handle`.
    pub(super) fn marker(&self, address: FileAddress) -> Option<Location> {
        let names = self.new.symbols.starting_at(address).map(|symbol| symbol.name);
        let mut found = names.filter_map(|name| self.old.symbols.all().iter().find(|symbol| symbol.name == name));
        found.next().map(|symbol| Value::Module(symbol.span.start).into())
    }

    /// The address of something that has no symbol, as used by `function` if it is code that does.
    pub(super) fn unnamed(&mut self, function: Option<Id>, address: FileAddress) -> Result<Location> {
        let new = self.new;
        if new.constant_at(Target::Unnamed(address)).is_some() {
            return self.own_constant(function, address);
        }
        // clang's jump tables send impossible cases to the function's end.
        let before = new.items_in(Span::new(address.offset(-1), 1)).next();
        if before.is_some_and(|id| new[id].class == Class::Code && self.reached.contains(&id)) && function.is_none() {
            return Ok(Value::Image(address).into());
        }
        match self.marker(address) {
            Some(location) => Ok(location),
            None => {
                let fault =
                    format!("uses memory at {address} that has no symbol, and so may be state that the process has");
                self.refuse(Rule::Ambiguous, &fault, "Give it a name of its own, and link without -x or --discard-all.")
                    .map(|()| NOWHERE)
            }
        }
    }
}

/// The refusal for new item `id`, which could be any of `rivals`.
pub fn ambiguous(study: &Study, id: Id, rivals: &[Id]) -> Result<Violation> {
    let name = study.new[id].name();
    let whence =
        |&rival: &Id| Ok(study.old.place(rival)?.map_or(study.old.source_file(rival)?, |place| place.to_string()));
    let places = rivals.iter().map(whence).collect::<Result<Vec<_>>>()?;
    Ok(Violation::new(
        Rule::Ambiguous,
        &name,
        format!("has a `{name}` that could be any of several: {}", listed(places)),
    )
    .at(study.new.place(id)?)
    .advise("Name the patch's source file as the one that you mean, or give a new variable a new name."))
}
