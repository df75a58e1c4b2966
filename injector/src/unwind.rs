//! Walking a stack by its call-frame information. Where that runs out the walk ends, incomplete;
//! it never guesses. Memory and tables come through callbacks, so this needs no process.

use crate::Address;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EndianSlice, EvaluationResult, FrameDescriptionEntry, LittleEndian, Location,
    Piece, Register, RegisterRule, UnwindContext, UnwindExpression, Value, X86_64,
};
use serde::{Deserialize, Serialize};

/// More frames than this means a loop in the tables or the stack.
const DEEPEST: usize = 1 << 20;
const LONGEST_EXPRESSION: u32 = 1000;

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// By DWARF number, with the pc last. `None` is a value that is not known.
pub(crate) type Registers = [Option<u64>; 17];

const SP: usize = X86_64::RSP.0 as usize;
const PC: usize = X86_64::RA.0 as usize;
const CALLEE_SAVED: [Register; 6] = [X86_64::RBX, X86_64::RBP, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Whether the walk reached the thread's first frame. If not, the rest is unknown.
    pub complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub pc: Address,
    /// False in the innermost frame, and in one that a signal has interrupted.
    pub is_return_address: bool,
    pub sp: Address,
    /// Where this frame's own return address lies: the stack pointer at its function's entry.
    pub return_slot: Option<Address>,
    /// Whether a signal frame lies further out.
    pub in_signal_handler: bool,
}

impl Frame {
    /// An address within the instruction that the frame is at.
    pub fn site(&self) -> Address {
        self.pc - u64::from(self.is_return_address)
    }
}

/// How to unwind one function.
pub(crate) struct Entry<'a> {
    pub section: EhFrame<Bytes<'a>>,
    pub bases: BaseAddresses,
    pub fde: FrameDescriptionEntry<Bytes<'a>>,
}

pub(crate) fn from_pc_and_sp(pc: Address, sp: Address) -> Registers {
    let mut registers = [None; 17];
    (registers[PC], registers[SP]) = (Some(pc.0), Some(sp.0));
    registers
}

pub(crate) fn from_ptrace(r: &libc::user_regs_struct) -> Registers {
    [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
        r.rip,
    ]
    .map(Some)
}

/// `find` gives a frame's table entry, and the address to look up in that.
pub(crate) fn walk<'a>(
    mut registers: Registers,
    find: impl Fn(&Frame) -> Option<(Entry<'a>, Address)>,
    mut read: impl FnMut(Address) -> Option<u64>,
) -> Stack {
    let mut stack = Stack::default();
    let mut context = UnwindContext::new();
    let (mut is_return_address, mut handler_frames) = (false, 0);
    while let (Some(pc), Some(sp), ..DEEPEST) = (registers[PC], registers[SP], stack.frames.len()) {
        let (pc, sp) = (Address(pc), Address(sp));
        let frame = Frame { pc, is_return_address, sp, return_slot: None, in_signal_handler: false };
        stack.frames.push(frame);
        let Some((entry, site)) = find(&frame) else { break };
        let mut step = Step { entry: &entry, registers: &registers, read: &mut read };
        match step.caller(&mut context, site) {
            Some(Caller::None) => stack.complete = true,
            Some(Caller::Frame { registers: caller, return_slot }) => {
                is_return_address = !entry.fde.is_signal_trampoline();
                let depth = stack.frames.len();
                stack.frames[depth - 1].return_slot = return_slot;
                if !is_return_address {
                    handler_frames = depth;
                }
                // Only a signal can lead to another stack. A call leads up the same one, or stays
                // level if the return address is kept off the stack.
                if !is_return_address || (caller[SP] >= registers[SP] && caller != registers) {
                    registers = caller;
                    continue;
                }
            }
            None => {}
        }
        break;
    }
    stack.frames[..handler_frames].iter_mut().for_each(|frame| frame.in_signal_handler = true);
    stack
}

#[expect(clippy::large_enum_variant, reason = "one lives at a time, on the stack")]
enum Caller {
    None,
    Frame { registers: Registers, return_slot: Option<Address> },
}

/// The step from one frame to its caller's.
struct Step<'s, 'a, R> {
    entry: &'s Entry<'a>,
    registers: &'s Registers,
    read: &'s mut R,
}

impl<R: FnMut(Address) -> Option<u64>> Step<'_, '_, R> {
    fn caller(&mut self, context: &mut UnwindContext<usize>, site: Address) -> Option<Caller> {
        let Entry { section, bases, fde } = self.entry;
        let row = fde.unwind_info_for_address(section, bases, context, site.0).ok()?;
        // This is how `_start` and `clone` mark the first frame of a thread.
        if row.register(X86_64::RA) == RegisterRule::Undefined {
            return Some(Caller::None);
        }
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => self.register(*register)?.wrapping_add_signed(*offset),
            CfaRule::Expression(expression) => self.evaluate(*expression, None)?,
        };
        let mut registers = [None; 17];
        for register in CALLEE_SAVED {
            registers[usize::from(register.0)] = self.register(register);
        }
        registers[SP] = Some(cfa);
        let mut return_slot = None;
        for (register, rule) in row.registers().filter(|(register, _)| usize::from(register.0) <= PC) {
            let slot = match *rule {
                RegisterRule::Offset(offset) => Some(Address(cfa).offset(offset)),
                RegisterRule::Expression(expression) => self.evaluate(expression, Some(cfa)).map(Address),
                _ => None,
            };
            registers[usize::from(register.0)] = match *rule {
                RegisterRule::SameValue => self.register(*register),
                RegisterRule::Register(other) => self.register(other),
                RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
                RegisterRule::ValExpression(expression) => self.evaluate(expression, Some(cfa)),
                _ => slot.and_then(&mut *self.read),
            };
            if *register == X86_64::RA {
                return_slot = slot;
            }
        }
        Some(Caller::Frame { registers, return_slot })
    }

    fn register(&self, register: Register) -> Option<u64> {
        *self.registers.get(usize::from(register.0))?
    }

    fn evaluate(&mut self, expression: UnwindExpression<usize>, cfa: Option<u64>) -> Option<u64> {
        let mut evaluation = expression.get(&self.entry.section).ok()?.evaluation(self.entry.fde.cie().encoding());
        evaluation.set_max_iterations(LONGEST_EXPRESSION);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register)?))
                }
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic((self.read)(Address(address))?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result() {
            [Piece { location: Location::Address { address }, .. }] => Some(*address),
            _ => None,
        }
    }
}
