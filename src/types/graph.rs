//! The pairs of old and new types that new code can reach, and whether each pair agrees.
//!
//! Records, enums and function types are the graph's nodes, so a recursive type is compared once.
//! Pointers and arrays between them are compared on the way.

use super::counterpart;
use super::difference::Difference;
use super::instances::{differ_in_spelling, differ_in_values};
use super::model::{Kind, Scalar, ScalarClass, TOO_DEEP, Type};
use super::record::Record;
use crate::dwarf::{MAX_DEPTH, Node};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

pub(super) type PairId = usize;

#[derive(Default)]
pub(super) struct Graph<'a> {
    pub pairs: Vec<Pair<'a>>,
    ids: FxHashMap<(Node<'a>, Node<'a>), PairId>,
    /// What each pair with a mere declaration in it resolves to.
    resolved: FxHashMap<(Record<'a>, Record<'a>), Option<(Type<'a>, Type<'a>)>>,
    pub definitions: counterpart::Definitions<'a>,
    /// Pairs whose pointers do not say what they point to on the old side: the new side's type.
    pub untyped: Vec<Type<'a>>,
    pub rust_vtables: super::rust::Vtables<'a>,
    depth: usize,
}

pub(super) struct Pair<'a> {
    pub old: Type<'a>,
    pub new: Type<'a>,
    examined: bool,
    /// How the two differ in themselves, leaving aside the pairs that they link to.
    pub difference: Option<Difference>,
    pub links: Vec<Link<'a>>,
}

/// A step to a pair, from another or from a function or variable.
#[derive(Clone, Copy)]
pub(super) struct Link<'a> {
    pub to: PairId,
    pub via: Via<'a>,
}

/// The field, parameter or variable that a step takes, as the patch declares it.
#[derive(Clone, Copy)]
pub(super) struct Via<'a> {
    pub name: &'a str,
    pub ty: Type<'a>,
    pub through_pointer: bool,
}

impl<'a> Via<'a> {
    pub fn new(name: &'a str, ty: Type<'a>) -> Self {
        Self { name, ty, through_pointer: false }
    }
}

impl<'a> Graph<'a> {
    /// Whether `old` and `via.ty` agree as far as the next pairs, which are added to `links`.
    pub fn agree(&mut self, old: Type<'a>, via: Via<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let (mut old, mut new, mut via) = (old, via.ty, via);
        for _ in 0..MAX_DEPTH {
            (old, new) = match (old.kind()?, new.kind()?) {
                (Kind::Pointer(old), Kind::Pointer(new)) => {
                    via.through_pointer = true;
                    match (is_raw_memory(old)?, is_raw_memory(new)?) {
                        (Some(_), Some(_)) | (_, Some(Raw::Void)) => return Ok(true),
                        (Some(Raw::Void), None) => {
                            self.untyped.push(new);
                            return Ok(true);
                        }
                        _ => (old, new),
                    }
                }
                (Kind::MemberPointer(old), Kind::MemberPointer(new)) => (old, new),
                (Kind::Array(a), Kind::Array(b)) if a.is_vector || b.is_vector => {
                    if (a.is_vector, &a.counts) != (b.is_vector, &b.counts) {
                        return Ok(false);
                    }
                    (a.element, b.element)
                }
                (Kind::Array(_), Kind::Array(_)) => {
                    let ((old, a), (new, b)) = (old.element()?, new.element()?);
                    // The size of the record around an open array shows whether that matters.
                    if a.len() != b.len() || a.iter().zip(&b).any(|(a, b)| a.zip(*b).is_some_and(|(a, b)| a != b)) {
                        return Ok(false);
                    }
                    (old, new)
                }
                (Kind::Record(a), Kind::Record(b)) if differ_in_values(a, b)? => return Ok(false),
                (Kind::Record(a), Kind::Record(b)) if !(a.is_defined() && b.is_defined()) => {
                    let Some((old, new)) = self.resolve(a, b)? else { return Ok(!differ_in_spelling(a, b)?) };
                    return self.link(old, new, via, links);
                }
                (Kind::Record(_), Kind::Record(_))
                | (Kind::Enum(_), Kind::Enum(_))
                | (Kind::Function(_), Kind::Function(_)) => return self.link(old, new, via, links),
                (Kind::Enum(enumeration), Kind::Scalar(scalar)) | (Kind::Scalar(scalar), Kind::Enum(enumeration)) => {
                    return Ok(scalar.is_integer() && scalar.size == enumeration.scalar()?.size);
                }
                (Kind::Scalar(a), Kind::Scalar(b)) => return Ok(a == b),
                (Kind::Other(a), Kind::Other(b)) => return Ok(a.tag() == b.tag() && old.size()? == new.size()?),
                (Kind::Void, Kind::Void) => return Ok(true),
                _ => return Ok(false),
            };
        }
        anyhow::bail!(TOO_DEEP)
    }

    /// Two types of one name are one type, and a change is reported there. Otherwise the user of
    /// the type has switched to another, which is a change in the user unless the two are alike.
    fn link(&mut self, old: Type<'a>, new: Type<'a>, via: Via<'a>, links: &mut Vec<Link<'a>>) -> Result<bool> {
        let to = self.pair(old, new)?;
        let is_one_type = !matches!(new.kind()?, Kind::Function(_)) && old.label()? == new.label()?;
        let agrees = is_one_type || self.examine(to)?.difference.is_none();
        if agrees {
            links.push(Link { to, via });
        }
        Ok(agrees)
    }

    /// Neither may be `void`.
    pub fn pair(&mut self, old: Type<'a>, new: Type<'a>) -> Result<PairId> {
        let key = old.bare()?.zip(new.bare()?).expect("neither type is void");
        Ok(*self.ids.entry(key).or_insert_with(|| {
            self.pairs.push(Pair { old, new, examined: false, difference: None, links: Vec::new() });
            self.pairs.len() - 1
        }))
    }

    /// Compares a pair's own parts. A pair that is met again meanwhile counts as agreeing.
    pub fn examine(&mut self, id: PairId) -> Result<&Pair<'a>> {
        if !std::mem::replace(&mut self.pairs[id].examined, true) {
            ensure!(self.depth < MAX_DEPTH, TOO_DEEP);
            self.depth += 1;
            let mut links = Vec::new();
            self.pairs[id].difference = self.difference(self.pairs[id].old, self.pairs[id].new, &mut links)?;
            self.pairs[id].links = links;
            self.depth -= 1;
        }
        Ok(&self.pairs[id])
    }

    fn resolve(&mut self, old: Record<'a>, new: Record<'a>) -> Result<Option<(Type<'a>, Type<'a>)>> {
        if let Some(&known) = self.resolved.get(&(old, new)) {
            return Ok(known);
        }
        self.resolved.insert((old, new), None);
        let found = counterpart::of_declaration(self, old, new)?;
        self.resolved.insert((old, new), found);
        Ok(found)
    }
}

enum Raw {
    Void,
    Bytes,
}

/// A pointer to `void` or to any kind of `char` says nothing about what is there.
fn is_raw_memory(target: Type) -> Result<Option<Raw>> {
    Ok(match target.kind()? {
        Kind::Void => Some(Raw::Void),
        Kind::Scalar(Scalar { class: ScalarClass::Signed | ScalarClass::Unsigned, size: 1 }) => Some(Raw::Bytes),
        _ => None,
    })
}
