//! Questions about functions, variables and types, by address and by name.

use super::index::{Category, names_of};
use super::unit::UnitRef;
use super::{DebugInfo, Die, Entity, Inlining, Node, Storage, UnitId};
use crate::address::FileAddress;
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};

impl DebugInfo {
    /// The out-of-line function whose code, hot or cold, covers `address`.
    pub fn function_at(&self, address: FileAddress) -> Result<Option<Entity>> {
        self.naming_file(|| self.code_at(address)?.map(Node::entity).transpose())
    }

    pub(super) fn code_at(&self, address: FileAddress) -> Result<Option<Node<'_>>> {
        let Some(unit) = self.unit_at(address)? else { return Ok(None) };
        let unit = self.open(unit)?;
        unit.index()?.code.get(address).map(|offset| unit.node(offset as usize)).transpose()
    }

    /// The variable that starts at `storage`. `near` is code that uses it, whose unit is tried first.
    pub fn variable_at(&self, storage: Storage, near: Option<FileAddress>) -> Result<Option<Entity>> {
        self.naming_file(|| {
            let hint = near.map(|address| self.unit_at(address)).transpose()?.flatten();
            let find = |units: Vec<UnitRef>| {
                for unit in units {
                    if let Some(&offset) = unit.index()?.storage.get(&storage) {
                        return unit.node(offset as usize)?.entity().map(Some);
                    }
                }
                Ok(None)
            };
            let mut found = find(hint.map(|id| self.open(id)).into_iter().collect::<Result<_>>()?)?;
            if found.is_none() {
                for sieve in self.sieves_for_storage(storage) {
                    found = find(self.sift(self.code_units(), &sieve, |unit| _ = unit.index())?)?;
                    if found.is_some() {
                        break;
                    }
                }
            }
            Ok(found)
        })
    }

    /// The functions with this name or linkage name: one for each piece of out-of-line code, clones
    /// included, and one for each that has none. Mere declarations are left out.
    pub fn functions_named(&self, name: &str) -> Result<Vec<Entity>> {
        self.naming_file(|| {
            let mut found = Vec::new();
            for node in self.named(Category::Function, name)? {
                if !node.flag(dw::DW_AT_declaration) {
                    found.push(node.entity()?);
                }
            }
            found.sort_by_key(|entity| entity.entry.is_none());
            let mut seen = FxHashSet::default();
            found.retain(|entity| seen.insert(entity.origin) || entity.entry.is_some());
            Ok(found)
        })
    }

    /// The variables with this name or linkage name that have storage.
    pub fn variables_named(&self, name: &str) -> Result<Vec<(Entity, Storage)>> {
        self.naming_file(|| {
            let stored = self.named(Category::Variable, name)?.into_iter().filter_map(|v| Some((v, v.storage()?)));
            stored.map(|(node, storage)| Ok((node.entity()?, storage))).collect()
        })
    }

    /// Every function and variable with this name or linkage name, declarations included.
    pub fn declarations(&self, name: &str) -> Result<Vec<Node<'_>>> {
        Ok([self.named(Category::Function, name)?, self.named(Category::Variable, name)?].concat())
    }

    /// Every struct, class, union, enum and typedef with this unqualified name.
    pub fn types_named(&self, name: &str) -> Result<Vec<Node<'_>>> {
        self.named(Category::Type, name)
    }

    /// As [`Self::types_named`], within one unit and those that it imports.
    pub fn types_named_in(&self, unit: UnitId, name: &str) -> Result<Vec<Node<'_>>> {
        let found = self.with_imports(unit)?.into_iter().map(|unit| unit.named(Category::Type, name));
        Ok(found.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The structs, classes, unions, enums and typedefs of one unit and those that it imports.
    pub fn types_in(&self, unit: UnitId) -> Result<Vec<Node<'_>>> {
        self.all_in(unit, Category::Type)
    }

    /// The types that live in type units, which belong to no source file.
    pub fn shared_types(&self) -> Result<Vec<Node<'_>>> {
        let defined = self.units().filter_map(|id| Some((id, self.slot(id).defined_type()?.1)));
        defined.map(|(id, offset)| self.skeleton(id)?.node(offset)).collect()
    }

    /// The units that were compiled from `file`. rustc makes several of one crate.
    pub fn units_of(&self, file: &str) -> Result<Vec<UnitId>> {
        let mut units = Vec::new();
        for id in self.code_units() {
            if self.open(id)?.file()? == file {
                units.push(id);
            }
        }
        Ok(units)
    }

    /// The entries of a unit's out-of-line functions, clones included.
    pub fn functions_in(&self, unit: UnitId) -> Result<Vec<FileAddress>> {
        self.naming_file(|| {
            let spans = self.open(unit)?.all(Category::Function)?.map(|function| function?.spans());
            spans.filter_map(|spans| spans.map(|spans| Some(spans.first()?.start)).transpose()).collect()
        })
    }

    /// The functions of one unit and those that it imports, declarations included.
    pub fn functions_described_in(&self, unit: UnitId) -> Result<Vec<Node<'_>>> {
        self.all_in(unit, Category::Function)
    }

    /// The variables with static storage of one unit and those that it imports.
    pub fn variables_in(&self, unit: UnitId) -> Result<Vec<Node<'_>>> {
        self.all_in(unit, Category::Variable)
    }

    /// The variables of a unit, outside functions, that the compiler removed or turned into constants.
    pub fn folded_variables(&self, unit: UnitId) -> Result<Vec<Entity>> {
        self.naming_file(|| {
            let variables = self.variables_in(unit)?;
            let mut folded = Vec::new();
            for node in variables.into_iter().filter(|node| node.storages().is_empty()) {
                if node.flag(dw::DW_AT_declaration) && !node.has(dw::DW_AT_const_value) {
                    continue;
                }
                // With LTO, the location is in another unit's entry.
                let name = node.source_name()?.unwrap_or_default();
                let namesakes = if self.links_units()? { self.named(Category::Variable, name)? } else { Vec::new() };
                let mut stored = namesakes.into_iter().filter(|other| other.storage().is_some());
                if !stored.any(|other| other.origin().is_ok_and(|origin| origin == node)) {
                    folded.push(node.entity()?);
                }
            }
            Ok(folded)
        })
    }

    /// The variables that the function at `address`, or one inlined in it, declares and keeps nowhere.
    /// A static that the compiler removed leaves no other trace.
    pub fn vanished_in(&self, address: FileAddress) -> Result<Vec<Node<'_>>> {
        let Some(function) = self.code_at(address)? else { return Ok(Vec::new()) };
        let (mut declared, mut kept, mut seen) = (Vec::new(), FxHashSet::default(), FxHashSet::default());
        let mut work = vec![function];
        while let Some(node) = work.pop() {
            if node.tag() != dw::DW_TAG_variable {
                let is_inside =
                    |child: &Node| child.tag() != dw::DW_TAG_subprogram && child.tag() != dw::DW_TAG_call_site;
                let next = node.children()?.into_iter().filter(is_inside).chain([node.origin()?]);
                work.extend(next.filter(|&next| seen.insert(next)));
            } else if node.has(dw::DW_AT_location) {
                kept.insert(node.origin()?);
            } else {
                declared.push((node.origin()?, node));
            }
        }
        Ok(declared.into_iter().filter(|(origin, _)| !kept.contains(origin)).map(|(_, node)| node).collect())
    }

    /// Whether gcc's LTO made the last pass: its units come first.
    fn links_units(&self) -> Result<bool> {
        for id in self.code_units().take(8) {
            if self.skeleton(id)?.file()? == "<artificial>" {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Where `function` is inlined, in any unit.
    pub fn inlining(&self, function: &Entity) -> Result<Inlining> {
        self.naming_file(|| {
            let wanted = self.node(function.origin)?;
            let mut inlining = Inlining::default();
            let mut origins = FxHashSet::from_iter([wanted]);
            let mut units = FxHashSet::from_iter([function.unit]);
            // Each unit that sees an inline function's definition describes it again.
            for node in self.named(Category::Function, function.linkage_name.as_ref().unwrap_or(&function.name))? {
                let origin = node.origin()?;
                if origin == wanted || same_source(node, function)? {
                    origins.insert(origin);
                    units.insert(node.unit());
                }
            }
            inlining.declared = origins.iter().any(|origin| origin.is_marked_inlined());
            // After LTO or dwz, a copy may refer to its origin from a unit that has no other trace of it.
            for id in self.code_units() {
                let unit = self.open(id)?;
                if units.contains(&id) || unit.refers_to_others() {
                    inlining.callers.extend(unit.callers_with_copies_of(&origins)?);
                }
            }
            inlining.callers.sort_unstable();
            inlining.callers.dedup();
            Ok(inlining)
        })
    }

    /// The functions that are built into the one at `address`, at any depth, each once.
    pub fn inlined_in(&self, address: FileAddress) -> Result<Vec<Entity>> {
        self.naming_file(|| {
            let Some(function) = self.code_at(address)? else { return Ok(Vec::new()) };
            let mut seen = FxHashSet::default();
            let mut entities = Vec::new();
            for copy in function.inlined_copies()? {
                let origin = copy.origin()?;
                if seen.insert(origin) {
                    entities.push(Entity {
                        unit: function.unit(),
                        unit_file: copy.unit_file()?.into(),
                        ..origin.entity()?
                    });
                }
            }
            Ok(entities)
        })
    }

    /// The units that can hold code or storage.
    fn code_units(&self) -> impl Iterator<Item = UnitId> {
        self.units().take(self.main.end).filter(|&id| self.slot(id).signature().is_none())
    }

    fn named(&self, category: Category, name: &str) -> Result<Vec<Node<'_>>> {
        let mut found = Vec::new();
        let units = self.units().filter(|&id| category == Category::Type || self.slot(id).signature().is_none());
        for unit in self.sift(units, &self.sieve_for_name(name), |unit| _ = unit.named(category, name))? {
            found.extend(unit.named(category, name)?);
        }
        Ok(found)
    }

    fn all_in(&self, unit: UnitId, category: Category) -> Result<Vec<Node<'_>>> {
        let mut nodes = Vec::new();
        for unit in self.with_imports(unit)? {
            nodes.extend(unit.all(category)?.collect::<Result<Vec<_>>>()?);
        }
        Ok(nodes)
    }

    fn with_imports(&self, id: UnitId) -> Result<Vec<UnitRef<'_>>> {
        let mut units = vec![self.open(id)?];
        let mut seen = FxHashSet::from_iter([id]);
        let mut next = 0;
        while let Some(&unit) = units.get(next) {
            for &offset in &unit.index()?.imports {
                let imported = unit.node(offset as usize)?.follow(dw::DW_AT_import)?;
                units.extend(imported.map(|root| root.unit).filter(|unit| seen.insert(unit.id)));
            }
            next += 1;
        }
        Ok(units)
    }
}

