//! Numbers that only follow their own source line, as `__LINE__` does.

use super::bytes::{is_file_name, is_text, text_at};
use crate::address::{FileAddress, Span};
use crate::dwarf::LineRow;
use crate::program::{Id, Program, Target};
use anyhow::Result;
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

/// Below this, a number is as likely to equal its line by chance.
const SMALL: u64 = 256;
/// Below this, it may be a status code that is near its line.
const STATUS: u64 = 1000;

/// Whether two functions of one length have the same instructions but for line numbers.
pub fn only_lines_moved((old, old_id): (&Program, Id), (new, new_id): (&Program, Id)) -> Result<bool> {
    let (old_span, new_span) = (old[old_id].span, new[new_id].span);
    let (old_bytes, mut new_bytes) = (old.bytes(old_span), new.bytes(new_span).to_vec());
    if old_bytes.len() != new_bytes.len() {
        return Ok(false);
    }
    for reference in new.references(new_id) {
        let field = reference.at.since(new_span.start) as usize;
        let field = field..field + reference.form.width() as usize;
        new_bytes[field.clone()].copy_from_slice(&old_bytes[field]);
    }
    let mut moved = Vec::new();
    for instruction in new.instructions(new_span) {
        let offset = FileAddress(instruction.ip()).since(new_span.start);
        let range = offset as usize..offset as usize + instruction.len();
        if old_bytes.get(range.clone()) != new_bytes.get(range) {
            let other = old.instructions(Span::new(old_span.start.offset(offset), 15)).next().unwrap_or_default();
            let Some(numbers) = line_operands(&other, &instruction) else { return Ok(false) };
            moved.push((offset, numbers));
        }
    }
    let (Some(old_debug), Some(new_debug)) = (old.debug, new.debug) else { return Ok(false) };
    let sides = [(old_debug, old_span), (new_debug, new_span)];
    let [old_rows, new_rows] =
        super::both(old_debug.lines_are_slow(old_span)?, |side| sides[side].0.lines(sides[side].1))?;
    let names_a_file = names_a_file(new, new_id);
    Ok(moved.into_iter().all(|(offset, (old_number, new_number))| {
        let Some(call) = next_call(new, new_span, offset) else { return false };
        let is_small = old_number.min(new_number) < SMALL;
        // Compilers merge and hoist such instructions, and then give them any of their lines.
        let window = if is_small { offset..=FileAddress(call.ip()).since(new_span.start) } else { 0..=i64::MAX };
        // A macro's call may span lines, of which the table has the first and `__LINE__` is another.
        let may_be_status = new_number < STATUS && !names_a_file;
        let slack = if may_be_status { 0 } else { (new_number / 32).clamp(1, 16) as i64 };
        let errors = |rows, start, number: u64| {
            let errors = rows_in(rows, start, &window).map(move |(at, line)| (at, number as i64 - i64::from(line)));
            errors.filter(|(_, error)| error.abs() <= slack).collect::<Vec<_>>()
        };
        let old_errors = errors(old_rows, old_span.start, old_number);
        (!is_small || names_a_file)
            && (new_number >= STATUS || call.flow_control() != FlowControl::Return)
            && errors(new_rows, new_span.start, new_number).iter().any(|error| old_errors.contains(error))
    }))
}

