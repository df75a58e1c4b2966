//! Comparing bytes whose extent is an estimate, or that hold fields which do not count.

use crate::address::{FileAddress, Span};
use crate::program::{Pointer, Program};

/// Whether two unnamed constants with no pointers are the same. Each span may run on into padding,
/// or into a neighbour whose start nothing names.
pub fn same_plain_constant(
    (old, old_span): (&Program, Span),
    (new, new_span): (&Program, Span),
    in_rust: bool,
) -> bool {
    let (old_bytes, new_bytes) = (old.bytes(old_span), new.bytes(new_span));
    let longer = old_span.len().max(new_span.len());
    // Rust's strings end where the code says, and that is the same. Its format templates end as C's strings do.
    let shared = old_bytes.iter().zip(new_bytes).take_while(|(a, b)| a == b).count();
    let is_same_start = || {
        in_rust
            && shared > 0
            && shared == old_bytes.len().min(new_bytes.len())
            && is_text(old_bytes)
            && is_text(new_bytes)
    };
    let is_same_string = || {
        let end = memchr::memchr(0, &new_bytes[..shared]).filter(|&end| end >= 2 && old_span.len() != new_span.len());
        end.is_some_and(|end| {
            (in_rust || is_text(&new_bytes[..end]))
                && is_stray(&old_bytes[end..], (new, new_span))
                && is_stray(&new_bytes[end..], (old, old_span))
        })
    };
    same_outside(old_bytes, new_bytes, new_span.start, std::iter::empty())
        || old.bytes(Span::new(old_span.start, longer)) == new.bytes(Span::new(new_span.start, longer))
        || is_same_start()
        || is_same_string()
}

/// Whether what follows a NUL is text that the other build has elsewhere. If not, it may be the rest of a list.
fn is_stray(tail: &[u8], (other, near): (&Program, Span)) -> bool {
    let Some((section, _)) = other.region(near.start) else { return false };
    let around = [Span { end: near.start, ..section }, Span { start: near.end, ..section }];
    let is_there = |text: &[u8]| around.iter().any(|&span| memchr::memmem::find(other.bytes(span), text).is_some());
    let own = || other.bytes(near).split(|&byte| byte == 0).skip(1);
    let is_whole_there = |text: &[u8]| {
        own().any(|it| it == text) || is_there(&[text, &[0]].concat()) || text.len() > 8 && is_there(text)
    };
    is_text(tail) && tail.split(|&byte| byte == 0).filter(|text| !text.is_empty()).all(is_whole_there)
}

pub fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| text.chars().all(|c| !c.is_control() || "\0\t\n\r\x1b".contains(c)))
}

pub fn is_file_name(text: &[u8]) -> bool {
    [".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".rs"].iter().any(|end| text.ends_with(end.as_bytes()))
}

/// The text that the pointer at `at` leads to, which ends at a NUL or, in Rust, after the length that follows.
pub fn text_at<'a>(program: &Program<'a>, at: FileAddress) -> Option<&'a [u8]> {
    let Pointer::Address(start) = program.word_at(at)?.pointer else { return None };
    let length = program.bytes(Span::new(at.offset(8), 8)).first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    let length =
        length.filter(|&length| length < 4096 && program.word_at(at.offset(8)).is_none() && program.is_rust(None));
    let text = program.bytes(Span::new(start, length.unwrap_or(4096)));
    Some(&text[..memchr::memchr(0, text).unwrap_or(text.len())])
}

/// Rust's `Location` or C++'s `source_location`, if one is at `at`: a file's name, a word, a line and a column.
pub fn location(program: &Program, at: FileAddress) -> Option<Span> {
    let position = u64::from_le_bytes(*program.bytes(Span::new(at.offset(16), 8)).first_chunk()?);
    let is_position = (1..1 << 24).contains(&(position as u32)) && (1..1 << 16).contains(&(position >> 32));
    // A named structure of that shape is the program's own, and so is an entry of a table.
    let is_alone = || {
        let piece = program.piece_at(at);
        let rest = Span { start: at.offset(24), ..piece };
        piece.start == at && (program.word_at(rest.start).is_none() || rest.is_empty())
    };
    let is_made_up = || (program.is_rust(None) || program.item_at(at).is_none()) && is_alone();
    (is_position && is_made_up() && is_file_name(text_at(program, at)?)).then(|| Span::new(at, 24))
}

/// Whether the bytes agree, but for `fields`, which are sorted and lie in `new` as loaded at `start`.
pub fn same_outside(old: &[u8], new: &[u8], start: FileAddress, fields: impl Iterator<Item = Span>) -> bool {
    let same = |range: std::ops::Range<usize>| {
        let [a, b] = [old, new].map(|bytes| bytes.get(range.start..range.end.min(bytes.len())).unwrap_or_default());
        let shared = a.len().min(b.len());
        a[..shared] == b[..shared] && a[shared..].iter().chain(&b[shared..]).all(|&byte| byte == 0)
    };
    let mut from = 0;
    for span in fields {
        let field = span.start.since(start) as usize;
        if !same(from..field) {
            return false;
        }
        from = from.max(field + span.len() as usize);
    }
    same(from..usize::MAX)
}
