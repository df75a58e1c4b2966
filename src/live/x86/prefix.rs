//! The first instructions of a function, as far as their effects can be undone.

use iced_x86::code_asm::{CodeAssembler, eax, get_gpr64, ptr, rsp};
use iced_x86::{
    Code, IcedError, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};

/// What has happened since the entry. Offsets are from the stack pointer at the entry.
#[derive(Clone, Debug, Default)]
pub struct Prefix {
    /// How far the stack pointer has moved down.
    depth: i64,
    /// Where `rbp` points, once it is a frame pointer.
    frame: Option<i64>,
    /// Registers whose values at the entry are on the stack, and where.
    saved: Vec<(Register, i64)>,
    read: Vec<Register>,
    written: Vec<Register>,
}

impl Prefix {
    /// The state after `instruction`, if that can still be undone and can be run again.
    pub fn then(&self, instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Option<Self> {
        let mut next = self.clone();
        let first = instruction.op0_register();
        match instruction.code() {
            Code::Push_r64 => {
                next.depth += 8;
                if !self.written.contains(&first) && first != Register::RSP {
                    next.saved.push((first, -next.depth));
                }
                return Some(next);
            }
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if first == Register::RSP => {
                next.depth += instruction.immediate(1) as i64;
                return (self.depth..i64::from(i32::MAX)).contains(&next.depth).then_some(next);
            }
            _ if !only_computes(instruction.mnemonic()) => return None,
            _ => {}
        }
        let info = factory.info(instruction);
        if !info.used_memory().iter().all(|memory| self.is_harmless(memory)) {
            return None;
        }
        let used = || info.used_registers().iter().map(|used| (used.register().full_register(), used.access()));
        let inputs = used().filter(|(register, access)| *access != OpAccess::Write && !self.written.contains(register));
        next.read.extend(inputs.map(|(register, _)| register));
        for (register, _) in used().filter(|(_, access)| writes(*access)) {
            // No argument travels in these two, and no caller can expect to keep what every path overwrites.
            let is_scratch = matches!(register, Register::RAX | Register::R11) && !next.read.contains(&register);
            if !is_scratch && self.place_of(register).is_none() {
                return None;
            }
            next.written.push(register);
            if register == Register::RBP {
                let copies_rsp = instruction.mnemonic() == Mnemonic::Mov
                    && instruction.op1_kind() == OpKind::Register
                    && instruction.op1_register() == Register::RSP;
                next.frame = copies_rsp.then_some(-self.depth);
            }
        }
        Some(next)
    }

    /// Whether the state is still that of the entry.
    pub fn is_empty(&self) -> bool {
        self.depth == 0 && self.written.is_empty()
    }

    /// Emits code that brings the state of the entry back.
    pub fn undo(&self, code: &mut CodeAssembler) -> Result<(), IcedError> {
        let mut written = self.written.clone();
        written.sort_unstable();
        written.dedup();
        for register in written {
            match self.place_of(register).zip(get_gpr64(register)) {
                Some((offset, register)) => code.mov(register, ptr(rsp + (self.depth + offset)))?,
                // A variadic function takes `al` as a bound on the vector registers that hold arguments.
                None if register == Register::RAX => code.mov(eax, 8)?,
                None => {}
            }
        }
        if self.depth != 0 {
            code.lea(rsp, ptr(rsp + self.depth))?;
        }
        Ok(())
    }

    fn place_of(&self, register: Register) -> Option<i64> {
        self.saved.iter().find(|(saved, _)| *saved == register).map(|&(_, offset)| offset)
    }

    /// Only the function's own frame is. Any other load may be the very fault that the patch fixes.
    fn is_harmless(&self, memory: &UsedMemory) -> bool {
        let base = match memory.base() {
            Register::RSP => Some(-self.depth),
            Register::RBP => self.frame,
            _ => None,
        };
        let Some(base) = base.filter(|_| memory.index() == Register::None && memory.segment() == Register::SS) else {
            return false;
        };
        let start = base + memory.displacement() as i64;
        let lowest_saved = self.saved.last().map_or(0, |&(_, offset)| offset);
        !writes(memory.access()) || start + memory.memory_size().size() as i64 <= lowest_saved
    }
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// Whether the instruction has no effect beyond its operands and the flags, which no call preserves.
fn only_computes(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Nop | Endbr64 | Lea | Mov | Movzx | Movsx | Movsxd | Movss | Movups | Movaps | Movq | Movd)
        || matches!(mnemonic, Add | Sub | And | Or | Xor | Not | Neg | Inc | Dec | Shl | Shr | Sar | Imul | Test | Cmp)
}
