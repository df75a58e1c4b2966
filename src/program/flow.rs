//! What the next few instructions do with an address, and how a function ends.

use super::{Class, Id, Program, Reference, Target, Use};
use crate::address::{FileAddress, Span};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// The first telling use of an address that was loaded into a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Memory at this distance from it is used.
    Offset(i64),
    /// Memory is used at a distance that is known only at run time.
    Indexed,
    /// A loop runs up to it, or something is subtracted from it, as with the end of an array.
    Limit,
    /// It is written to memory other than the stack.
    Stored,
    /// It is returned, or passed on to code that gives no sign.
    Passed,
    None,
}

#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Register(Register),
    Stack(Register, u64),
    Other,
}

fn operand(instruction: &Instruction, index: u32) -> Operand {
    match instruction.op_kind(index) {
        _ if index >= instruction.op_count() => Operand::Other,
        OpKind::Register => Operand::Register(instruction.op_register(index)),
        OpKind::Memory if is_on_stack(instruction) => {
            Operand::Stack(instruction.memory_base(), instruction.memory_displacement64())
        }
        _ => Operand::Other,
    }
}

pub const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

impl Program<'_> {
    /// Follows the address that `reference`, in function `id`, loads.
    pub fn evidence(&self, id: Id, reference: &Reference) -> Evidence {
        let Some(load) = self.instructions(Span::new(reference.instruction(), 15)).next() else {
            return Evidence::None;
        };
        let is_immediate =
            reference.at.0 + reference.form.width() == load.next_ip() && !load.is_ip_rel_memory_operand();
        match load.mnemonic() {
            _ if load.memory_index() != Register::None => Evidence::Indexed,
            Mnemonic::Cmp if self.is_stepped(id, operand(&load, 0)) => Evidence::Limit,
            Mnemonic::Mov if is_immediate && load.op0_kind() == OpKind::Memory && !is_on_stack(&load) => {
                Evidence::Stored
            }
            Mnemonic::Lea | Mnemonic::Mov if load.op0_kind() == OpKind::Register => {
                self.follow_registers(id, FileAddress(load.next_ip()), vec![load.op0_register().full_register()], 2)
            }
            _ => Evidence::None,
        }
    }

    fn follow_registers(&self, id: Id, start: FileAddress, mut holders: Vec<Register>, depth: u32) -> Evidence {
        // Unoptimised code passes every value through its stack frame.
        let (mut factory, mut spills) = (InstructionInfoFactory::new(), Vec::new());
        for instruction in self.instructions(Span { start, end: self[id].span.end }).take(96) {
            if let Some(evidence) = self.use_of(id, &instruction, &holders, depth) {
                return evidence;
            }
            let is_move = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movq);
            let is_reload = spills.contains(&operand(&instruction, 1));
            let copied = is_move && (is_reload || holders.contains(&instruction.op1_register().full_register()));
            spills.retain(|&spill| spill != operand(&instruction, 0));
            for used in factory.info(&instruction).used_registers().iter().filter(|used| is_write(used.access())) {
                holders.retain(|&holder| holder != used.register().full_register());
            }
            if copied && instruction.op0_kind() == OpKind::Register {
                holders.push(instruction.op0_register().full_register());
            } else if copied && is_on_stack(&instruction) {
                spills.push(operand(&instruction, 0));
            }
            match instruction.flow_control() {
                FlowControl::Next | FlowControl::ConditionalBranch => {}
                FlowControl::UnconditionalBranch if self.reference_in(id, &instruction).is_none() => {}
                FlowControl::Call | FlowControl::IndirectCall => holders.retain(|&holder| is_preserved(holder)),
                _ => break,
            }
        }
        Evidence::None
    }

    fn use_of(&self, id: Id, instruction: &Instruction, holders: &[Register], depth: u32) -> Option<Evidence> {
        let holds = |register: Register| holders.contains(&register.full_register());
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let displacement = instruction.memory_displacement64() as i64;
        let branch = self.reference_in(id, instruction).filter(|reference| reference.is_branch());
        Some(match instruction.mnemonic() {
            Mnemonic::Nop => return None,
            _ if holds(base) && index == Register::None => Evidence::Offset(displacement),
            _ if holds(base) || holds(index) => Evidence::Indexed,
            Mnemonic::Cmp if holds(first) && self.is_stepped(id, operand(instruction, 1)) => Evidence::Limit,
            Mnemonic::Cmp if holds(second) && self.is_stepped(id, operand(instruction, 0)) => Evidence::Limit,
            Mnemonic::Sub if holds(first) => Evidence::Limit,
            Mnemonic::Add if holds(first) || holds(second) => Evidence::Indexed,
            _ if holds(second) && instruction.op0_kind() == OpKind::Memory && !is_on_stack(instruction) => {
                Evidence::Stored
            }
            Mnemonic::Ret if holds(Register::RAX) => Evidence::Passed,
            mnemonic if (mnemonic == Mnemonic::Call || branch.is_some()) && ARGUMENTS.into_iter().any(holds) => {
                let passed = ARGUMENTS.into_iter().filter(|&argument| holds(argument)).collect();
                match branch.map(|branch| self.target(branch)) {
                    // No library function takes the end of an array first.
                    Some(Target::Import(..)) if holds(Register::RDI) => Evidence::Offset(0),
                    Some(Target::Item(callee, 0)) if depth > 0 && self[callee].class == Class::Code => {
                        let found = self.follow_registers(callee, self[callee].span.start, passed, depth - 1);
                        if found == Evidence::None { Evidence::Passed } else { found }
                    }
                    _ => Evidence::Passed,
                }
            }
            _ => return None,
        })
    }

    /// Whether function `id` adds a constant to `place`, as a loop does to its pointer.
    fn is_stepped(&self, id: Id, place: Operand) -> bool {
        place != Operand::Other
            && self.instructions(self[id].span).any(|instruction| {
                let is_step = match instruction.mnemonic() {
                    Mnemonic::Add | Mnemonic::Sub => instruction.try_immediate(1).is_ok(),
                    mnemonic => matches!(mnemonic, Mnemonic::Inc | Mnemonic::Dec),
                };
                is_step && operand(&instruction, 0) == place
            })
    }

    /// The first reference that an instruction of function `id` makes.
    pub fn reference_in(&self, id: Id, instruction: &Instruction) -> Option<&Reference> {
        let references = self.references(id);
        let next = references.get(references.partition_point(|reference| reference.at.0 < instruction.ip()))?;
        (next.at.0 < instruction.next_ip()).then_some(next)
    }

    /// Whether function `id` loops, and has no way to return.
    pub fn never_returns(&self, id: Id) -> bool {
        let leaves = |reference: &Reference| {
            reference.how == Use::Jump && reference.item.is_none_or(|to| !super::names::is_cold(self[to].symbol()))
        };
        !self.instructions(self[id].span).any(|instruction| instruction.flow_control() == FlowControl::Return)
            && !self.references(id).iter().any(leaves)
            && self.loops(id)
    }

    pub fn loops(&self, id: Id) -> bool {
        self.instructions(self[id].span).any(|instruction| {
            instruction.op0_kind() == OpKind::NearBranch64
                && !instruction.is_call_near()
                && (self[id].span.start.0..=instruction.ip()).contains(&instruction.near_branch_target())
        })
    }
}

pub fn is_write(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

pub fn is_on_stack(instruction: &Instruction) -> bool {
    instruction.memory_base() == Register::RSP
        || instruction.memory_base() == Register::RBP && (instruction.memory_displacement64() as i64) < 0
}

/// Whether the psABI has every function leave the register as it was.
pub fn is_preserved(register: Register) -> bool {
    matches!(register, Register::RBX | Register::RSP | Register::RBP)
        || (Register::R12..=Register::R15).contains(&register)
}
