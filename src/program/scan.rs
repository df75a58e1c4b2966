//! Finds every address that instructions hold.

use super::tables::{Lookups, table_entries};
use super::{Class, Id, Pointer, Program, Region, Sorted, Word};
use crate::address::{FileAddress, Span};
use crate::elf::{self, Form};
use goblin::elf::reloc::{R_X86_64_32, R_X86_64_32S, R_X86_64_64};
use iced_x86::{Decoder, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

/// A field of an instruction that holds an address. Branches within one item are left out.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub at: FileAddress,
    /// As the field states it: perhaps a stub or a slot.
    pub address: FileAddress,
    pub form: Form,
    /// The item that it names in the end.
    pub item: Option<Id>,
    pub how: Use,
    pub route: Route,
    /// How far into its instruction the field is.
    pub lead: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Call,
    Jump,
    /// The address itself is used, so any offset from it may be read.
    Address,
    /// Just this many bytes are read or written.
    Access(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    /// By way of a PLT stub.
    Stub,
    /// By way of a GOT slot.
    Slot,
}

impl Reference {
    pub fn instruction(&self) -> FileAddress {
        self.at.offset(-i64::from(self.lead))
    }

    pub fn is_branch(&self) -> bool {
        matches!(self.how, Use::Call | Use::Jump)
    }
}

struct Scanner<'p, 'a> {
    program: &'p Program<'a>,
    /// Sorted fields that hold absolute addresses, if the linker kept that knowledge.
    absolute: Option<Vec<FileAddress>>,
    stubs: FxHashMap<FileAddress, Option<Id>>,
    references: Vec<Reference>,
    /// Tables of 32-bit distances from their own start, each with the function that uses it.
    tables: Vec<(FileAddress, Id)>,
}

/// Fills in the program's references and boundaries, and adds the entries of relative tables to its words.
pub(super) fn run(program: &mut Program) {
    let absolute = (program.binary.is_fixed_address() && program.has_relocations()).then(|| {
        let kept = elf::kept_relocations(program.binary);
        let absolute = kept.filter(|relocation| matches!(relocation.kind, R_X86_64_32 | R_X86_64_32S | R_X86_64_64));
        super::sorted(absolute.map(|relocation| relocation.at))
    });
    let mut scanner =
        Scanner { program, absolute, stubs: FxHashMap::default(), references: Vec::new(), tables: Vec::new() };
    let firsts = [0].into_iter().chain(program.ids().map(|id| scanner.scan(id))).collect();
    let Scanner { references, tables, .. } = scanner;
    (program.references, program.first_references) = (references, firsts);
    program.boundaries = Sorted::new(boundaries(program));

    let tables = super::sorted(tables.into_iter());
    let each_once = tables.chunk_by(|a, b| a.0 == b.0).map(|users| users[0]);
    let entries: Vec<_> = each_once.flat_map(|(start, user)| table_entries(program, start, user)).collect();
    program.boundaries.extend(entries.iter().filter_map(|word| constant_address(program, word)).collect::<Vec<_>>());
    program.words.extend(entries);
}

impl Scanner<'_, '_> {
    /// Returns how many references there are now.
    fn scan(&mut self, id: Id) -> u32 {
        if self.program[id].class == Class::Code {
            self.scan_code(id);
        }
        self.references.len() as u32
    }

    fn scan_code(&mut self, id: Id) {
        let (program, span) = (self.program, self.program[id].span);
        let (mut decoder, mut instruction) = (program.decoder(span), Instruction::new());
        let (first, fixed) = (self.references.len(), program.binary.is_fixed_address());
        let mut lookups = Lookups::default();
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            if instruction.op0_kind() == OpKind::NearBranch64 {
                self.branch(span, &instruction);
                continue;
            }
            if instruction.memory_base() == Register::RIP {
                self.relative(&decoder, &instruction);
            }
            if fixed && instruction.len() >= 5 {
                self.absolute(&decoder, &instruction);
            }
            lookups.see(&instruction);
        }
        // A table's address may be loaded far from its use, so its contents must confirm it.
        let addresses = self.references[first..].iter().filter(|found| found.how == Use::Address);
        let tables = addresses.filter(|found| lookups.may_use(program, found, id));
        self.tables.extend(tables.map(|table| (table.address, id)));
    }

    fn branch(&mut self, own: Span, instruction: &Instruction) {
        let address = FileAddress(instruction.near_branch_target());
        if !own.contains(address) {
            let form = if instruction.len() < 5 { Form::Relative8 } else { Form::Relative32 { origin: 4 } };
            let how = if instruction.is_call_near() { Use::Call } else { Use::Jump };
            self.add(instruction, instruction.len() - form.width() as usize, form, address, how);
        }
    }

    fn relative(&mut self, decoder: &Decoder, instruction: &Instruction) {
        let lead = decoder.get_constant_offsets(instruction).displacement_offset();
        let form = Form::Relative32 { origin: (instruction.len() - lead) as i32 };
        self.add(instruction, lead, form, FileAddress(instruction.memory_displacement64()), memory_use(instruction));
    }

    fn absolute(&mut self, decoder: &Decoder, instruction: &Instruction) {
        let offsets = decoder.get_constant_offsets(instruction);
        let is_indexed = instruction.memory_base() != Register::None || instruction.memory_index() != Register::None;
        let displacement_use = if is_indexed { Use::Address } else { memory_use(instruction) };
        let displacement = (offsets.displacement_offset(), offsets.displacement_size(), displacement_use);
        let displacement = Some(displacement).filter(|_| instruction.memory_base() != Register::RIP);
        let immediate = (offsets.immediate_offset(), offsets.immediate_size(), Use::Address);
        for (lead, size, how) in displacement.into_iter().chain([immediate]).filter(|&(_, size, _)| size >= 4) {
            let at = FileAddress(instruction.ip()).offset(lead as i64);
            let form = if size == 8 { Form::Absolute64 } else { Form::Absolute32 };
            let Some(address) = form.read(at, self.program.bytes(Span::new(at, form.width()))) else { continue };
            let is_address = match &self.absolute {
                // A weak name that nothing defines has a relocation too.
                Some(fields) => address.0 != 0 && fields.binary_search(&at).is_ok(),
                None => self.program.looks_like_address(address),
            };
            if is_address {
                self.add(instruction, lead, form, address, how);
            }
        }
    }

    fn add(&mut self, instruction: &Instruction, lead: usize, form: Form, address: FileAddress, mut how: Use) {
        let program = self.program;
        let named_by = |slot: Option<&Word>| slot.and_then(|slot| program.follow(slot).item());
        let (route, item) = match program.region(address).map(|(_, region)| region) {
            Some(Region::Plt) => {
                (Route::Stub, *self.stubs.entry(address).or_insert_with(|| named_by(program.slot_of_stub(address))))
            }
            Some(Region::Got) if program.word_at(address).is_some() => {
                how = match instruction.mnemonic() {
                    Mnemonic::Call => Use::Call,
                    Mnemonic::Jmp => Use::Jump,
                    _ => Use::Address,
                };
                (Route::Slot, named_by(program.word_at(address)))
            }
            _ => (Route::Direct, program.item_at(address)),
        };
        let at = FileAddress(instruction.ip()).offset(lead as i64);
        self.references.push(Reference { at, address, form, item, how, route, lead: lead as u8 });
    }
}

