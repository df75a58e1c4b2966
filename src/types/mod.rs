//! Types as the machine sees them, and the rules that keep them the same across a patch.

pub mod abi;
mod body;
mod casts;
mod counterpart;
mod difference;
mod digest;
mod flags;
mod graph;
mod instances;
mod locals;
mod model;
mod nested;
mod numbers;
mod private;
mod reach;
mod record;
mod report;
mod rewrite;
mod rust;
mod signatures;
mod spell;
mod table;
mod type_ids;
mod untyped;
mod values;
mod vtables;

pub use digest::{added_records, enumerators_of, layout_digest};
pub use model::{Array, Enumeration, Kind, Parameter, Scalar, ScalarClass, Signature, Type};
pub use record::{Field, Layout, Record, Role, Variant};

use crate::dwarf::{DebugInfo, Die, Entity, Language, MAX_DEPTH, Node};
use crate::refusal::Violation;
use abi::{Call, Location, Passing};
use anyhow::{Context, Result};
use gimli::constants as dw;
use rustc_hash::FxHashMap;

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
    /// For the new side of `variables`: the name of a replaced function that uses each.
    pub users: FxHashMap<Die, String>,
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
    /// The most bytes that an argument or the result has in one vector register.
    pub vector_width: usize,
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

/// Every change of signature, variable type or layout that the new code would meet.
pub fn compare(old: &DebugInfo, new: &DebugInfo, touched: &Touched) -> Result<Vec<Violation>> {
    let compare = || -> Result<_> {
        let reach = reach::Reach::explore(old, new, touched)?;
        let mut violations = report::violations(&reach, touched)?;
        violations.extend(flags::violations(old, new, touched)?);
        violations.extend(type_ids::violation(&reach, touched)?);
        Ok(violations)
    };
    compare().with_context(|| {
        let [old, new] = [old, new].map(|info| info.files().module().path().display());
        format!("cannot compare the debug info of {old} and {new}")
    })
}

/// `None` where the psABI does not apply (Rust's own functions), or the types are not described.
pub fn convention(info: &DebugInfo, function: &Entity) -> Result<Option<Convention>> {
    info.naming_file(|| {
        let node = info.node(function.die)?;
        let is_mangled_rust = node.origin()?.language()? == Language::Rust && function.linkage_name.is_some();
        if is_mangled_rust || !info.unit(node.source_unit()?)?.has_types {
            return Ok(None);
        }
        let signature = Signature::of(node)?;
        if signature.convention != dw::DW_CC_normal {
            return Ok(None);
        }
        let Some(call) = Call::of(&signature)? else { return Ok(None) };
        let places = match &call.result {
            Passing::Direct(places) => places.as_slice(),
            Passing::Indirect(place) => std::slice::from_ref(place),
            Passing::Stack(_) => &[],
        };
        let vector = |register| places.contains(&Location::Vector { register, lane: 0 });
        let returns_in = Returns {
            rax: places.contains(&Location::Integer(0)),
            rdx: places.contains(&Location::Integer(1)),
            xmm0: vector(0),
            xmm1: vector(1),
            st0: places.contains(&Location::X87(0)),
        };
        let in_registers = call.arguments.iter().chain([&call.result]).flat_map(|passing| match passing {
            Passing::Direct(places) => places.as_slice(),
            _ => &[],
        });
        let width = |place: &Location| if let Location::Vector { lane, .. } = *place { 8 * (lane + 1) } else { 0 };
        let vector_width = in_registers.map(width).max().unwrap_or(0).into();
        // A hidden parameter may push one more onto the stack, and to copy too much does no harm.
        let stack_bytes = call.stack_bytes + if has_hidden_parameter(node)? { 16 } else { 0 };
        let (stack_alignment, variadic) = (call.stack_alignment, signature.variadic);
        Ok(Some(Convention { stack_bytes, stack_alignment, returns_in, vector_width, variadic }))
    })
}

/// Whether a constructor or destructor may take the VTT of a class with virtual bases, which no signature shows.
pub fn has_hidden_parameter(function: Node) -> Result<bool> {
    let is_vtt = |node: &Node| node.flag(dw::DW_AT_artificial) && matches!(node.name(), Some("__vtt_parm" | "vtt"));
    for child in function.children()? {
        if child.tag() == dw::DW_TAG_formal_parameter && child.lineage()?.iter().any(is_vtt) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The size of an element, if the variable is an array or ends in one. For several dimensions, that of a row.
pub fn array_stride(info: &DebugInfo, variable: &Entity) -> Result<Option<u64>> {
    info.naming_file(|| {
        let mut ty = Type::of(info.node(variable.die)?)?;
        for _ in 0..MAX_DEPTH {
            let (element, counts) = ty.element()?;
            if let Some((_, row)) = counts.split_first() {
                let times = |size: u64, count: &Option<u64>| size.checked_mul((*count)?);
                return Ok(element.size()?.and_then(|size| row.iter().try_fold(size, times)));
            }
            let Kind::Record(record) = ty.kind()? else { break };
            let end = |field: &Field| field.offset().saturating_add(field.ty.size().ok().flatten().unwrap_or(0));
            let Some(last) = record.layout()?.fields.into_iter().max_by_key(end) else { break };
            ty = last.ty;
        }
        Ok(None)
    })
}
