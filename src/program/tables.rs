//! Tables of 32-bit distances from their own start: jump tables, and LLVM's form of a table of constants.
//! They have no relocations, so only the code that reads them gives them away.

use super::scan::constant_address;
use super::{Class, Id, Pointer, Program, Reference, Region, Target, Word};
use crate::address::{FileAddress, Span};
use crate::elf::Form;
use iced_x86::{Instruction, Mnemonic, Register};

/// What a function's instructions show of such tables. Each set has a bit for each general register.
#[derive(Default)]
pub(super) struct Lookups {
    /// For each register, those by which a 32-bit value was last loaded into it.
    loaded_by: [u16; 16],
    /// The latest register to be added to an entry that was loaded by it, and where the sum is.
    latest: Option<(u16, Register)>,
    /// The registers that hold tables whose entries are not jumped to.
    data_bases: u16,
    jumps: bool,
}

fn bit(register: Register) -> u16 {
    if register.is_gpr64() { 1 << register.number() } else { 0 }
}

impl Lookups {
    pub fn see(&mut self, instruction: &Instruction) {
        let (first, base, index) = (instruction.op0_register(), instruction.memory_base(), instruction.memory_index());
        let terms = match instruction.mnemonic() {
            Mnemonic::Movsxd => return self.loaded_by[first.number() % 16] = bit(base) | bit(index),
            Mnemonic::Jmp => {
                self.jumps = true;
                self.latest.take_if(|(_, sum)| *sum == first);
                return;
            }
            Mnemonic::Add => (first, instruction.op1_register()),
            Mnemonic::Lea if instruction.memory_index_scale() == 1 => (base, index),
            _ => return,
        };
        for (entry, table) in [terms, (terms.1, terms.0)] {
            if entry.is_gpr64() && self.loaded_by[entry.number()] & bit(table) != 0 {
                self.loaded_by[entry.number()] = 0;
                self.data_bases |= self.latest.replace((bit(table), first)).map_or(0, |(base, _)| base);
            }
        }
    }

    /// Whether the address that function `user` loads is of such a table.
    pub fn may_use(&self, program: &Program, reference: &Reference, user: Id) -> bool {
        let (start, data_bases) = (reference.address, self.data_bases | self.latest.map_or(0, |(base, _)| base));
        let is_named_so =
            |id: Id| program[id].symbol().starts_with("reltable.") || program[id].symbol().ends_with(".rel");
        let is_in_a_base = || {
            let load = program.instructions(Span::new(reference.instruction(), 15)).next();
            load.is_some_and(|load| bit(load.op0_register()) & data_bases != 0)
        };
        match reference.item {
            Some(id) => program[id].class == Class::Constant && is_named_so(id),
            None => self.jumps && is_jump_table(program, start, user) || data_bases != 0 && is_in_a_base(),
        }
    }
}

fn table_entry(program: &Program, start: FileAddress, index: u64) -> Option<Word> {
    let (at, form) = (start.offset(4 * index as i64), Form::Relative32 { origin: -i32::try_from(4 * index).ok()? });
    Some(Word::new(at, form, form.read(at, program.bytes(Span::new(at, 4)))?))
}

/// Whether the entry leads into `user` or one of its other parts. clang sends impossible cases to the function's end.
fn leads_into(program: &Program, entry: &Word, user: Id) -> bool {
    entry.pointer == Pointer::Address(program[user].span.end)
        || matches!(program.follow(entry), Target::Item(id, _) if program.are_parts(id, user))
}

/// Compilers make no table of fewer than four cases, which tells one from numbers that happen to fit.
fn is_jump_table(program: &Program, start: FileAddress, user: Id) -> bool {
    let is_case = |index| table_entry(program, start, index).is_some_and(|entry| leads_into(program, &entry, user));
    start.0.is_multiple_of(4)
        && program.is_in(start, Region::Constant)
        && program.word_at(start).is_none()
        && (0..3).all(is_case)
}

/// The entries of a jump table, or of LLVM's relative form of a table of constants.
pub(super) fn table_entries(program: &Program, start: FileAddress, user: Id) -> Vec<Word> {
    let to_code = is_jump_table(program, start, user);
    let is_entry = |entry: &Word| match constant_address(program, entry) {
        _ if to_code => leads_into(program, entry, user),
        address => address.is_some_and(|address| !(start..=entry.at).contains(&address)),
    };
    let count = if program.is_in(start, Region::Constant) { program.extent(start).len() / 4 } else { 0 };
    (0..count).map_while(|index| table_entry(program, start, index)).take_while(is_entry).collect()
}
