//! A looser comparison, for functions that cannot be replaced: is the difference only in how they were compiled?

use super::diff::{Cause, Node, is_text};
use super::kind::Kind;
use super::{Study, registers};
use crate::program::flow::is_on_stack;
use crate::program::{Class, Id, Program, Route, Target, Use, names, source};
use anyhow::Result;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::collections::BTreeSet;

/// What a function does, whatever registers it does it in.
#[derive(Default, PartialEq)]
pub struct Outline {
    calls: BTreeSet<String>,
    strings: BTreeSet<Vec<u8>>,
    /// These depend on the compiler's flags.
    details: Details,
}

#[derive(Default, PartialEq)]
struct Details {
    variables: BTreeSet<String>,
    constants: BTreeSet<Vec<u8>>,
    numbers: BTreeSet<u64>,
    operations: Vec<Mnemonic>,
    /// The calls in the order of the code.
    order: Vec<String>,
    fields: BTreeSet<u64>,
}

pub fn is_same(study: &Study, (old_id, new_id): (Id, Id), cause: Cause) -> Result<bool> {
    let Study { old, new, matching, diff, .. } = study;
    let is_changed = |id: Id| matching.old_of(id).is_some_and(|other| diff.cause(other, id).is_some());
    let has_new_registers = |id: Id| {
        let old_id = matching.old_of(id).filter(|_| new[id].class == Class::Code && !new.is_rust(Some(id)));
        old_id.is_some_and(|old_id| registers::clobbered(old, old_id) != registers::clobbered(new, id))
    };
    let mut used = new.references(new_id).iter().filter(|reference| reference.route == Route::Direct);
    // With the same instructions, the difference is in a constant or a clone, and is real.
    let is_real = match cause {
        Cause::Through(node) => !matches!(diff.node(node), Node::Items(_, id) if names::is_cold(new[id].symbol())),
        cause => cause != Cause::Own,
    };
    let has_changed_constant = new
        .references(new_id)
        .iter()
        .filter_map(|reference| reference.item)
        .any(|id| new[id].class == Class::Constant && is_changed(id));
    // In a rebuild, only a callee's new use of registers makes the same source compile differently.
    let is_unprovoked = study.kind == Kind::Rebuild && !used.any(|call| call.item.is_some_and(has_new_registers));
    if is_real || has_changed_constant || is_unprovoked {
        return Ok(false);
    }
    let [mut before, mut after] = [(old, old_id), (new, new_id)]
        .map(|(program, id)| Outline::of(program, &[&[id][..], &program.parts(id)].concat()));
    if study.kind != Kind::Rebuild {
        // PIC reaches a variable's fields through a register.
        (before.details.fields, after.details.fields) = Default::default();
        if !has_same_flags(study, old_id, new_id)? {
            (before.details, after.details) = Default::default();
        }
    }
    Ok(before == after)
}

/// Whether initialisers set up the same things with the same values.
pub fn is_same_set_up(study: &Study, olds: &[Id], news: &[Id]) -> Result<bool> {
    let [mut before, mut after] =
        [(study.old, olds), (study.new, news)].map(|(program, ids)| Outline::of(program, ids));
    if study.kind == Kind::Rebuild {
        return Ok(before == after);
    }
    // PIC changes what is inlined, and with it the calls and all that they do.
    let is_comparable = has_same_flags(study, olds[0], news[0])? && before.calls == after.calls;
    for outline in [&mut before, &mut after] {
        let Details { numbers, constants, .. } = std::mem::take(&mut outline.details);
        outline.calls.clear();
        if is_comparable {
            outline.details = Details { numbers, constants, ..Details::default() };
        }
    }
    Ok(before == after)
}

impl Outline {
    fn of(program: &Program, parts: &[Id]) -> Self {
        let mut outline = Self::default();
        for &id in parts {
            for instruction in program.instructions(program[id].span) {
                outline.add_operation(
                    &instruction,
                    program.reference_in(id, &instruction).is_some_and(|reference| !reference.is_branch()),
                );
            }
            for reference in
                program.references(id).iter().filter(|reference| reference.item.is_none_or(|to| !parts.contains(&to)))
            {
                outline.add_target(program, program.target(reference), reference.how, program.is_rust(Some(id)));
            }
        }
        outline.details.operations.sort_unstable();
        outline
    }

    fn add_operation(&mut self, instruction: &Instruction, holds_address: bool) {
        use Mnemonic::*;
        let is_plumbing = matches!(instruction.mnemonic(), Mov | Lea | Nop | Push | Pop | Jmp | Call | Xchg | Endbr64)
            || matches!(
                instruction.mnemonic(),
                Movaps | Movapd | Movups | Movdqa | Movdqu | Movsd | Movss | Movq | Movd
            );
        if instruction.op0_register() == Register::RSP {
            return;
        }
        let is_absolute = holds_address && !instruction.is_ip_rel_memory_operand();
        let immediates = (0..instruction.op_count()).filter_map(|operand| instruction.try_immediate(operand).ok());
        self.details.numbers.extend(immediates.filter(|_| !is_absolute));
        let has_field = instruction.op_kinds().any(|kind| kind == OpKind::Memory) && instruction.mnemonic() != Nop;
        if has_field && !holds_address && !is_on_stack(instruction) {
            self.details.fields.insert(instruction.memory_displacement64());
        }
        self.details.operations.extend((!is_plumbing).then_some(instruction.mnemonic()));
    }

    fn add_target(&mut self, program: &Program, target: Target, how: Use, in_rust: bool) {
        let name = match target {
            Target::Import(symbol, _) => program.import_name(symbol).to_owned(),
            Target::Item(id, _) | Target::Resolved(id) if program[id].class == Class::Code => {
                // An ifunc of a static libc has many names, of which a patch imports the plainest.
                let plainest = program[id]
                    .symbols
                    .iter()
                    .map(|symbol| names::base(symbol.name))
                    .min_by_key(|name| (name.starts_with('_'), name.len()));
                names::stem(plainest.unwrap_or_default(), true).into()
            }
            Target::Item(id, _) if program[id].class == Class::Variable => {
                names::stem(program[id].symbol(), false).into()
            }
            _ => {
                let Some(start) = program.constant_at(target) else { return };
                let extent = match how {
                    Use::Access(width) => crate::address::Span::new(start, width.into()),
                    _ => program.constant_extent(start, in_rust),
                };
                match program.c_string(start).or(Some(&program.bytes(extent)[..extent.len().min(1) as usize])) {
                    Some(string)
                        if how == Use::Address && !in_rust && is_text(string) && program.word_at(start).is_none() =>
                    {
                        // A unit may be compiled from another folder, or under another name.
                        let is_file_name =
                            [&b".c\0"[..], b".cc\0", b".cpp\0", b".h\0"].iter().any(|end| string.ends_with(end));
                        self.strings.extend((!is_file_name).then(|| string.into()));
                    }
                    _ if program.words(extent).is_empty() => {
                        let bytes = program.bytes(extent);
                        self.details.constants.insert(
                            bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into(),
                        );
                    }
                    _ => {}
                }
                return;
            }
        };
        if !matches!(how, Use::Call | Use::Jump) {
            self.details.variables.insert(name);
        } else if !matches!(&*name, "__tls_get_addr" | "__stack_chk_fail") {
            self.details.order.push(name.clone());
            self.calls.insert(name);
        }
    }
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
