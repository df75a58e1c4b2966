//! Starts from what the new code touches, and follows it to every pair of types.

use super::Touched;
use super::body::{Body, Local};
use super::casts::{Numbers, may_use};
use super::counterpart::{self, Home, file_name, is_definition};
use super::graph::{Graph, Link, PairId, Via};
use super::model::{Kind, Signature, Type};
use super::record::template_arguments;
use super::spell::qualified_name;
use crate::dwarf::{DebugInfo, Entity, Language, Node, UnitId};
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;

/// A function or variable from which types are reached.
pub(super) struct Root<'a> {
    pub old: Option<Node<'a>>,
    pub new: Node<'a>,
    pub role: RootRole,
    /// The pair of a function's two signatures.
    pub signature: Option<PairId>,
    /// Whether a variable has another type altogether.
    pub retyped: bool,
    pub links: Vec<Link<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RootRole {
    Replaced,
    Added,
    Called,
    Variable,
    /// A replaced function again, for the types that it may use by a cast.
    Caster,
}

pub(super) struct Reach<'a> {
    pub old: &'a DebugInfo,
    pub new: &'a DebugInfo,
    pub graph: Graph<'a>,
    pub roots: Vec<Root<'a>>,
    /// For each pair that is reached, every step that leads to it, the shortest path first.
    pub sources: FxHashMap<PairId, Vec<(Source, Via<'a>)>>,
    /// The pairs that are reached, nearest first.
    pub order: Vec<PairId>,
    /// New types whose counterpart has been sought.
    sought: FxHashSet<(Node<'a>, Home<'a>)>,
    typed_units: FxHashMap<(bool, UnitId), bool>,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Root(usize),
    Pair(PairId),
}

impl<'a> Reach<'a> {
    pub fn explore(old: &'a DebugInfo, new: &'a DebugInfo, touched: &Touched) -> Result<Self> {
        let mut reach = Self {
            old,
            new,
            graph: Graph::default(),
            roots: Vec::new(),
            sources: FxHashMap::default(),
            order: Vec::new(),
            sought: FxHashSet::default(),
            typed_units: FxHashMap::default(),
        };
        let replaced = reach.typed_pairs(&touched.functions)?;
        let homes = replaced.iter().map(|&(old, new)| home(old, new)).collect::<Result<Vec<_>>>()?;
        for (&(old, new), &home) in replaced.iter().zip(&homes) {
            reach.add_root(Some(old), new, RootRole::Replaced, Some(home))?;
        }
        let by_unit = replaced.iter().zip(&homes).map(|((_, new), &home)| Ok((new.source_unit()?, home)));
        let by_unit: FxHashMap<_, _> = by_unit.collect::<Result<_>>()?;
        let home_of = |new: Node| new.source_unit().map(|unit| by_unit.get(&unit).or(homes.first()).copied());
        for added in &touched.added {
            let added = new.node(added.die)?;
            reach.add_root(None, added, RootRole::Added, home_of(added)?)?;
        }
        let mut used = [reach.typed_pairs(&touched.variables)?, reach.typed_pairs(&touched.called)?].concat();
        for declared in &touched.declared {
            used.extend(reach.declarations_of(declared)?);
        }
        let mut seen: FxHashSet<_> = replaced.iter().copied().collect();
        for (old, new) in used.into_iter().filter(|&pair| seen.insert(pair)) {
            let role = if new.tag() == dw::DW_TAG_subprogram { RootRole::Called } else { RootRole::Variable };
            reach.add_root(Some(old), new, role, home_of(new)?)?;
        }
        reach.follow(0)?;
        let linked = reach.roots.len();
        reach.add_casts(&replaced, &homes)?;
        reach.follow(linked)?;
        Ok(reach)
    }

    /// Code without types is refused, or let through, by another rule.
    fn typed_pairs(&mut self, pairs: &[(Entity, Entity)]) -> Result<Vec<(Node<'a>, Node<'a>)>> {
        let mut typed = Vec::new();
        for (old, new) in pairs {
            let (old, new) = (self.old.node(old.die)?, self.new.node(new.die)?);
            if self.has_types(old)? && self.has_types(new)? {
                typed.push((old, new));
            }
        }
        Ok(typed)
    }

