//! Where code puts the values that it names. `f(10, 90)` and `f(90, 10)` differ in nothing else.

use crate::program::flow::{ARGUMENTS, is_on_stack, is_preserved, is_write};
use crate::program::{Id, Program, Reference, Route, Use, names};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use std::mem::discriminant;

#[derive(Clone, PartialEq)]
pub enum Value {
    Number(i64),
    /// A string or another constant.
    Bytes(Vec<u8>),
    /// An offset from a variable or a function.
    Address(String, i64),
    /// What a variable holds at an offset.
    Content(String, i64),
    /// What a function returned.
    Result(String),
}

#[derive(PartialEq, Eq, Hash)]
enum Slot {
    Argument(String, Register),
    /// A variable, an offset in it, and a width.
    Variable(String, i64, usize),
    /// An offset from some pointer, and a width.
    Field(i64, usize),
    /// Offsets in a frame shift with the registers that are saved in it, so only their order counts.
    Stack,
}

/// What each slot is given, in the order of the code. `None` is a value that cannot be told.
#[derive(Default)]
pub struct Placements(FxHashMap<Slot, Vec<Option<Value>>>);

impl Placements {
    /// Whether no slot is seen to get another value. Inlining changes how often one gets any, and then nothing is seen.
    pub fn agree(&self, other: &Self) -> bool {
        let shared = self.0.iter().filter_map(|(slot, ours)| Some((ours, other.0.get(slot)?)));
        let pairs = shared.filter(|(ours, theirs)| ours.len() == theirs.len()).flat_map(|(a, b)| a.iter().zip(b));
        let known = pairs.filter_map(|(ours, theirs)| ours.as_ref().zip(theirs.as_ref()));
        let differing: Vec<_> = known.filter(|(ours, theirs)| ours != theirs).collect();
        // One build may know the number that the other must load or call for.
        differing
            .iter()
            .all(|&(ours, theirs)| discriminant(ours) != discriminant(theirs) && !differing.contains(&(theirs, ours)))
    }

    fn add(&mut self, slot: Slot, value: Option<Value>) {
        self.0.entry(slot).or_default().push(value);
    }
}

/// What the registers hold, along one straight run of a function.
pub struct Tracker<'p, 'a> {
    program: &'p Program<'a>,
    /// Where other runs join this one.
    joins: FxHashSet<u64>,
    registers: FxHashMap<Register, Value>,
    /// The numbers put on the stack since the last call, by offset.
    stack: Vec<(i64, i64)>,
    factory: InstructionInfoFactory,
}

impl<'p, 'a> Tracker<'p, 'a> {
    pub fn new(program: &'p Program<'a>, id: Id) -> Self {
        let joins = program.instructions(program[id].span).map(|jump| jump.near_branch_target()).collect();
        Self {
            program,
            joins,
            registers: FxHashMap::default(),
            stack: Vec::new(),
            factory: InstructionInfoFactory::new(),
        }
    }

    /// Passes an instruction whose values do not count.
    pub fn skip(&mut self, instruction: &Instruction) {
        let is_run = matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
        let is_call = matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
        self.registers.retain(|&register, _| is_run || is_call && is_preserved(register));
        // A value that was calculated with is no argument, though it is left in such a register.
        for used in self.factory.info(instruction).used_registers() {
            if is_write(used.access()) || !is_preserved(used.register().full_register()) && !is_move(instruction) {
                self.registers.remove(&used.register().full_register());
            }
        }
        if self.joins.contains(&instruction.next_ip()) {
            self.registers.clear();
        }
    }

    /// Passes an instruction, whose `reference` stands for `named`.
    pub fn step(
        &mut self,
        instruction: &Instruction,
        reference: Option<&Reference>,
        named: Option<Value>,
        placements: &mut Placements,
    ) {
        let mut written = None;
        if let (Some(call), Some(Value::Address(callee, _))) = (reference.filter(|it| it.is_branch()), &named) {
            // A clone has its parameters where it likes.
            if call.item.is_none_or(|id| !names::is_derived(self.program[id].symbol())) {
                for register in
                    ARGUMENTS.into_iter().chain([Register::ZMM0, Register::ZMM1, Register::ZMM2, Register::ZMM3])
                {
                    placements.add(Slot::Argument(callee.clone(), register), self.registers.get(&register).cloned());
                }
            }
            self.stack.sort_unstable();
            self.stack.drain(..).for_each(|(_, number)| placements.add(Slot::Stack, Some(Value::Number(number))));
            written = Some((Register::RAX, Value::Result(callee.clone())));
        } else if instruction.op0_kind() == OpKind::Register {
            written = self.source(instruction, reference, named).map(|value| (instruction.op0_register(), value));
        } else if instruction.op0_kind() == OpKind::Memory && is_move(instruction) {
            self.store(instruction, reference, named, placements);
        }
        self.skip(instruction);
        let written = written.filter(|_| !self.joins.contains(&instruction.next_ip()));
        self.registers.extend(written.map(|(register, value)| (register.full_register(), value)));
    }

    fn store(
        &mut self,
        instruction: &Instruction,
        reference: Option<&Reference>,
        named: Option<Value>,
        placements: &mut Placements,
    ) {
        let is_register = instruction.op1_kind() == OpKind::Register;
        // An immediate may be an address, unless the reference is the destination.
        let is_plain = is_register || reference.is_none_or(|it| it.how != Use::Address);
        let value = self.source(instruction, None, None).filter(|_| is_plain);
        let (offset, width) = (instruction.memory_displacement64() as i64, instruction.memory_size().size());
        if is_on_stack(instruction) {
            if let Some(Value::Number(number)) = value.filter(|_| !is_register) {
                self.stack.push((offset, number));
            }
            return;
        }
        let base = self.registers.get(&instruction.memory_base());
        let slot = match (named.filter(|_| is_plain), base) {
            (Some(Value::Address(name, offset)), _) => Slot::Variable(name, offset, width),
            // PIC reaches a variable through a register.
            (_, Some(Value::Address(name, start))) => Slot::Variable(name.clone(), start.wrapping_add(offset), width),
            _ if reference.is_some() => return,
            _ => Slot::Field(offset, width),
        };
        placements.add(slot, value);
    }

    /// The value that an instruction gives its first operand.
    fn source(&self, instruction: &Instruction, reference: Option<&Reference>, named: Option<Value>) -> Option<Value> {
        if instruction.mnemonic() == Mnemonic::Xor && instruction.op0_register() == instruction.op1_register() {
            return Some(Value::Number(0));
        }
        if !is_move(instruction) && instruction.mnemonic() != Mnemonic::Lea {
            return None;
        }
        match (reference, named) {
            (Some(load), Some(Value::Address(name, offset)))
                if load.how != Use::Address && load.route == Route::Direct =>
            {
                Some(Value::Content(name, offset))
            }
            (Some(_), named) => named,
            _ if instruction.op1_kind() == OpKind::Register => {
                self.registers.get(&instruction.op1_register().full_register()).cloned()
            }
            _ => instruction.try_immediate(1).ok().map(|number| Value::Number(narrow(number))),
        }
    }
}

/// An immediate, whose width depends on the register.
pub fn narrow(number: u64) -> i64 {
    if number >> 32 == 0 { i64::from(number as i32) } else { number as i64 }
}

fn is_move(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Mov | Movq | Movd | Movsd | Movss | Movaps | Movapd | Movups | Movdqa | Movdqu)
}
