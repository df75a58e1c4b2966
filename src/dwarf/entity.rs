//! Functions and variables as the source has them, whatever the compiler made of them.

use super::index::names_of;
use super::{DebugInfo, MAX_DEPTH, Node, UnitId, split};
use crate::address::FileAddress;
use crate::refusal::Place;
use anyhow::{Context, Result, ensure};
use gimli::constants as dw;

/// The entry of a function or variable in one [`DebugInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Die {
    unit: UnitId,
    /// Which unit of a `.dwo` file, if the entry is in one.
    part: Option<u32>,
    offset: u32,
}

/// A function or variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entity {
    /// The entry that has the code or the location, if there is one.
    pub die: Die,
    /// The entry for the source. A function shares it with its clones and its inlined copies.
    pub origin: Die,
    /// The unit of `die`: what was optimised together. After LTO it holds code from many files.
    pub unit: UnitId,
    /// The file that was compiled, such as `src/shop.c`, even after LTO. For Rust, the crate's root.
    pub unit_file: String,
    /// Enclosing namespaces, types and functions, outermost first. A nameless one is `{unnamed}`.
    pub scope: Vec<String>,
    pub name: String,
    pub linkage_name: Option<String>,
    pub external: bool,
    pub place: Option<Place>,
    /// A function's entry point, if `die` has code of its own.
    pub entry: Option<FileAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Static(FileAddress),
    /// An offset in the module's block of thread-local storage.
    ThreadLocal(u64),
}

/// Where a function is built into others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inlining {
    /// Whether `DW_AT_inline` says that it was inlined. gcc may leave no other trace.
    pub declared: bool,
    /// The entries of out-of-line functions that hold a copy, sorted.
    pub callers: Vec<FileAddress>,
}

pub const UNNAMED: &str = "{unnamed}";

impl Entity {
    /// Such as `shop::Order::cost`.
    pub fn qualified_name(&self) -> String {
        self.scope.iter().chain([&self.name]).map(String::as_str).collect::<Vec<_>>().join("::")
    }
}

impl DebugInfo {
    /// The entry itself. `die` must be from this `DebugInfo`.
    pub fn node(&self, die: Die) -> Result<Node<'_>> {
        let mut unit = self.skeleton(die.unit)?;
        if let Some(part) = die.part {
            let slot = split::file_of(unit)?.and_then(|file| file.slots.get(part as usize));
            unit = slot.context("a function or variable is in a type unit")?.open(self, die.unit)?;
        }
        unit.node(die.offset as usize)
    }
}

impl<'a> Node<'a> {
    pub(super) fn die(self) -> Result<Die> {
        let mut part = None;
        if self.unit.slot.sections.split {
            let slots = split::file_of(self.unit)?.map_or(&[][..], |file| &file.slots);
            part = Some(slots.element_offset(self.unit.slot).map_or(u32::MAX, |number| number as u32));
        }
        Ok(Die { unit: self.unit.id, part, offset: self.offset })
    }

    /// The name, which may be inherited.
    pub fn source_name(self) -> Result<Option<&'a str>> {
        Ok(names_of(self)?[0])
    }

    /// The namespaces, types and functions in which the source declares this entry, outermost first.
    pub fn enclosing(self) -> Result<Vec<Self>> {
        let mut scopes = Vec::new();
        let mut node = self;
        for _ in 0..4 * MAX_DEPTH {
            let declaration = node.follow(dw::DW_AT_signature)?.unwrap_or(node).lineage()?.pop().unwrap_or(node);
            let Some(parent) = declaration.parent()? else {
                scopes.reverse();
                return Ok(scopes);
            };
            if !matches!(parent.tag(), dw::DW_TAG_lexical_block | dw::DW_TAG_try_block | dw::DW_TAG_catch_block) {
                ensure!(scopes.len() < MAX_DEPTH, "scopes nest more than {MAX_DEPTH} deep");
                scopes.push(parent);
            }
            node = parent;
        }
        anyhow::bail!("scopes enclose each other in a cycle")
    }

    /// The names of [`Self::enclosing`].
    pub fn scope(self) -> Result<Vec<&'a str>> {
        self.enclosing()?.into_iter().map(|scope| Ok(scope.source_name()?.unwrap_or(UNNAMED))).collect()
    }

    /// The unit of the source file: the origin's, unless that is one of dwz's nameless partial units.
    pub fn source_unit(self) -> Result<UnitId> {
        let source = self.origin()?.unit;
        Ok(if source.file()?.is_empty() { self.unit.id } else { source.id })
    }

    /// The source file that was compiled.
    pub fn unit_file(self) -> Result<&'a str> {
        self.unit.info.open(self.source_unit()?)?.file()
    }

    pub fn entity(self) -> Result<Entity> {
        let [name, linkage_name] = names_of(self)?;
        let is_function = self.tag() == dw::DW_TAG_subprogram;
        Ok(Entity {
            die: self.die()?,
            origin: self.origin()?.die()?,
            unit: self.unit.id,
            unit_file: self.unit_file()?.into(),
            scope: self.scope()?.into_iter().map(String::from).collect(),
            name: name.or(linkage_name).unwrap_or(UNNAMED).into(),
            linkage_name: linkage_name.map(String::from),
            external: self.lineage()?.iter().any(|node| node.flag(dw::DW_AT_external)),
            place: self.place()?,
            entry: if is_function { self.spans()?.first().map(|span| span.start) } else { None },
        })
    }
}
