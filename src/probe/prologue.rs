//! Follows a function's first instructions, to learn which bytes at its entry end up where its DWARF says that
//! an argument is. Rust has no stable calling convention, and optimisers give private functions their own.

use super::arguments::Byte;
use crate::address::{FileAddress, Span};
use crate::dwarf::Location;
use crate::elf::{self, Binary};
use crate::program::flow::is_write;
use anyhow::Result;
use gimli::{CfaRule, Operation, UnwindSection, X86_64};
use hotfix_agent::probe::program::{RETURN_ADDRESS, place_of};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

const LONGEST: usize = 512;
/// By DWARF number: rdx, rcx, rsi, rdi, r8, r9 and the first eight vectors.
const ARGUMENT_REGISTERS: [u16; 14] = [1, 2, 4, 5, 8, 9, 17, 18, 19, 20, 21, 22, 23, 24];

/// What each register holds, by its DWARF number.
type Registers = FxHashMap<u16, Vec<Byte>>;

/// A function's code, and how to find its frame at each instruction.
pub struct Body<'a> {
    span: Span,
    code: &'a [u8],
    has_record: bool,
    /// In each span, the caller's stack pointer is this register plus this offset.
    rules: Vec<(Span, u16, i64)>,
}

/// Stack slots are named by their distance from the caller's stack pointer.
pub struct Prologue<'a> {
    pub body: Body<'a>,
    /// Before each instruction that was followed.
    registers: Vec<(FileAddress, Registers)>,
    /// What was first stored in each byte of the frame. Later stores are assignments.
    stored: FxHashMap<i64, Byte>,
}

/// Where a DWARF expression has got to.
enum Term {
    Slot(i64),
    /// A value, or the address of one in memory.
    Computed(Vec<Byte>),
    /// The value itself.
    Final(Vec<Byte>),
}

impl<'a> Body<'a> {
    /// `frames` are all of the binary's.
    pub fn read(binary: &'a Binary, frames: &[elf::Frame], span: Span) -> Result<Self> {
        let mut body =
            Self { span, code: binary.bytes(span).unwrap_or_default(), has_record: false, rules: Vec::new() };
        let frame = frames.binary_search_by_key(&span.start, |frame| frame.code.start).map(|index| frames[index]);
        let (Ok(frame), Some(section)) = (frame, binary.section(".eh_frame")) else { return Ok(body) };
        body.has_record = true;
        let table = gimli::EhFrame::new(binary.contents(section), gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(section.header.sh_addr);
        let offset = gimli::EhFrameOffset(frame.record.since(section.span().start) as usize);
        let mut context = gimli::UnwindContext::new();
        let record = table.fde_from_offset(&bases, offset, gimli::EhFrame::cie_from_offset)?;
        let mut rows = record.rows(&table, &bases, &mut context)?;
        while let Some(row) = rows.next_row()? {
            if let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() {
                let span = Span { start: FileAddress(row.start_address()), end: FileAddress(row.end_address()) };
                body.rules.push((span, register.0, offset));
            }
        }
        Ok(body)
    }

    /// False if its unwind record shows that it is entered with more than a return address on the stack, or with none.
    pub fn is_called(&self) -> bool {
        !self.has_record || self.slot_at(self.span.start, X86_64::RSP.0) == Some(-8)
    }

    /// Whether it looks at its own return address, as `dlopen` and `__builtin_return_address` do.
    pub fn reads_return_address(&self) -> bool {
        self.instructions().any(|it| it.mnemonic() != Mnemonic::Lea && self.slot_of(&it) == Some(-8))
    }

    /// Whether any instruction uses, or takes the address of, one of these slots.
    pub fn mentions(&self, slots: std::ops::Range<i64>) -> bool {
        self.instructions().filter_map(|it| self.slot_of(&it)).any(|slot| slots.contains(&slot))
    }

    fn instructions(&self) -> impl Iterator<Item = Instruction> + use<'a> {
        Decoder::with_ip(64, self.code, self.span.start.0, DecoderOptions::NONE).into_iter()
    }

    /// The slot that `register` points to at `pc`.
    fn slot_at(&self, pc: FileAddress, register: u16) -> Option<i64> {
        let &(span, base, offset) = self.rules.get(self.rules.partition_point(|(span, ..)| span.end <= pc))?;
        (span.contains(pc) && base == register).then_some(offset.wrapping_neg())
    }

