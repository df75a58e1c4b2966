//! New code beside the old code of the same source function. A clone replaces nothing, yet has such a forerunner.

use super::counterpart::Home;
use super::spell::qualified_name;
use crate::dwarf::{DebugInfo, Node, UnitId};
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;

#[derive(Clone, Copy)]
pub(super) struct Rewrite<'a> {
    /// `None` for a function that the source did not have, or that was always inlined.
    pub old: Option<Node<'a>>,
    pub new: Node<'a>,
    pub home: Home<'a>,
}

/// The functions with code of each old unit, by name.
#[derive(Default)]
pub(super) struct Forerunners<'a>(FxHashMap<UnitId, FxHashMap<String, Vec<Node<'a>>>>);

impl<'a> Forerunners<'a> {
    /// Of several clones, the one nearest in size.
    pub fn of(&mut self, old: &'a DebugInfo, home: Home, new: Node) -> Result<Option<Node<'a>>> {
        let by_name = match self.0.entry(home.unit) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let mut by_name: FxHashMap<_, Vec<_>> = FxHashMap::default();
                for function in old.functions_described_in(home.unit)? {
                    if code_size(function)? > 0 {
                        by_name.entry(name_of(function)?).or_default().push(function);
                    }
                }
                unknown.insert(by_name)
            }
        };
        let size = code_size(new)?;
        let namesakes = by_name.get(&name_of(new)?).into_iter().flatten().copied();
        Ok(namesakes.min_by_key(|&function| code_size(function).unwrap_or(0).abs_diff(size)))
    }
}

/// The linkage name tells overloads apart.
fn name_of(function: Node) -> Result<String> {
    let linked = function.lineage()?.into_iter().find_map(Node::linkage_name);
    linked.map_or_else(|| qualified_name(function), |name| Ok(name.into()))
}

fn code_size(function: Node) -> Result<u64> {
    Ok(function.spans()?.iter().fold(0, |size, span| size.saturating_add(span.len())))
}
