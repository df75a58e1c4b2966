//! What a compiler may have learnt of a function, and built into its callers.

use crate::program::flow::{is_on_stack, is_write};
use crate::program::{Id, Program, Use, source};
use crate::types;
use anyhow::Result;
use gimli::constants as dw;
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpKind};
use rustc_hash::FxHashSet;

pub fn returns_constant(program: &Program, id: Id) -> bool {
    program.instructions(program[id].span).all(|instruction| {
        let reads_constant = || {
            program.reference_in(id, &instruction).is_some_and(|reference| {
                reference.how == Use::Address || program.constant_at(program.target(reference)).is_some()
            })
        };
        match instruction.mnemonic() {
            Mnemonic::Ret | Mnemonic::Endbr64 | Mnemonic::Nop | Mnemonic::Push | Mnemonic::Pop => true,
            _ if instruction.op0_kind() != OpKind::Register => false,
            Mnemonic::Xor | Mnemonic::Pxor | Mnemonic::Xorps => {
                instruction.op0_register() == instruction.op1_register()
            }
            Mnemonic::Mov if instruction.op1_register() == iced_x86::Register::RSP => true,
            Mnemonic::Mov | Mnemonic::Lea | Mnemonic::Movsd | Mnemonic::Movss => {
                instruction.try_immediate(1).is_ok() || reads_constant()
            }
            _ => false,
        }
    })
}

/// Whether function `id` writes only to its own stack frame, and calls only such functions.
pub fn is_pure(program: &Program, id: Id) -> bool {
    is_pure_unless_seen(program, id, &mut FxHashSet::default())
}

fn is_pure_unless_seen(program: &Program, id: Id, seen: &mut FxHashSet<Id>) -> bool {
    if !seen.insert(id) {
        return true;
    }
    let mut factory = InstructionInfoFactory::new();
    seen.len() < 256
        && program.instructions(program[id].span).all(|instruction| {
            let writes = factory.info(&instruction).used_memory().iter().any(|memory| is_write(memory.access()));
            match program.reference_in(id, &instruction).filter(|reference| reference.is_branch()) {
                Some(call) => call.item.is_some_and(|callee| is_pure_unless_seen(program, callee, seen)),
                None => {
                    instruction.flow_control() != FlowControl::IndirectCall
                        && instruction.mnemonic() != Mnemonic::Syscall
                        && (!writes || instruction.is_stack_instruction() || is_on_stack(&instruction))
                }
            }
        })
}

/// Whether LLVM dropped or fixed a parameter of a private function, as it may without renaming it.
pub fn has_private_convention(program: &Program, id: Id) -> Result<bool> {
    let is_llvm = program.unit(id)?.is_some_and(|unit| unit.optimised && !source::is_gcc(&unit));
    let function = program.entity(id)?.filter(|function| is_llvm && !function.external && !program.is_open(id));
    let Some(function) = function else { return Ok(false) };
    program.ask(|debug| {
        let node = debug.node(function.die)?;
        let mut parameters = node.children()?.into_iter().filter(|child| child.tag() == dw::DW_TAG_formal_parameter);
        Ok(node.number(dw::DW_AT_calling_convention) == Some(dw::DW_CC_nocall.0.into())
            || parameters.any(|parameter| !parameter.has(dw::DW_AT_location))
            || types::convention(debug, &function)?.is_none())
    })
}
