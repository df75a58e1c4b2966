//! Types that code uses with no variable to show for it, as in `((struct session *)data)->retries`.
//!
//! The unit then describes the type, but nothing ties it to the function. So when such a type has
//! changed, the function's instructions decide whether it may be the one that uses it.

use super::counterpart::{self, Home, is_definition, is_from_library};
use super::difference::Difference;
use super::graph::{Link, PairId, Via};
use super::locals::pointee;
use super::model::{Kind, Type};
use super::nested::Nested;
use super::numbers::{Numbers, may_use};
use super::reach::{Reach, Root, RootRole};
use super::record::{Record, Role, bare_name, template_arguments};
use super::rewrite::Rewrite;
use super::vtables::slots;
use crate::dwarf::{Language, UnitId};
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::hash_map::Entry;

impl<'a> Reach<'a> {
    /// rustc describes no type for a cast alone.
    pub fn add_casts(&mut self, code: &[Rewrite<'a>]) -> Result<()> {
        let mut changed_by_unit = FxHashMap::default();
        let mut settled = FxHashSet::default();
        for &Rewrite { old, new, home } in code.iter().filter(|code| code.home.crates.is_none()) {
            let key = (new.source_unit()?, home);
            if let Entry::Vacant(unknown) = changed_by_unit.entry(key) {
                unknown.insert(self.changed_types_of(key.0, home, &mut settled)?);
            }
            if changed_by_unit[&key].is_empty() {
                continue;
            }
            let (before, after) = (old.map(Numbers::of).transpose()?.unwrap_or_default(), Numbers::of(new)?);
            let mut links = Vec::new();
            for &(to, ref difference) in &changed_by_unit[&key] {
                let pair = &self.graph.pairs[to];
                if may_use(&before, &after, (pair.old, pair.new), difference)? {
                    links.push(Link { to, via: Via::new("", pair.new) });
                }
            }
            self.roots.push(Root { links, ..Root::new(old, new, RootRole::Caster) });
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
    ) -> Result<Vec<(PairId, Difference)>> {
        let (mut changed, mut nested) = (Vec::new(), Nested::default());
        for node in [self.new.types_in(unit)?, self.new.shared_types()?].concat() {
            let (written, ty) = (Type::at(node), pointee(Type::at(node))?.0);
            let key =
                (node.name().unwrap_or_default(), node.number(dw::DW_AT_decl_line), node.number(dw::DW_AT_byte_size));
            if settled.contains(&key) || !is_definition(ty)? || is_from_library(node)? {
                continue;
            }
            let old = match node.name() {
                Some(_) if ty.label()?.is_none() => counterpart::by_typedef(self.old, home, written)?,
                name if ty.label()? != name => continue,
                Some(_) => counterpart::by_name(&mut self.graph, self.old, home, ty)?,
                None => counterpart::by_enumerator(self.old, home, ty)?,
            };
            let Some(old) = old else { continue };
            let pair = self.graph.pair(old, ty)?;
            if let Some(difference) = nested.difference(&mut self.graph, pair)? {
                changed.extend((!self.sources.contains_key(&pair)).then_some((pair, difference)));
            } else if node.name().is_some() {
                settled.insert(key);
            }
        }
        Ok(changed)
    }

    /// C++ compilers describe a class only in the unit that has its vtable or constructor, so a patch
    /// of one file may use a class that it merely declares. Code that has stopped using a place in
    /// such a class for another place suggests that its header has changed.
    pub fn find_undescribed(&mut self, code: &[Rewrite<'a>]) -> Result<()> {
        let mut by_unit = FxHashMap::default();
        for (old, new) in code.iter().filter_map(|code| Some((code.old?, code.new))) {
            if new.origin()?.language()? != Language::Cpp {
                continue;
            }
            let moved = Numbers::of(old)?.moved_accesses(&Numbers::of(new)?);
            if moved.is_empty() {
                continue;
            }
            let classes = match by_unit.entry(new.source_unit()?) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(self.undescribed_in(new.source_unit()?)?),
            };
            let used = classes.iter().filter(|(_, places)| moved.iter().any(|offset| places.contains(offset)));
            self.undescribed.extend(used.map(|&(class, _)| (new, class)));
        }
        Ok(())
    }

    /// The classes that a new unit declares and only the old program defines, with the offsets of their parts.
    fn undescribed_in(&mut self, unit: UnitId) -> Result<Vec<(Type<'a>, FxHashSet<u64>)>> {
        let mut classes = Vec::new();
        if self.new.unit(unit)?.producer.contains("-femit-class-debug-always") {
            return Ok(classes);
        }
        for node in self.new.types_in(unit)?.into_iter().filter(|node| node.flag(dw::DW_AT_declaration)) {
            let Kind::Record(record) = Type::at(node).kind()? else { continue };
            if counterpart::sole_definition(&mut self.graph, record)?.is_some() {
                continue;
            }
            let Some(&old) = counterpart::definitions_in(&mut self.graph, self.old, record)?.first() else {
                continue;
            };
            // With a container goes the type of its elements.
            let is_container = is_from_library(node)?;
            for class in own_records(old)? {
                if (is_container || is_homed(class)?)
                    && counterpart::definitions_in(&mut self.graph, self.new, class)?.is_empty()
                {
                    classes.push((Type::at(class.0), places(class)?));
                }
            }
        }
        Ok(classes)
    }
}

/// `ty` itself, or if it is the library's, the program's records among its arguments.
fn own_records(ty: Type<'_>) -> Result<Vec<Record<'_>>> {
    let (mut pending, mut seen, mut records) = (vec![ty], FxHashSet::default(), Vec::new());
    while let Some(ty) = pending.pop() {
        match pointee(ty)?.0.kind()? {
            Kind::Record(record) if !seen.insert(record) => {}
            Kind::Record(record) if is_from_library(record.0)? => {
                pending.extend(template_arguments(record.0)?.into_iter().map(|(_, argument)| argument));
            }
            Kind::Record(record) => records.push(record),
            _ => {}
        }
    }
    Ok(records)
}

/// False for a plain struct, which every unit that uses it describes.
fn is_homed(record: Record) -> Result<bool> {
    let layout = record.layout()?;
    Ok(layout.methods.iter().any(|method| method.name() == record.0.name().map(bare_name))
        || layout.fields.iter().any(|field| matches!(field.role, Role::VtablePointer | Role::Base)))
}

/// The offsets of a class's fields and vtable slots.
fn places(record: Record) -> Result<FxHashSet<u64>> {
    let layout = record.layout()?;
    let slots = slots(&layout).into_iter().map(|(slot, _)| slot.wrapping_mul(8));
    Ok(layout.fields.iter().map(|field| field.offset()).chain(slots).collect())
}
