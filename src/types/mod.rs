//! Types as the machine sees them, and the rules that keep them the same across a patch.

use crate::dwarf::{DebugInfo, Entity};
use crate::plan::Digest;
use crate::refusal::Violation;
use anyhow::{Result, bail};

/// What the new code can touch. Each pair is the old entity, then the new.
#[derive(Clone, Debug, Default)]
pub struct Touched {
    /// The functions that are replaced.
    pub functions: Vec<(Entity, Entity)>,
    /// Existing functions that new code calls, or takes the address of.
    pub called: Vec<(Entity, Entity)>,
    /// New code that replaces nothing: new functions and clones.
    pub added: Vec<Entity>,
    /// Existing variables that new code uses.
    pub variables: Vec<(Entity, Entity)>,
    /// Old functions and variables that new code uses, and the patch only declares.
    pub declared: Vec<Entity>,
    /// Whether calls in progress may go on into new code (`--allow-active`).
    pub calls_may_mix: bool,
}

/// How a function is called, by the psABI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Convention {
    /// The size of the arguments on the stack, a multiple of 8.
    pub stack_bytes: u64,
    /// At least 16.
    pub stack_alignment: u64,
    pub returns_in: Returns,
    pub variadic: bool,
}

/// The registers that carry a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Returns {
    pub rax: bool,
    pub rdx: bool,
    pub xmm0: bool,
    pub xmm1: bool,
    pub st0: bool,
}

pub fn compare(_old: &DebugInfo, _new: &DebugInfo, _touched: &Touched) -> Result<Vec<Violation>> {
    Ok(Vec::new())
}

pub fn same_signature(_old: (&DebugInfo, &Entity), _new: (&DebugInfo, &Entity)) -> Result<bool> {
    bail!("not written yet")
}

pub fn layout_digest(_info: &DebugInfo, _variable: &Entity) -> Result<Digest> {
    bail!("not written yet")
}

/// `None` where the psABI does not apply (Rust's own functions), or the types are not described.
pub fn convention(_info: &DebugInfo, _function: &Entity) -> Result<Option<Convention>> {
    Ok(None)
}

/// The size of an element, if the variable is an array.
pub fn array_stride(_info: &DebugInfo, _variable: &Entity) -> Result<Option<u64>> {
    Ok(None)
}
