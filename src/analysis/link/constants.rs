//! Constants with no name. Nothing says where they end, so copies of them take their whole block.

use super::{Linker, Location};
use crate::address::{FileAddress, Span};
use crate::analysis::blocks::{block, is_in_table};
use crate::analysis::bytes::{is_text, same_plain_constant};
use crate::plan::Value;
use crate::program::flow::Evidence;
use crate::program::{Id, Program, Reference, Target, Use};
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// How much is copied before and after a constant, in case other code's pointer into it was taken for its end.
const MARGINS: (u64, u64) = (128, 1024);
/// The same after a table of pointers, each of which needs a fixup.
const TABLE_MARGIN: u64 = 128;

#[derive(Default)]
pub struct Constants<'a> {
    /// The module's C strings by their text.
    strings: Option<FxHashMap<&'a [u8], FileAddress>>,
    /// The blocks that are copied.
    blocks: BTreeSet<Span>,
}

fn text<'a>(program: &Program<'a>, address: FileAddress) -> Option<&'a [u8]> {
    program.c_string(address).filter(|string| is_text(string) && program.item_at(address).is_none())
}

fn is_jump_table(program: &Program, address: FileAddress) -> bool {
    program.word_at(address).is_some_and(|entry| entry.form.width() == 4)
}

impl Linker<'_, '_, '_> {
    /// The module's own copy of the C string that `reference` names. Programs do compare such addresses.
    pub(super) fn old_string(&mut self, function: Id, reference: &Reference) -> Option<Location> {
        let (old, new, start) = (self.old, self.new, reference.address);
        let string = text(new, start).filter(|_| !new.is_rust(Some(function)))?;
        // Pointers to one string's start and end must stay together.
        let is_backward =
            |other: &Reference| matches!(new.evidence(function, other), Evidence::Limit | Evidence::Offset(..0));
        let is_tied = |other: &Reference| {
            let (first, last) = if other.address < start { (other, reference) } else { (reference, other) };
            let length = || new.c_string(first.address).map_or(0, <[u8]>::len) as i64;
            let gap = last.address.since(first.address);
            other.how == Use::Address
                && (1..=4096).contains(&gap)
                && (gap < length() || gap == length() && is_backward(last))
        };
        let is_beside_a_copy = self.copies.iter().any(|&id| new[id].span.end == start);
        if is_beside_a_copy || new.references(function).iter().any(is_tied) {
            return None;
        }
        // Unoptimised builds keep a copy for each file, so the function's own comes first.
        let before = self.counterpart(function).map_or(&[][..], |id| old.references(id));
        let is_it = |&address: &FileAddress| old.bytes(Span::new(address, string.len() as u64)) == string;
        let own = before.iter().filter(|other| other.item.is_none()).map(|other| other.address).find(is_it);
        let found = own.or_else(|| {
            let all = || old.constant_starts().filter_map(|address| Some((old.c_string(address)?, address))).collect();
            self.constants.strings.get_or_insert_with(all).get(string).copied()
        });
        let found = found.filter(|&found| text(old, found).is_some())?;
        let is_same = same_plain_constant(
            (old, old.constant_extent(found, false)),
            (new, new.constant_extent(start, false)),
            false,
        );
        is_same.then(|| Value::Module(found).into())
    }

    /// Copies the constant at `address`, which `function` uses if it is code that does.
    pub(super) fn own_constant(&mut self, function: Option<Id>, address: FileAddress) -> Result<Location> {
        let new = self.new;
        let extent = new.constant_extent(address, new.is_rust(function));
        let is_c_string =
            !new.is_rust(function) && text(new, address).is_some_and(|string| extent.len() < string.len() as u64 + 32);
        self.reach_own_neighbours(address)?;
        let known = self.constants.blocks.range(..Span::new(address.offset(1), 0)).next_back();
        if known.is_some_and(|known| known.end >= extent.end) {
            return Ok(Value::Image(address).into());
        }
        let extent = if is_c_string { extent } else { block(new, address) }.hull(extent);
        self.constants.blocks.insert(extent);
        let section = new.region(address).map_or(extent, |(section, _)| section);
        let around = |before: u64, after: u64| Span {
            start: FileAddress(extent.start.0.saturating_sub(before)).max(section.start),
            end: extent.end.offset(after as i64).min(section.end),
        };
        self.reach_unnamed(extent);
        let has_pointers =
            new.words(Span { start: address, ..around(0, TABLE_MARGIN) }).iter().any(|word| word.form.width() == 8);
        if has_pointers {
            self.copy_margin(Span { start: extent.end, end: around(0, TABLE_MARGIN).end })?;
        } else if !is_c_string && !is_jump_table(new, address) {
            self.image.copy(around(MARGINS.0, MARGINS.1));
        }
        Ok(Value::Image(address).into())
    }

    /// Copies the unnamed table that ends at `reference`'s address, if the code may walk it from there.
    /// Gives the address if it cannot be for what starts there.
    pub(super) fn table_end(
        &mut self,
        function: Id,
        reference: &Reference,
        evidence: Evidence,
    ) -> Result<Option<Location>> {
        let (new, address, last) = (self.new, reference.address, reference.address.offset(-1));
        if is_jump_table(new, address) || !is_in_table(new, last) {
            return Ok(None);
        }
        let others = || new.references(function).iter().filter(|other| other.address != address);
        let is_meant = match evidence {
            Evidence::Offset(offset @ ..0) if is_in_table(new, address.offset(offset)) => true,
            Evidence::Limit => {
                let table = block(new, last);
                others().any(|other| other.how == Use::Address && table.contains(other.address))
                    && others().all(|other| other.item.is_none() || other.item != reference.item)
            }
            Evidence::Indexed if reference.item.is_none() => false,
            _ => return Ok(None),
        };
        let end = self.own_constant(Some(function), last)?.offset(1);
        let starts_unnamed = reference.item.is_none() && new.constant_at(new.target(reference)).is_some();
        Ok((is_meant && !starts_unnamed).then_some(end))
    }

    /// Copies what may be the rest of a table, as far as that brings in no more code or tables.
    fn copy_margin(&mut self, margin: Span) -> Result<()> {
        let new = self.new;
        for word in new.words(margin).iter().filter(|word| word.at.offset(8) <= margin.end) {
            let location = match new.follow(word) {
                Target::Item(id, offset) if self.bound(id).is_some() => {
                    self.bound(id).map(|id| Value::Module(self.old[id].span.start.offset(offset)))
                }
                target => new
                    .constant_at(target)
                    .map(|at| new.constant_extent(at, new.is_rust(None)))
                    .filter(|&extent| new.words(extent).is_empty() && extent.len() <= 256)
                    .map(|extent| {
                        self.image.copy(extent);
                        Value::Image(extent.start)
                    }),
            };
            if let Some(location) = location {
                self.image.fix_unless_fixed(word.at, word.form, location.into());
            }
        }
        self.image.copy(margin);
        Ok(())
    }
}
