//! How two records, enums or signatures differ in themselves.

use super::abi::{Transport, transport};
use super::graph::{Graph, Link, Via};
use super::model::{Enumeration, Kind, Signature, Type};
use super::private::is_suspended_state;
use super::record::{Field, Layout, Record, Role, Variant, is_virtual, template_arguments};
use super::table::{Cell, Fate, changed_row, match_names, side_by_side};
use crate::dwarf::{Language, Node};
use crate::refusal::Comparison;
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::FxHashSet;
use std::ops::Range;

#[derive(Clone)]
pub(super) struct Difference {
    pub aspect: Aspect,
    pub comparison: Comparison,
    /// Whether the same parts are there with the same types, and only their places changed.
    pub only_moves: bool,
    /// The bytes of a record, on either side, that mean something else on the other.
    pub bytes: Vec<Range<u64>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aspect {
    Fields,
    Values,
    Vtable,
    Signature,
}

impl Difference {
    fn new(aspect: Aspect, comparison: Comparison) -> Self {
        Self { aspect, comparison, only_moves: false, bytes: Vec::new() }
    }
}

/// A member of a record, or of one variant of it.
struct Part<'a> {
    variant: &'a str,
    field: Field<'a>,
}

impl<'a> Graph<'a> {
    pub fn difference(
        &mut self,
        old: Type<'a>,
        new: Type<'a>,
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        match (old.kind()?, new.kind()?) {
            (Kind::Record(old), Kind::Record(new)) => self.of_records(old, new, links),
            (Kind::Enum(old), Kind::Enum(new)) => of_enums(old, new),
            (Kind::Function(old), Kind::Function(new)) => self.of_functions(old, new, links),
            _ => Ok(None),
        }
    }

    fn of_records(
        &mut self,
        old: Record<'a>,
        new: Record<'a>,
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let (was, is) = (old.layout()?, new.layout()?);
        let fields = self.of_fields((old, &was), (new, &is), links)?;
        let vtable = self.of_vtables(&was, &is, links)?;
        let arguments = self.of_arguments(holder_of_arguments(old, &was)?, holder_of_arguments(new, &is)?, links)?;
        let variants = of_variants(&was.variants, &is.variants, is_suspended_state(new.0));
        Ok(match fields {
            Some(moved) if moved.only_moves => vtable.or(arguments).or(Some(moved)),
            _ => fields.or(variants).or(vtable).or(arguments),
        })
    }