    fn has_types(&mut self, node: Node) -> Result<bool> {
        let key = (std::ptr::eq(node.info(), self.old), node.source_unit()?);
        Ok(match self.typed_units.entry(key) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(node.info().unit(key.1)?.has_types),
        })
    }

    /// What the patch says of an old function or variable. clang describes few declarations.
    fn declarations_of(&mut self, entity: &Entity) -> Result<Vec<(Node<'a>, Node<'a>)>> {
        let old = self.old.node(entity.die)?;
        let mut pairs = Vec::new();
        for new in self.new.declarations(entity.linkage_name.as_ref().unwrap_or(&entity.name))? {
            // gcc declares the functions that it calls on its own account, such as memcpy, with no types.
            let says_nothing = !new.has(dw::DW_AT_type) && !new.has(dw::DW_AT_prototyped) && new.children()?.is_empty();
            let is_namesake =
                new.linkage_name().is_some_and(|name| name.starts_with("_Z") && entity.linkage_name.is_none());
            if new.tag() == old.tag()
                && new.flag(dw::DW_AT_declaration)
                && !says_nothing
                && !is_namesake
                && self.has_types(old)?
            {
                pairs.push((old, new));
            }
        }
        Ok(pairs)
    }

    fn add_root(&mut self, old: Option<Node<'a>>, new: Node<'a>, role: RootRole, home: Option<Home<'a>>) -> Result<()> {
        let mut root = Root { old, new, role, signature: None, retyped: false, links: Vec::new() };
        match old {
            Some(old) if role == RootRole::Variable => {
                let via = Via::new(new.source_name()?.unwrap_or_default(), Type::of(new)?);
                root.retyped = !self.graph.agree(Type::of(old)?, via, &mut root.links)?;
            }
            Some(old) if old.tag() == dw::DW_TAG_subprogram && new.tag() == old.tag() => {
                let pair = self.graph.pair(Type::at(old), Type::at(new))?;
                root.links = self.graph.examine(pair)?.links.clone();
                root.signature = Some(pair);
            }
            _ => {}
        }
        if let Some(home) = home {
            if matches!(role, RootRole::Replaced | RootRole::Added) {
                self.add_locals(&mut root, home)?;
            }
            for ty in std::mem::take(&mut self.graph.untyped) {
                self.seek(Via::new("", ty), home, &mut root.links)?;
            }
        }
        self.roots.push(root);
        Ok(())
    }

    /// A local may change its type freely, so it is its type that is paired, and by name.
    fn add_locals(&mut self, root: &mut Root<'a>, home: Home<'a>) -> Result<()> {
        let mut old_locals = None;
        for local in Body::of(root.new)?.locals {
            let via = Via::new(local.name, local.ty);
            if self.seek(via, home, &mut root.links)? {
                continue;
            }
            let Some(old) = root.old else { continue };
            if old_locals.is_none() {
                old_locals = Some(locals_by_name(old)?);
            }
            let namesakes = old_locals.as_ref().and_then(|locals| locals.get(&local_key(local).ok()?));
            self.pair_by_variable(namesakes.map_or(&[], Vec::as_slice), via, root)?;
        }
        Ok(())
    }

    /// A type with no name, or a new one, may still be what the same variable pointed to before.
    fn pair_by_variable(&mut self, namesakes: &[Type<'a>], via: Via<'a>, root: &mut Root<'a>) -> Result<()> {
        let (new, through_pointer) = pointee(via.ty)?;
        let mut candidates = Vec::new();
        for &namesake in namesakes.iter().filter(|_| through_pointer) {
            let (old, _) = pointee(namesake)?;
            let is_gone = match old.label()? {
                Some(name) => self.new.types_named_in(root.new.source_unit()?, name)?.is_empty() && !name.contains('<'),
                None => new.label()?.is_none(),
            };
            if is_gone && is_definition(old)? && counterpart::look_related(old, new)? {
                candidates.push(old);
            }
        }
        if let Some(old) = counterpart::closest(&mut self.graph, &candidates, new)? {
            root.links.push(Link { to: self.graph.pair(old, new)?, via: Via { through_pointer, ..via } });
        }
        Ok(())
    }

    /// Links to the old types that `via.ty` is or is made of. False if it is a record or enum that
    /// the old program does not have.
    fn seek(&mut self, via: Via<'a>, home: Home<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let (first, _) = pointee(via.ty)?;
        let mut is_known = !is_definition(first)? || first.label()?.is_some();
        let mut pending = vec![first];
        while let Some(ty) = pending.pop() {
            let (mut ty, _) = pointee(ty)?;
            if !ty.bare()?.is_some_and(|node| self.sought.insert((node, home))) {
                continue;
            }
            match ty.kind()? {
                Kind::Function(function) => pending.extend(Signature::of(function)?.types()),
                Kind::Record(record) if !record.is_defined() => {
                    match counterpart::sole_definition(&mut self.graph, record)? {
                        Some(defined) => ty = defined,
                        None => continue,
                    }
                }
                _ => {}
            }
            if !is_definition(ty)? {
                continue;
            }
            if let Some(old) = counterpart::by_name(&mut self.graph, self.old, home, ty)? {
                links.push(Link { to: self.graph.pair(old, ty)?, via });
                continue;
            }
            is_known &= ty != first;
            if let Kind::Record(record) = ty.kind()? {
                let layout = record.layout()?;
                pending.extend(layout.fields.iter().map(|field| field.ty));
                pending.extend(layout.variants.iter().map(|variant| variant.ty));
                pending.extend(template_arguments(record.0)?.into_iter().map(|(_, ty)| ty));
            }
        }
        Ok(is_known)
    }

    /// Examines all that the roots from `first_root` on lead to, breadth first.
    fn follow(&mut self, first_root: usize) -> Result<()> {
        let mut next = self.order.len();
        for root in first_root..self.roots.len() {
            self.arrive(Source::Root(root), self.roots[root].links.clone());
        }
        while let Some(&pair) = self.order.get(next) {
            let links = self.graph.examine(pair)?.links.clone();
            self.arrive(Source::Pair(pair), links);
            next += 1;
        }
        Ok(())
    }

    fn arrive(&mut self, source: Source, links: Vec<Link<'a>>) {
        for Link { to, via } in links {
            let sources = self.sources.entry(to).or_default();
            if sources.is_empty() {
                self.order.push(to);
            }
            sources.push((source, via));
        }
    }

    /// rustc describes no type for a cast alone.
    fn add_casts(&mut self, replaced: &[(Node<'a>, Node<'a>)], homes: &[Home<'a>]) -> Result<()> {
        let mut changed_by_unit = FxHashMap::default();
        let mut settled = FxHashSet::default();
        for (&(old, new), &home) in replaced.iter().zip(homes).filter(|(_, home)| home.crates.is_none()) {
            let key = (new.source_unit()?, home);
            if let Entry::Vacant(unknown) = changed_by_unit.entry(key) {
                unknown.insert(self.changed_types_of(key.0, home, &mut settled)?);
            }
            if changed_by_unit[&key].is_empty() {
                continue;
            }
            let (before, after) = (Numbers::of(old)?, Numbers::of(new)?);
            let mut links = Vec::new();
            for &to in &changed_by_unit[&key] {
                let pair = &self.graph.pairs[to];
                if let Some(difference) = &pair.difference
                    && may_use(&before, &after, (pair.old, pair.new), difference)?
                {
                    links.push(Link { to, via: Via::new("", pair.new) });
                }
            }
            self.roots.push(Root {
                old: Some(old),
                new,
                role: RootRole::Caster,
                signature: None,
                retyped: false,
                links,
            });
        }
        Ok(())
    }

    /// The changed types of a new unit that nothing has reached. `settled` holds the names and lines
    /// of types that were found unchanged in another unit.
    fn changed_types_of(
        &mut self,
        unit: UnitId,
        home: Home<'a>,
        settled: &mut FxHashSet<(&'a str, Option<u64>, Option<u64>)>,
    ) -> Result<Vec<PairId>> {
        let mut changed = Vec::new();
        for node in [self.new.types_in(unit)?, self.new.shared_types()?].concat() {
            let ty = Type::at(node);
            let key =
                (node.name().unwrap_or_default(), node.number(dw::DW_AT_decl_line), node.number(dw::DW_AT_byte_size));
            if settled.contains(&key) || !is_definition(ty)? || ty.label()? != node.name() || is_from_library(node)? {
                continue;
            }
            let old = match node.name() {
                Some(_) => counterpart::by_name(&mut self.graph, self.old, home, ty)?,
                None => counterpart::by_enumerator(self.old, home, ty)?,
            };
            let Some(old) = old else { continue };
            let pair = self.graph.pair(old, ty)?;
            if self.graph.examine(pair)?.difference.is_some() {
                changed.extend(Some(pair).filter(|pair| !self.sources.contains_key(pair)));
            } else if node.name().is_some() {
                settled.insert(key);
            }
        }
        Ok(changed)
    }
}

fn home<'a>(old: Node<'a>, new: Node<'a>) -> Result<Home<'a>> {
    let crate_of = |function: Node<'a>| function.scope().map(|scope| scope.first().copied().unwrap_or_default());
    Ok(Home {
        unit: old.source_unit()?,
        is_part: file_name(old.unit_file()?) != file_name(new.unit_file()?),
        crates: if new.language()? == Language::Rust { Some((crate_of(old)?, crate_of(new)?)) } else { None },
    })
}

/// The C++ library's types change only with their arguments, which are compared themselves.
fn is_from_library(node: Node) -> Result<bool> {
    Ok(node.scope()?.first().is_some_and(|outermost| *outermost == "std" || outermost.starts_with("__")))
}

/// What is left under all pointers and arrays, and whether there was a pointer.
fn pointee(ty: Type<'_>) -> Result<(Type<'_>, bool)> {
    let (mut ty, mut through_pointer) = (ty, false);
    for _ in 0..crate::dwarf::MAX_DEPTH {
        match ty.kind()? {
            Kind::Pointer(target) => (ty, through_pointer) = (target, true),
            Kind::Array(array) => ty = array.element,
            _ => return Ok((ty, through_pointer)),
        }
    }
    anyhow::bail!(super::model::TOO_DEEP)
}

fn local_key(local: Local<'_>) -> Result<(String, &str)> {
    Ok((qualified_name(local.function)?, local.name))
}

fn locals_by_name(function: Node<'_>) -> Result<FxHashMap<(String, &str), Vec<Type<'_>>>> {
    let mut locals: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for local in Body::of(function)?.locals {
        if pointee(local.ty)?.1 {
            locals.entry(local_key(local)?).or_default().push(local.ty);
        }
    }
    Ok(locals)
}
