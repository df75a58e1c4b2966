//! One debugging information entry, and the steps from it to others.

use super::unit::UnitRef;
use super::{DebugInfo, Language, MAX_DEPTH, Reader, Storage, UnitId, reader, split};
use crate::address::{FileAddress, Span};
use crate::elf::string_at;
use crate::refusal::Place;
use anyhow::{Context, Result, bail, ensure};
use gimli::{Abbreviation, Attribute, AttributeValue, DwAt, DwTag, Operation, UnitOffset, constants as dw};
use std::hash::{Hash, Hasher};

/// Compilers give an entry about 20 at most. Some take no bytes, so the file's size is no bound.
pub(super) const MAX_ATTRIBUTES: usize = 64;

const CYCLE: &str = "entries refer to each other in a cycle";

/// An entry whose attributes are known to lie within its unit. Equal only to itself.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub(super) unit: UnitRef<'a>,
    pub(super) abbreviation: &'a Abbreviation,
    pub(super) offset: u32,
    /// Where its children, or else its next sibling, start.
    pub(super) end: u32,
}

impl<'a> UnitRef<'a> {
    pub fn node(self, offset: usize) -> Result<Node<'a>> {
        let node = self.node_or_end(offset).and_then(|node| node.context("it is a terminator"));
        node.with_context(|| format!("bad entry at {:#x}", self.slot.start.wrapping_add(offset)))
    }

    /// `None` at the end of a list of siblings.
    fn node_or_end(self, offset: usize) -> Result<Option<Node<'a>>> {
        let header = self.slot.header();
        let mut entries = header.entries_raw(&self.unit.abbreviations, Some(UnitOffset(offset)))?;
        let Some(abbreviation) = entries.read_abbreviation()? else { return Ok(None) };
        ensure!(abbreviation.attributes().len() <= MAX_ATTRIBUTES, "it has over {MAX_ATTRIBUTES} attributes");
        entries.skip_attributes(abbreviation.attributes())?;
        Ok(Some(Node { unit: self, abbreviation, offset: offset as u32, end: entries.next_offset().0 as u32 }))
    }

    pub(super) fn address(self, value: AttributeValue<Reader>) -> Option<u64> {
        match value {
            AttributeValue::Addr(address) => Some(address),
            AttributeValue::DebugAddrIndex(index) => {
                let home = self.home().ok()?;
                table_entry(&home.slot.sections.addr, home.unit.bases.addr, index.0, 8)
            }
            _ => None,
        }
    }

    pub fn string(self, value: AttributeValue<Reader<'a>>) -> Option<&'a str> {
        let sections = &self.slot.sections;
        let bytes = match value {
            AttributeValue::String(inline) => inline.slice(),
            AttributeValue::DebugStrRef(offset) => string_at(&sections.str, offset.0),
            AttributeValue::DebugLineStrRef(offset) => string_at(&sections.line_str, offset.0),
            AttributeValue::DebugStrRefSup(offset) => string_at(&self.info.common_strings, offset.0),
            AttributeValue::DebugStrOffsetsIndex(index) => {
                let width = self.slot.encoding.format.word_size().into();
                let offset = table_entry(&sections.str_offsets, self.unit.bases.str_offsets, index.0, width)?;
                string_at(&sections.str, offset as usize)
            }
            _ => return None,
        };
        std::str::from_utf8(bytes).ok().or_else(|| Some(bytes.utf8_chunks().next()?.valid()))
    }
}

pub(super) fn table_entry(table: &[u8], base: usize, index: usize, width: usize) -> Option<u64> {
    let mut word = [0; 8];
    word[..width].copy_from_slice(table.get(base..)?.get(index.checked_mul(width)?..)?.get(..width)?);
    Some(u64::from_le_bytes(word))
}

impl<'a> Node<'a> {
    pub fn tag(self) -> DwTag {
        self.abbreviation.tag()
    }

