//! Template arguments that give the same bytes another meaning: the unit of a duration, or the order of a set.

use super::model::{Kind, Type};
use super::record::{Record, Role, bare_name};
use anyhow::Result;
use gimli::constants as dw;

/// The two names, if they are different instances of one template.
pub(super) fn of_one_template<'a>(old: Type<'a>, new: Type<'a>) -> Result<Option<(&'a str, &'a str)>> {
    Ok(old.label()?.zip(new.label()?).filter(|(was, is)| was != is && bare_name(was) == bare_name(is)))
}

/// For instances that are only declared, whose names are all that shows their arguments.
pub(super) fn differ_in_spelling(old: Record, new: Record) -> Result<bool> {
    let Some((was, is)) = of_one_template(Type::at(old.0), Type::at(new.0))? else { return Ok(false) };
    let compiler = |record: Record| -> Result<String> {
        let producer = record.0.info().unit(record.0.unit())?.producer;
        Ok(producer.split(" -").next().unwrap_or_default().into())
    };
    // clang names a lambda or a nameless type by its line.
    Ok(compiler(old)? == compiler(new)? && !(was.contains(" at ") && is.contains(" at ")))
}

/// Whether two records are instances of one template for different values.
pub(super) fn differ_in_values(old: Record, new: Record) -> Result<bool> {
    let Some((was, is)) = of_one_template(Type::at(old.0), Type::at(new.0))? else { return Ok(false) };
    // Compilers leave out different arguments, so only lists of one length can be compared.
    let differ = |was: Vec<i128>, is: Vec<i128>| was.len() == is.len() && was != is;
    Ok(differ(literals(was), literals(is)) || differ(values(old)?, values(new)?))
}

/// The numbers in a name. A declaration has nothing else, and nor has a Rust type with a const argument.
fn literals(name: &str) -> Vec<i128> {
    let number = |word: &str| match word.trim() {
        "false" => Some(0),
        "true" => Some(1),
        word => word.trim_end_matches(['u', 'U', 'l', 'L']).parse().ok(),
    };
    name.split(['<', ',', '>']).filter_map(number).collect()
}

/// These include enumerators and characters, which each compiler spells in its own way.
fn values(record: Record) -> Result<Vec<i128>> {
    let mut values = Vec::new();
    for child in record.0.children()?.into_iter().filter(|it| it.tag() == dw::DW_TAG_template_value_parameter) {
        let scalar = match Type::of(child)?.kind()? {
            Kind::Scalar(scalar) => scalar,
            Kind::Enum(enumeration) => enumeration.scalar()?,
            _ => continue,
        };
        values.extend(child.wide_number(dw::DW_AT_const_value).map(|bits| scalar.value(bits)));
    }
    Ok(values)
}

/// Whether two arguments are different comparators, hashers or tags, of which the name is all that counts.
pub(super) fn are_other_policies(old: Type, new: Type) -> Result<bool> {
    let (Some(was), Some(is)) = (old.label()?, new.label()?) else { return Ok(false) };
    // rustc's names for closures and trait objects hold numbers and crates, which may change freely.
    let is_plain = |name: &str| !name.starts_with(['{', '(']) && !name.starts_with("dyn ");
    Ok(bare_name(was) != bare_name(is) && is_plain(was) && is_plain(is) && is_policy(old)? && is_policy(new)?)
}

fn is_policy(ty: Type) -> Result<bool> {
    let Kind::Record(record) = ty.kind()? else { return Ok(false) };
    let record = record.definition()?.unwrap_or(record);
    let layout = record.layout()?;
    let has_only_bases = layout.variants.is_empty() && layout.fields.iter().all(|field| field.role == Role::Base);
    Ok(record.size() <= u64::from(has_only_bases)
        || layout.methods.iter().any(|method| method.name().is_some_and(|name| name.starts_with("operator()"))))
}
