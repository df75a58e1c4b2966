//! A value from the target. `Display` is for people and is always one plain line; `Serialize` is for JSON.

use crate::text::Plain;
use hotfix_injector::Address;
use serde::ser::{Serialize, SerializeMap, Serializer};
use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// The optimiser removed it, or it cannot be read, or its type is not described.
    Unknown,
    /// The rest of a list or a struct, past a limit.
    Omitted,
    Bool(bool),
    Signed(i128),
    Unsigned(u128),
    Float(f32),
    Double(f64),
    /// An enumerator, or a variant with no data.
    Name(String),
    /// With whether it goes on past a limit.
    Text(String, bool),
    Null,
    /// A pointer that was not followed.
    Address(Address),
    BadPointer(Address),
    Pointer(Box<Value>),
    List(Vec<Value>),
    Struct(Fields),
    Variant(String, Box<Value>),
}

/// Named values, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields(pub Vec<(String, Value)>);

impl Fields {
    fn is_tuple(&self) -> bool {
        self.0.first().is_none_or(|(name, _)| name == "0")
    }
}

impl Display for Value {
    /// With `{:#}`, a struct gets a line for each of its own fields.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unknown => write!(f, "<unknown>"),
            Self::Omitted => write!(f, "…"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Signed(value) => write!(f, "{value}"),
            Self::Unsigned(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
            Self::Name(name) => write!(f, "{}", Plain(name)),
            Self::Text(text, cut) => write!(f, "{text:?}{}", if *cut { "…" } else { "" }),
            Self::Null => write!(f, "null"),
            Self::Address(address) => write!(f, "{address}"),
            Self::BadPointer(address) => write!(f, "<bad pointer {address}>"),
            Self::Pointer(value) => f.write_str("&").and_then(|()| value.fmt(f)),
            Self::List(values) => write!(f, "[{}]", joined(values)),
            Self::Struct(fields) if fields.is_tuple() => write!(f, "({})", joined(fields.0.iter().map(|it| &it.1))),
            Self::Struct(fields) if f.alternate() => {
                writeln!(f, "{{")?;
                fields.0.iter().try_for_each(|(name, value)| writeln!(f, "  {} = {value}", Plain(name)))?;
                write!(f, "}}")
            }
            Self::Struct(fields) => write!(f, "{{{fields}}}"),
            Self::Variant(name, data) => write!(f, "{}{data}", Plain(name)),
        }
    }
}

impl Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&joined(self.0.iter().map(|(name, value)| format!("{}={value}", Plain(name)))))
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Unknown => tagged(to, "unknown", true),
            Self::Omitted => tagged(to, "omitted", true),
            Self::Bool(value) => value.serialize(to),
            Self::Signed(value) => value.serialize(to),
            Self::Unsigned(value) => value.serialize(to),
            Self::Float(value) if value.is_finite() => value.serialize(to),
            Self::Double(value) if value.is_finite() => value.serialize(to),
            Self::Float(_) | Self::Double(_) | Self::Address(_) => to.collect_str(self),
            Self::Name(text) | Self::Text(text, false) => text.serialize(to),
            Self::Text(text, true) => tagged(to, "starts_with", text),
            Self::Null => to.serialize_none(),
            Self::BadPointer(address) => tagged(to, "bad_pointer", address.to_string()),
            Self::Pointer(value) => value.serialize(to),
            Self::List(values) => values.serialize(to),
            Self::Struct(fields) if fields.is_tuple() => to.collect_seq(fields.0.iter().map(|(_, value)| value)),
            Self::Struct(fields) => fields.serialize(to),
            Self::Variant(name, data) => match &**data {
                Self::Struct(fields) if fields.is_tuple() && fields.0.len() == 1 => tagged(to, name, &fields.0[0].1),
                _ => tagged(to, name, data),
            },
        }
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

fn tagged<S: Serializer>(to: S, tag: &str, value: impl Serialize) -> Result<S::Ok, S::Error> {
    let mut map = to.serialize_map(Some(1))?;
    map.serialize_entry(tag, &value)?;
    map.end()
}
