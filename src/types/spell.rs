//! Types and signatures as their language writes them.

use super::model::{Kind, Signature, Type};
use crate::dwarf::{Language, Node};
use anyhow::Result;
use gimli::constants as dw;
use std::fmt;

/// How many types one spelling mentions at most. Beyond that, or where DWARF is bad, it has "...".
const MAX_PARTS: u32 = 64;

impl fmt::Display for Type<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.declare(""))
    }
}

impl Type<'_> {
    /// A declaration of `name` with this type, such as `char *argv[2]` or `price: i64`.
    pub fn declare(self, name: &str) -> String {
        let is_rust = self.0.is_some_and(is_rust);
        let mut speller = Speller { parts_left: MAX_PARTS, is_rust };
        match is_rust && !name.is_empty() {
            true => format!("{}: {}", name.strip_prefix("__").unwrap_or(name), speller.spell(self, "")),
            false => speller.spell(self, name),
        }
    }
}

impl Signature<'_> {
    /// Such as `cost(const struct order *)`.
    pub fn call(&self, name: &str) -> String {
        let types = self.parameters.iter().map(|parameter| parameter.ty.to_string());
        format!("{name}({})", self.list(types))
    }

    /// Such as `long cost(const struct order *order)`.
    pub fn declare(&self, name: &str) -> String {
        let declared = self.parameters.iter().map(|parameter| parameter.ty.declare(parameter.name.unwrap_or_default()));
        let call = format!("{name}({})", self.list(declared));
        match self.types().filter_map(|ty| ty.0).any(is_rust) {
            true if self.result.0.is_none() => format!("fn {call}"),
            true => format!("fn {call} -> {}", self.result),
            false => self.result.declare(&call),
        }
    }

    fn list(&self, parameters: impl Iterator<Item = String>) -> String {
        parameters.chain(self.variadic.then(|| "...".into())).collect::<Vec<_>>().join(", ")
    }
}

fn is_rust(node: Node) -> bool {
    node.language().is_ok_and(|language| language == Language::Rust)
}

/// An entry's name with its scope.
pub(super) fn qualified_name(node: Node) -> Result<String> {
    let mut parts = node.scope()?;
    parts.push(node.source_name()?.unwrap_or(crate::dwarf::UNNAMED));
    Ok(parts.join("::"))
}

struct Speller {
    parts_left: u32,
    is_rust: bool,
}

impl Speller {
    /// `inner` is the declarator so far, which C writes in the middle of the type.
    fn spell(&mut self, ty: Type, inner: &str) -> String {
        let around = |base: &str| format!("{base} {inner}").trim_end().replace(" [", "[");
        let Some(node) = ty.0 else { return around(if self.is_rust { "()" } else { "void" }) };
        let Some(left) = self.parts_left.checked_sub(1) else { return around("...") };
        self.parts_left = left;
        let spelled = match self.is_rust {
            true => self.rust(node).map(Some),
            false => self.derived(node, inner),
        };
        match spelled {
            Ok(Some(whole)) => whole,
            Ok(None) => around(&named(node).unwrap_or_else(|_| "...".into())),
            Err(_) => around("..."),
        }
    }

    /// `None` for a type that is written as a name.
    fn derived(&mut self, node: Node, inner: &str) -> Result<Option<String>> {
        let target = Type::of(node)?;
        let target_tag = target.0.map(Node::tag);
        let mut pointer = |sign: &str| match target_tag {
            Some(dw::DW_TAG_array_type | dw::DW_TAG_subroutine_type) => self.spell(target, &format!("({sign}{inner})")),
            _ => self.spell(target, &format!("{sign}{inner}")),
        };
        let qualifier = match node.tag() {
            dw::DW_TAG_pointer_type => return Ok(Some(pointer("*"))),
            dw::DW_TAG_reference_type => return Ok(Some(pointer("&"))),
            dw::DW_TAG_rvalue_reference_type => return Ok(Some(pointer("&&"))),
            dw::DW_TAG_ptr_to_member_type => {
                let class = Type(node.follow(dw::DW_AT_containing_type)?).label()?.unwrap_or_default();
                return Ok(Some(pointer(&format!("{class}::*"))));
            }
            dw::DW_TAG_array_type | dw::DW_TAG_subroutine_type => {
                let suffix = self.suffix(node)?;
                return Ok(Some(self.spell(target, &format!("{inner}{suffix}"))));
            }
            dw::DW_TAG_const_type => "const",
            dw::DW_TAG_volatile_type => "volatile",
            dw::DW_TAG_restrict_type => "restrict",
            dw::DW_TAG_atomic_type => "_Atomic",
            _ => return Ok(None),
        };
        Ok(Some(match target_tag {
            Some(dw::DW_TAG_pointer_type) => self.spell(target, format!("{qualifier} {inner}").trim_end()),
            // gcc qualifies both an array and its elements.
            _ => match self.spell(target, inner) {
                spelled if spelled.starts_with(&format!("{qualifier} ")) => spelled,
                spelled => format!("{qualifier} {spelled}"),
            },
        }))
    }

    /// The bounds of an array, or the parameters of a function.
    fn suffix(&mut self, node: Node) -> Result<String> {
        if let Kind::Array(array) = Type::at(node).kind()? {
            let bound = |count: &Option<u64>| count.map_or("[]".into(), |count| format!("[{count}]"));
            return Ok(array.counts.iter().map(bound).collect());
        }
        let signature = Signature::of(node)?;
        let parameters = signature.parameters.iter().take(MAX_PARTS as usize);
        Ok(format!("({})", signature.list(parameters.map(|parameter| self.spell(parameter.ty, "")))))
    }

    /// rustc names every type but arrays and some pointers.
    fn rust(&mut self, node: Node) -> Result<String> {
        Ok(match (node.name(), Type::at(node).kind()?) {
            (Some(name), _) => name.into(),
            (None, Kind::Array(array)) => {
                format!("[{}; {}]", self.spell(array.element, ""), array.counts.iter().flatten().next().unwrap_or(&0))
            }
            (None, Kind::Pointer(target)) => format!("*const {}", self.spell(target, "")),
            _ => "_".into(),
        })
    }
}

fn named(node: Node) -> Result<String> {
    let keyword = match node.tag() {
        dw::DW_TAG_structure_type => "struct",
        dw::DW_TAG_class_type => "class",
        dw::DW_TAG_union_type => "union",
        dw::DW_TAG_enumeration_type => "enum",
        dw::DW_TAG_base_type => return Ok(usual_spelling(node.name().unwrap_or_default()).into()),
        _ => return qualified_name(node),
    };
    match node.source_name()?.filter(|&name| name != crate::dwarf::UNNAMED) {
        None => Ok(format!("{keyword} {{...}}")),
        Some(_) if node.language()? == Language::Cpp => qualified_name(node),
        Some(name) => Ok(format!("{keyword} {name}")),
    }
}

/// gcc has spellings of its own, which would look like changes beside clang's.
fn usual_spelling(name: &str) -> &str {
    match name {
        "short int" => "short",
        "long int" => "long",
        "long long int" => "long long",
        "short unsigned int" => "unsigned short",
        "long unsigned int" => "unsigned long",
        "long long unsigned int" => "unsigned long long",
        "__int128 unsigned" => "unsigned __int128",
        other => other,
    }
}
