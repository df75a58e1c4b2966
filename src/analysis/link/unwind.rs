//! The image's `.eh_frame`, so that exceptions, panics and stack walks pass through new code.

use super::{Linker, Location};
use crate::address::{FileAddress, Span};
use crate::elf::{EncodedPointer, FrameRecords};
use crate::plan::Value;
use crate::program::Id;
use anyhow::Result;
use gimli::write::{
    Address, CallFrameInstruction, CommonInformationEntry, EhFrame, EndianVec, FrameDescriptionEntry, FrameTable,
};
use gimli::{Encoding, Format, LittleEndian, X86_64};
use rustc_hash::FxHashMap;

/// A copied function's records, which wait until the annex has all its code.
pub struct Pending {
    records: FrameRecords,
    personality: Option<Location>,
}

impl Linker<'_, '_, '_> {
    pub(super) fn add_frames(&mut self, id: Id) -> Result<()> {
        let new = self.new;
        let records: Result<Vec<_>> =
            new.frames_in(new[id].span).iter().map(|frame| frame.records(new.binary)).collect();
        let (records, tables) = match records.and_then(|records| Ok((records, new.exception_tables(id)?))) {
            Ok(both) => both,
            Err(error) => return self.unsupported(&format!("cannot be unwound: {error}")),
        };
        for table in tables {
            self.image.copy(table.span);
            for pointer in table.types {
                let location = self.encoded(pointer)?;
                self.image.fix(pointer.at, pointer.form, location);
            }
        }
        for records in records {
            let personality = records.personality.map(|pointer| self.encoded(pointer)).transpose()?;
            self.frames.push(Pending { records, personality });
        }
        Ok(())
    }

    /// Such a pointer must be within reach. In PIC it leads to a slot that holds the real one.
    fn encoded(&mut self, pointer: EncodedPointer) -> Result<Location> {
        let new = self.new;
        match new.word_at(pointer.target).filter(|_| pointer.is_indirect) {
            Some(slot) => self.pointer_to(new.follow(slot)).map(|value| self.image.slot(&[value])),
            None if new.slot_of_stub(pointer.target).is_some() => self.callee(new.follow(&pointer.into())),
            None => self.pointer_to(new.follow(&pointer.into())),
        }
    }

    pub(super) fn write_frames(&mut self) -> Result<()> {
        let mut frames = std::mem::take(&mut self.frames);
        if frames.is_empty() && self.image.frames.is_empty() {
            return Ok(());
        }
        frames.sort_by_key(|pending| pending.records.own);
        let start = self.image.align(8);
        let mut copies = FxHashMap::default();
        for Pending { records, personality } in frames {
            let shared = *copies
                .entry(records.shared)
                .or_insert_with(|| self.copy_record(records.shared, records.personality.zip(personality)));
            let pointers = [Some(records.code), records.exception_table].into_iter().flatten();
            let own =
                self.copy_record(records.own, pointers.map(|pointer| (pointer, Value::Image(pointer.target).into())));
            let link = own.offset(4);
            self.image.edit(link, &(link.since(shared) as u32).to_le_bytes());
        }
        self.write_annex_frames()?;
        let terminator = self.image.append(1, &[0; 4]);
        self.image.plan.eh_frame = Span { start, end: terminator.end };
        Ok(())
    }

    fn copy_record(
        &mut self,
        record: Span,
        pointers: impl IntoIterator<Item = (EncodedPointer, Location)>,
    ) -> FileAddress {
        let copy = self.image.append(1, self.new.bytes(record)).start;
        for (pointer, location) in pointers {
            self.image.fix(copy.offset(pointer.at.since(record.start)), pointer.form, location);
        }
        copy
    }

    fn write_annex_frames(&mut self) -> Result<()> {
        let start = self.image.align(1);
        let encoding = Encoding { format: Format::Dwarf32, version: 1, address_size: 8 };
        let mut at_entry = CommonInformationEntry::new(encoding, 1, -8, X86_64::RA);
        at_entry.fde_address_encoding = gimli::DW_EH_PE_pcrel | gimli::DW_EH_PE_sdata4;
        at_entry.add_instruction(CallFrameInstruction::Cfa(X86_64::RSP, 8));
        at_entry.add_instruction(CallFrameInstruction::Offset(X86_64::RA, -8));
        let mut table = FrameTable::default();
        let shared = table.add_cie(at_entry);
        for (span, rules) in std::mem::take(&mut self.image.frames) {
            // gimli takes the table to be at address zero.
            let mut frame =
                FrameDescriptionEntry::new(Address::Constant(span.start.since(start) as u64), span.len() as u32);
            rules.into_iter().for_each(|(offset, rule)| frame.add_instruction(offset, rule));
            table.add_fde(shared, frame);
        }
        let mut section = EhFrame(EndianVec::new(LittleEndian));
        table.write_eh_frame(&mut section)?;
        self.image.append(1, section.slice());
        Ok(())
    }
}
