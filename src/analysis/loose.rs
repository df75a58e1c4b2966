//! A looser comparison, for functions that cannot be replaced: is the difference only in how they were compiled?

use super::bytes::is_file_name;
use super::diff::{Cause, Node};
use super::kind::Kind;
use super::outline::Outline;
use super::registers::Bound;
use super::{Study, registers};
use crate::dwarf::Entity;
use crate::program::{Class, Id, Program, Route, Target, names, source};
use anyhow::Result;
use std::collections::BTreeSet;

pub fn is_same(study: &Study, (old_id, new_id): (Id, Id), cause: Cause) -> Result<bool> {
    let Study { old, new, matching, diff, .. } = study;
    // A unit may be compiled from another folder, which shows in `__FILE__`.
    let is_file = |address| new.c_string(address).is_some_and(|string| is_file_name(&string[..string.len() - 1]));
    let names_other_file = matches!(cause, Cause::Names(_, Target::Unnamed(address)) if is_file(address));
    // With the same instructions, the difference is in a constant or a clone, and is real.
    let is_real = match cause {
        Cause::Through(node) => !matches!(diff.node(node), Node::Items(_, id) if names::is_cold(new[id].symbol())),
        _ if names_other_file => false,
        cause => cause != Cause::Own,
    };
    let is_changed = |id: Id| matching.old_of(id).is_some_and(|other| diff.cause(other, id).is_some());
    let mut used = new.references(new_id).iter().filter_map(|reference| reference.item);
    if is_real || used.any(|id| new[id].class == Class::Constant && is_changed(id)) {
        return Ok(false);
    }
    let outline = |program: &Program, id| Outline::of(program, &[&[id][..], &program.parts(id)].concat());
    let (before, after) = (outline(old, old_id)?, outline(new, new_id)?);
    Ok(if study.kind == Kind::Rebuild || has_same_flags(study, old_id, new_id)? {
        let is_llvm = new.unit(new_id)?.is_some_and(|unit| unit.optimised && !source::is_gcc(&unit));
        before.is_same(&after) && (names_other_file || has_reason_to_differ(study, (old_id, new_id), is_llvm))
    } else {
        (before.calls, before.strings) == (after.calls, after.strings)
    })
}

/// As [`is_same`], without the benefit of the doubt that other flags get.
pub fn is_same_with_same_flags(study: &Study, pair: (Id, Id), cause: Cause) -> Result<bool> {
    Ok(has_same_flags(study, pair.0, pair.1)? && is_same(study, pair, cause)?)
}

/// With the same flags, the same source compiles differently only if it learns something else of a callee,
/// or must reach its variables in another way.
fn has_reason_to_differ(study: &Study, (old_id, new_id): (Id, Id), is_llvm: bool) -> bool {
    let Study { old, new, kind, .. } = study;
    let known_callees = |program: &Program, id| {
        let calls = program.references(id).iter().filter(|call| call.is_branch() && call.route == Route::Direct);
        let callees = calls.filter_map(|call| call.item).filter(|_| !is_llvm);
        callees
            .map(|callee| registers::clobbered(program, callee, Bound::Least))
            .filter(|set| !set.is_all())
            .collect::<Vec<_>>()
    };
    let uses_got = new.references(new_id).iter().any(|reference| reference.route == Route::Slot);
    // LLVM infers a callee's effects instead, such as whether it can unwind.
    let is_changed = |id: Id| study.matching.old_of(id).is_some_and(|other| study.diff.cause(other, id).is_some());
    let calls_a_change =
        new.references(new_id).iter().any(|call| call.is_branch() && call.item.is_some_and(is_changed));
    is_llvm && calls_a_change
        || *kind != Kind::Rebuild && (uses_got || old.binary.is_fixed_address())
        || known_callees(old, old_id) != known_callees(new, new_id)
}

/// Whether both are a shared instance of the system's templates, with none of the program's own code in it.
/// In an excerpt these differ from PIC alone, and any of the module's other files may have them inlined.
pub fn is_system_code(study: &Study, old_id: Id, new_id: Id) -> Result<bool> {
    let is_system = |function: &Entity| {
        let folders = ["/include/c++/", "/usr/include/"];
        function.place.as_ref().is_some_and(|place| folders.iter().any(|folder| place.file.contains(folder)))
    };
    let is_all_system = |program: &Program, id: Id| {
        let clones = program.references(id).iter().filter_map(|reference| reference.item);
        let clones = clones.filter(|&to| program[to].class == Class::Code && !program.is_entry(to));
        for id in std::iter::once(id).chain(clones) {
            let inlined = || program.ask(|debug| debug.inlined_in(program[id].span.start));
            if !program.entity(id)?.is_some_and(|function| is_system(&function)) || !inlined()?.iter().all(is_system) {
                return anyhow::Ok(false);
            }
        }
        Ok(true)
    };
    let is_shared = study.kind == Kind::Excerpt && study.new[new_id].symbols[0].weak;
    Ok(is_shared && is_all_system(study.new, new_id)? && is_all_system(study.old, old_id)?)
}

