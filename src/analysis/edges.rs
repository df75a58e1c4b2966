//! Addresses at the edge of a variable, which may belong to its neighbour.
//!
//! One past the end of an array is also where the next variable starts, and a loop may begin one
//! element before its array.

use crate::address::{FileAddress, Span};
use crate::program::flow::Evidence;
use crate::program::{Class, Id, Program};
use anyhow::Result;

/// The largest element by which an address is taken to overshoot its array.
const REACH: u64 = 256;
/// The same where the address is seen to be a loop's limit, or to be indexed.
const FAR: u64 = 1 << 16;

/// The data near `address` that does not hold it, nearest first.
pub fn neighbours(program: &Program, address: FileAddress, evidence: Evidence) -> Vec<Id> {
    let (before, after) = match evidence {
        Evidence::Limit => (FAR, FAR),
        Evidence::Indexed => (REACH, FAR),
        _ => (REACH, REACH),
    };
    let window = Span::new(FileAddress(address.0.saturating_sub(before)), before + after);
    let is_data = |&id: &Id| matches!(program[id].class, Class::Constant | Class::Variable);
    // No element is larger than its array, which saves most of the trips to DWARF.
    let is_near = |span: Span| !span.contains(address) && span.len() >= distance(span, address).max(2);
    let mut near: Vec<_> = program.items_in(window).filter(|&id| is_near(program[id].span)).filter(is_data).collect();
    near.sort_by_key(|&id| distance(program[id].span, address));
    near
}

fn distance(span: Span, address: FileAddress) -> u64 {
    if address < span.start { span.start.0 - address.0 } else { address.0.saturating_sub(span.end.0) }
}

/// Whether code may use `address`, which has `id` for a neighbour, as a way to reach it.
pub fn may_own(program: &Program, id: Id, address: FileAddress) -> Result<bool> {
    let span = program[id].span;
    let distance = distance(span, address);
    Ok(program.stride(id)?.is_some_and(|stride| distance < stride || address < span.start && distance == stride))
}

/// The item that code is seen to use by way of `address`.
pub fn used_item(program: &Program, address: FileAddress, evidence: Evidence) -> Option<Id> {
    let Evidence::Offset(offset) = evidence else { return None };
    program.item_at(address.offset(offset))
}