/// The fields of a record of a call site, such as logging macros make, that hold only its own line.
pub fn moved_fields((old, old_id): (&Program, Id), (new, new_id): (&Program, Id)) -> Result<Vec<Span>> {
    let (old_span, new_span) = (old[old_id].span, new[new_id].span);
    if new_span.len() > 512 || !new.words(new_span).iter().any(|word| text_at(new, word.at).is_some_and(is_file_name)) {
        return Ok(Vec::new());
    }
    let Some((before, after)) = old.place(old_id)?.zip(new.place(new_id)?) else { return Ok(Vec::new()) };
    let is_line = |old_number: u64, new_number: u64| {
        let error = new_number.wrapping_sub(after.line);
        old_number != new_number && error == old_number.wrapping_sub(before.line) && error <= 16
    };
    let numbers = |program: &Program, span| {
        program.bytes(span).as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect::<Vec<_>>()
    };
    let pairs = numbers(old, old_span).into_iter().zip(numbers(new, new_span)).zip((0..).step_by(4));
    let moved = pairs.filter(|&((old_number, new_number), _)| is_line(old_number.into(), new_number.into()));
    let mut fields: Vec<_> = moved.map(|(_, offset)| Span::new(new_span.start.offset(offset), 4)).collect();
    // `tracing` names an event by its file and line.
    let split = |program: &Program, at| {
        let (file, line) = str::from_utf8(text_at(program, at)?).ok()?.rsplit_once(':')?;
        Some((file.to_owned(), line.parse().ok()?))
    };
    for word in new.words(new_span) {
        let texts = split(old, old_span.start.offset(word.at.since(new_span.start))).zip(split(new, word.at));
        if texts.is_some_and(|(before, after)| before.0 == after.0 && is_line(before.1, after.1)) {
            fields.push(Span::new(word.at, if new.is_rust(None) { 16 } else { 8 }));
        }
    }
    Ok(fields)
}

/// The immediates of function `id` that are the line of the call which they go to.
pub fn line_numbers(program: &Program, id: Id) -> Result<Vec<FileAddress>> {
    let span = program[id].span;
    let Some(debug) = program.debug.filter(|_| names_a_file(program, id)) else { return Ok(Vec::new()) };
    let rows = debug.lines(span)?;
    let is_line = |load: &Instruction| {
        let offset = FileAddress(load.ip()).since(span.start);
        line_operands(load, load).zip(next_call(program, span, offset)).is_some_and(|((number, _), call)| {
            let window = offset..=FileAddress(call.ip()).since(span.start);
            rows_in(rows, span.start, &window).any(|(_, line)| u64::from(line) == number)
        })
    };
    Ok(program.instructions(span).filter(is_line).map(|load| FileAddress(load.ip())).collect())
}

/// The first instruction that leaves the run which starts `offset` bytes into `function`.
fn next_call(program: &Program, function: Span, offset: i64) -> Option<Instruction> {
    let mut rest = program.instructions(Span { start: function.start.offset(offset), ..function }).take(32);
    rest.find(|next| !matches!(next.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch))
}

/// The lines in force within `window`, each with its offset in the function.
fn rows_in(
    rows: &[LineRow],
    start: FileAddress,
    window: &std::ops::RangeInclusive<i64>,
) -> impl Iterator<Item = (i64, u32)> {
    let rows = rows.iter().map(move |row| (row.address.since(start).max(0), row.line));
    let first = rows.clone().map(|(at, _)| at).take_while(|at| at <= window.start()).last().unwrap_or(0);
    let last = *window.end();
    rows.filter(move |&(at, line)| (first..=last).contains(&at) && line != 0)
}

/// The two numbers, if the instructions load them and are otherwise the same.
fn line_operands(old: &Instruction, new: &Instruction) -> Option<(u64, u64)> {
    let operand = new.op_count().checked_sub(1)?;
    let numbers = (old.try_immediate(operand).ok()?, new.try_immediate(operand).ok()?);
    let mut same = *old;
    same.try_set_immediate_u64(operand, numbers.1).ok()?;
    let is_load =
        matches!(new.mnemonic(), Mnemonic::Mov | Mnemonic::Push) && new.op_kind(operand) != OpKind::Immediate8;
    (is_load && same == *new && numbers.0.max(numbers.1) < 1 << 24).then_some(numbers)
}

/// `__LINE__` seldom comes without `__FILE__`.
fn names_a_file(program: &Program, id: Id) -> bool {
    let base = crate::program::names::base(program[id].symbol());
    let kin = program.users(id).chain(program.parts(id)).filter(|&other| program[other].symbol().starts_with(base));
    kin.chain([id]).flat_map(|id| program.references(id)).any(|reference| {
        let Target::Unnamed(address) = program.target(reference) else { return false };
        let text = program.c_string(address).filter(|string| is_text(string)).map(String::from_utf8_lossy);
        text.is_some_and(|text| [".c", ".h", ".rs"].iter().any(|extension| text.contains(extension)))
    })
}
