//! How the enumerators of two enums, or the discriminants of two Rust enums, differ.

use super::difference::{Aspect, Difference};
use super::model::Enumeration;
use super::record::Variant;
use super::table::{Cell, Fate, changed_row, match_names, side_by_side};
use crate::dwarf::Language;
use crate::refusal::Comparison;
use anyhow::Result;
use rustc_hash::FxHashSet;

pub(super) fn of_enums(old: Enumeration, new: Enumeration) -> Result<Option<Difference>> {
    fn values(enumeration: Enumeration<'_>) -> Result<Vec<(&str, Option<i128>)>> {
        Ok(enumeration.enumerators()?.into_iter().map(|(name, value)| (name, Some(value))).collect())
    }
    let (was, is) = (values(old)?, values(new)?);
    let size = changed_row("size", old.scalar()?.size, new.scalar()?.size);
    if size.is_none() && new.0.language()? == Language::Rust {
        return Ok(of_discriminants(&was, &is));
    }
    // `enum class Name : int;` has a size and no values.
    let (mut comparison, agrees) = match is.is_empty() {
        true => (Comparison { key: "value".into(), rows: Vec::new() }, true),
        false => of_values(&was, &is, size.is_some()),
    };
    let agrees = agrees && size.is_none();
    comparison.rows.extend(size);
    Ok((!agrees).then(|| Difference::new(Aspect::Values, comparison)))
}

pub(super) fn of_variants(old: &[Variant], new: &[Variant]) -> Option<Difference> {
    fn values<'a>(variants: &[Variant<'a>]) -> Vec<(&'a str, Option<i128>)> {
        variants.iter().map(|variant| (variant.name, variant.discriminant)).collect()
    }
    of_discriminants(&values(old), &values(new))
}

/// No variant may be appended, as an enumerator may: rustc's code takes any value that it does not know for impossible.
fn of_discriminants(old: &[(&str, Option<i128>)], new: &[(&str, Option<i128>)]) -> Option<Difference> {
    let has_others = old.len() != new.len();
    match of_values(old, new, has_others) {
        (comparison, false) => Some(Difference::new(Aspect::Values, comparison)),
        (comparison, true) => has_others.then(|| Difference::new(Aspect::Variants, comparison)),
    }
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
