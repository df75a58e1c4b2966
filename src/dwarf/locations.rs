//! What DWARF says of one place in the code: where a parameter is, and which inlined calls are in progress.

use super::node::table_entry;
use super::{DebugInfo, Node, Reader, reader};
use crate::address::FileAddress;
use crate::refusal::Place;
use anyhow::{Context, Result};
use gimli::{AttributeValue, DwAt, Expression, Operation, constants as dw};

pub struct Location<'a> {
    /// Where it begins to hold. `None` if it holds in the whole scope, once the prologue has run.
    pub from: Option<FileAddress>,
    pub operations: Vec<Operation<Reader<'a>>>,
}

impl DebugInfo {
    /// The inlined calls that `address` is in, innermost first: each function's name, and where it was called.
    pub fn inlined_at(&self, address: FileAddress) -> Result<Vec<(String, Option<Place>)>> {
        let Some(function) = self.code_at(address)? else { return Ok(Vec::new()) };
        let mut calls = Vec::new();
        for copy in function.inlined_copies()?.into_iter().rev() {
            if copy.spans()?.iter().any(|span| span.contains(address)) {
                let file =
                    copy.number(dw::DW_AT_call_file).map(|file| copy.unit.file_name(file)).transpose()?.flatten();
                let place =
                    file.zip(copy.number(dw::DW_AT_call_line)).map(|(file, line)| Place { file: file.into(), line });
                calls.push((copy.origin()?.entity()?.qualified_name(), place));
            }
        }
        Ok(calls)
    }
}

impl<'a> Node<'a> {
    /// The only location that an attribute gives, or of a list, those from `start` on, in order.
    pub fn locations(self, name: DwAt, start: FileAddress) -> Result<Vec<Location<'a>>> {
        let Some(value) = self.value(name) else { return Ok(Vec::new()) };
        let found = match value.exprloc_value() {
            Some(expression) => vec![(None, expression)],
            None => self.listed(value, start)?,
        };
        let parse = |(from, expression): (_, Expression<Reader<'a>>)| {
            let mut operations = expression.operations(self.unit.slot.encoding);
            let operations = std::iter::from_fn(|| operations.next().transpose()).collect::<Result<_, _>>();
            // gcc has operations that gimli does not know. Such an expression says nothing.
            Location { from, operations: operations.unwrap_or_default() }
        };
        Ok(found.into_iter().map(parse).collect())
    }

    fn listed(
        self,
        value: AttributeValue<Reader>,
        start: FileAddress,
    ) -> Result<Vec<(Option<FileAddress>, Expression<Reader<'a>>)>> {
        let (home, encoding, sections) = (self.unit.home()?, self.unit.slot.encoding, &self.unit.slot.sections);
        let offset = match value {
            AttributeValue::LocationListsRef(offset) => Some(offset.0),
            AttributeValue::DebugLocListsIndex(index) => {
                let stated = self.unit.root()?.raw(dw::DW_AT_loclists_base).and_then(|base| base.offset_value());
                let in_dwo =
                    gimli::DebugLocListsBase::default_for_encoding_and_file(encoding, gimli::DwarfFileType::Dwo);
                let base = stated.unwrap_or(in_dwo.0);
                let offset = table_entry(&sections.loclists, base, index.0, encoding.format.word_size().into());
                offset.and_then(|offset| base.checked_add(offset as usize))
            }
            _ => None,
        };
        let lists = gimli::LocationLists::new(reader(&sections.loc).into(), reader(&sections.loclists).into());
        let read = if sections.split { gimli::LocationLists::locations_dwo } else { gimli::LocationLists::locations };
        let mut list = read(
            &lists,
            gimli::LocationListsOffset(offset.context("bad reference to a list of locations")?),
            encoding,
            home.root()?.value(dw::DW_AT_low_pc).and_then(|low| home.address(low)).unwrap_or(0),
            &reader(&home.slot.sections.addr).into(),
            gimli::DebugAddrBase(home.unit.bases.addr),
        )?;
        let mut found = Vec::new();
        while let Some(entry) = list.next()? {
            found.extend(
                (entry.range.end > start.0).then_some((Some(FileAddress(entry.range.begin).max(start)), entry.data)),
            );
        }
        found.sort_by_key(|&(from, _)| from);
        Ok(found)
    }
}
