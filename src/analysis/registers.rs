//! The scratch registers that a function overwrites. gcc's callers keep values in the others.

use crate::program::flow::{is_on_stack, is_preserved, is_write};
use crate::program::{Class, Id, Program, Route, Use};
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, Register};
use rustc_hash::FxHashSet;

/// A bit for each general register, then for each of the first 16 vector registers, then two more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers(u64);

/// Any of AVX-512's extra registers.
const WIDE: u64 = 1 << 32;
/// No register, but the need for an aligned stack: gcc's callers spare themselves that too.
const ALIGNED: u64 = 1 << 33;

impl Registers {
    const ALL: Self = Self((ALIGNED << 1) - 1);

    fn of(register: Register) -> Self {
        let full = register.full_register();
        Self(match full {
            _ if full.is_gpr64() && !is_preserved(full) => 1 << full.number(),
            _ if full.is_zmm() && full.number() < 16 => 1 << (16 + full.number()),
            _ if full.is_zmm() || full.is_k() => WIDE,
            _ => 0,
        })
    }

    pub fn is_all(self) -> bool {
        self == Self::ALL
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn contains(self, register: Register) -> bool {
        self.0 & Self::of(register).0 != 0
    }
}

/// What a call of function `id` may overwrite, through all that it calls.
pub fn clobbered(program: &Program, id: Id) -> Registers {
    let (mut work, mut seen) = (vec![id], FxHashSet::from_iter([id]));
    let (mut factory, mut bits) = (InstructionInfoFactory::new(), 0);
    while let Some(id) = work.pop() {
        for call in program.references(id).iter().filter(|reference| reference.is_branch()) {
            match call.item.filter(|&callee| call.route == Route::Direct && program[callee].class == Class::Code) {
                Some(callee) => work.extend(seen.insert(callee).then_some(callee)),
                None => return Registers::ALL,
            }
        }
        let has_table = || {
            let mut addresses = program.references(id).iter().filter(|reference| reference.how == Use::Address);
            addresses.any(|table| {
                program.word_at(table.address).is_some_and(|entry| program.follow(entry).item() == Some(id))
            })
        };
        for instruction in program.instructions(program[id].span) {
            match instruction.flow_control() {
                FlowControl::IndirectCall => return Registers::ALL,
                FlowControl::IndirectBranch if !has_table() => return Registers::ALL,
                _ if instruction.mnemonic() == Mnemonic::Syscall => bits |= Registers::of(Register::RAX).0,
                _ if is_on_stack(&instruction) && instruction.memory_size().size() >= 16 => bits |= ALIGNED,
                _ => {}
            }
            let written = factory.info(&instruction).used_registers().iter().filter(|used| is_write(used.access()));
            bits |= written.fold(0, |bits, used| bits | Registers::of(used.register()).0);
        }
    }
    Registers(bits)
}

/// The functions that may keep values in scratch registers while function `id` runs.
pub fn keepers(program: &Program, id: Id) -> Vec<Id> {
    let (mut work, mut seen, mut keepers) = (vec![id], FxHashSet::from_iter([id]), Vec::new());
    while let Some(callee) = work.pop() {
        for (caller, call) in program.uses(callee).filter(|(_, call)| call.is_branch() && call.route == Route::Direct) {
            keepers.extend((call.how == Use::Call).then_some(caller));
            if seen.insert(caller) && !clobbered(program, caller).is_all() {
                work.push(caller);
            }
        }
    }
    keepers.sort_unstable();
    keepers.dedup();
    keepers
}

/// The size in bytes of the widest vector registers that function `id` uses. AVX-512's count as 64.
pub fn vector_width(program: &Program, id: Id) -> usize {
    let registers =
        program.instructions(program[id].span).flat_map(|found| [0, 1, 2].map(|operand| found.op_register(operand)));
    let width = |register: Register| if Registers::of(register).0 == WIDE { 64 } else { register.size() };
    registers.map(width).filter(|&size| size >= 16).max().unwrap_or(0)
}
