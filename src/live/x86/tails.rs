//! Where a call of some code can be, and what it can jump to with its return address still on the stack.

use super::{decode, jump_target};
use anyhow::Result;
use hotfix_injector::Address;
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::collections::HashSet;
use std::ops::Range;

/// The target, as a survey needs to see it.
pub trait Memory {
    /// The bytes as they were before hotfix wrote any jump.
    fn pristine(&self, range: Range<Address>) -> Result<Vec<u8>>;
    fn is_writable(&self, at: Address) -> bool;
    /// The function of a patch that holds `at`. A jump there continues the call.
    fn patch_function(&self, at: Address) -> Option<Range<Address>>;
}

#[derive(Debug, Default, PartialEq)]
pub struct Survey {
    /// All code in which the call can be the innermost.
    pub spans: Vec<Range<Address>>,
    /// Where its jumps out of that code, or back to its entry, lead.
    pub targets: Vec<Address>,
    /// Whether it also jumps to where some pointer points.
    pub jumps_anywhere: bool,
}

impl Survey {
    /// Follows the jumps in `spans`, which begin with the entry.
    pub fn new(spans: Vec<Range<Address>>, memory: &impl Memory) -> Result<Self> {
        let mut survey = Self { spans, ..Self::default() };
        let mut linkage = Vec::new();
        let mut next = 0;
        while let Some(span) = survey.spans.get(next).cloned() {
            let instructions: Vec<_> = decode(&memory.pristine(span.clone())?, span.start).collect();
            let landings: HashSet<_> = instructions.iter().filter_map(jump_target).collect();
            for (index, instruction) in instructions.iter().enumerate() {
                if let Some(target) = jump_target(instruction) {
                    linkage.extend(survey.follow(target, memory));
                } else if instruction.flow_control() == FlowControl::IndirectBranch {
                    // Only what must have run just before the jump tells what its register holds.
                    let joins = |it: &Instruction| landings.contains(&Address(it.next_ip()));
                    let ends = |it: &Instruction| {
                        !matches!(it.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
                    };
                    let earlier = instructions[..index].rsplit(|it| joins(it) || ends(it)).next().unwrap_or_default();
                    survey.follow_pointer(instruction, earlier, memory);
                }
            }
            next += 1;
        }
        survey.spans.extend(linkage);
        Ok(survey)
    }

    /// Notes a direct jump. Returns the PLT entry that it goes through, if any.
    fn follow(&mut self, target: Address, memory: &impl Memory) -> Option<Range<Address>> {
        let is_entry = self.spans[0].start == target;
        if !is_entry && self.holds(target) || self.targets.contains(&target) {
            return None;
        }
        if let Some(function) = memory.patch_function(target).filter(|_| !is_entry) {
            self.spans.push(function);
            return None;
        }
        self.targets.push(target);
        let bytes = memory.pristine(target..target + 16).ok()?;
        let first = decode(&bytes, target).find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
        (first.is_jmp_near_indirect() && first.is_ip_rel_memory_operand()).then(|| {
            self.targets.extend(pointer(memory, Address(first.ip_rel_memory_address())));
            target..Address(first.next_ip())
        })
    }

    fn follow_pointer(&mut self, jump: &Instruction, earlier: &[Instruction], memory: &impl Memory) {
        let load = match jump.op0_kind() {
            OpKind::Register => {
                let sets_it = |it: &&Instruction| it.op0_register().full_register() == jump.op0_register();
                earlier.iter().rev().take(8).find(sets_it)
            }
            _ => Some(jump),
        };
        let place = load.map(|load| Address(load.memory_displacement64())).unwrap_or_default();
        let constant = || pointer(memory, place).filter(|_| !memory.is_writable(place));
        let is_table = match load {
            // Only the jumps of a `switch` are marked `notrack`.
            _ if jump.segment_prefix() == Register::DS => true,
            // Position-independent tables hold distances; no pointer to a function comes out of an addition.
            Some(load) if load.mnemonic() == Mnemonic::Add => true,
            Some(load) if load.memory_base() == Register::None && load.memory_index_scale() == 8 => {
                constant().is_some_and(|case| self.holds(case) && case != self.spans[0].start)
            }
            _ => false,
        };
        if !is_table {
            match jump.is_ip_rel_memory_operand().then(constant).flatten() {
                Some(target) => self.targets.push(target),
                None => self.jumps_anywhere = true,
            }
        }
    }

    fn holds(&self, at: Address) -> bool {
        self.spans.iter().any(|span| span.contains(&at))
    }
}

fn pointer(memory: &impl Memory, at: Address) -> Option<Address> {
    Some(Address(u64::from_le_bytes(memory.pristine(at..at + 8).ok()?.try_into().ok()?)))
}
