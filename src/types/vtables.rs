//! How the virtual functions of two C++ classes differ.

use super::difference::{Aspect, Difference};
use super::graph::{Graph, Link, Via};
use super::model::{Signature, Type};
use super::record::{Layout, Role, is_virtual};
use super::table::{Cell, Fate, changed_row, match_names, side_by_side};
use crate::dwarf::Node;
use anyhow::Result;
use gimli::constants as dw;

impl<'a> Graph<'a> {
    /// Existing objects point at the old vtables, which have neither a new slot nor a new override.
    pub fn of_vtables(
        &mut self,
        old: &Layout<'a>,
        new: &Layout<'a>,
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let (was, is) = (slots(old), slots(new));
        let names = |slots: &[(u64, Node<'a>)]| slots.iter().map(|(_, method)| method.name()).collect::<Vec<_>>();
        let mut fates = Vec::new();
        for (&(_, method), index) in is.iter().zip(match_names(&names(&was), &names(&is))) {
            let via = Via { through_pointer: true, ..Via::new(method.name().unwrap_or_default(), Type::at(method)) };
            let same_type = index.map_or(Ok(false), |index| self.agree(Type::at(was[index].1), via, links))?;
            fates.push(Fate { was: index, same_type });
        }
        let stays =
            |(fate, (slot, _)): (&Fate, &(u64, Node))| fate.same_type && fate.was.map(|i| was[i].0) == Some(*slot);
        let destructor = changed_row("destructor", destructor(old), destructor(new));
        if was.len() == is.len() && fates.iter().zip(&is).all(stays) && destructor.is_none() {
            return Ok(None);
        }
        let cell = |&(slot, method): &(u64, Node)| -> Result<Cell> {
            let mut signature = Signature::of(method)?;
            signature.parameters.drain(..signature.parameters.len().min(1));
            let text = signature.declare(method.name().unwrap_or_default());
            Ok(Cell { order: slot.into(), key: slot.to_string(), text })
        };
        let cells = |slots: &[(u64, Node)]| slots.iter().map(cell).collect::<Result<_>>();
        let mut comparison = side_by_side("slot", cells(&was)?, cells(&is)?, &fates);
        comparison.rows.extend(destructor);
        Ok(Some(Difference::new(Aspect::Vtable, comparison)))
    }
}

fn is_destructor(method: &Node) -> bool {
    method.name().is_some_and(|name| name.starts_with('~'))
}

/// Compilers do not say which slots a destructor has; the slots of the others show where it is.
pub(super) fn slots<'a>(layout: &Layout<'a>) -> Vec<(u64, Node<'a>)> {
    let methods = layout.methods.iter().filter(|method| is_virtual(**method) && !is_destructor(method));
    methods.filter_map(|&method| Some((method.position(dw::DW_AT_vtable_elem_location)?, method))).collect()
}

/// A derived class may inherit a virtual destructor without describing one.
fn destructor(layout: &Layout) -> &'static str {
    let is_root = layout.fields.iter().all(|field| !matches!(field.role, Role::Base | Role::VirtualBase));
    let has_one = layout.methods.iter().any(|method| is_virtual(*method) && is_destructor(method));
    if is_root && has_one { "virtual" } else { "not virtual" }
}
