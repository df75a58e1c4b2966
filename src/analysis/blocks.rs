//! How far a constant with no name may reach.
//!
//! Nothing records its size, and any address that the program takes inside it looks like the start of another.
//! So each stretch between two such addresses is only a *piece*, and a *block* is a run of pieces that may be one thing.

use super::bytes::{is_text, location};
use crate::address::{FileAddress, Span};
use crate::program::{Class, Program, Target};

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    /// Known by its shape to be all of one thing.
    Whole,
    /// Text that ends with a NUL.
    String,
    /// Text that may go on in the next piece.
    Text,
    Data,
}

/// All that the unnamed constant which holds `address` may cover.
pub fn block(program: &Program, address: FileAddress) -> Span {
    let Some((section, _)) = program.region(address) else { return Span::new(address, 0) };
    let piece = |at: FileAddress| {
        let span = section.contains(at).then(|| program.piece_at(at))?;
        Some((span, classify(program, span)))
    };
    let Some((mut block, kind @ (Piece::Text | Piece::Data))) = piece(address) else { return program.extent(address) };
    while let Some((before, _)) = piece(block.start.offset(-1)).filter(|&(_, other)| other == kind) {
        block.start = before.start;
    }
    while let Some((next, other)) = piece(block.end) {
        if other == kind || (kind, other) == (Piece::Text, Piece::String) {
            block.end = next.end;
        }
        if other != kind {
            break;
        }
    }
    block
}

/// Whether `address` is in an unnamed table, or in what may be one.
pub fn is_in_table(program: &Program, address: FileAddress) -> bool {
    program.constant_at(Target::Unnamed(address)).is_some()
        && classify(program, program.piece_at(address)) == Piece::Data
}

/// The pieces after those of two tables, if they may belong to the tables and are cut alike in both builds.
pub fn continuation((old, before): (&Program, Span), (new, after): (&Program, Span)) -> Option<(Span, Span)> {
    let pieces = (old.extent(before.end), new.extent(after.end));
    let is_alike = before.len() == after.len() && pieces.0.len() == pieces.1.len();
    (is_alike && is_in_table(old, before.end) && is_in_table(new, after.end)).then_some(pieces)
}

fn classify(program: &Program, piece: Span) -> Piece {
    let (bytes, words) = (program.bytes(piece), program.words(piece));
    let is_jump_table = words.first().is_some_and(|word| {
        word.form.width() == 4
            || matches!(program.follow(word), Target::Item(id, 1..) if program[id].class == Class::Code)
    });
    if program.item_at(piece.start).is_some()
        || is_jump_table
        || location(program, piece.start).is_some()
        || is_vtable(program, piece)
        || words.is_empty() && is_template(bytes)
    {
        return Piece::Whole;
    }
    let length = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    let is_padded = bytes[length..].iter().all(|&byte| byte == 0);
    // A small number reads as a character and its padding.
    let is_long = length >= 4 || bytes.len() < 4;
    match words.is_empty() && is_padded && is_long && is_text(bytes) {
        true if length < bytes.len() => Piece::String,
        true => Piece::Text,
        false => Piece::Data,
    }
}

/// Rust's: a destructor or null, a size, an alignment, and methods.
fn is_vtable(program: &Program, piece: Span) -> bool {
    let [_, size, alignment, methods @ ..] = program.bytes(piece).as_chunks::<8>().0 else { return false };
    let (size, alignment) = (u64::from_le_bytes(*size), u64::from_le_bytes(*alignment));
    let is_code = |word| program.constant_at(program.follow(word)).is_none();
    alignment.is_power_of_two()
        && size.is_multiple_of(alignment)
        && !methods.is_empty()
        && program.words(Span { start: piece.start.offset(8), ..piece }).len() == methods.len()
        && program.words(Span::new(piece.start, 8)).iter().all(is_code)
        && program.word_at(piece.start.offset(24)).is_some_and(is_code)
}

/// Whether `bytes` are what `format_args!` makes of its string: counted text and placeholders, up to a NUL.
fn is_template(mut bytes: &[u8]) -> bool {
    let mut has_placeholder = false;
    while let Some((&first, rest)) = bytes.split_first() {
        let length = match (first, rest) {
            (0, _) => return has_placeholder && rest.iter().all(|&byte| byte == 0),
            (..0x80, _) => first.into(),
            (0x80, &[low, high, ..]) => 2 + usize::from(u16::from_le_bytes([low, high])),
            // The low bits say whether flags, a width, a precision and an argument's number follow.
            (0xc0.., _) => {
                [4, 2, 2, 2].into_iter().zip(0..).map(|(size, bit)| size * usize::from(first >> bit & 1)).sum()
            }
            _ => return false,
        };
        has_placeholder |= first >= 0xc0;
        bytes = rest.get(length..).unwrap_or_default();
    }
    false
}
