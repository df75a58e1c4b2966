//! Collects the bytes and fixups of an image.

use super::Location;
use crate::address::{FileAddress, Span};
use crate::elf::{Binary, Form, Section};
use crate::plan::{Access, Chunk, Field, Fixup, Function, Image, Import, Segment, Value};
use crate::program::Program;
use anyhow::{Context, Result, ensure};
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::section_header::SHF_ALLOC;
use hotfix_injector::PAGE;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

pub struct Builder {
    pub plan: Image,
    copied: Vec<Span>,
    /// Bytes that take the place of the file's.
    edits: Vec<Chunk>,
    fixups: BTreeMap<FileAddress, Fixup>,
    imports: FxHashMap<Import, u32>,
    pub(super) annex: Chunk,
    pub(super) slots: FxHashMap<Vec<Location>, FileAddress>,
    pub(super) stubs: FxHashMap<Location, FileAddress>,
    /// Unwind records for the annex's code.
    pub(super) frames: Vec<(Span, Vec<(u32, gimli::write::CallFrameInstruction)>)>,
}

fn page_up(address: FileAddress) -> FileAddress {
    FileAddress(address.0.saturating_add(PAGE - 1) & !(PAGE - 1))
}

impl Builder {
    pub fn new(patch: &Binary) -> Self {
        let loads = patch.segments().iter().filter(|segment| segment.p_type == PT_LOAD);
        let end = loads.map(|segment| Span::new(FileAddress(segment.p_vaddr), segment.p_memsz).end).max();
        Self {
            plan: Image::default(),
            copied: Vec::new(),
            edits: Vec::new(),
            fixups: BTreeMap::new(),
            imports: FxHashMap::default(),
            // Past 4 GiB the file is refused anyway; this keeps the arithmetic in range until then.
            annex: Chunk { start: page_up(end.unwrap_or_default().min(FileAddress(1 << 32))), bytes: Vec::new() },
            slots: FxHashMap::default(),
            stubs: FxHashMap::default(),
            frames: Vec::new(),
        }
    }

    /// Takes `span` from the patch file.
    pub fn copy(&mut self, span: Span) {
        self.copied.push(span);
    }

    pub fn name(&mut self, name: String, span: Span) {
        self.plan.functions.push(Function { name, span });
    }

    pub fn edit(&mut self, start: FileAddress, bytes: &[u8]) {
        self.edits.push(Chunk { start, bytes: bytes.into() });
    }

    pub fn import(&mut self, import: Import) -> Location {
        let index = self.imports.entry(import).or_insert_with_key(|import| {
            self.plan.imports.push(import.clone());
            self.plan.imports.len() as u32 - 1
        });
        Value::Import(*index).into()
    }

    /// Makes the field at `at` hold `to`.
    pub fn fix(&mut self, at: FileAddress, form: Form, to: Location) {
        let (field, addend) = match (form, to.value) {
            (Form::Relative32 { origin }, Value::Image(address)) => {
                let distance = address.since(at).wrapping_sub(origin.into()) as i32;
                return self.edit(at, &distance.to_le_bytes());
            }
            (Form::Relative32 { origin }, _) => (Field::Relative32, to.addend.wrapping_sub(origin.into())),
            (Form::Absolute32, _) => (Field::Absolute32, to.addend),
            (Form::Absolute64 | Form::Relative8, _) => (Field::Absolute64, to.addend),
        };
        // What the file holds there would make equal patches look different.
        self.edit(at, &[0; 8][..form.width() as usize]);
        self.fixups.insert(at, Fixup { at, field, value: to.value, addend });
    }

    /// As [`Self::fix`], but yields to any other fix of the field, earlier or later.
    pub fn fix_unless_fixed(&mut self, at: FileAddress, form: Form, to: Location) {
        if !self.fixups.contains_key(&at) {
            self.fix(at, form, to);
        }
    }

    pub fn finish(mut self, patch: &Program) -> Result<Image> {
        const DAMAGED: &str = "the patch refers to memory that it does not load";
        self.copied.retain(|span| !span.is_empty());
        self.copied.sort_unstable();
        self.copied.dedup_by(|next, span| {
            let touches = next.start <= span.end;
            span.end = if touches { span.end.max(next.end) } else { span.end };
            touches
        });
        let mut plan = self.plan;
        let has_variable = |section: &&Section| plan.variables.iter().any(|it| section.span().contains(it.span.start));
        let alignments = patch.binary.sections().iter().filter(|section| section.has(SHF_ALLOC)).filter(has_variable);
        let alignments = alignments.map(|section| section.header.sh_addralign).filter(|&alignment| alignment > PAGE);
        plan.alignment = alignments.max().unwrap_or(0);
        for load in patch.binary.segments().iter().filter(|segment| segment.p_type == PT_LOAD) {
            let whole = Span::new(FileAddress(load.p_vaddr), load.p_memsz);
            let mut inside = self.copied.iter().filter(|span| whole.contains(span.start));
            let Some(first) = inside.next() else { continue };
            let span = Span {
                start: FileAddress(first.start.0 & !(PAGE - 1)),
                end: page_up(inside.next_back().unwrap_or(first).end),
            };
            let access = match plan.variables.iter().any(|variable| whole.contains(variable.span.start)) {
                _ if load.is_executable() => Access::ReadExecute,
                true => Access::ReadWrite,
                false => Access::Read,
            };
            plan.segments.push(Segment { span, access });
        }
        plan.chunks =
            self.copied.iter().map(|&span| Chunk { start: span.start, bytes: patch.bytes(span).into() }).collect();
        plan.chunks.retain(|chunk| !chunk.bytes.is_empty());
        if !self.annex.bytes.is_empty() {
            let span = Span::new(self.annex.start, (self.annex.bytes.len() as u64).next_multiple_of(PAGE));
            plan.segments.push(Segment { span, access: Access::ReadExecute });
            plan.chunks.push(self.annex);
        }
        ensure!(plan.segments.is_sorted_by(|a, b| a.span.end <= b.span.start), "the patch's segments share pages");
        let extent = plan
            .segments
            .first()
            .zip(plan.segments.last())
            .map_or(0, |(first, last)| last.span.end.since(first.span.start));
        ensure!((0..1 << 31).contains(&extent), "the patch spans more than the limit of 2 GiB");
        for edit in self.edits {
            let index =
                plan.chunks.partition_point(|chunk| chunk.start <= edit.start).checked_sub(1).context(DAMAGED)?;
            let chunk = &mut plan.chunks[index];
            let field = chunk.bytes.get_mut(edit.start.since(chunk.start) as usize..).context(DAMAGED)?;
            field.get_mut(..edit.bytes.len()).context(DAMAGED)?.copy_from_slice(&edit.bytes);
        }
        plan.fixups = self.fixups.into_values().collect();
        plan.functions.sort_by_key(|function| function.span);
        Ok(plan)
    }
}