fn memory_use(instruction: &Instruction) -> Use {
    u8::try_from(instruction.memory_size().size()).ok().filter(|&size| size > 0).map_or(Use::Address, Use::Access)
}

pub(super) fn constant_address(program: &Program, word: &Word) -> Option<FileAddress> {
    match word.pointer {
        Pointer::Address(address) if !word.guessed && program.is_in(address, Region::Constant) => Some(address),
        _ => None,
    }
}

fn boundaries(program: &Program) -> Vec<FileAddress> {
    let to_constants = program.references.iter().filter(|reference| program.is_in(reference.address, Region::Constant));
    let (addressed, read): (Vec<&Reference>, Vec<_>) =
        to_constants.partition(|reference| reference.how == Use::Address);
    let named = program.of_class(Class::Constant).flat_map(|id| [program[id].span.start, program[id].span.end]);
    let pointed = program.words.iter().filter_map(|word| constant_address(program, word));
    let mut starts = super::sorted(addressed.iter().map(|reference| reference.address).chain(named).chain(pointed));
    // A read starts a constant of its own, unless it is one of several that copy an object from its start.
    let read = super::sorted(read.iter().map(|reference| reference.address));
    let is_own = |address: &&FileAddress| {
        let before = starts.partition_point(|start| start < address).checked_sub(1);
        before.is_none_or(|before| read.binary_search(&starts[before]).is_err())
    };
    let own: Vec<_> = read.iter().filter(is_own).collect();
    starts.extend(own);
    starts
}
