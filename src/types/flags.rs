//! Statics that LLVM keeps as one bit. The two values that it stands for are in the code, which a patch replaces.

use super::Touched;
use super::model::{Kind, Type};
use super::spell::qualified_name;
use super::table::changed_row;
use crate::dwarf::{DebugInfo, Flag, Node};
use crate::refusal::{Comparison, Rule, Violation};
use anyhow::Result;

pub(super) fn violations(old: &DebugInfo, new: &DebugInfo, touched: &Touched) -> Result<Vec<Violation>> {
    let mut violations = Vec::new();
    for (was, is) in &touched.variables {
        violations.extend(violation(old.node(was.die)?, Some(new.node(is.die)?))?);
    }
    for declared in &touched.declared {
        violations.extend(violation(old.node(declared.die)?, None)?);
    }
    Ok(violations)
}

/// Code that only declares a variable takes it to be whole.
fn violation(old: Node, new: Option<Node>) -> Result<Option<Violation>> {
    let describe = |variable: Option<Node>| -> Result<String> {
        let flags = variable.map(flags).transpose()?.unwrap_or_default();
        Ok(if flags.is_empty() { "its value".into() } else { flags.join(", ") })
    };
    let Some(row) = changed_row("holds", describe(Some(old))?, describe(new)?) else { return Ok(None) };
    let name = qualified_name(old)?;
    let violation = Violation::new(Rule::VariableType, &name, format!("changes what the flag for `{name}` means"))
        .at(new.unwrap_or(old).place()?)
        .because(
            "LLVM keeps a static that takes only two values as one bit, so the live one would read as another value.",
        )
        .advise("Keep the two values and add a variable with another name, or restart the process.");
    Ok(Some(Violation { comparison: Some(Comparison { key: String::new(), rows: vec![row] }), ..violation }))
}

/// A flag for a byte that is 0 or 1 is the same as that byte.
fn flags(variable: Node) -> Result<Vec<String>> {
    let mut described = Vec::new();
    for Flag { offset, values: [clear, set] } in variable.flags() {
        let ty = Type::of(variable)?;
        let fields = if let Kind::Record(record) = ty.kind()? { record.layout()?.fields } else { Vec::new() };
        let own = fields.iter().find(|field| field.offset() == offset).map_or(ty, |field| field.ty);
        if [clear, set] != [0, 1] || own.element()?.0.size()? != Some(1) {
            let place = if offset == 0 { String::new() } else { format!(" at {offset}") };
            described.push(format!("a flag for {} or {}{place}", clear as i64, set as i64));
        }
    }
    Ok(described)
}
