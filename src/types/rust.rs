//! What rustc's DWARF leaves to be inferred: the captures of a closure, and the slots of a `dyn Trait`.

use super::model::Type;
use super::record::bare_name;
use super::table::{Cell, Fate, changed_row, match_names, side_by_side};
use crate::address::{FileAddress, Span};
use crate::dwarf::{DebugInfo, Node, Storage};
use crate::elf::{Dynamic, demangle};
use crate::refusal::Comparison;
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Before the methods come the destructor, the size and the alignment.
const FIRST_METHOD: usize = 3;

/// The type of what `{closure#0}` or `{async_fn#0}` keeps. The function does not list it as a parameter.
pub(super) fn environment(function: Node<'_>) -> Result<Option<Type<'_>>> {
    let name = function.source_name()?.filter(|name| name.starts_with('{'));
    let Some((kind, rest)) = name.and_then(|name| name.split_once('#')) else { return Ok(None) };
    let (name, scope, info) = (format!("{kind}_env#{rest}"), function.scope()?, function.info());
    let in_scope = |node: &Node| node.scope().is_ok_and(|own| own == scope);
    let found = match info.types_named_in(function.source_unit()?, &name)?.into_iter().find(in_scope) {
        None => info.types_named(&name)?.into_iter().find(in_scope),
        nearby => nearby,
    };
    Ok(found.map(Type::at))
}

/// The vtables of both sides, read when the first trait object is met.
#[derive(Default)]
pub(super) struct Vtables<'a>(Option<(Side<'a>, Side<'a>)>);

struct Side<'a> {
    info: &'a DebugInfo,
    /// By names such as `<shop::Flat as shop::Pricing>::{vtable}`, sorted.
    tables: BTreeMap<&'a str, Span>,
    pointers: FxHashMap<FileAddress, u64>,
}

/// The function in a slot; with an empty name if there is none.
#[derive(Default)]
struct Method {
    name: String,
    /// Whether it belongs to the table's type or trait, rather than merely having the same code.
    is_own: bool,
}

impl<'a> Vtables<'a> {
    /// If `new` is a `dyn Trait`: the slots of an implementation whose methods have moved.
    pub fn moved_methods(&mut self, old: Node<'a>, new: Node<'a>) -> Result<Option<Comparison>> {
        let Some((was, name)) = trait_of(old).zip(trait_of(new)) else { return Ok(None) };
        if let Some(row) = changed_row("trait", last_segment(was), last_segment(name)) {
            return Ok(Some(Comparison { key: String::new(), rows: vec![row] }));
        }
        if is_standard(name) {
            return Ok(None);
        }
        let (old, new) = match &self.0 {
            Some(sides) => sides,
            None => self.0.insert((Side::read(old.info())?, Side::read(new.info())?)),
        };
        let implements = [format!(" as {name}>"), format!(" as {name}<")];
        for (table, &span) in new.tables.iter().filter(|(table, _)| implements.iter().any(|text| table.contains(text)))
        {
            let Some(&old_span) = old.tables.get(table) else { continue };
            if let Some(comparison) = compare(&old.methods(old_span, table)?, &new.methods(span, table)?) {
                return Ok(Some(comparison));
            }
        }
        Ok(None)
    }
}

/// The trait of `dyn shop::Pricing` or `(dyn shop::Pricing + Send)`.
fn trait_of(object: Node<'_>) -> Option<&str> {
    object.name()?.trim_start_matches('(').strip_prefix("dyn ")?.split([' ', '<', ')']).next()
}

fn last_segment(path: &str) -> &str {
    path.rsplit("::").next().unwrap_or(path)
}

pub(super) fn is_standard(path: &str) -> bool {
    matches!(path.split("::").next(), Some("core" | "alloc" | "std"))
}

/// Methods with the same code share a function and its name, so only a unique name can show a move, and only two names
/// of the implementation's own can show that one method has taken another's slot.
fn compare(old: &[Method], new: &[Method]) -> Option<Comparison> {
    let own = |slot: usize| old[slot].is_own && new[slot].is_own;
    let names = |methods: &[Method]| methods.iter().map(|method| method.name.clone()).collect::<Vec<_>>();
    let (old, new) = (&names(old), &names(new));
    let count = |names: &[String]| {
        let mut counts: FxHashMap<String, usize> = FxHashMap::default();
        names.iter().for_each(|name| *counts.entry(name.clone()).or_default() += 1);
        counts
    };
    let counts = [count(old), count(new)];
    let matches = match_names(old, new);
    let has_moved = |(slot, was): (usize, &Option<usize>)| {
        !new[slot].is_empty() && was.is_some_and(|was| was != slot) && counts.iter().all(|of| of[&new[slot]] == 1)
    };
    let is_taken = |slot| own(slot) && !counts[1].contains_key(&old[slot]) && !counts[0].contains_key(&new[slot]);
    if old.len() == new.len() && !matches.iter().enumerate().any(has_moved) && !(0..new.len()).any(is_taken) {
        return None;
    }
    let cell = |(name, slot): (&String, usize)| Cell { order: slot as i128, key: slot.to_string(), text: name.clone() };
    let cells = |names: &[String]| names.iter().zip(FIRST_METHOD..).map(cell).collect();
    let fates: Vec<_> = matches.into_iter().map(|was| Fate { was, same_type: true }).collect();
    Some(side_by_side("slot", cells(old), cells(new), &fates))
}

impl<'a> Side<'a> {
    fn read(info: &'a DebugInfo) -> Result<Self> {
        let mut tables = BTreeMap::new();
        for unit in info.units() {
            for variable in info.variables_in(unit)? {
                if let Some(name) = variable.name().filter(|name| name.ends_with("{vtable}"))
                    && let (Some(Storage::Static(start)), Some(size)) =
                        (variable.storage(), Type::of(variable)?.size()?)
                {
                    tables.insert(name, Span::new(start, size));
                }
            }
        }
        let relocations = Dynamic::relocations(info.files().module()).into_iter();
        Ok(Self { info, tables, pointers: relocations.map(|each| (each.at, each.addend as u64)).collect() })
    }

    fn methods(&self, table: Span, name: &str) -> Result<Vec<Method>> {
        let (ty, implemented) = name.trim_start_matches('<').rsplit_once(" as ").unwrap_or_default();
        let owners = [bare_name(ty), implemented.split(['<', '>']).next().unwrap_or_default()];
        let words = self.info.files().module().bytes(table).unwrap_or_default().as_chunks::<8>().0;
        let method = |(slot, &stored): (usize, &[u8; 8])| {
            let relocated = self.pointers.get(&table.start.offset(8 * slot as i64)).copied();
            let function = self.info.function_at(FileAddress(relocated.unwrap_or(u64::from_le_bytes(stored))))?;
            let Some(function) = function else { return Ok(Method::default()) };
            let path = demangle(function.linkage_name.as_deref().unwrap_or_default());
            Ok(Method {
                name: bare_name(&function.name).into(),
                is_own: owners.iter().any(|owner| path.contains(owner)),
            })
        };
        words.iter().enumerate().skip(FIRST_METHOD).map(method).collect()
    }
}