    fn slot_of(&self, instruction: &Instruction) -> Option<i64> {
        let base = number(instruction.memory_base()).filter(|_| instruction.memory_index() == Register::None)?;
        Some(
            self.slot_at(FileAddress(instruction.ip()), base)?.wrapping_add(instruction.memory_displacement64() as i64),
        )
    }

    /// The slot that `register` points to between the prologue and the epilogue, which is most of the time.
    fn settled(&self, register: u16) -> Option<i64> {
        let mut lengths = FxHashMap::<_, u64>::default();
        // Before and after its frame, a function may have a long way out that needs none.
        for &(span, base, offset) in self.rules.iter().filter(|&&(_, _, offset)| offset > 8) {
            *lengths.entry((base, offset)).or_default() += span.len();
        }
        let longest = lengths.into_iter().max_by_key(|&(rule, length)| (length, rule)).map(|(rule, _)| rule);
        let (base, offset) = longest.or_else(|| self.rules.first().map(|&(_, base, offset)| (base, offset)))?;
        (base == register).then_some(offset.wrapping_neg())
    }
}

impl<'a> Prologue<'a> {
    /// Goes straight on from the entry, up to the first call, jump or loop.
    pub fn follow(body: Body<'a>) -> Self {
        let at_entry = |register| (register, Byte::at(place_of(register), if register < 17 { 8 } else { 16 }));
        let mut registers: Registers = ARGUMENT_REGISTERS.into_iter().map(at_entry).collect();
        let mut prologue = Self { body, registers: Vec::new(), stored: FxHashMap::default() };
        let mut factory = InstructionInfoFactory::new();
        for instruction in prologue.body.instructions().take(LONGEST) {
            prologue.registers.push((FileAddress(instruction.ip()), registers.clone()));
            match instruction.flow_control() {
                FlowControl::Next => {}
                FlowControl::ConditionalBranch if instruction.near_branch_target() > instruction.ip() => {}
                FlowControl::UnconditionalBranch if instruction.near_branch_target() == instruction.next_ip() => {}
                _ => break,
            }
            let moved = prologue.moved(&instruction, &registers);
            let info = factory.info(&instruction);
            for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
                number(used.register()).and_then(|register| registers.remove(&register));
            }
            if instruction.op0_kind() == OpKind::Register {
                registers.extend(number(instruction.op0_register()).zip(moved));
            } else if let Some(slot) = prologue.body.slot_of(&instruction).filter(|_| is_write(info.op0_access())) {
                let bytes = Byte::fit(moved.unwrap_or_default(), instruction.memory_size().size() as u64);
                (slot..).zip(bytes).for_each(|(at, byte)| _ = prologue.stored.entry(at).or_insert(byte));
            }
        }
        prologue
    }

    /// The low bytes that an instruction copies unchanged.
    fn moved(&self, instruction: &Instruction, registers: &Registers) -> Option<Vec<Byte>> {
        use Mnemonic::*;
        let (source, most) = match instruction.mnemonic() {
            // This is how an unoptimised `bool` is stored.
            And if instruction.try_immediate(1).is_ok_and(|mask| mask == 1) => (0, 1),
            _ if instruction.op_count() != 2 => return None,
            Movd | Vmovd | Movss | Vmovss => (1, 4),
            Movq | Vmovq | Movsd | Vmovsd => (1, 8),
            Mov | Movzx | Movsx | Movsxd | Movaps | Movups | Movapd | Movupd | Movdqa | Movdqu => (1, 16),
            Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa | Vmovdqu => (1, 16),
            _ => return None,
        };
        let (bytes, width) = match instruction.op_kind(source) {
            OpKind::Register => {
                let register = instruction.op_register(source);
                (registers.get(&number(register)?)?.clone(), register.size())
            }
            OpKind::Memory => (self.load(self.body.slot_of(instruction)?, 16), instruction.memory_size().size()),
            _ => return None,
        };
        Some(Byte::fit(bytes, width.min(most) as u64))
    }

    fn load(&self, slot: i64, length: u64) -> Vec<Byte> {
        let byte = |at: i64| match u16::try_from(at) {
            Ok(above) => Byte::At((RETURN_ADDRESS + 1) * 8 + u32::from(above)),
            Err(_) => self.stored.get(&at).copied().unwrap_or(Byte::Unknown),
        };
        (0..length as i64).map(|index| byte(slot.wrapping_add(index))).collect()
    }

    /// The bytes of a value of `size` at `location`; or if the flag is set, the bytes of its address.
    pub fn locate(&self, location: &Location, base: Option<&Location>, size: u64) -> Option<(Vec<Byte>, bool)> {
        let pc = location.from.unwrap_or(self.body.span.start);
        let (_, registers) = self.registers.iter().find(|(at, _)| *at == pc)?;
        let (mut term, mut pieces) = (None, Vec::new());
        let mut operations = location.operations.iter().peekable();
        while let Some(operation) = operations.next() {
            term = match (operation, term) {
                (&Operation::Piece { size_in_bits, bit_offset: None }, term) if size_in_bits % 8 == 0 => {
                    let length = (size_in_bits / 8).min(size);
                    pieces.extend(Byte::fit(
                        term.and_then(|term| self.contents(term, length)).unwrap_or_default(),
                        length,
                    ));
                    None
                }
                (Operation::Piece { .. }, _) => return None,
                // LLVM masks a `bool`, of which only the lowest bit is ever read here.
                (Operation::UnsignedConstant { value: 1 | 0xff }, Some(Term::Computed(bytes)))
                    if operations.next_if_eq(&&Operation::And).is_some() =>
                {
                    Some(Term::Computed(Byte::fit(bytes, 1)))
                }
                (Operation::Deref { size: 8, .. }, Some(Term::Slot(slot))) => Some(Term::Computed(self.load(slot, 8))),
                (Operation::StackValue, Some(Term::Computed(bytes))) => Some(Term::Final(bytes)),
                (operation, None) => self.start(operation, location, base, registers).or(Some(Term::Final(Vec::new()))),
                _ => Some(Term::Final(Vec::new())),
            };
        }
        match term {
            None => Some((Byte::fit(pieces, size), false)),
            Some(Term::Computed(address)) => Some((Byte::fit(address, 8), true)),
            Some(term) => Some((Byte::fit(self.contents(term, size)?, size), false)),
        }
    }

    fn start<R: gimli::Reader>(
        &self,
        operation: &Operation<R>,
        location: &Location,
        base: Option<&Location>,
        registers: &Registers,
    ) -> Option<Term> {
        let in_frame =
            |register| location.from.map_or(self.body.settled(register), |pc| self.body.slot_at(pc, register));
        Some(match *operation {
            Operation::Register { register } => Term::Final(registers.get(&register.0)?.clone()),
            Operation::RegisterOffset { register, offset, .. } => match in_frame(register.0) {
                Some(slot) => Term::Slot(slot.wrapping_add(offset)),
                None => Term::Computed(registers.get(&register.0).filter(|_| offset == 0)?.clone()),
            },
            Operation::FrameOffset { offset } => Term::Slot(offset.wrapping_add(match base?.operations[..] {
                [Operation::CallFrameCFA] => 0,
                [Operation::Register { register }] if register == X86_64::RBP => self.body.settled(register.0)?,
                [Operation::Register { register }] => in_frame(register.0)?,
                _ => return None,
            })),
            Operation::UnsignedConstant { value } => Term::Computed(Byte::known(value.into())),
            Operation::SignedConstant { value } => Term::Computed(Byte::known(value as u128)),
            _ => return None,
        })
    }

    fn contents(&self, term: Term, length: u64) -> Option<Vec<Byte>> {
        match term {
            Term::Slot(slot) => Some(self.load(slot, length)),
            Term::Final(bytes) => Some(bytes),
            Term::Computed(_) => None,
        }
    }
}

/// The DWARF number of the register whose low bytes these are.
pub fn number(register: Register) -> Option<u16> {
    const GENERAL: [u16; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    let index = register.full_register().number();
    match register {
        Register::AH | Register::BH | Register::CH | Register::DH => None,
        _ if register.is_gpr() => Some(GENERAL.get(index).copied().unwrap_or(index as u16)),
        _ => (register.is_vector_register() && index < 16).then_some(17 + index as u16),
    }
}
