//! Private variables that the optimiser dropped, folded or split in one build, and not alike in the other.

use super::matching::file_name;
use super::select::Selection;
use super::variables::KEEP_VALUES;
use super::{Findings, Study};
use crate::address::{FileAddress, Span};
use crate::dwarf::{DebugInfo, Entity, Node, Storage};
use crate::program::flow::is_write;
use crate::program::{Class, Id, Program, Reference, Route, Use, names};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use gimli::constants as dw;
use iced_x86::InstructionInfoFactory;
use std::collections::BTreeSet;

/// What the other build has made of a variable that has no counterpart there.
#[derive(PartialEq)]
enum Fate {
    /// Nothing there reads it, or nothing writes it. The files do not say which.
    Dropped,
    ReadOnly,
    DeclaredConst,
    /// Its bytes are in other pieces.
    Split,
}

/// `bound` are the variables that the image uses: old, then new.
pub fn check(study: &Study, selection: &Selection, bound: &[(Id, Id)], findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, job, .. } = study;
    let mut pairs = BTreeSet::from_iter(bound.iter().copied());
    for change in &selection.changes {
        for (id, _) in variables(old, change.old) {
            if let Some(other) = matching.new_of(id) {
                pairs.insert((id, other));
                continue;
            }
            match fate(old, id, (new, change.new), |other| matching.old_of(other).is_none())? {
                Some(Fate::Split) => findings.refuse(split(old, id)?),
                Some(fate) if !job.rules.keep_values && may_have_changed(old, id, fate == Fate::DeclaredConst) => {
                    findings.refuse(left_behind(old, id)?);
                }
                _ => {}
            }
        }
        // If only new functions write it, the module's never did, and the initial value is the live one.
        for (id, reference) in variables(new, change.new).filter(|_| !job.rules.keep_values) {
            if matching.old_of(id).is_none()
                && stores(new, reference) != Some(false)
                && fate(new, id, (old, change.old), |other| matching.new_of(other).is_none())? == Some(Fate::Dropped)
            {
                findings.refuse(never_kept(new, id)?);
            }
        }
    }
    // LLVM numbers the pieces that are in use, so one name may stand for different fields.
    for (old_id, new_id) in pairs.into_iter().filter(|&(a, b)| is_numbered(old, a) || is_numbered(new, b)) {
        if piece(old, old_id)?.zip(piece(new, new_id)?).is_some_and(|((_, before), (_, after))| before != after) {
            findings.refuse(split(old, old_id)?);
        }
    }
    Ok(())
}

fn left_behind(old: &Program, id: Id) -> Result<Violation> {
    let name = old[id].name();
    Ok(Violation::new(Rule::InitialValue, &name, format!("leaves behind the live value of `{name}`"))
        .at(old.place(id)?)
        .because("The patch never writes it or never reads it. Any code that reads it has the initial value built in.")
        .advise(format!("Declare it `volatile` to go on using the live one, or {KEEP_VALUES}.")))
}

fn never_kept(new: &Program, id: Id) -> Result<Violation> {
    let name = new[id].name();
    Ok(Violation::new(Rule::InitialValue, &name, format!("uses `{name}`, which the compiler left out of the process"))
        .at(new.place(id)?)
        .because("The running code never reads it or never writes it, and anything that it stored is lost.")
        .advise(format!("If it may start from its initial value, {KEEP_VALUES}.")))
}

fn split(old: &Program, id: Id) -> Result<Violation> {
    let name = old[id].name();
    Ok(Violation::new(Rule::VariableType, &name, format!("keeps `{name}` in other pieces than the process does"))
        .at(old.place(id)?)
        .because("LLVM makes a variable of each field in use, unless the address of the whole is taken.")
        .advise("Use the same fields of it as before, and in the same way; hold anything else in a new variable."))
}

/// The references that a function, with its clones and cold parts, makes to variables.
fn variables<'p>(program: &'p Program, function: Id) -> impl Iterator<Item = (Id, &'p Reference)> {
    let code: Vec<_> = program.reached_from(&[function], |id| !program.is_entry(id)).collect();
    let references = code.into_iter().flat_map(|id| program.references(id));
    let mut seen = BTreeSet::new();
    references
        .filter_map(|reference| Some((reference.item?, reference)))
        .filter(|&(id, _)| program[id].class == Class::Variable)
        .filter(move |&(id, reference)| seen.insert((id, stores(program, reference))))
}

/// Whether an instruction writes the variable that it names. `None` if it only takes the address.
fn stores(program: &Program, reference: &Reference) -> Option<bool> {
    let is_access = reference.how != Use::Address && reference.route == Route::Direct;
    let instruction = program.instructions(Span::new(reference.instruction(), 15)).next().filter(|_| is_access)?;
    Some(InstructionInfoFactory::new().info(&instruction).used_memory().iter().any(|used| is_write(used.access())))
}

