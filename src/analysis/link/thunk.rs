//! The thunk for old callers that keep values in registers which only the new function overwrites.

use super::Linker;
use crate::address::FileAddress;
use crate::analysis::listed;
use crate::analysis::registers::{self, Bound, Registers};
use crate::analysis::select::Change;
use crate::program::{Id, Program, source};
use crate::refusal::{Rule, Violation};
use crate::types::{self, Convention};
use anyhow::Result;
use gimli::X86_64;
use gimli::write::CallFrameInstruction as Unwind;
use iced_x86::code_asm::*;
use iced_x86::{Code, Instruction, MemoryOperand, Register};

/// The most that a thunk copies of arguments on the stack.
const STACK_LIMIT: u64 = 4096;

impl Linker<'_, '_, '_> {
    /// Where calls of the changed function go.
    pub(super) fn entry(&mut self, change: &Change) -> Result<FileAddress> {
        let (old, new, body) = (self.old, self.new, self.new[change.new].span.start);
        let before = registers::clobbered(old, change.old, Bound::Least);
        if before.is_all() || !old.unit(change.old)?.is_none_or(|unit| unit.optimised && source::is_gcc(&unit)) {
            return Ok(body);
        }
        let extra = registers::clobbered(new, change.new, Bound::Most).without(before);
        let unit_of = |id| old.ask(|debug| debug.unit_at(old[id].span.start));
        let mut keepers = Vec::new();
        for keeper in registers::keepers(old, change.old).into_iter().filter(|_| !extra.is_empty()) {
            // A caller that the patch has unchanged was compiled to suit the new function too.
            let is_old = self.selection.staying.contains(&keeper) || !self.selection.unchanged.contains(&keeper);
            keepers.extend((is_old && unit_of(keeper)? == unit_of(change.old)?).then_some(keeper));
        }
        if keepers.is_empty() {
            return Ok(body);
        }
        let mut vector_width = 0;
        for &keeper in &keepers {
            let passed = convention_of(old, keeper)?.map_or(0, |convention| convention.vector_width);
            vector_width = vector_width.max(passed).max(registers::vector_width(old, keeper));
        }
        let obstacle = match convention_of(new, change.new)? {
            None => "its parameters are not described",
            Some(convention) if convention.variadic => "it is variadic",
            Some(convention) if convention.stack_bytes > STACK_LIMIT => "its arguments are too large",
            Some(_) if vector_width > 32 => "they use AVX-512",
            Some(convention) => {
                let (code, rules) = thunk(body, extra, &convention, vector_width)?;
                return self.image.code(&format!("thunk to {}", new[change.new].name()), code, Some(rules));
            }
        };
        // Callers that are replaced reach the new function only if calls in progress are let through.
        keepers.retain(|keeper| self.selection.staying.contains(keeper) || self.study.job.calls_may_mix);
        if !keepers.is_empty() {
            let (name, callers) = (new[change.new].name(), listed(keepers.iter().map(|&keeper| old[keeper].name())));
            let violation = Violation::new(
                Rule::OldCaller,
                &name,
                format!("makes `{name}` use registers that old callers keep values in: {callers}"),
            )
            .at(new.place(change.new)?)
            .because(format!("No thunk can save them, because {obstacle}."))
            .advise("Replace those callers too: make the patch from their whole file.");
            self.findings.refuse(violation);
        }
        Ok(body)
    }
}

fn convention_of(program: &Program, id: Id) -> Result<Option<Convention>> {
    program.entity(id)?.map_or(Ok(None), |function| program.ask(|debug| types::convention(debug, &function)))
}

/// Saves `extra`, aligns the stack, copies the arguments that are on it, calls `body`, and restores.
fn thunk(
    body: FileAddress,
    extra: Registers,
    convention: &Convention,
    vector_width: usize,
) -> Result<(CodeAssembler, Vec<(usize, Unwind)>)> {
    let returns = convention.returns_in;
    let results = [
        (returns.rax, Register::RAX),
        (returns.rdx, Register::RDX),
        (returns.xmm0, Register::ZMM0),
        (returns.xmm1, Register::ZMM1),
    ];
    let is_kept =
        |register: &Register| extra.contains(*register) && !results.contains(&(true, register.full_register()));
    let vectors = Register::values()
        .filter(|register| register.is_vector_register() && register.size() == vector_width && register.number() < 16);
    let (mut saved, mut depth) = (Vec::new(), 0);
    for register in Register::values().filter(|register| register.is_gpr64()).chain(vectors).filter(is_kept) {
        depth += register.size() as i64;
        let codes = match register.size() {
            8 => (Code::Mov_rm64_r64, Code::Mov_r64_rm64),
            16 => (Code::Movups_xmmm128_xmm, Code::Movups_xmm_xmmm128),
            _ => (Code::VEX_Vmovups_ymmm256_ymm, Code::VEX_Vmovups_ymm_ymmm256),
        };
        saved.push((register, MemoryOperand::with_base_displ(Register::RBP, -depth), codes));
    }

    let mut code = CodeAssembler::new(64)?;
    code.push(rbp)?;
    code.mov(rbp, rsp)?;
    code.sub(rsp, depth as i32)?;
    for &(register, place, (store, _)) in &saved {
        code.add_instruction(Instruction::with2(store, place, register)?)?;
    }
    let alignment = convention.stack_alignment.clamp(16, STACK_LIMIT);
    code.and(rsp, -(alignment as i32))?;
    code.sub(rsp, (convention.stack_bytes.next_multiple_of(alignment) - convention.stack_bytes) as i32)?;
    for offset in (0..convention.stack_bytes as i32).step_by(8).rev() {
        code.push(qword_ptr(rbp + 16 + offset))?;
    }
    code.call(body.0)?;
    for &(register, place, (_, load)) in &saved {
        code.add_instruction(Instruction::with2(load, register, place)?)?;
    }
    code.leave()?;
    code.ret()?;
    let last = code.instructions().len() - 1;
    let rules = [
        (1, Unwind::CfaOffset(16)),
        (1, Unwind::Offset(X86_64::RBP, -16)),
        (2, Unwind::CfaRegister(X86_64::RBP)),
        (last, Unwind::Cfa(X86_64::RSP, 8)),
        (last, Unwind::Restore(X86_64::RBP)),
    ];
    Ok((code, rules.into()))
}
