//! The pointers that data holds, and what addresses name.

use super::{Class, Placed, Program, Reference, Region, Route, TLS_BASE, Target, TlsVariable};
use crate::address::{FileAddress, Span};
use crate::elf::{self, Form, Relocation, SymbolKind};
use goblin::elf::reloc::*;
use iced_x86::FlowControl;

/// A field of data that holds an address.
#[derive(Clone, Copy, Debug)]
pub struct Word {
    pub at: FileAddress,
    pub form: Form,
    pub pointer: Pointer,
    /// The dynamic symbol by which the loader fills it, or zero.
    pub symbol: u32,
    /// Filled at its first use, so that until then it holds something else.
    pub lazy: bool,
    /// In a fixed-address file with no relocations, any number that looks like an address.
    pub guessed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointer {
    Address(FileAddress),
    Import {
        addend: i64,
    },
    /// What the ifunc resolver at this address returns.
    Resolved(FileAddress),
    /// The variable is at this offset from [`TLS_BASE`], or else imported.
    ThreadLocal(TlsModel, Option<FileAddress>),
    Unknown(u32),
}

/// What a thread-local's slot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TlsModel {
    /// The module's id and an offset, for `__tls_get_addr`.
    Dynamic,
    /// The offset from the thread pointer.
    Static,
    Descriptor,
}

impl Word {
    pub fn span(&self) -> Span {
        Span::new(self.at, self.form.width())
    }

    pub fn new(at: FileAddress, form: Form, target: FileAddress) -> Self {
        Self { at, form, pointer: Pointer::Address(target), symbol: 0, lazy: false, guessed: false }
    }
}

impl Placed for Word {
    fn address(&self) -> FileAddress {
        self.at
    }
}

impl From<elf::EncodedPointer> for Word {
    fn from(pointer: elf::EncodedPointer) -> Self {
        Self::new(pointer.at, pointer.form, pointer.target)
    }
}

pub(super) fn collect(program: &Program, relocations: &[Relocation]) -> Vec<Word> {
    let mut words: Vec<_> = relocations.iter().filter_map(|relocation| relocated(program, relocation)).collect();
    if program.binary.is_fixed_address() {
        let kept = elf::kept_relocations(program.binary).filter(|relocation| relocation.kind == R_X86_64_64);
        let in_data = kept.filter(|relocation| !program.is_in(relocation.at, Region::Code));
        words.extend(in_data.filter_map(|relocation| absolute(program, relocation.at)));
        let complete = program.has_relocations();
        for &(section, region) in &program.regions {
            if region == Region::Got || !complete && matches!(region, Region::Constant | Region::Variable) {
                let first = section.start.0.wrapping_neg() % 8;
                let places = (first..program.bytes(section).len() as u64).step_by(8);
                let found = places.filter_map(|offset| absolute(program, section.start.offset(offset as i64)));
                words.extend(found.map(|word| Word { guessed: region != Region::Got, ..word }));
            }
        }
    }
    // Stable, so that the loader's relocation wins over what the file holds.
    words.sort_by_key(|word| word.at);
    words.dedup_by_key(|word| word.at);
    words
}

fn absolute(program: &Program, at: FileAddress) -> Option<Word> {
    let target = Form::Absolute64.read(at, program.bytes(Span::new(at, 8)))?;
    program.looks_like_address(target).then(|| Word::new(at, Form::Absolute64, target))
}

fn relocated(program: &Program, &Relocation { at, kind, symbol, addend }: &Relocation) -> Option<Word> {
    let named = program.dynamic.symbols.get(symbol as usize).filter(|_| symbol != 0);
    let defined = named.filter(|named| named.is_defined());
    let tls = |model, offset: i64| {
        let start = if named.is_some() { defined.map(|defined| defined.span.start.0 as i64) } else { Some(0) };
        Pointer::ThreadLocal(model, start.map(|start| TLS_BASE.offset(start).offset(offset)))
    };
    let pointer = match kind {
        R_X86_64_NONE | R_X86_64_COPY | R_X86_64_DTPOFF64 => return None,
        R_X86_64_RELATIVE => Pointer::Address(FileAddress(addend as u64)),
        R_X86_64_IRELATIVE => Pointer::Resolved(FileAddress(addend as u64)),
        R_X86_64_64 | R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT => match defined {
            Some(defined) if defined.kind == SymbolKind::Resolver => Pointer::Resolved(defined.span.start),
            Some(defined) => Pointer::Address(defined.span.start.offset(addend)),
            None => Pointer::Import { addend },
        },
        R_X86_64_DTPMOD64 if named.is_some() => tls(TlsModel::Dynamic, 0),
        R_X86_64_DTPMOD64 => {
            let offset = program.bytes(Span::new(at.offset(8), 8)).first_chunk().copied().unwrap_or_default();
            tls(TlsModel::Dynamic, i64::from_le_bytes(offset))
        }
        R_X86_64_TPOFF64 => tls(TlsModel::Static, addend),
        R_X86_64_TLSDESC => tls(TlsModel::Descriptor, addend),
        other => Pointer::Unknown(other),
    };
    // A thread-local's initial value is relocated where the file stores it.
    let image = program.tls_segment().map(|segment| Span::new(FileAddress(segment.p_vaddr), segment.p_filesz));
    let at = image.filter(|image| image.contains(at)).map_or(at, |image| TLS_BASE.offset(at.since(image.start)));
    Some(Word { at, form: Form::Absolute64, pointer, symbol, lazy: kind == R_X86_64_JUMP_SLOT, guessed: false })
}

