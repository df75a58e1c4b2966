//! What a function does, whatever registers it does it in.

use super::bytes::{is_file_name, is_text};
use super::lines;
use super::placements::{Placements, Tracker, Value, narrow};
use crate::address::{FileAddress, Span};
use crate::program::flow::is_on_stack;
use crate::program::{Class, Id, Program, Reference, Route, Target, Use, names};
use anyhow::Result;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Outline {
    pub calls: BTreeSet<String>,
    pub strings: BTreeSet<Vec<u8>>,
    pub constants: BTreeSet<Vec<u8>>,
    /// Immediates, and what is added to addresses.
    pub numbers: BTreeSet<i64>,
    variables: BTreeSet<String>,
    pub placements: Placements,
    /// The offsets at which memory is read or written.
    fields: BTreeSet<i64>,
    operations: Vec<Mnemonic>,
    /// The calls in the order of the code.
    order: Vec<String>,
}

impl Outline {
    pub fn of(program: &Program, parts: &[Id]) -> Result<Self> {
        Self::of_some(program, parts, |_| true)
    }

    /// The outline of those instructions whose addresses are wanted.
    pub fn of_some(program: &Program, parts: &[Id], is_wanted: impl Fn(FileAddress) -> bool) -> Result<Self> {
        let mut outline = Self::default();
        for &id in parts {
            let (lines, mut tracker) = (lines::line_numbers(program, id)?, Tracker::new(program, id));
            for instruction in program.instructions(program[id].span) {
                let at = FileAddress(instruction.ip());
                if !is_wanted(at) || lines.contains(&at) {
                    tracker.skip(&instruction);
                    continue;
                }
                let references = program.references(id);
                let references = &references[references.partition_point(|reference| reference.at < at)..];
                let mut named = None;
                for reference in references.iter().take_while(|reference| reference.at.0 < instruction.next_ip()) {
                    if reference.item.is_none_or(|to| !parts.contains(&to)) {
                        named = outline.add_reference(program, reference, program.is_rust(Some(id)));
                    }
                }
                let reference = program.reference_in(id, &instruction);
                outline.add_instruction(&instruction, reference.is_some());
                tracker.step(&instruction, reference, named, &mut outline.placements);
            }
        }
        outline.operations.sort_unstable();
        outline.numbers.remove(&0);
        outline.fields.remove(&0);
        Ok(outline)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.order, &self.strings, &self.constants, &self.numbers)
            == (&other.order, &other.strings, &other.constants, &other.numbers)
            && (&self.variables, &self.fields, &self.operations) == (&other.variables, &other.fields, &other.operations)
            && self.placements.agree(&other.placements)
    }

    /// The names by which the code may leave a mark: all but the C++ runtime's, which builds and destroys objects.
    pub fn effects(&self) -> BTreeSet<&str> {
        const RUNTIME: [&str; 14] = [
            "_ZNSt",
            "_ZNKSt",
            "_ZNSa",
            "_ZSt",
            "_ZN9__gnu_cxx",
            "_ZT",
            "_Zn",
            "_Zd",
            "__cxa_",
            "__dso_handle",
            "_Unwind_",
            "__clang_",
            "__tcf_",
            "__cxx_global",
        ];
        let is_runtime = |name: &str| {
            RUNTIME.iter().any(|prefix| name.starts_with(prefix))
                || matches!(name, "memcpy" | "memmove" | "memset" | "memcmp" | "strlen")
        };
        self.calls.iter().chain(&self.variables).map(String::as_str).filter(|name| !is_runtime(name)).collect()
    }

    fn add_instruction(&mut self, instruction: &Instruction, holds_address: bool) {
        use Mnemonic::*;
        if instruction.op0_register() == Register::RSP || instruction.mnemonic() == Nop {
            return;
        }
        let is_absolute = holds_address && !instruction.is_ip_rel_memory_operand();
        let immediate = (0..instruction.op_count()).find_map(|operand| instruction.try_immediate(operand).ok());
        let immediate = immediate.filter(|_| !is_absolute).map(narrow);
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if has_memory && !holds_address && !is_on_stack(instruction) {
            let kept = if instruction.mnemonic() == Lea { &mut self.numbers } else { &mut self.fields };
            kept.insert(narrow(instruction.memory_displacement64()));
        }
        // `lea` is an addition into another register, and moves are the register allocator's own.
        match (instruction.mnemonic(), immediate) {
            (Add, Some(number)) => _ = self.numbers.insert(number),
            (Sub, Some(number)) => _ = self.numbers.insert(number.wrapping_neg()),
            (Inc, _) => _ = self.numbers.insert(1),
            (Dec, _) => _ = self.numbers.insert(-1),
            (Lea, _) if instruction.memory_index() != Register::None => self.operations.push(Add),
            (Mov | Lea | Push | Pop | Jmp | Call | Xchg | Endbr64, _) => self.numbers.extend(immediate),
            (Movaps | Movapd | Movups | Movdqa | Movdqu | Movsd | Movss | Movq | Movd, _) => {}
            (operation, _) => {
                self.operations.push(operation);
                self.numbers.extend(immediate);
            }
        }
    }

    /// Gives what the reference names, if the other build would name it alike.
    fn add_reference(&mut self, program: &Program, reference: &Reference, in_rust: bool) -> Option<Value> {
        let (name, offset) = match program.target(reference) {
            Target::Import(symbol, offset) => (program.import_name(symbol).to_owned(), offset),
            Target::Item(id, _) | Target::Resolved(id) if program[id].class == Class::Code => {
                // A function of a static libc has many names, of which a patch imports the plainest.
                let all = program[id].symbols.iter().map(|symbol| names::base(symbol.name));
                let plainest = all.min_by_key(|name| (name.starts_with('_'), name.len()));
                (names::stem(plainest.unwrap_or_default(), true).into(), 0)
            }
            Target::Item(id, offset) if program[id].class == Class::Variable => {
                (names::stem(program[id].symbol(), false).into(), offset)
            }
            target => return self.add_constant(program, program.constant_at(target)?, reference.how, in_rust),
        };
        if !reference.is_branch() {
            // PIC reaches a variable's fields through a register.
            let is_address = reference.how == Use::Address && reference.route == Route::Direct;
            if is_address { &mut self.numbers } else { &mut self.fields }.insert(offset);
            self.variables.insert(name.clone());
        } else if !matches!(&*name, "__tls_get_addr" | "__stack_chk_fail") {
            self.order.push(name.clone());
            self.calls.insert(name.clone());
        }
        Some(Value::Address(name, offset))
    }

    fn add_constant(&mut self, program: &Program, start: FileAddress, how: Use, in_rust: bool) -> Option<Value> {
        let extent = match how {
            Use::Access(width) => Span::new(start, width.into()),
            _ => program.constant_extent(start, in_rust),
        };
        if !program.words(extent).is_empty() {
            return None;
        }
        let bytes = program.bytes(extent);
        let string = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        if how == Use::Address && !in_rust && is_text(string) {
            // A unit may be compiled from another folder, or under another name.
            let string = Some(string).filter(|string| !is_file_name(string))?;
            self.strings.insert(string.into());
            return Some(Value::Bytes(string.into()));
        }
        let bytes = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        self.constants.insert(bytes.into());
        // Where a constant ends is known only if the instruction says.
        (how != Use::Address).then(|| Value::Bytes(bytes.into()))
    }
}