/// Whether initialisers set up the same things with the same values.
pub fn is_same_set_up(study: &Study, olds: &[Id], news: &[Id]) -> Result<bool> {
    let (before, after) = (Outline::of(study.old, olds)?, Outline::of(study.new, news)?);
    if study.kind == Kind::Rebuild {
        return Ok(before.is_same(&after));
    }
    if !has_same_flags(study, olds[0], news[0])? {
        return Ok(nested(&before.strings, &after.strings));
    }
    Ok(nested(&before.numbers, &after.numbers) && has_same_values(study, (olds, &before), (news, &after))?)
}

/// PIC, or an edit nearby, changes what is inlined, which adds to one side only. An edit leaves each with its own.
pub fn nested<T: Ord>(a: &BTreeSet<T>, b: &BTreeSet<T>) -> bool {
    a.is_subset(b) || b.is_subset(a)
}

/// Whether two pieces of code have the same values in the same places, as far as inlining lets that be seen.
pub fn has_same_values(study: &Study, old: (&[Id], &Outline), new: (&[Id], &Outline)) -> Result<bool> {
    let (before, after) = (old.1, new.1);
    Ok(nested(&before.constants, &after.constants)
        && before.placements.agree(&after.placements)
        && has_strings(study.old, old.0, after.strings.difference(&before.strings))?
        && has_strings(study.new, new.0, before.strings.difference(&after.strings))?)
}

/// `code`, and the nearest of the functions that another build may have inlined in it.
pub fn with_callees(program: &Program, code: &[Id]) -> Vec<Id> {
    const CALLEES: usize = 64;
    program.reached_from(code, |_| true).take(code.len() + CALLEES).collect()
}

/// Whether code that does not name `strings` has them all the same: in a callee, or copied in as numbers.
fn has_strings<'s>(program: &Program, code: &[Id], strings: impl Iterator<Item = &'s Vec<u8>>) -> Result<bool> {
    let mut strings = strings.peekable();
    if strings.peek().is_none() {
        return Ok(true);
    }
    let reached = with_callees(program, code);
    let outline = Outline::of(program, &reached)?;
    Ok(strings.all(|string| {
        let start = &string[..string.len().min(if string.len() < 4 { 2 } else { 4 })];
        let in_code = reached.iter().map(|&id| program.bytes(program[id].span));
        outline.strings.contains(string)
            || in_code
                .chain(outline.constants.iter().map(Vec::as_slice))
                .any(|bytes| memchr::memmem::find(bytes, start).is_some())
    }))
}

/// The flags in gcc's `DW_AT_producer` that shape the code.
fn code_flags(producer: &str) -> Vec<&str> {
    let is_beside_the_point = |flag: &&str| {
        flag.starts_with("-g")
            || flag.starts_with("-flto")
            || matches!(&*flag.to_lowercase(), "-fpic" | "-fpie" | "-fno-pie" | "-fno-semantic-interposition")
    };
    producer.split(' ').filter(|word| word.starts_with('-')).filter(|flag| !is_beside_the_point(flag)).collect()
}

fn has_same_flags(study: &Study, old_id: Id, new_id: Id) -> Result<bool> {
    let (Some(old), Some(new)) = (study.old.unit(old_id)?, study.new.unit(new_id)?) else { return Ok(true) };
    let compiler = |producer: &str| producer.split(" -").next().map(String::from);
    Ok(compiler(&old.producer) == compiler(&new.producer)
        && old.optimised == new.optimised
        && code_flags(&old.producer) == code_flags(&new.producer))
}

/// The command that compiles function `id`'s file as the module's was.
pub fn compile_line(study: &Study, id: Id) -> Result<Option<String>> {
    let unit = study.old.unit(id)?.filter(|unit| study.kind == Kind::Excerpt && source::is_gcc(unit));
    let Some(unit) = unit else { return Ok(None) };
    let compiler = if unit.producer.starts_with("GNU C++") { "g++" } else { "gcc" };
    let file = study.old.source_file(id)?;
    let words = [
        &[compiler, "-g"][..],
        &code_flags(&unit.producer),
        &["-fno-semantic-interposition", "-shared", "-fPIC", &file, "-o", "patch.so"],
    ];
    Ok(shlex::try_join(words.concat()).ok())
}
