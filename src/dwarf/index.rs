//! One pass over a unit, which notes its shape and where its functions, variables and types are.

use super::node::MAX_ATTRIBUTES;
use super::unit::UnitRef;
use super::{Lazy, MAX_DEPTH, Node, SpanMap, Storage};
use anyhow::{Context, Result, ensure};
use gimli::constants as dw;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// A function has a hot and a cold part, or with `-fbasic-block-sections` one for each block.
const MAX_PARTS: usize = 4096;

/// Entries are held as offsets in the unit, in rising order.
#[derive(Default)]
pub(super) struct Index {
    branches: Vec<Branch>,
    pub code: SpanMap<u32>,
    pub storage: FxHashMap<Storage, u32>,
    /// Definitions and declarations alike.
    pub functions: Vec<u32>,
    /// Those outside functions, and the statics inside.
    pub variables: Vec<u32>,
    /// Structs, classes, unions and enums, and the typedefs that may name them.
    pub types: Vec<u32>,
    pub inlined: Vec<u32>,
    /// The inlined calls again, by the function that they are copies of.
    pub copies: Lazy<FxHashMap<super::Die, Vec<u32>>>,
    /// Entries that bring in one of dwz's partial units.
    pub imports: Vec<u32>,
    pub has_types: bool,
    /// Whether some function says where it is declared.
    pub has_declarations: bool,
    pub looks_optimised: bool,
    /// Entries by the hash of a name, sorted.
    names: [Lazy<Vec<(u64, u32)>>; 3],
}

/// An entry that has children.
struct Branch {
    start: u32,
    end: u32,
    /// An index into the branches. The root is its own parent.
    parent: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Category {
    Function,
    Variable,
    Type,
}

impl<'a> UnitRef<'a> {
    pub fn index(self) -> Result<&'a Index> {
        self.unit.index.get(|| Index::read(self).with_context(|| format!("in the unit at {:#x}", self.slot.start)))
    }

    pub fn all(self, category: Category) -> Result<impl Iterator<Item = Result<Node<'a>>>> {
        let index = self.index()?;
        let offsets = match category {
            Category::Function => &index.functions,
            Category::Variable => &index.variables,
            Category::Type => &index.types,
        };
        Ok(offsets.iter().map(move |&offset| self.node(offset as usize)))
    }

    /// The entries whose name or linkage name, their own or inherited, is `name`.
    pub fn named(self, category: Category, name: &str) -> Result<Vec<Node<'a>>> {
        let table = self.index()?.names[category as usize].get(|| {
            let mut table = Vec::new();
            for node in self.all(category)? {
                let node = node?;
                table.extend(names_of(node)?.into_iter().flatten().map(|name| (hash(name), node.offset)));
            }
            table.sort_unstable();
            table.dedup();
            Ok(table)
        })?;
        let key = hash(name);
        let mut found = Vec::new();
        for &(_, offset) in table[table.partition_point(|entry| entry.0 < key)..].iter().take_while(|e| e.0 == key) {
            let node = self.node(offset as usize)?;
            if names_of(node)?.contains(&Some(name)) {
                found.push(node);
            }
        }
        Ok(found)
    }
}

fn hash(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}

/// The name and the linkage name. Nameless enums share one name, by which they can be listed.
pub(super) fn names_of(node: Node<'_>) -> Result<[Option<&str>; 2]> {
    if node.has(dw::DW_AT_name) && !node.has(dw::DW_AT_specification) && !node.has(dw::DW_AT_abstract_origin) {
        return Ok([node.name(), node.linkage_name()]);
    }
    let mut lineage = node.lineage()?;
    // A type that lives in a type unit leaves a stub, which gcc does not name.
    lineage.extend(node.follow(dw::DW_AT_signature)?);
    let name = lineage.iter().find_map(|node| node.name());
    Ok([
        name.or((node.tag() == dw::DW_TAG_enumeration_type).then_some(super::UNNAMED)),
        lineage.iter().find_map(|node| node.linkage_name()),
    ])
}

/// Unoptimised code keeps every parameter in its frame.
fn is_in_register(parameter: Node) -> bool {
    parameter.value(dw::DW_AT_location).is_some_and(|location| match location.exprloc_value() {
        Some(expression) => expression.0.first().is_some_and(|op| (dw::DW_OP_reg0.0..=dw::DW_OP_reg31.0).contains(op)),
        None => true,
    })
}

