//! Arrays that the linker gathers from many files, and that code walks from `__start_NAME` to `__stop_NAME`.

use super::kind::Kind;
use super::{Findings, Study};
use crate::address::{FileAddress, Span};
use crate::elf::Section;
use crate::program::{Id, Program, Target, Use};
use crate::refusal::{Rule, Violation};
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR};

/// Each such section of the patch, with the module's.
pub fn gathered<'p>(old: &'p Program, new: &'p Program) -> Vec<(&'p Section, Span)> {
    // Linkers mark the ends only of a section whose name C can spell.
    let is_array =
        |section: &&Section| section.has(SHF_ALLOC) && !section.has(SHF_EXECINSTR) && !section.name.contains('.');
    let with_old = |section: &'p Section| {
        let before = old.binary.section(&section.name)?.span();
        let is_marked =
            |prefix, at| old.symbols.starting_at(at).any(|it| it.name.strip_prefix(prefix) == Some(&section.name));
        (is_marked("__start_", before.start) || is_marked("__stop_", before.end)).then_some((section, before))
    };
    new.binary.sections().iter().filter(is_array).filter_map(with_old).collect()
}

/// The module's address for `target`, if that is one end of an array whose other end `function` names too.
pub fn end_of(new: &Program, arrays: &[(&Section, Span)], function: Id, target: Target) -> Option<FileAddress> {
    let address = |target| match target {
        Target::Item(id, offset) => Some(new[id].span.start.offset(offset)),
        Target::Unnamed(at) => Some(at),
        _ => None,
    };
    let names =
        |at| new.references(function).iter().any(|it| it.how == Use::Address && address(new.target(it)) == Some(at));
    arrays.iter().find_map(|(section, before)| match (section.span(), address(target)?) {
        (span, at) if at == span.start && names(span.end) => Some(before.start),
        (span, at) if at == span.end && names(span.start) => Some(before.end),
        _ => None,
    })
}

/// The process walks the array that it has.
pub fn check(study: &Study, findings: &mut Findings) {
    let Study { old, new, matching, .. } = study;
    for (section, before) in gathered(old, new).into_iter().filter(|_| !study.job.rules.keep_values) {
        let (span, name) = (section.span(), &section.name);
        let has_moved = |id: Id| {
            let offset = new[id].span.start.since(span.start);
            matching.old_of(id).is_some_and(|other| old[other].span.start.since(before.start) != offset)
        };
        let differs = match study.kind {
            Kind::Rebuild => span.len() != before.len() || new.items_in(span).any(has_moved),
            _ => new.items_in(span).any(|id| matching.old_of(id).is_none()),
        };
        if differs {
            findings.refuse(
                Violation::new(Rule::InitialValue, name, format!("changes which entries the section `{name}` has"))
                    .because("The process has that array already, and code that walks it would find the old entries.")
                    .advise(
                        "Handle the new entry in the code that walks it, and accept the change with --keep-values.",
                    ),
            );
        }
    }
}