/// Whether variable `id` may no longer have its initial value. `const` vouches for the uses of its address.
fn may_have_changed(program: &Program, id: Id, is_const: bool) -> bool {
    program.uses(id).any(|(_, reference)| stores(program, reference).unwrap_or(!is_const))
        || !is_const && program.holders(id).next().is_some()
}

fn is_numbered(program: &Program, id: Id) -> bool {
    names::without_number(program[id].symbol()) != names::plain(program[id].symbol())
}

/// The variable that item `id` is all or a piece of, and its offset in that.
fn piece(program: &Program, id: Id) -> Result<Option<(Entity, u64)>> {
    let Some(variable) = program.entity(id)? else { return Ok(None) };
    let pieces = program.ask(|debug| Ok(debug.node(variable.die)?.pieces()))?;
    let found = pieces.into_iter().find(|&(_, storage)| storage == Storage::Static(program[id].span.start));
    Ok(found.map(|(offset, _)| (variable, offset)))
}

/// What `other`, whose function `user` would use it, has made of `id`. `None` if its source has no such variable.
fn fate(
    program: &Program,
    id: Id,
    (other, user): (&Program, Id),
    is_unmatched: impl Fn(Id) -> bool,
) -> Result<Option<Fate>> {
    let Some(((variable, offset), debug)) = piece(program, id)?.zip(other.debug) else { return Ok(None) };
    let mut fate = None;
    let column = program.ask(|debug| column_of(debug.node(variable.die)?))?;
    for node in namesakes(debug, &variable, column, other[user].span.start)? {
        let pieces = node.pieces().into_iter().filter_map(|(start, storage)| match storage {
            Storage::Static(address) => Some((start, other.item_at(address)?)),
            Storage::ThreadLocal(_) => None,
        });
        let pieces: Vec<_> = pieces.collect();
        let overlaps = |&&(start, piece): &&(u64, Id)| {
            start < offset.saturating_add(program[id].span.len())
                && offset < start.saturating_add(other[piece].span.len())
        };
        let folded = |fate| anyhow::Ok(Some(if is_const(node)? { Fate::DeclaredConst } else { fate }));
        match pieces.iter().find(overlaps) {
            Some(&(_, piece)) if other[piece].class == Class::Constant => return folded(Fate::ReadOnly),
            Some(&(_, piece)) if is_unmatched(piece) => {
                return Ok((is_numbered(program, id) || is_numbered(other, piece)).then_some(Fate::Split));
            }
            Some(_) => return Ok(None),
            // A location that leads nowhere is that of a variable which the linker dropped, as nothing uses it.
            None if pieces.is_empty() && node.has(dw::DW_AT_location) => return Ok(None),
            None if node.has(dw::DW_AT_const_value) => return folded(Fate::ReadOnly),
            // With LTO, a later entry may yet have the location.
            None => fate = folded(Fate::Dropped)?,
        }
    }
    Ok(fate)
}

/// The definitions in the other build that have the name, scope and file of `variable`, which is in `column`.
fn namesakes<'d>(
    debug: &'d DebugInfo,
    variable: &Entity,
    column: Option<u64>,
    user: FileAddress,
) -> Result<Vec<Node<'d>>> {
    let mut nodes = debug.declarations(&variable.name)?;
    for node in debug.vanished_in(user)? {
        // A local that was optimised out looks the same, but the word `static` moves a name along its line.
        nodes.extend((column_of(node)? == column).then_some(node));
    }
    let mut found = Vec::new();
    for node in nodes {
        let is_definition = node.tag() == dw::DW_TAG_variable && !node.flag(dw::DW_AT_declaration);
        if is_definition
            && node.source_name()? == Some(&variable.name)
            && node.scope()? == variable.scope
            && file_name(node.unit_file()?) == file_name(&variable.unit_file)
        {
            found.push(node);
        }
    }
    Ok(found)
}

fn column_of(variable: Node) -> Result<Option<u64>> {
    Ok(variable.origin()?.number(dw::DW_AT_decl_column))
}

/// Whether a variable, or each of its elements, is declared `const`.
fn is_const(variable: Node) -> Result<bool> {
    let mut node = variable.lineage()?.into_iter().find(|node| node.has(dw::DW_AT_type));
    for _ in 0..8 {
        node = node.map(|node| node.follow(dw::DW_AT_type)).transpose()?.flatten();
        match node.map(Node::tag) {
            Some(dw::DW_TAG_array_type | dw::DW_TAG_typedef) => {}
            tag => return Ok(tag == Some(dw::DW_TAG_const_type)),
        }
    }
    Ok(false)
}
