//! Rust's vtables have no names. One that now leads to another function is as stale in live objects as any.

use super::diff::{Cause, Node};
use super::variables::KEEP_VALUES;
use super::{Findings, Study, both, is_large};
use crate::address::Span;
use crate::program::{Class, Id, Program, Region, Target, Word};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use std::collections::BTreeMap;

pub fn check(study: &Study, findings: &mut Findings) -> Result<()> {
    if study.job.rules.keep_values {
        return Ok(());
    }
    check_overrides(study, findings);
    check_drops(study, findings)
}

fn stale(subject: &str, summary: String) -> Violation {
    Violation::new(Rule::ConstantInUse, subject, summary)
        .because("Live trait objects point at the old vtable, and would not get the change.")
        .advise(format!("Fix the method that they have, or {KEEP_VALUES} for the objects that exist already."))
}

fn check_overrides(study: &Study, findings: &mut Findings) {
    let Study { old, new, diff, .. } = study;
    for result in diff.results() {
        let (Node::Bytes(..), Some(Cause::Names(Target::Item(before, 0), Target::Item(after, 0)))) = result else {
            continue;
        };
        let is_override = || old[before].name().rsplit("::").next() == new[after].name().rsplit("::").next();
        if old[before].class == Class::Code
            && new[after].class == Class::Code
            && new.is_rust(Some(after))
            && is_override()
        {
            let (before, after) = (old[before].name(), new[after].name());
            findings.refuse(stale(&after, format!("puts `{after}` in a vtable that has `{before}`")));
        }
    }
}

/// A type with nothing to drop has a null in its vtables, and so no function that could be replaced.
fn check_drops(study: &Study, findings: &mut Findings) -> Result<()> {
    let Study { old, new, matching, .. } = study;
    let [olds, news] = both(is_large(new.binary), |side| Ok(drops([old, new][side])))?;
    for ((method, layout), before) in olds {
        let Some(method) = matching.new_of(method) else { continue };
        if let Some((before, after)) = before.zip(news.get(&(method, layout)).copied().flatten())
            && before != after
        {
            let (name, verb) = (new[method].name(), if after { "adds" } else { "removes" });
            findings.refuse(stale(&name, format!("{verb} the destructor in the vtable that has `{name}`")));
        }
    }
    Ok(())
}

/// Whether the vtables with a first method, size and alignment have a destructor. `None` if only some do.
fn drops<'a>(program: &Program<'a>) -> BTreeMap<(Id, &'a [u8]), Option<bool>> {
    let function = |word: &Word| match program.follow(word) {
        Target::Item(id, 0) if program[id].class == Class::Code && program.is_rust(Some(id)) => Some(id),
        _ => None,
    };
    // A vtable starts with the destructor, the size and the alignment.
    let vtable = |word: &Word| {
        let (slot, layout) = (Span::new(word.at.offset(-24), 8), Span::new(word.at.offset(-16), 16));
        let is_constant = program.is_in(slot.start, Region::Constant) && program.words(layout).is_empty();
        let (method, layout) = (is_constant.then(|| function(word))??, program.bytes(layout));
        let alignment = u64::from_le_bytes(*layout.last_chunk()?);
        let has_drop = program.word_at(slot.start).and_then(function).is_some();
        let is_null = program.words(slot).is_empty() && program.bytes(slot) == [0; 8];
        (alignment.is_power_of_two() && (has_drop || is_null)).then_some(((method, layout), has_drop))
    };
    let mut drops = BTreeMap::new();
    for (key, has_drop) in program.all_words().iter().filter_map(vtable) {
        drops.entry(key).or_insert(Some(has_drop)).take_if(|known| *known != has_drop);
    }
    drops
}
