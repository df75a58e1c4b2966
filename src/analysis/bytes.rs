//! Comparing bytes whose extent is an estimate, or that hold fields which do not count.

use crate::address::{FileAddress, Span};
use crate::elf::Form;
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
            (in_rust || is_text(&new_bytes[..end])) && is_text(&old_bytes[end..]) && is_text(&new_bytes[end..])
        })
    };
    same_outside(old_bytes, new_bytes, new_span.start, std::iter::empty())
        || old.bytes(Span::new(old_span.start, longer)) == new.bytes(Span::new(new_span.start, longer))
        || is_same_start()
        || is_same_string()
}

pub fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| text.chars().all(|c| !c.is_control() || "\0\t\n\r\x1b".contains(c)))
}

/// Whether Rust's `Location` is at `at`: a source file's name, its length, a line and a column.
pub fn is_location(program: &Program, at: FileAddress) -> bool {
    let parts = || {
        let Pointer::Address(name) = program.word_at(at)?.pointer else { return None };
        let (&[length, position], _) = program.bytes(Span::new(at.offset(8), 16)).as_chunks::<8>() else { return None };
        let (length, position) = (u64::from_le_bytes(length), u64::from_le_bytes(position));
        let is_position = (1..1 << 24).contains(&(position as u32)) && (1..1 << 16).contains(&(position >> 32));
        Some(is_position && length < 4096 && program.bytes(Span::new(name, length)).ends_with(b".rs"))
    };
    parts().unwrap_or(false)
}

/// Whether the bytes agree, but for `fields`, which are sorted and lie in `new` as loaded at `start`.
pub fn same_outside(
    old: &[u8],
    new: &[u8],
    start: FileAddress,
    fields: impl Iterator<Item = (FileAddress, Form)>,
) -> bool {
    let same = |range: std::ops::Range<usize>| {
        let [a, b] = [old, new].map(|bytes| bytes.get(range.start..range.end.min(bytes.len())).unwrap_or_default());
        let shared = a.len().min(b.len());
        a[..shared] == b[..shared] && a[shared..].iter().chain(&b[shared..]).all(|&byte| byte == 0)
    };
    let mut from = 0;
    for (at, form) in fields {
        let field = at.since(start) as usize;
        if !same(from..field) {
            return false;
        }
        from = from.max(field + form.width() as usize);
    }
    same(from..usize::MAX)
}