    fn of_fields(
        &mut self,
        (old, was): (Record<'a>, &Layout<'a>),
        (new, is): (Record<'a>, &Layout<'a>),
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let old_variants: FxHashSet<_> = was.variants.iter().map(|variant| variant.name).collect();
        let (was, is) = (parts(was)?, parts(is)?);
        let names = |parts: &[Part<'a>]| parts.iter().map(|part| (part.variant, part.field.name)).collect::<Vec<_>>();
        let mut fates = Vec::new();
        let mut bytes = Vec::new();
        let mut only_moves = true;
        let mut kept = vec![false; was.len()];
        for (part, index) in is.iter().zip(match_names(&names(&was), &names(&is))) {
            let before = index.map(|index| &was[index].field);
            let same_type = before.map_or(Ok(false), |before| self.fields_agree(before, &part.field, links))?;
            // No existing object is using an alternative or a variant that the patch brings.
            let is_unused = before.is_none()
                && (part.field.role == Role::Alternative
                    && was.iter().any(|old| shares_union(&old.field, &part.field))
                    || !part.variant.is_empty() && !old_variants.contains(part.variant));
            if !is_unused && (!same_type || before.is_some_and(|before| before.bit_offset != part.field.bit_offset)) {
                only_moves &= same_type;
                bytes
                    .extend([Some(&part.field), before].into_iter().flatten().map(extent).collect::<Result<Vec<_>>>()?);
            }
            index.into_iter().for_each(|index| kept[index] = true);
            fates.push(Fate { was: index, same_type });
        }
        for (part, _) in was.iter().zip(kept).filter(|(_, kept)| !kept) {
            only_moves = false;
            bytes.push(extent(&part.field)?);
        }
        let alignments = match stated_alignments(old, &was) == stated_alignments(new, &is) {
            true => None,
            false => changed_row("alignment", Type::at(old.0).alignment()?, Type::at(new.0).alignment()?),
        };
        if bytes.is_empty() && old.size() == new.size() && alignments.is_none() {
            return Ok(None);
        }
        let cells = |parts: &[Part]| parts.iter().map(Part::cell).collect();
        let mut comparison = side_by_side("offset", cells(&was), cells(&is), &fates);
        if bytes.is_empty() {
            comparison.rows.extend(changed_row("size", old.size(), new.size()));
        }
        comparison.rows.extend(alignments);
        Ok(Some(Difference { aspect: Aspect::Fields, comparison, only_moves, bytes }))
    }

    fn fields_agree(&mut self, old: &Field<'a>, new: &Field<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let is_member = |field: &Field| matches!(field.role, Role::Member | Role::Alternative);
        if old.bit_size != new.bit_size || (old.role != new.role && !(is_member(old) && is_member(new))) {
            return Ok(false);
        }
        match (new.role, old.ty.kind()?, new.ty.kind()?) {
            (Role::VtablePointer, ..) => Ok(true),
            // The width says all about the size of a bit-field.
            (_, Kind::Scalar(a), Kind::Scalar(b)) if new.bit_size.is_some() => Ok(a.class == b.class),
            _ => self.agree(old.ty, Via::new(new.name, new.ty), links),
        }
    }

    /// Existing objects point at the old vtables, which have neither a new slot nor a new override.
    fn of_vtables(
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

    /// A container holds its elements behind untyped pointers, so only its arguments lead to them.
    fn of_arguments(&mut self, old: Node<'a>, new: Node<'a>, links: &mut Vec<Link<'a>>) -> Result<Option<Difference>> {
        let (was, is) = (template_arguments(old)?, template_arguments(new)?);
        let names = |arguments: &[(&'a str, Type)]| arguments.iter().map(|&(name, _)| name).collect::<Vec<_>>();
        let mut rows = Vec::new();
        // gcc leaves out some arguments, so one that a side lacks is no change.
        for (&(name, ty), index) in is.iter().zip(match_names(&names(&was), &names(&is))) {
            if let Some(index) = index.filter(|_| !name.is_empty() || was.len() == is.len())
                && !self.agree(was[index].1, Via { through_pointer: true, ..Via::new("", ty) }, links)?
            {
                let (running, patch) = (was[index].1.to_string(), ty.to_string());
                rows.push(crate::refusal::Row { key: name.into(), running, patch, note: "changed".into() });
            }
        }
        Ok((!rows.is_empty()).then(|| Difference::new(Aspect::Fields, Comparison { key: "argument".into(), rows })))
    }

    fn of_functions(&mut self, old: Node<'a>, new: Node<'a>, links: &mut Vec<Link<'a>>) -> Result<Option<Difference>> {
        let (was, mut is) = (Signature::of(old)?, Signature::of(new)?);
        if !(was.is_prototype && is.is_prototype) {
            is.parameters.clear();
        }
        let names = [""].into_iter().chain(is.parameters.iter().map(|parameter| parameter.name.unwrap_or_default()));
        let mut fates = vec![Fate { was: None, same_type: false }; is.parameters.len() + 1];
        let mut rows = Vec::new();
        for (index, ((before, ty), name)) in was.types().zip(is.types()).zip(names).enumerate() {
            let same_type = self.agree(before, Via::new(name, ty), links)?;
            if same_type && let Some((before, after)) = changed_transport(before, ty)? {
                rows.extend(changed_row(&format!("passing of {ty}"), before, after));
            }
            fates[index] = Fate { was: Some(index), same_type };
        }
        let same_count = !(was.is_prototype && is.is_prototype) || was.parameters.len() == is.parameters.len();
        if was.is_prototype && is.is_prototype {
            let rest = |signature: &Signature| if signature.variadic { "..." } else { "none" };
            rows.extend(changed_row("more", rest(&was), rest(&is)));
        }
        if same_count && rows.is_empty() && fates.iter().all(|fate| fate.same_type) {
            return Ok(None);
        }
        let mut comparison = side_by_side("parameter", signature_cells(&was), signature_cells(&is), &fates);
        comparison.rows.extend(rows);
        Ok(Some(Difference::new(Aspect::Signature, comparison)))
    }
}

/// A record can travel differently with the same fields: once it has a destructor, for instance.
fn changed_transport(old: Type, new: Type) -> Result<Option<(String, String)>> {
    let (Kind::Record(was), Kind::Record(is)) = (old.kind()?, new.kind()?) else { return Ok(None) };
    if was.size() != is.size() || is.0.language()? == Language::Rust {
        return Ok(None);
    }
    let describe = |transport| match transport {
        Transport::Eightbytes(classes) => format!("in registers {classes:?}").to_lowercase(),
        Transport::Memory => "in memory".into(),
        Transport::Reference => "by address".into(),
    };
    Ok(transport(old)?.map(describe).zip(transport(new)?.map(describe)).filter(|(old, new)| old != new))
}

fn signature_cells(signature: &Signature) -> Vec<Cell> {
    let result = Cell { order: i128::MAX, key: "result".into(), text: signature.result.to_string() };
    let parameters = signature.parameters.iter().zip(1..).map(|(parameter, order)| Cell {
        order,
        key: order.to_string(),
        text: parameter.ty.declare(parameter.name.unwrap_or_default()),
    });
    [result].into_iter().chain(parameters).collect()
}

fn parts<'a>(layout: &Layout<'a>) -> Result<Vec<Part<'a>>> {
    let mut parts: Vec<_> = layout.fields.iter().map(|&field| Part { variant: "", field }).collect();
    for variant in &layout.variants {
        if let Kind::Record(record) = variant.ty.kind()? {
            parts.extend(record.layout()?.fields.into_iter().map(|field| Part { variant: variant.name, field }));
        }
        anyhow::ensure!(parts.len() < 1 << 20, "an enum has more than a million fields");
    }
    Ok(parts)
}

impl Part<'_> {
    fn cell(&self) -> Cell {
        let Field { name, role, ty, bit_offset, bit_size, .. } = self.field;
        let declared = match role {
            Role::Base => format!("base {ty}"),
            Role::VirtualBase => format!("virtual base {ty}"),
            Role::VtablePointer => name.into(),
            _ if self.variant.is_empty() => ty.declare(name),
            _ => format!("{}.{}", self.variant, ty.declare(name)),
        };
        let (key, text) = match bit_size {
            Some(width) => (format!("{}.{}", bit_offset / 8, bit_offset % 8), format!("{declared} : {width}")),
            None => (self.field.offset().to_string(), declared),
        };
        Cell { order: bit_offset.into(), key, text }
    }
}

fn shares_union(old: &Field, new: &Field) -> bool {
    old.role == Role::Alternative && old.bit_offset == new.bit_offset
}

/// Code may load a bit-field with the whole word around it.
fn extent(field: &Field) -> Result<Range<u64>> {
    let start = field.offset();
    Ok(match field.bit_size {
        Some(width) => start & !7..start.saturating_add(width / 8 + 2),
        None => start..start.saturating_add(field.ty.size()?.unwrap_or(8).max(1)),
    })
}

fn stated_alignments(record: Record, parts: &[Part]) -> (Option<u64>, Option<u64>) {
    (record.0.number(dw::DW_AT_alignment), parts.iter().filter_map(|part| part.field.alignment).max())
}

/// rustc states the arguments of an enum on each of its variants.
fn holder_of_arguments<'a>(record: Record<'a>, layout: &Layout<'a>) -> Result<Node<'a>> {
    Ok(layout.variants.first().map(|variant| variant.ty.bare()).transpose()?.flatten().unwrap_or(record.0))
}

fn is_destructor(method: &Node) -> bool {
    method.name().is_some_and(|name| name.starts_with('~'))
}

/// Compilers do not say which slots a destructor has; the slots of the others show where it is.
fn slots<'a>(layout: &Layout<'a>) -> Vec<(u64, Node<'a>)> {
    let methods = layout.methods.iter().filter(|method| is_virtual(**method) && !is_destructor(method));
    methods.filter_map(|&method| Some((method.position(dw::DW_AT_vtable_elem_location)?, method))).collect()
}

