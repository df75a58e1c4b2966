//! Types that may change because no object of theirs outlives a call.
//!
//! A call that starts in old code finishes there, so a closure or a local struct that stays within
//! one call of the function that defines it never meets the other version of its code. It gets out
//! by being returned, by being stored, by being copied as bytes, or by having its type erased, as
//! `dyn Fn` and `std::function` do.

use super::body::Body;
use super::locals::pointee;
use super::model::{Kind, Signature, Type, any};
use super::record::{bare_name, is_virtual, template_arguments};
use super::rust::environment;
use super::spell::qualified_name;
use super::untyped::{has_room, is_buffer, is_void_pointer};
use crate::dwarf::{DebugInfo, Language, Node, UnitId};
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// A type that a function defines. Each unit has its own entry for it, so it is known by its name.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LocalType<'a> {
    name: String,
    /// Tells nameless ones apart.
    line: Option<u64>,
    /// The bare name of the function.
    owner: &'a str,
    size: u64,
    is_closure: bool,
    is_suspended: bool,
}

/// One side of a patch, old or new.
pub(super) struct Privacy<'a> {
    info: &'a DebugInfo,
    /// The code that is replaced, or that replaces it.
    changed: Vec<(Node<'a>, Body<'a>)>,
    /// The bare names of the functions in that code, inlined ones included.
    owners: FxHashSet<&'a str>,
    /// The existing variables and functions that the code uses.
    used: Vec<Node<'a>>,
    parts: FxHashMap<Type<'a>, Rc<[LocalType<'a>]>>,
    escaping: Option<FxHashSet<LocalType<'a>>>,
    /// The functions that define a callback which takes a `void *`.
    with_callbacks: FxHashSet<&'a str>,
}

