//! The code that one redirected function needs in the target. None of it changes a register.

use super::site::{Function, Site, ends_flow, is_call};
use super::{JUMP, jump, jump_target};
use anyhow::Result;
use hotfix_injector::Address;
use iced_x86::code_asm::{CodeAssembler, qword_ptr};
use iced_x86::{BlockEncoderOptions, Code, Instruction};

/// Three pieces, one after the other.
pub struct Stubs {
    pub bytes: Vec<u8>,
    /// Where the site leads, unless it can lead straight to a function: undoes the prefix, and falls into `steer`.
    pub undo: Address,
    /// A jump that one store can point elsewhere.
    pub steer: Address,
    /// Enters the agent's gate with the function's route.
    pub gate: Address,
    /// Stands in for the entry of the original: runs copies of its first instructions, then jumps to the rest.
    pub trampoline: Address,
    /// Each instruction of the trampoline at which the state is that of an instruction of the original.
    pub copies: Vec<(Address, Address)>,
}

impl Stubs {
    pub const ALIGNMENT: u64 = 8;

    /// Assembles them for `at`, which is aligned and within reach of the function.
    pub fn new(function: &Function, site: &Site, at: Address, route: Address, agent: Address) -> Result<Self> {
        let mut code = CodeAssembler::new(64)?;
        site.prefix.undo(&mut code)?;
        let undo = code.assemble(0)?;
        let steer = (at + undo.len() as u64).align_up(Self::ALIGNMENT);
        let gate = steer + JUMP;
        let opener = assemble_gate(gate, route, agent)?;
        let trampoline = gate + opener.len() as u64;
        let (copy, copies) = assemble_trampoline(function, site, trampoline)?;
        let unused = vec![0; (steer - at) as usize - undo.len()];
        Ok(Self {
            undo: at + unused.len() as u64,
            bytes: [unused, undo, jump(steer, trampoline)?, opener, copy].concat(),
            steer,
            gate,
            trampoline,
            copies,
        })
    }

    /// An upper bound on their length, wherever they are put.
    pub fn room(function: &Function, site: &Site) -> Result<u64> {
        // From this far off, no branch back to the module can be a short one.
        let away = (function.entry + (1 << 28)).align_up(Self::ALIGNMENT);
        Ok(Self::new(function, site, away, away, away)?.bytes.len() as u64)
    }
}

fn assemble_gate(at: Address, route: Address, agent: Address) -> Result<Vec<u8>> {
    let mut code = CodeAssembler::new(64)?;
    let (mut route_label, mut agent_label) = (code.create_label(), code.create_label());
    code.push(qword_ptr(route_label))?;
    code.jmp(qword_ptr(agent_label))?;
    for (label, value) in [(&mut route_label, route), (&mut agent_label, agent)] {
        code.set_label(label)?;
        code.dq(&[value.0])?;
    }
    Ok(code.assemble(at.0)?)
}

type Copies = Vec<(Address, Address)>;

fn assemble_trampoline(function: &Function, site: &Site, at: Address) -> Result<(Vec<u8>, Copies)> {
    let originals = if site.copies_all { &function.instructions } else { &function.instructions[..site.displaced.end] };
    let (last, others) = originals.split_last().expect("a site displaces an instruction");
    let is_copied = |target: Address| site.copies_all && (function.entry.0..last.next_ip()).contains(&target.0);
    // The assembler takes an instruction's address as its label, and binds every operand that names one. Only
    // branches may be bound: the function's own address must stay what it was.
    let label = |address: u64| address | 1 << 63;
    let copy = |original: &Instruction| {
        let mut copy = *original;
        copy.set_ip(label(original.ip()));
        if let Some(target) = jump_target(original).filter(|&target| is_copied(target)) {
            copy.set_near_branch64(label(target.0));
        }
        copy
    };

    let mut code = CodeAssembler::new(64)?;
    let mut stands_for: Vec<_> = originals.iter().map(Instruction::ip).collect();
    others.iter().try_for_each(|original| code.add_instruction(copy(original)))?;
    if is_call(last) {
        // The callee returns to the original, for which unwinders and exception tables have entries.
        let mut return_address = code.create_label();
        code.push(qword_ptr(return_address))?;
        let mut onward = copy(last);
        onward.set_code(if last.is_call_near() { Code::Jmp_rel32_64 } else { Code::Jmp_rm64 });
        code.add_instruction(onward)?;
        code.set_label(&mut return_address)?;
        code.dq(&[last.next_ip()])?;
    } else {
        code.add_instruction(copy(last))?;
        if !ends_flow(last) {
            code.jmp(last.next_ip())?;
            stands_for.push(last.next_ip());
        }
    }
    let block = code.assemble_options(at.0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?.inner;
    // An instruction that had to become several has no offset.
    let placed = block.new_instruction_offsets.iter().zip(stands_for).filter(|(offset, _)| **offset != u32::MAX);
    let copies = placed.map(|(&offset, original)| (at + offset.into(), Address(original))).collect();
    Ok((block.code_buffer, copies))
}
