//! Starts from what the new code touches, and follows it to every pair of types.

use super::Touched;
use super::counterpart::{Home, file_name};
use super::graph::{Graph, Link, PairId, Via};
use super::model::{Type, any};
use super::rewrite::{Forerunners, Rewrite};
use super::untyped::leads_to_void;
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
    /// A replaced or added function again, for the types that it may use by a cast.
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
    /// Replaced functions that seem to use a changed class which the patch does not describe.
    pub undescribed: Vec<(Node<'a>, Type<'a>)>,
    /// New types whose counterpart has been sought.
    pub sought: FxHashSet<(Node<'a>, Home<'a>)>,
    /// New functions whose locals have been paired.
    pub bodies: FxHashSet<Node<'a>>,
    /// Whether new code uses a variable that is or holds a `void *`.
    pub uses_void_pointer: bool,
    typed_units: FxHashMap<(bool, UnitId), bool>,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Root(usize),
    Pair(PairId),
}

impl<'a> Root<'a> {
    pub fn new(old: Option<Node<'a>>, new: Node<'a>, role: RootRole) -> Self {
        Self { old, new, role, signature: None, retyped: false, links: Vec::new() }
    }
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
            undescribed: Vec::new(),
            sought: FxHashSet::default(),
            bodies: FxHashSet::default(),
            uses_void_pointer: any(&touched.variables, |(_, variable)| {
                leads_to_void(Type::of(new.node(variable.die)?)?)
            })?,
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
        let rewritten = replaced.iter().zip(&homes);
        let mut code: Vec<_> = rewritten.map(|(&(old, new), &home)| Rewrite { old: Some(old), new, home }).collect();
        let mut forerunners = Forerunners::default();
        for added in &touched.added {
            let added = new.node(added.die)?;
            let home = home_of(added)?;
            reach.add_root(None, added, RootRole::Added, home)?;
            if let Some(home) = home.filter(|home| home.crates.is_none()) {
                code.push(Rewrite { old: forerunners.of(old, home, added)?, new: added, home });
            }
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
        reach.add_casts(&code)?;
        reach.follow(linked)?;
        reach.find_undescribed(&code)?;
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
        let mut root = Root::new(old, new, role);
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
}

fn home<'a>(old: Node<'a>, new: Node<'a>) -> Result<Home<'a>> {
    let crate_of = |function: Node<'a>| function.scope().map(|scope| scope.first().copied().unwrap_or_default());
    Ok(Home {
        unit: old.source_unit()?,
        is_part: file_name(old.unit_file()?) != file_name(new.unit_file()?),
        crates: if new.language()? == Language::Rust { Some((crate_of(old)?, crate_of(new)?)) } else { None },
    })
}