impl Program<'_> {
    /// Whether every address in the file is known to be one. Only a fixed-address file can lack this.
    pub fn has_relocations(&self) -> bool {
        !self.binary.is_fixed_address() || elf::kept_relocations(self.binary).next().is_some()
    }

    pub(super) fn looks_like_address(&self, address: FileAddress) -> bool {
        let ends = self.regions.first().zip(self.regions.last());
        ends.is_some_and(|((first, _), (last, _))| first.start <= address && address <= last.end)
    }

    /// What a reference names.
    pub fn target(&self, reference: &Reference) -> Target {
        let slot = match reference.route {
            Route::Direct => {
                return reference
                    .item
                    .map_or(Target::Unnamed(reference.address), |id| self.within(id, reference.address));
            }
            Route::Stub => self.slot_of_stub(reference.address),
            Route::Slot => self.word_at(reference.address),
        };
        let Some(slot) = slot else { return Target::Unnamed(reference.address) };
        // The slots for the whole block and for its first variable are alike. Descriptors cannot be told apart; for
        // `__tls_get_addr`, the psABI pads the `lea` of a variable with a prefix.
        match slot.pointer {
            Pointer::ThreadLocal(TlsModel::Dynamic, _) if reference.lead != 4 => {
                Target::ThreadLocal(TlsModel::Dynamic, None)
            }
            Pointer::ThreadLocal(TlsModel::Descriptor, Some(TLS_BASE)) if slot.symbol == 0 => {
                Target::ThreadLocal(TlsModel::Descriptor, None)
            }
            _ => self.follow(slot),
        }
    }

    /// What a pointer in data names.
    pub fn follow(&self, word: &Word) -> Target {
        match word.pointer {
            Pointer::Address(address) => match self.slot_of_stub(address) {
                Some(slot) if !matches!(slot.pointer, Pointer::Address(_)) => self.follow(slot),
                _ => self.resolve(address),
            },
            Pointer::Import { addend } => Target::Import(word.symbol, addend),
            Pointer::Resolved(resolver) => self.item_at(resolver).map_or(Target::Unknown(0), Target::Resolved),
            Pointer::ThreadLocal(model, None) => Target::ThreadLocal(model, Some(TlsVariable::Import(word.symbol))),
            Pointer::ThreadLocal(model, Some(address)) => {
                let item = self.item_at(address).map(|id| TlsVariable::Item(id, address.since(self[id].span.start)));
                Target::ThreadLocal(model, item)
            }
            Pointer::Unknown(kind) => Target::Unknown(kind),
        }
    }

    pub fn resolve(&self, address: FileAddress) -> Target {
        self.item_at(address).map_or(Target::Unnamed(address), |id| self.within(id, address))
    }

    fn within(&self, id: super::Id, address: FileAddress) -> Target {
        let offset = address.since(self[id].span.start);
        match self[id].class {
            Class::Copy(symbol) => Target::Import(symbol, offset),
            _ => Target::Item(id, offset),
        }
    }

    /// The GOT slot through which the PLT stub at `stub` jumps.
    pub fn slot_of_stub(&self, stub: FileAddress) -> Option<&Word> {
        let mut instructions = self.is_in(stub, Region::Plt).then(|| self.instructions(Span::new(stub, 16)))?;
        let jump = instructions.find(|instruction| instruction.flow_control() != FlowControl::Next)?;
        jump.is_ip_rel_memory_operand().then(|| self.word_at(FileAddress(jump.ip_rel_memory_address())))?
    }
}