/// Whether a record is the state of an async function or a coroutine, which outlives calls by design.
pub(super) fn is_suspended_state(record: Node) -> bool {
    let name = record.name().map(bare_name).unwrap_or_default();
    let prefixes = ["{async_", "{coroutine_env", "{gen_", "{generator_env"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
        || [".Frame", ".frame", "coro_frame_ty"].iter().any(|suffix| name.ends_with(suffix))
}

/// Whether a record holds the captures of a Rust closure or a C++ lambda. clang describes the
/// latter as a nameless class, and gcc as a nameless struct with its call operator.
pub(super) fn is_closure(record: Node) -> Result<bool> {
    let is_call = |child: &Node| child.name().is_some_and(|name| name.starts_with("operator()"));
    Ok(match record.name() {
        Some(name) => name.starts_with("{closure_env"),
        None => record.tag() == dw::DW_TAG_class_type || record.children()?.iter().any(is_call),
    })
}

fn function_name(function: Node<'_>) -> Result<&str> {
    Ok(bare_name(function.source_name()?.unwrap_or_default()))
}

impl<'a> Privacy<'a> {
    /// `also_changed` names functions that are known to be replaced, though their code is not given.
    pub fn new(
        info: &'a DebugInfo,
        functions: &[Node<'a>],
        used: Vec<Node<'a>>,
        also_changed: Option<&Self>,
    ) -> Result<Self> {
        let changed = functions.iter().map(|&function| Ok((function, Body::of(function)?)));
        let changed: Vec<_> = changed.collect::<Result<_>>()?;
        let names = changed.iter().flat_map(|(_, body)| &body.functions).map(|&function| function_name(function));
        let mut owners: FxHashSet<_> = names.collect::<Result<_>>()?;
        owners.extend(also_changed.iter().flat_map(|other| &other.owners));
        Ok(Self {
            info,
            changed,
            owners,
            used,
            parts: FxHashMap::default(),
            escaping: None,
            with_callbacks: FxHashSet::default(),
        })
    }

    /// Whether `ty`, which may be a function's, is made from a local type that stays within a call.
    /// One is enough, since whatever escapes takes all of its parts along.
    pub fn is_confined(&mut self, ty: Type<'a>) -> Result<bool> {
        let parts = self.local_parts(ty)?;
        if parts.is_empty() || parts.iter().any(|part| part.is_suspended) {
            return Ok(false);
        }
        if self.escaping.is_none() {
            self.escaping = Some(self.find_escapes()?);
        }
        for part in parts.iter() {
            let stays = self.owners.contains(part.owner)
                && !self.with_callbacks.contains(part.owner)
                && !self.escaping.as_ref().is_some_and(|escaping| escaping.contains(part));
            if stays && (part.is_closure || self.stays_in_frame(part)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether only calls that start in replaced code can reach `function` with objects of local types.
    pub fn admits_no_stray(&mut self, function: Node<'a>) -> Result<bool> {
        Ok(self.local_parts(Type::at(function))?.is_empty() || self.is_confined(Type::at(function))?)
    }

    fn stays_in_frame(&mut self, part: &LocalType<'a>) -> Result<bool> {
        Ok(self.is_held_by_value(part)? && !self.may_be_copied(part)? && !self.is_named_outside(part)?)
    }

    /// A `memcpy` leaves no trace of its type, so any lasting memory at hand may hold what an earlier call put there.
    fn may_be_copied(&mut self, wanted: &LocalType<'a>) -> Result<bool> {
        let locals: Vec<_> = self.changed.iter().flat_map(|(_, body)| body.locals.iter().copied()).collect();
        for local in locals {
            if function_name(local.function)? != wanted.owner || self.local_parts(local.ty)?.contains(wanted) {
                continue;
            }
            let points_to_room = match local.ty.kind()? {
                Kind::Pointer(target) => has_room(target, wanted.size)?,
                _ => false,
            };
            if points_to_room || is_buffer(local.ty)? {
                return Ok(true);
            }
        }
        for &used in &self.used {
            let may_keep = match Type::at(used).kind()? {
                Kind::Function(function) => any(Signature::of(function)?.types(), is_void_pointer)?,
                _ => {
                    let ty = Type::of(used)?;
                    has_room(ty, wanted.size)? || has_room(pointee(ty)?.0, wanted.size)?
                }
            };
            if may_keep {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A pointer to a local struct may point anywhere, such as to what an earlier call left.
    fn is_held_by_value(&mut self, wanted: &LocalType<'a>) -> Result<bool> {
        let locals: Vec<_> = self.changed.iter().flat_map(|(_, body)| body.locals.iter().copied()).collect();
        let (mut is_held, mut is_borrowed, mut has_untyped) = (false, false, false);
        for local in locals {
            if function_name(local.function)? != wanted.owner {
                continue;
            }
            has_untyped |= is_void_pointer(local.ty)?;
            if self.local_parts(local.ty)?.contains(wanted) {
                // The loop variables that C++ makes up have reserved names.
                if is_raw_pointer(local.ty)? && !local.name.starts_with("__") {
                    return Ok(false);
                }
                let is_reference = matches!(local.ty.kind()?, Kind::Pointer(_));
                is_borrowed |= is_reference;
                is_held |= !is_reference;
            }
        }
        Ok(is_held && !(is_borrowed && has_untyped))
    }

    /// In Rust's DWARF a module looks like the function of the same name, but others can use its types.
    fn is_named_outside(&mut self, wanted: &LocalType<'a>) -> Result<bool> {
        let Some((namespace, _)) = bare_name(&wanted.name).rsplit_once("::") else { return Ok(false) };
        for unit in self.units()? {
            for function in self.info.functions_described_in(unit)? {
                if function.language()? != Language::Rust || function.has(dw::DW_AT_abstract_origin) {
                    continue;
                }
                let name = qualified_name(function)?;
                if !name.contains('<') && !format!("{name}::").starts_with(&format!("{namespace}::")) {
                    let own = Body::of(function)?.locals.into_iter().filter(|local| local.function == function);
                    if self.parts_of_all(own.map(|local| local.ty))?.contains(wanted) {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    fn find_escapes(&mut self) -> Result<FxHashSet<LocalType<'a>>> {
        let mut escaping = FxHashSet::default();
        for unit in self.units()? {
            for variable in self.info.variables_in(unit)? {
                let ty = Type::of(variable)?;
                if variable.name().is_some_and(|name| name.ends_with("{vtable}")) {
                    let erased = ty.bare()?.map(|table| table.follow(dw::DW_AT_containing_type)).transpose()?.flatten();
                    escaping.extend(self.parts_of_all(erased.map(Type::at).into_iter())?);
                } else if !variable.storages().is_empty() {
                    escaping.extend(self.local_parts(ty)?.iter().cloned());
                }
            }
            for function in self.info.functions_described_in(unit)? {
                if !function.has(dw::DW_AT_abstract_origin) && !function.flag(dw::DW_AT_declaration) {
                    self.add_escapes_through(function, &mut escaping)?;
                }
            }
        }
        for index in 0..self.changed.len() {
            self.add_casts_in(index, &mut escaping)?;
        }
        Ok(escaping)
    }

    /// Every unit of the files that hold changed code: only those can name its local types.
    fn units(&self) -> Result<FxHashSet<UnitId>> {
        let files = self.changed.iter().map(|(function, _)| function.unit_file()).collect::<Result<FxHashSet<_>>>()?;
        let units = files.into_iter().map(|file| self.info.units_of(file)).collect::<Result<Vec<_>>>()?;
        Ok(units.into_iter().flatten().collect())
    }

    fn add_escapes_through(&mut self, function: Node<'a>, escaping: &mut FxHashSet<LocalType<'a>>) -> Result<()> {
        let (name, signature) = (function_name(function)?, Signature::of(function)?);
        let parameters = signature.parameters.iter().map(|parameter| parameter.ty);
        let given = self.parts_of_all(parameters.chain(environment(function)?))?;
        let returned = self.local_parts(signature.result)?;
        escaping.extend(returned.iter().filter(|part| part.owner == name && !given.contains(part)).cloned());
        let (lineage, enclosing) = (function.lineage()?, function.enclosing()?);
        // A callback for C, written inside a function, can cast its `void *` to any type in sight there.
        let owners = enclosing.iter().copied().filter(|scope| scope.tag() == dw::DW_TAG_subprogram);
        let takes_void = any(signature.parameters.iter().map(|parameter| parameter.ty), is_void_pointer)?;
        for owner in owners.clone().filter(|_| takes_void) {
            self.with_callbacks.insert(function_name(owner)?);
        }
        if lineage.iter().any(|&node| is_virtual(node)) {
            escaping.extend(given);
        } else if may_unerase(name, &signature)? {
            // Generic over the type, yet not given one: it takes the object out of untyped memory.
            let mut generic: Vec<_> =
                enclosing.last().copied().filter(|&it| is_record(it)).map(Type::at).into_iter().collect();
            for holder in [function].into_iter().chain(owners.filter(|_| takes_void)) {
                generic.extend(template_arguments(holder)?.into_iter().map(|(_, ty)| ty));
            }
            escaping.extend(self.parts_of_all(generic.into_iter())?.into_iter().filter(|part| !given.contains(part)));
        }
        Ok(())
    }

    /// Code that has an object which it was not given and did not make got it by a cast.
    fn add_casts_in(&mut self, index: usize, escaping: &mut FxHashSet<LocalType<'a>>) -> Result<()> {
        let (function, body) = &self.changed[index];
        let inside =
            body.functions.iter().map(|&function| function_name(function)).collect::<Result<FxHashSet<_>>>()?;
        let (function, types): (_, Vec<_>) = (*function, body.locals.iter().map(|local| local.ty).collect());
        let given = self.local_parts(Type::at(function))?;
        let used = self.parts_of_all(types.into_iter())?;
        escaping.extend(used.into_iter().filter(|part| !given.contains(part) && !inside.contains(part.owner)));
        Ok(())
    }

    fn parts_of_all(&mut self, types: impl Iterator<Item = Type<'a>>) -> Result<FxHashSet<LocalType<'a>>> {
        let mut all = FxHashSet::default();
        for ty in types {
            all.extend(self.local_parts(ty)?.iter().cloned());
        }
        Ok(all)
    }

    /// The local types that `ty` is, points to, or is instantiated on.
    fn local_parts(&mut self, ty: Type<'a>) -> Result<Rc<[LocalType<'a>]>> {
        if let Some(known) = self.parts.get(&ty) {
            return Ok(known.clone());
        }
        let (mut pending, mut seen, mut parts) = (vec![ty], FxHashSet::default(), Vec::new());
        while let Some(next) = pending.pop() {
            let Some(node) = next.bare()?.filter(|&node| seen.insert(node)) else { continue };
            match next.kind()? {
                Kind::Pointer(target) | Kind::MemberPointer(target) => pending.push(target),
                Kind::Array(array) => pending.push(array.element),
                Kind::Function(function) => {
                    pending.extend(Signature::of(function)?.types().chain(environment(function)?))
                }
                Kind::Enum(_) => parts.extend(self.as_local(node)?),
                Kind::Record(record) => {
                    let local = self.as_local(node)?;
                    let is_generic = node.name().is_some_and(|name| name.contains(['<', '(', '[']));
                    if local.is_some() || (is_generic && node.language()? == Language::Rust) {
                        let layout = record.layout()?;
                        pending.extend(layout.fields.iter().map(|field| field.ty));
                        pending.extend(layout.variants.iter().map(|variant| variant.ty));
                    }
                    pending.extend(template_arguments(node)?.into_iter().map(|(_, ty)| ty));
                    pending.extend(node.parent()?.filter(|&parent| is_record(parent)).map(Type::at));
                    parts.extend(local);
                }
                _ => {}
            }
        }
        Ok(self.parts.entry(ty).or_insert(parts.into()).clone())
    }

    fn as_local(&self, node: Node<'a>) -> Result<Option<LocalType<'a>>> {
        let enclosing = node.enclosing()?;
        let name = node.name().unwrap_or_default();
        let owner = if node.language()? == Language::Rust {
            // rustc puts what a function defines in a namespace of the function's name.
            let scope = enclosing.last().filter(|scope| scope.tag() == dw::DW_TAG_namespace);
            scope.and_then(|scope| scope.name()).filter(|owner| name.starts_with('{') || self.defines(owner, node))
        } else {
            let function = enclosing.iter().rfind(|scope| scope.tag() == dw::DW_TAG_subprogram);
            function.map(|&function| function_name(function)).transpose()?
        };
        let Some(owner) = owner else { return Ok(None) };
        let (line, is_suspended) = (node.number(dw::DW_AT_decl_line), is_suspended_state(node));
        let size = Type::at(node).size()?.unwrap_or(0);
        Ok(Some(LocalType {
            name: qualified_name(node)?,
            line,
            owner,
            size,
            is_closure: is_closure(node)?,
            is_suspended,
        }))
    }

    /// Whether the Rust namespace around `node` is a changed function, rather than a module.
    fn defines(&self, owner: &str, node: Node) -> bool {
        let is_namespace = |function: &Node| {
            let scopes = (function.scope(), node.scope());
            function_name(*function).is_ok_and(|name| name == owner)
                && matches!(scopes, (Ok(outer), Ok(inner)) if inner.len() == outer.len() + 1 && inner.starts_with(&outer))
        };
        self.owners.contains(owner) && self.changed.iter().flat_map(|(_, body)| &body.functions).any(is_namespace)
    }
}

fn is_record(node: Node) -> bool {
    matches!(node.tag(), dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type)
}

/// A pointer, and not a reference.
fn is_raw_pointer(ty: Type) -> Result<bool> {
    let is_reference = |node: Node| node.name().is_some_and(|name| name.starts_with('&'));
    Ok(ty.element()?.0.bare()?.is_some_and(|node| node.tag() == dw::DW_TAG_pointer_type && !is_reference(node)))
}

/// Whether a function is given anything that could hold an object. A Rust closure is generic over
/// all that its owner is, so for one of those only a raw pointer counts.
fn may_unerase(name: &str, signature: &Signature) -> Result<bool> {
    for parameter in &signature.parameters {
        if !name.starts_with("{closure") || is_raw_pointer(parameter.ty)? {
            return Ok(true);
        }
    }
    Ok(false)
}
