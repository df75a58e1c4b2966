//! What the next few instructions do with an address, and how a function ends.

use super::{Id, Program, Reference, Route, Target, Use};
use crate::address::{FileAddress, Span};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// The first telling use of an address that was loaded into a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Memory at or after it is used, so an object starts there or goes on.
    Forward,
    /// It is compared, subtracted from or read backwards, as the end of an array is.
    Limit,
    /// It is written to memory other than the stack.
    Stored,
    /// It is passed to a function of this program, or returned.
    Passed,
    None,
}

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

impl Program<'_> {
    /// Follows the address that `reference`, in function `id`, loads.
    pub fn evidence(&self, id: Id, reference: &Reference) -> Evidence {
        let mut instructions = self.instructions(Span { start: reference.instruction(), end: self[id].span.end });
        let Some(load) = instructions.next() else { return Evidence::None };
        match load.mnemonic() {
            Mnemonic::Cmp => return Evidence::Limit,
            Mnemonic::Mov if load.op0_kind() == OpKind::Memory && !is_on_stack(&load) => return Evidence::Stored,
            Mnemonic::Lea | Mnemonic::Mov if load.op0_kind() == OpKind::Register => {}
            _ => return Evidence::None,
        }
        let mut holders = vec![load.op0_register().full_register()];
        let mut factory = InstructionInfoFactory::new();
        for instruction in instructions.take(64) {
            if let Some(evidence) = self.use_of(id, &instruction, &holders) {
                return evidence;
            }
            let is_move = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movq);
            let copied = is_move && holders.contains(&instruction.op1_register().full_register());
            for used in factory.info(&instruction).used_registers().iter().filter(|used| is_write(used.access())) {
                holders.retain(|&holder| holder != used.register().full_register());
            }
            holders
                .extend(copied.then(|| instruction.op0_register().full_register()).filter(|&to| to != Register::None));
            match instruction.flow_control() {
                FlowControl::Next | FlowControl::ConditionalBranch => {}
                FlowControl::Call | FlowControl::IndirectCall => holders.retain(|&holder| is_preserved(holder)),
                _ => break,
            }
        }
        Evidence::None
    }

    fn use_of(&self, id: Id, instruction: &Instruction, holders: &[Register]) -> Option<Evidence> {
        let holds = |register: Register| holders.contains(&register.full_register());
        let (first, second) = (holds(instruction.op0_register()), holds(instruction.op1_register()));
        let leaves = instruction.is_jmp_short_or_near()
            && !self[id].span.contains(FileAddress(instruction.near_branch_target()));
        Some(match instruction.mnemonic() {
            Mnemonic::Lea | Mnemonic::Nop => return None,
            _ if holds(instruction.memory_base()) && (instruction.memory_displacement64() as i64) < 0 => {
                Evidence::Limit
            }
            _ if holds(instruction.memory_base()) || holds(instruction.memory_index()) => Evidence::Forward,
            Mnemonic::Cmp if first || second => Evidence::Limit,
            Mnemonic::Sub if first => Evidence::Limit,
            _ if second && instruction.op0_kind() == OpKind::Memory && !is_on_stack(instruction) => Evidence::Stored,
            Mnemonic::Ret if holds(Register::RAX) => Evidence::Passed,
            mnemonic if (mnemonic == Mnemonic::Call || leaves) && ARGUMENTS.into_iter().any(holds) => {
                let call = self.reference_in(id, instruction).filter(|call| call.route != Route::Direct);
                // No library function takes the end of an array first.
                let to_library = call.is_some_and(|call| matches!(self.target(call), Target::Import(..)));
                if to_library && holds(Register::RDI) { Evidence::Forward } else { Evidence::Passed }
            }
            _ => return None,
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
        let mut loops = false;
        for instruction in self.instructions(self[id].span) {
            if instruction.flow_control() == FlowControl::Return {
                return false;
            }
            loops |= instruction.op0_kind() == OpKind::NearBranch64
                && !instruction.is_call_near()
                && (self[id].span.start.0..=instruction.ip()).contains(&instruction.near_branch_target());
        }
        loops && !self.references(id).iter().any(leaves)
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
