//! How the two types of a pair differ in themselves, and in particular the fields of two records.

use super::graph::{Graph, Link, Via};
use super::instances::{are_other_policies, differ_in_values};
use super::model::{Kind, Type};
use super::record::{Field, Layout, Record, Role, template_arguments};
use super::table::{Cell, Fate, changed_row, match_names, side_by_side};
use super::values::{of_enums, of_variants};
use crate::dwarf::Node;
use crate::refusal::{Comparison, Row};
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
    /// A Rust enum keeps its variants, and has more.
    Variants,
    Vtable,
    Signature,
}

impl Difference {
    pub fn new(aspect: Aspect, comparison: Comparison) -> Self {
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
            (Kind::Record(a), Kind::Record(b)) if !(a.is_defined() && b.is_defined()) || differ_in_values(a, b)? => {
                self.of_others(old, new, links)
            }
            (Kind::Record(old), Kind::Record(new)) => self.of_records(old, new, links),
            (Kind::Enum(old), Kind::Enum(new)) => of_enums(old, new),
            (Kind::Function(old), Kind::Function(new)) => self.of_functions(old, new, links),
            _ => self.of_others(old, new, links),
        }
    }

    /// Types that only a name pairs and that no parts tell apart, such as a typedef's two scalars.
    fn of_others(&mut self, old: Type<'a>, new: Type<'a>, links: &mut Vec<Link<'a>>) -> Result<Option<Difference>> {
        if self.agree(old, Via::new("", new), links)? {
            return Ok(None);
        }
        let describe = |ty: Type| -> Result<String> {
            let variants = if let Kind::Record(record) = ty.kind()? { record.layout()?.variants.len() } else { 0 };
            Ok(format!("{}{}", Type(ty.bare()?), if variants > 0 { " with data" } else { "" }))
        };
        let row = Row { key: "type".into(), running: describe(old)?, patch: describe(new)?, note: "changed".into() };
        Ok(Some(Difference::new(Aspect::Fields, Comparison { key: String::new(), rows: vec![row] })))
    }

    fn of_records(
        &mut self,
        old: Record<'a>,
        new: Record<'a>,
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let (was, is) = (old.layout()?, new.layout()?);
        let fields = self.of_fields((old, &was), (new, &is), links)?;
        let vtable = match self.rust_vtables.moved_methods(old.0, new.0)? {
            Some(comparison) => Some(Difference::new(Aspect::Vtable, comparison)),
            None => self.of_vtables(&was, &is, links)?,
        };
        let arguments = self.of_arguments(holder_of_arguments(old, &was)?, holder_of_arguments(new, &is)?, links)?;
        let variants = of_variants(&was.variants, &is.variants);
        Ok(match fields {
            Some(moved) if moved.only_moves => {
                vtable.or(arguments).or(variants.filter(|_| moved.bytes.is_empty())).or(Some(moved))
            }
            _ => fields.or(variants).or(vtable).or(arguments),
        })
    }

    fn of_fields(
        &mut self,
        (old, was): (Record<'a>, &Layout<'a>),
        (new, is): (Record<'a>, &Layout<'a>),
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let unions = was.fields.iter().filter(|field| field.role == Role::Alternative).map(|field| field.bit_offset);
        let unions: FxHashSet<_> = unions.collect();
        // No existing object is using an alternative that the patch brings.
        let is_unused = |part: &Part| part.field.role == Role::Alternative && unions.contains(&part.field.bit_offset);
        let (was, is) = (parts(was)?, parts(is)?);
        let names = |parts: &[Part<'a>]| parts.iter().map(|part| (part.variant, part.field.name)).collect::<Vec<_>>();
        let mut fates = Vec::new();
        let mut bytes = Vec::new();
        let mut only_moves = true;
        let mut kept = vec![false; was.len()];
        for (part, index) in is.iter().zip(match_names(&names(&was), &names(&is))) {
            let before = index.map(|index| &was[index].field);
            let same_type = before.map_or(Ok(false), |before| self.fields_agree(before, &part.field, links))?;
            let stays = before
                .map_or_else(|| is_unused(part), |before| same_type && before.bit_offset == part.field.bit_offset);
            if !stays {
                only_moves &= same_type;
                bytes.push(extent(&part.field)?);
                bytes.extend(before.map(extent).transpose()?);
            }
            index.into_iter().for_each(|index| kept[index] = true);
            fates.push(Fate { was: index, same_type });
        }
        for (part, _) in was.iter().zip(kept).filter(|(_, kept)| !kept) {
            only_moves = false;
            bytes.push(extent(&part.field)?);
        }
        let alignments = match was.len() == is.len() && stated_alignments(old, &was) == stated_alignments(new, &is) {
            true => None,
            false => changed_row("alignment", Type::at(old.0).alignment()?, Type::at(new.0).alignment()?),
        };
        if bytes.is_empty() && old.size() == new.size() && alignments.is_none() {
            return Ok(None);
        }
        let cells = |parts: &[Part]| parts.iter().map(Part::cell).collect();
        let mut comparison = side_by_side("offset", cells(&was), cells(&is), &fates);
        if bytes.is_empty() {
            comparison.rows.extend(changed_row("size", old.size(), new.size()).into_iter().chain(alignments));
        }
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

    /// A container holds its elements behind untyped pointers, so only its arguments lead to them.
    fn of_arguments(&mut self, old: Node<'a>, new: Node<'a>, links: &mut Vec<Link<'a>>) -> Result<Option<Difference>> {
        let (was, is) = (template_arguments(old)?, template_arguments(new)?);
        let names = |arguments: &[(&'a str, Type)]| arguments.iter().map(|&(name, _)| name).collect::<Vec<_>>();
        let mut rows = Vec::new();
        // gcc leaves out some arguments, so one that a side lacks is no change.
        for (&(name, ty), index) in is.iter().zip(match_names(&names(&was), &names(&is))) {
            if let Some(index) = index.filter(|_| !name.is_empty() || was.len() == is.len())
                && (are_other_policies(was[index].1, ty)?
                    || !self.agree(was[index].1, Via { through_pointer: true, ..Via::new("", ty) }, links)?)
            {
                let (running, patch) = (was[index].1.to_string(), ty.to_string());
                rows.push(Row { key: name.into(), running, patch, note: "changed".into() });
            }
        }
        Ok((!rows.is_empty()).then(|| Difference::new(Aspect::Fields, Comparison { key: "argument".into(), rows })))
    }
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

/// Code may load a bit-field with the whole word around it.
pub(super) fn extent(field: &Field) -> Result<Range<u64>> {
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
