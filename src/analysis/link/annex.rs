//! The slots and small pieces of code that the linker adds.

use super::image::Builder;
use super::{Linker, Location};
use crate::address::{FileAddress, Span};
use crate::elf::Form;
use crate::plan::Value;
use crate::program::{Reference, Target};
use anyhow::Result;
use gimli::write::CallFrameInstruction;
use iced_x86::code_asm::{CodeAssembler, ptr, r8, r9, r10, r11, rsp};
use iced_x86::{
    BlockEncoderOptions, Code, Encoder, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, Register,
};

/// The psABI lets a function keep data this far below the stack pointer.
const RED_ZONE: i32 = 128;

fn near_jump(from: FileAddress, to: FileAddress) -> Result<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    encoder.encode(&Instruction::with_branch(Code::Jmp_rel32_64, to.0)?, from.0)?;
    Ok(encoder.take_buffer())
}

fn at_slot(slot: FileAddress) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, slot.0 as i64)
}

impl Builder {
    /// Adds `bytes` to the annex.
    pub fn append(&mut self, alignment: usize, bytes: &[u8]) -> Span {
        let start = self.align(alignment);
        self.annex.bytes.extend(bytes);
        Span::new(start, bytes.len() as u64)
    }

    pub fn align(&mut self, alignment: usize) -> FileAddress {
        self.annex.bytes.resize(self.annex.bytes.len().next_multiple_of(alignment), 0);
        self.annex.start.offset(self.annex.bytes.len() as i64)
    }

    /// Words that hold `values`.
    pub fn slot(&mut self, values: &[Location]) -> Location {
        Value::Image(self.slot_address(values)).into()
    }

    fn slot_address(&mut self, values: &[Location]) -> FileAddress {
        if let Some(&slot) = self.slots.get(values) {
            return slot;
        }
        let slot = self.append(8, &vec![0; 8 * values.len()]).start;
        for (index, &value) in (0..).zip(values) {
            match value.value {
                // A plain number.
                Value::Image(FileAddress(0)) => self.edit(slot.offset(8 * index), &value.addend.to_le_bytes()),
                _ => self.fix(slot.offset(8 * index), Form::Absolute64, value),
            }
        }
        self.slots.insert(values.into(), slot);
        slot
    }

    /// Adds code. `rules` say how to unwind from each instruction on, by its index; with none, it cannot be unwound.
    pub fn code(
        &mut self,
        name: &str,
        mut code: CodeAssembler,
        rules: Option<Vec<(usize, CallFrameInstruction)>>,
    ) -> Result<FileAddress> {
        let start = self.align(16);
        let built = code.assemble_options(start.0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?.inner;
        let span = self.append(16, &built.code_buffer);
        let by_offset = |rules: Vec<(usize, _)>| {
            rules.into_iter().map(|(index, rule)| (built.new_instruction_offsets[index], rule)).collect()
        };
        self.frames.extend(rules.map(|rules| (span, by_offset(rules))));
        self.name(name.into(), span);
        Ok(start)
    }

    /// Code within reach that jumps to `to`, wherever that is.
    pub fn stub(&mut self, name: &str, to: Location) -> Result<Location> {
        if !self.stubs.contains_key(&to) {
            let mut code = CodeAssembler::new(64)?;
            code.add_instruction(Instruction::with1(Code::Jmp_rm64, at_slot(self.slot_address(&[to])))?)?;
            let stub = self.code(&format!("{name}@plt"), code, Some(Vec::new()))?;
            self.stubs.insert(to, stub);
        }
        Ok(Value::Image(self.stubs[&to]).into())
    }

    /// Puts a jump to `to` where the patch has a function that is not copied.
    pub fn veneer(&mut self, at: FileAddress, to: Location) -> Result<()> {
        let jump = near_jump(at, at)?;
        let span = Span::new(at, jump.len() as u64);
        self.copy(span);
        self.edit(at, &jump);
        self.fix(at.offset(1), Form::Relative32 { origin: 4 }, to);
        self.name("a veneer".into(), span);
        self.frames.push((span, Vec::new()));
        Ok(())
    }
}

impl Location {
    /// A number that is no address, for [`Builder::slot`].
    pub fn number(number: i64) -> Self {
        Self { value: Value::Image(FileAddress(0)), addend: number }
    }
}

impl Linker<'_, '_, '_> {
    /// A rebuilt executable may reach a library's variable as its own, by a COPY relocation that the running one
    /// lacks. The variable is then too far for the instruction, which is done in the annex by way of a register.
    pub(super) fn detour(&mut self, reference: &Reference, target: Target) -> Result<()> {
        let start = reference.instruction();
        let mut instruction = self.new.instructions(Span::new(start, 15)).next().unwrap_or_default();
        let mut factory = InstructionInfoFactory::new();
        let used: Vec<_> =
            factory.info(&instruction).used_registers().iter().map(|used| used.register().full_register()).collect();
        let scratch = [r11, r10, r9, r8].into_iter().find(|&scratch| !used.contains(&scratch.into()));
        let is_movable = instruction.is_ip_rel_memory_operand()
            && !used.contains(&Register::RSP)
            && instruction.mnemonic() != Mnemonic::Jmp;
        let Some(scratch) = scratch.filter(|_| is_movable) else {
            return self
                .unsupported("uses a library's variable that the running program has no copy of; compile with -fPIC");
        };
        let variable = self.pointer_to(target)?;
        let slot = self.image.slot_address(&[variable]);
        let (length, after) = (instruction.len(), instruction.next_ip());
        instruction.set_memory_base(scratch.into());
        instruction.set_memory_displacement64(0);
        instruction.set_memory_displ_size(0);
        instruction.set_ip(0);

        let mut code = CodeAssembler::new(64)?;
        code.lea(rsp, ptr(rsp - RED_ZONE))?;
        code.push(scratch)?;
        code.add_instruction(Instruction::with2(Code::Mov_r64_rm64, Register::from(scratch), at_slot(slot))?)?;
        code.add_instruction(instruction)?;
        code.pop(scratch)?;
        code.lea(rsp, ptr(rsp + RED_ZONE))?;
        code.jmp(after)?;
        let detour = self.image.code("a detour", code, None)?;

        let (mut bytes, mut filler) = (near_jump(start, detour)?, CodeAssembler::new(64)?);
        filler.nops_with_size(length - bytes.len())?;
        bytes.extend(filler.assemble(0)?);
        self.image.edit(start, &bytes);
        Ok(())
    }
}