/// Whether another unit's entry describes the same function. Statics of one name are distinct.
fn same_source(node: Node, function: &Entity) -> Result<bool> {
    let [_, linkage_name] = names_of(node)?;
    let is_shared = function.external || node.language()? == super::Language::Rust;
    Ok(is_shared && linkage_name == function.linkage_name.as_deref() && node.entity()?.external == function.external)
}

impl UnitRef<'_> {
    /// The entries of the functions into which any of `origins` is inlined.
    fn callers_with_copies_of(self, origins: &FxHashSet<Node>) -> Result<Vec<FileAddress>> {
        let index = self.index()?;
        let copies = index.copies.get(|| {
            let mut copies: FxHashMap<Die, Vec<u32>> = FxHashMap::default();
            for &offset in &index.inlined {
                copies.entry(self.node(offset as usize)?.origin()?.die()?).or_default().push(offset);
            }
            Ok(copies)
        })?;
        let mut callers = Vec::new();
        for origin in origins {
            for &offset in copies.get(&origin.die()?).into_iter().flatten() {
                let mut node = Some(self.node(offset as usize)?);
                while let Some(inner) = node.filter(|node| node.tag() != dw::DW_TAG_subprogram) {
                    node = inner.parent()?;
                }
                callers.extend(node.map(Node::spans).transpose()?.and_then(|spans| Some(spans.first()?.start)));
            }
        }
        Ok(callers)
    }
}

impl<'a> Node<'a> {
    /// Whether the compiler says that it has inlined this function somewhere.
    pub fn is_marked_inlined(self) -> bool {
        let inline = self.number(dw::DW_AT_inline).map(|value| gimli::DwInl(value as u8));
        matches!(inline, Some(dw::DW_INL_inlined | dw::DW_INL_declared_inlined))
    }

    /// The inlined calls within a function, at any depth.
    pub fn inlined_copies(self) -> Result<Vec<Self>> {
        if !self.abbreviation.has_children() {
            return Ok(Vec::new());
        }
        let index = self.unit.index()?;
        let end = index.end_of(self)?;
        let inside = &index.inlined[index.inlined.partition_point(|&offset| offset < self.offset)..];
        inside.iter().take_while(|&&offset| offset < end).map(|&offset| self.unit.node(offset as usize)).collect()
    }
}