/// A derived class may inherit a virtual destructor without describing one.
fn destructor(layout: &Layout) -> &'static str {
    let is_root = layout.fields.iter().all(|field| !matches!(field.role, Role::Base | Role::VirtualBase));
    let has_one = layout.methods.iter().any(|method| is_virtual(*method) && is_destructor(method));
    if is_root && has_one { "virtual" } else { "not virtual" }
}

fn of_enums(old: Enumeration, new: Enumeration) -> Result<Option<Difference>> {
    fn values(enumeration: Enumeration<'_>) -> Result<Vec<(&str, Option<i128>)>> {
        Ok(enumeration.enumerators()?.into_iter().map(|(name, value)| (name, Some(value))).collect())
    }
    let (was, is) = (values(old)?, values(new)?);
    let size = changed_row("size", old.scalar()?.size, new.scalar()?.size);
    // `enum class Name : int;` has a size and no values.
    let (mut comparison, agrees) = match is.is_empty() {
        true => (Comparison { key: "value".into(), rows: Vec::new() }, true),
        false => of_values(&was, &is, size.is_some()),
    };
    let agrees = agrees && size.is_none();
    comparison.rows.extend(size);
    Ok((!agrees).then(|| Difference::new(Aspect::Values, comparison)))
}

/// A suspended future's variant is the `await` at which it stands, so none may come or go.
fn of_variants(old: &[Variant], new: &[Variant], is_future: bool) -> Option<Difference> {
    fn values<'a>(variants: &[Variant<'a>]) -> Vec<(&'a str, Option<i128>)> {
        variants.iter().map(|variant| (variant.name, variant.discriminant)).collect()
    }
    let has_other_states = is_future && old.len() != new.len();
    let (comparison, agrees) = of_values(&values(old), &values(new), has_other_states);
    (!agrees || has_other_states).then(|| Difference::new(Aspect::Values, comparison))
}