    pub fn info(self) -> &'a DebugInfo {
        self.unit.info
    }

    pub fn unit(self) -> UnitId {
        self.unit.id
    }

    pub fn language(self) -> Result<Language> {
        self.unit.language()
    }

    pub fn has(self, name: DwAt) -> bool {
        self.abbreviation.attributes().iter().any(|spec| spec.name() == name)
    }

    pub(super) fn raw(self, name: DwAt) -> Option<Attribute<Reader<'a>>> {
        let specs = self.abbreviation.attributes();
        let position = specs.iter().position(|spec| spec.name() == name)?;
        let header = self.unit.slot.header();
        let mut entries = header.entries_raw(&self.unit.unit.abbreviations, Some(UnitOffset(self.offset as _))).ok()?;
        entries.read_abbreviation().ok()?;
        entries.skip_attributes(&specs[..position]).ok()?;
        entries.read_attribute(specs[position]).ok()
    }

    pub fn value(self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.raw(name).map(|attribute| attribute.value())
    }

    pub fn flag(self, name: DwAt) -> bool {
        self.value(name) == Some(AttributeValue::Flag(true))
    }

    /// A constant. Negative ones wrap.
    pub fn number(self, name: DwAt) -> Option<u64> {
        self.wide_number(name).map(|number| number as u64)
    }

    /// A constant of up to 128 bits. Only `DW_FORM_sdata` and implicit constants extend their sign.
    pub fn wide_number(self, name: DwAt) -> Option<u128> {
        match self.raw(name)?.raw_value() {
            AttributeValue::Sdata(number) => Some(number as u128),
            AttributeValue::Block(bytes) if bytes.len() <= 16 && name != dw::DW_AT_data_member_location => {
                Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u128::from(byte)))
            }
            other => other.udata_value().map(u128::from),
        }
    }

    /// A constant, or the operand of an expression that only pushes or adds one.
    pub fn position(self, name: DwAt) -> Option<u64> {
        let Some(expression) = self.value(name)?.exprloc_value() else { return self.number(name) };
        let mut operations = expression.operations(self.unit.slot.encoding);
        match (operations.next().ok()??, operations.next().ok()?) {
            (Operation::UnsignedConstant { value } | Operation::PlusConstant { value }, None) => Some(value),
            _ => None,
        }
    }

    pub fn string(self, name: DwAt) -> Option<&'a str> {
        self.unit.string(self.raw(name)?.raw_value())
    }

    pub fn name(self) -> Option<&'a str> {
        self.string(dw::DW_AT_name)
    }

    pub fn linkage_name(self) -> Option<&'a str> {
        self.string(dw::DW_AT_linkage_name).or_else(|| self.string(dw::DW_AT_MIPS_linkage_name))
    }

    /// The entry that an attribute refers to, in whichever unit or file that is.
    pub fn follow(self, name: DwAt) -> Result<Option<Self>> {
        let Some(attribute) = self.raw(name) else { return Ok(None) };
        let (from, info) = (self.unit, self.unit.info);
        let in_section = |among, offset: usize| {
            let unit = info.skeleton(info.slot_at(among, offset).context("a reference leads outside every unit")?)?;
            unit.node(offset - unit.slot.start)
        };
        let node = match attribute.raw_value() {
            AttributeValue::UnitRef(offset) => from.node(offset.0),
            AttributeValue::DebugInfoRef(offset) if from.slot.sections.split => {
                let slots = split::file_of(from)?.map_or(&[][..], |file| &file.slots);
                let slot = slots.iter().rfind(|slot| slot.signature().is_none() && slot.start <= offset.0);
                let slot = slot.context("a reference leads outside every unit")?;
                slot.open(info, from.id)?.node(offset.0 - slot.start)
            }
            AttributeValue::DebugInfoRef(offset) if info.supplement.contains(&(from.id.0 as usize)) => {
                in_section(info.supplement.clone(), offset.0)
            }
            AttributeValue::DebugInfoRef(offset) => in_section(info.main.clone(), offset.0),
            AttributeValue::DebugInfoRefSup(offset) => in_section(info.supplement.clone(), offset.0),
            AttributeValue::DebugTypesRef(signature) => self.type_with_signature(signature.0),
            _ => bail!("{name} is not a reference"),
        };
        node.map(Some)
    }

    fn type_with_signature(self, signature: u64) -> Result<Self> {
        let info = self.unit.info;
        let found = match self.unit.slot.sections.split {
            true => split::type_unit(self.unit, signature)?.map(|slot| (slot, self.unit.id)),
            false => info.type_units.get(&signature).map(|&id| (info.slot(id), id)),
        };
        let (slot, id) = found.with_context(|| format!("the type unit {signature:#x} is missing"))?;
        slot.open(info, id)?.node(slot.defined_type().map_or(0, |(_, offset)| offset))
    }

    /// This entry, then those that it takes attributes from: its abstract origin and its declaration.
    pub fn lineage(self) -> Result<Vec<Self>> {
        let mut nodes = vec![self];
        let mut last = self;
        while let Some(link) = [dw::DW_AT_abstract_origin, dw::DW_AT_specification].into_iter().find(|&at| last.has(at))
        {
            last = last.follow(link)?.context("a reference is cut short")?;
            ensure!(nodes.len() < MAX_DEPTH, CYCLE);
            nodes.push(last);
        }
        Ok(nodes)
    }

    /// The entry that describes the source, of which this one may be a compiled instance.
    pub fn origin(self) -> Result<Self> {
        let mut node = self;
        for _ in 0..MAX_DEPTH {
            let Some(origin) = node.follow(dw::DW_AT_abstract_origin)? else { return Ok(node) };
            node = origin;
        }
        bail!(CYCLE)
    }

    pub fn children(self) -> Result<Vec<Self>> {
        let mut children = Vec::new();
        let mut next = self.end;
        while self.abbreviation.has_children() && (next as usize) < self.unit.slot.bytes.len() {
            let Some(child) = self.unit.node_or_end(next as usize)? else { break };
            next = if child.abbreviation.has_children() { self.unit.index()?.end_of(child)? } else { child.end };
            children.push(child);
        }
        Ok(children)
    }

    /// The entry that holds this one; `None` at the top of a unit.
    pub fn parent(self) -> Result<Option<Self>> {
        self.unit.index()?.parent_of(self.offset).map(|offset| self.unit.node(offset as usize)).transpose()
    }

    /// The code that this entry covers. A function's entry point starts the first span.
    pub fn spans(self) -> Result<Vec<Span>> {
        let (unit, info) = (self.unit, self.unit.info);
        let low_pc = |node: Self| node.unit.address(node.value(dw::DW_AT_low_pc)?);
        let Some(ranges) = self.value(dw::DW_AT_ranges) else {
            let range = low_pc(self).zip(self.value(dw::DW_AT_high_pc)).and_then(|(begin, high)| {
                let end = unit.address(high).or_else(|| begin.checked_add(high.udata_value()?))?;
                info.live(gimli::Range { begin, end })
            });
            return Ok(range.into_iter().collect());
        };
        let (home, encoding, sections) = (unit.home()?, unit.slot.encoding, &unit.slot.sections);
        let offset = match ranges {
            AttributeValue::RangeListsRef(offset) if sections.split && encoding.version < 5 => {
                offset.0.checked_add(home.unit.bases.split_ranges)
            }
            AttributeValue::RangeListsRef(offset) => Some(offset.0),
            AttributeValue::DebugRngListsIndex(index) => {
                let base = unit.unit.bases.rnglists;
                let offset = table_entry(&sections.rnglists, base, index.0, encoding.format.word_size().into());
                offset.and_then(|offset| base.checked_add(offset as usize))
            }
            _ => None,
        };
        let lists =
            gimli::RangeLists::new(reader(&home.slot.sections.ranges).into(), reader(&sections.rnglists).into());
        let mut list = lists.ranges(
            gimli::RangeListsOffset(offset.context("bad reference to a list of ranges")?),
            encoding,
            low_pc(home.root()?).unwrap_or(0),
            &reader(&home.slot.sections.addr).into(),
            gimli::DebugAddrBase(home.unit.bases.addr),
        )?;
        let mut spans = Vec::new();
        while let Some(range) = list.next()? {
            spans.extend(info.live(range));
        }
        Ok(spans)
    }

    /// Where a variable with static or thread storage is kept.
    pub fn storage(self) -> Option<Storage> {
        let mut operations = self.value(dw::DW_AT_location)?.exprloc_value()?.operations(self.unit.slot.encoding);
        let (operand, is_address) = match operations.next().ok()?? {
            Operation::Address { address } => (address, true),
            Operation::AddressIndex { index } => (self.unit.address(AttributeValue::DebugAddrIndex(index))?, true),
            Operation::UnsignedConstant { value } => (value, false),
            Operation::ConstantIndex { index } => (self.unit.address(AttributeValue::DebugAddrIndex(index))?, false),
            _ => return None,
        };
        match operations.next().ok()? {
            Some(Operation::TLS) => Some(Storage::ThreadLocal(operand)),
            // LLVM shrinks a variable that takes two values to one byte, which the expression then loads.
            None | Some(Operation::Deref { .. }) if is_address && operand != 0 => {
                Some(Storage::Static(FileAddress(operand)))
            }
            _ => None,
        }
    }

    /// As [`Self::storage`], but for a static that LLVM has split into its fields, the place of each.
    pub fn storages(self) -> Vec<Storage> {
        self.pieces().into_iter().map(|(_, storage)| storage).collect()
    }

    /// As [`Self::storages`], each with its offset in the variable.
    pub fn pieces(self) -> Vec<(u64, Storage)> {
        let expression = self.value(dw::DW_AT_location).and_then(|location| location.exprloc_value());
        let is_address = |op: &u8| {
            [dw::DW_OP_addr, dw::DW_OP_addrx, dw::DW_OP_GNU_addr_index, dw::DW_OP_piece].contains(&gimli::DwOp(*op))
        };
        let Some(expression) = expression else { return Vec::new() };
        let whole = self.storage();
        if whole.is_some() || !expression.0.first().is_some_and(is_address) {
            return whole.into_iter().map(|storage| (0, storage)).collect();
        }
        let mut operations = expression.operations(self.unit.slot.encoding);
        let (mut pieces, mut offset) = (Vec::new(), 0u64);
        while let Ok(Some(operation)) = operations.next() {
            match operation {
                Operation::Address { address } => pieces.push((offset, address)),
                Operation::AddressIndex { index } => {
                    pieces.extend(self.unit.address(AttributeValue::DebugAddrIndex(index)).map(|at| (offset, at)))
                }
                Operation::Piece { size_in_bits, .. } => offset = offset.saturating_add(size_in_bits / 8),
                // A local whose value is the address of something else.
                _ => return Vec::new(),
            }
        }
        pieces
            .into_iter()
            .filter(|&(_, address)| address != 0)
            .map(|(offset, address)| (offset, Storage::Static(FileAddress(address))))
            .collect()
    }

    /// Where the source declares this entry.
    pub fn place(self) -> Result<Option<Place>> {
        let lineage = self.lineage()?;
        let line = lineage.iter().find_map(|node| node.number(dw::DW_AT_decl_line));
        let file = lineage.iter().find_map(|node| Some((node.unit, node.number(dw::DW_AT_decl_file)?)));
        let (Some(line), Some((unit, file))) = (line, file) else { return Ok(None) };
        Ok(unit.file_name(file)?.map(|file| Place { file: file.into(), line }))
    }

    fn identity(self) -> (*const super::unit::Slot, u32) {
        (self.unit.slot, self.offset)
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