impl Index {
    fn read(unit: UnitRef) -> Result<Self> {
        let mut index = Self::default();
        let mut code = Vec::new();
        // The branches that are open, and for each whether it is or lies in a function.
        let mut open: Vec<(u32, bool)> = Vec::new();
        let header = unit.slot.header();
        let mut entries = header.entries_raw(&unit.unit.abbreviations, None)?;
        while !entries.is_empty() {
            let offset = entries.next_offset().0 as u32;
            let Some(abbreviation) = entries.read_abbreviation()? else {
                if let Some((branch, _)) = open.pop() {
                    index.branches[branch as usize].end = entries.next_offset().0 as u32;
                }
                continue;
            };
            ensure!(abbreviation.attributes().len() <= MAX_ATTRIBUTES, "an entry has over {MAX_ATTRIBUTES} attributes");
            entries.skip_attributes(abbreviation.attributes())?;
            let node = Node { unit, abbreviation, offset, end: entries.next_offset().0 as u32 };
            let (parent, in_function) = open.last().copied().unwrap_or_default();
            index.note(node, in_function, &mut code)?;
            if abbreviation.has_children() {
                ensure!(open.len() < 4 * MAX_DEPTH, "entries nest more than {} deep", 4 * MAX_DEPTH);
                open.push((index.branches.len() as u32, in_function || node.tag() == dw::DW_TAG_subprogram));
                index.branches.push(Branch { start: offset, end: unit.slot.bytes.len() as u32, parent });
            }
        }
        index.code = SpanMap::new(code);
        Ok(index)
    }

    fn note(&mut self, node: Node, in_function: bool, code: &mut Vec<(crate::address::Span, u32)>) -> Result<()> {
        match node.tag() {
            dw::DW_TAG_subprogram => {
                self.functions.push(node.offset);
                if node.has(dw::DW_AT_low_pc) || node.has(dw::DW_AT_ranges) {
                    let spans = node.spans()?;
                    ensure!(spans.len() <= MAX_PARTS, "a function has more than {MAX_PARTS} parts");
                    code.extend(spans.into_iter().map(|span| (span, node.offset)));
                    ensure!(code.len() <= MAX_PARTS + node.offset as usize, "functions share their code without end");
                    self.note_function(node);
                }
            }
            dw::DW_TAG_variable => {
                let storages = node.storages();
                for &storage in &storages {
                    self.storage.entry(storage).or_insert(node.offset);
                }
                if !storages.is_empty() || !in_function || node.has(dw::DW_AT_external) {
                    self.variables.push(node.offset);
                }
            }
            dw::DW_TAG_inlined_subroutine => self.inlined.push(node.offset),
            dw::DW_TAG_structure_type
            | dw::DW_TAG_class_type
            | dw::DW_TAG_union_type
            | dw::DW_TAG_enumeration_type
            | dw::DW_TAG_typedef => self.types.push(node.offset),
            dw::DW_TAG_imported_unit => self.imports.push(node.offset),
            dw::DW_TAG_base_type | dw::DW_TAG_pointer_type => self.has_types = true,
            dw::DW_TAG_formal_parameter => {
                self.has_types = true;
                self.looks_optimised = self.looks_optimised || is_in_register(node);
            }
            dw::DW_TAG_call_site | dw::DW_TAG_GNU_call_site => self.looks_optimised = true,
            _ => {}
        }
        Ok(())
    }

    /// clang and rustc record no flags, so the level of optimisation must be told from its traces.
    fn note_function(&mut self, node: Node) {
        self.has_types = self.has_types || node.has(dw::DW_AT_type) || node.has(dw::DW_AT_prototyped);
        self.has_declarations = self.has_declarations || node.has(dw::DW_AT_decl_line);
        self.looks_optimised =
            self.looks_optimised || node.has(dw::DW_AT_call_all_calls) || node.has(dw::DW_AT_GNU_all_call_sites);
    }

    /// Where the next sibling of an entry with children starts.
    pub fn end_of(&self, node: Node) -> Result<u32> {
        let found = self.branches.binary_search_by_key(&node.offset, |branch| branch.start);
        Ok(self.branches[found.ok().context("a reference leads into the middle of an entry")?].end)
    }

    /// `None` for the root and its children.
    pub fn parent_of(&self, offset: u32) -> Option<u32> {
        let mut at = self.branches.partition_point(|branch| branch.start < offset).checked_sub(1)?;
        while at > 0 && self.branches[at].end <= offset {
            at = self.branches[at].parent as usize;
        }
        (at > 0).then(|| self.branches[at].start)
    }
}