/// They agree if every old name keeps its value, or hands it to a new name. The table is filled
/// only if they do not, or if it is `wanted`.
fn of_values(old: &[(&str, Option<i128>)], new: &[(&str, Option<i128>)], wanted: bool) -> (Comparison, bool) {
    let (old_names, new_names): (Vec<_>, Vec<_>) =
        (old.iter().map(|v| v.0).collect(), new.iter().map(|v| v.0).collect());
    let matches = match_names(&old_names, &new_names);
    let mut values = FxHashSet::default();
    let mut agrees = true;
    for (&(_, value), index) in new.iter().zip(&matches) {
        values.insert(value);
        agrees &= index.is_none_or(|index| old[index].1 == value);
    }
    agrees &= old.iter().all(|(_, value)| values.contains(value));
    if agrees && !wanted {
        return (Comparison { key: String::new(), rows: Vec::new() }, true);
    }
    let cell = |&(name, value): &(&str, Option<i128>)| Cell {
        order: value.unwrap_or(i128::MAX),
        key: value.map_or("any other".into(), |value| value.to_string()),
        text: name.into(),
    };
    let fates: Vec<_> = matches.into_iter().map(|was| Fate { was, same_type: true }).collect();
    (side_by_side("value", old.iter().map(cell).collect(), new.iter().map(cell).collect(), &fates), agrees)
}
