//! Where results and Rust's values travel, when the psABI alone does not say.

use super::arguments::{Byte, FIRST_VECTOR, INTEGER_ARGUMENTS, Operand, Whereabouts};
use super::prologue::number;
use super::shape::{DEEPEST, Form, Shape, is_float};
use super::source::Function;
use crate::program::names;
use hotfix_agent::probe::program::{KEPT, place_of};
use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess};
use std::collections::BTreeSet;

/// DWARF's numbers for rax and rdx.
pub const INTEGERS: [u16; 2] = [0, 1];

/// It is found by the address that the caller passed first: LLVM's private functions do not return that.
pub fn in_memory(arguments: &[Operand]) -> Option<Whereabouts> {
    let first = Byte::at(place_of(INTEGER_ARGUMENTS[0]), 1)[0];
    (!arguments.iter().any(|argument| argument.bytes.contains(&first))).then(|| (Byte::at(Some(KEPT), 8), true))
}

/// Whether LLVM has certainly left a private function its whole result: callers read each register of it, or the
/// function is only ever called through pointers.
pub fn is_used(function: &Function, result: &[Byte]) -> bool {
    const CALL: u8 = 0xe8;
    const JUMP: u8 = 0xe9;
    let Some(section) = function.source.binary.section(".text") else { return false };
    let (code, entry) = (function.source.binary.contents(section), function.span.start.since(section.span().start));
    let arrives = |&at: &usize| {
        code[at + 1..].first_chunk().is_some_and(|&by| at as i64 + 5 + i64::from(i32::from_le_bytes(by)) == entry)
    };
    let sites: Vec<_> = memchr::memchr2_iter(CALL, JUMP, code).filter(arrives).collect();
    let holds_part = |&register: &u16| result.contains(&Byte::at(place_of(register), 1)[0]);
    let mut registers = INTEGERS.into_iter().chain(FIRST_VECTOR..FIRST_VECTOR + 2).filter(holds_part);
    sites.is_empty()
        || registers.all(|register| sites.iter().any(|&at| code[at] == CALL && reads_first(&code[at + 5..], register)))
}

/// Whether `code` reads `register` before it writes it or goes elsewhere.
fn reads_first(code: &[u8], register: u16) -> bool {
    let mut factory = InstructionInfoFactory::new();
    for instruction in Decoder::new(64, code, DecoderOptions::NONE).into_iter().take(32) {
        let mut uses =
            factory.info(&instruction).used_registers().iter().filter(|it| number(it.register()) == Some(register));
        // A push may only align the stack, and many instructions merge into a vector whose old value is of no use.
        if let Some(used) = uses.clone().find(|it| it.access() == OpAccess::Read).or_else(|| uses.next()) {
            let is_read =
                used.access() == OpAccess::Read || used.access() == OpAccess::ReadWrite && used.register().is_gpr();
            return is_read && instruction.mnemonic() != Mnemonic::Push;
        }
        if !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) {
            break;
        }
    }
    false
}

/// rustc returns a scalar, or a pair of them, in a register each; any other word in rax; and the rest in memory.
pub fn of_rust(shape: &Shape, symbol: &str, arguments: &[Operand]) -> Option<Whereabouts> {
    let scalars = scalars(shape);
    // A function with a name of C's may have C's convention too, and DWARF does not say.
    (names::is_rust(symbol) || scalars.as_ref().is_some_and(|all| all.len() == 1)).then_some(())?;
    let Some(scalars) = scalars else {
        return if shape.size <= 8 { Some((Byte::at(place_of(INTEGERS[0]), 8), false)) } else { in_memory(arguments) };
    };
    let (mut bytes, mut integers, mut vectors) = (Vec::new(), INTEGERS.into_iter(), FIRST_VECTOR..);
    for (offset, size, is_float) in scalars {
        let register = if is_float { vectors.next() } else { integers.next() };
        bytes = [Byte::fit(bytes, offset), Byte::at(place_of(register?), size)].concat();
    }
    Some((bytes, false))
}

/// Whether rustc passes such a value in memory.
pub fn goes_by_address(shape: &Shape) -> bool {
    shape.size > 8 && scalars(shape).is_none()
}

/// The one or two scalars that a type is to rustc, if it is so simple.
fn scalars(shape: &Shape) -> Option<Vec<(u64, u64, bool)>> {
    let mut leaves = BTreeSet::new();
    add_leaves(shape, 0, &mut leaves, 0)?;
    Some(Vec::from_iter(leaves)).filter(|leaves| match leaves[..] {
        [(0, size, _)] => size == shape.size,
        [(0, first, _), (offset, second, _)] => offset == first.next_multiple_of(second) && offset <= 8,
        _ => false,
    })
}

/// The offset and size of each scalar in any variant, and whether it is a float. `None` if there are surely many.
fn add_leaves(shape: &Shape, offset: u64, leaves: &mut BTreeSet<(u64, u64, bool)>, depth: usize) -> Option<()> {
    let mut add = |shape, at: u64| add_leaves(shape, offset.checked_add(at)?, leaves, depth + 1);
    match shape.form() {
        _ if shape.size == 0 => Some(()),
        _ if shape.size > 16 || depth == DEEPEST => None,
        Form::Struct(members) => members.iter().try_for_each(|member| add(&member.shape, member.offset)),
        Form::Variants(tag, variants) => {
            // An enum that hides its tag in one variant's data is in memory if another has data too.
            let has_data =
                |shape: &Shape| matches!(shape.form(), Form::Struct(all) if all.iter().any(|it| it.shape.size > 0));
            let others_have_data = variants.iter().any(|it| it.tag.is_some() && has_data(&it.shape));
            (!others_have_data || variants.iter().all(|variant| variant.tag.is_some())).then_some(())?;
            tag.iter().try_for_each(|tag| add(&tag.shape, tag.offset))?;
            variants.iter().try_for_each(|variant| add(&variant.shape, 0))
        }
        Form::Opaque | Form::Array(..) => None,
        form => {
            let is_float = matches!(form, Form::Scalar(scalar) if is_float(*scalar));
            leaves.extend((0..shape.size).step_by(8).map(|word| (offset + word, shape.size.min(8), is_float)));
            Some(())
        }
    }
}
