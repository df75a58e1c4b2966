//! The scratch registers that a function overwrites. gcc's callers keep values in the others.

use crate::program::flow::{is_on_stack, is_preserved, is_write};
use crate::program::{Class, Id, Program, Reference, Route, Target, TlsModel, Use};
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

/// Code does not always show whether an indirect branch is a call, so each question has a side on which to err.
#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    /// No more than gcc's callers expect to lose.
    Least,
    /// No less than a call may really overwrite.
    Most,
}

/// What a call of function `id` overwrites, through all that it calls.
pub fn clobbered(program: &Program, id: Id, bound: Bound) -> Registers {
    let (mut work, mut seen) = (vec![id], FxHashSet::from_iter([id]));
    while let Some(id) = work.pop() {
        for call in program.references(id).iter().filter(|reference| reference.is_branch()) {
            match call.item.filter(|&callee| call.route == Route::Direct && program[callee].class == Class::Code) {
                Some(callee) => work.extend(seen.insert(callee).then_some(callee)),
                None => return Registers::ALL,
            }
        }
    }
    // Most functions lead to a library, which the references have shown without an instruction being decoded.
    let (mut factory, mut bits) = (InstructionInfoFactory::new(), 0);
    for id in seen {
        let (mut calls, mut jumps) = (0, 0);
        for instruction in program.instructions(program[id].span) {
            match instruction.flow_control() {
                FlowControl::IndirectCall => calls += 1,
                FlowControl::IndirectBranch => jumps += 1,
                _ if instruction.mnemonic() == Mnemonic::Syscall => bits |= Registers::of(Register::RAX).0,
                _ if is_on_stack(&instruction) && instruction.memory_size().size() >= 16 => bits |= ALIGNED,
                _ => {}
            }
            let written = factory.info(&instruction).used_registers().iter().filter(|used| is_write(used.access()));
            bits |= written.fold(0, |bits, used| bits | Registers::of(used.register()).0);
        }
        if calls + jumps > 0 && calls_through_pointer(program, id, (calls, jumps), bound) {
            return Registers::ALL;
        }
    }
    Registers(bits)
}

/// Whether one of a function's indirect calls and jumps is a real call. A switch is none, nor is the call of a
/// TLS descriptor, which keeps every register but its result.
fn calls_through_pointer(program: &Program, id: Id, (calls, jumps): (usize, usize), bound: Bound) -> bool {
    let addresses = || program.references(id).iter().filter(|reference| reference.how == Use::Address);
    let is_descriptor =
        |reference: &&Reference| matches!(program.target(reference), Target::ThreadLocal(TlsModel::Descriptor, _));
    let is_label =
        |target| matches!(target, Target::Item(to, offset) if program.are_parts(to, id) && (to, offset) != (id, 0));
    let is_table = |table: &&Reference| program.word_at(table.address).is_some_and(|it| is_label(program.follow(it)));
    let descriptors = addresses().filter(is_descriptor).count();
    let tables = FxHashSet::from_iter(addresses().filter(is_table).map(|table| table.address)).len();
    let has_labels = tables > 0 || addresses().any(|reference| is_label(program.target(reference)));
    match bound {
        Bound::Least => calls > 0 && descriptors == 0 || jumps > 0 && !has_labels,
        Bound::Most => calls > descriptors || jumps > tables,
    }
}

/// The functions that may keep values in scratch registers while function `id` runs.
pub fn keepers(program: &Program, id: Id) -> Vec<Id> {
    let (mut work, mut seen, mut keepers) = (vec![id], FxHashSet::from_iter([id]), Vec::new());
    while let Some(callee) = work.pop() {
        for (caller, call) in program.uses(callee).filter(|(_, call)| call.is_branch() && call.route == Route::Direct) {
            keepers.extend((call.how == Use::Call).then_some(caller));
            if seen.insert(caller) && !clobbered(program, caller, Bound::Least).is_all() {
                work.push(caller);
            }
        }
    }
    keepers.sort_unstable();
    keepers.dedup();
    keepers
}

/// The size in bytes of the widest vector registers that function `id` may hold values in. AVX-512's count as 64.
/// It may hold a value without naming the register, if it only passes that on.
pub fn vector_width(program: &Program, id: Id) -> usize {
    let parts = program.references(id).iter().filter_map(|jump| jump.item).filter(|&to| program.are_parts(to, id));
    let parts = FxHashSet::from_iter(parts.chain([id]));
    let instructions = parts.into_iter().flat_map(|part| program.instructions(program[part].span));
    let registers = instructions.flat_map(|found| [0, 1, 2].map(|operand| found.op_register(operand)));
    let width = |register: Register| if Registers::of(register).0 == WIDE { 64 } else { register.size() };
    registers.map(width).fold(16, usize::max)
}
