//! Where a path such as `order.items[2].price` leads, by the types along it.

use super::decode::Limits;
use super::expression::{Part, Path};
use super::shape::{DEEPEST, Form, Member, Shape};
use crate::text::Plain;
use anyhow::{Context, Result, bail, ensure};

/// A part of a value.
#[derive(Clone)]
pub struct Spot<'s, 'a> {
    /// Within the root value.
    pub offset: u64,
    /// For each pointer on the way, the offset from where it points.
    pub hops: Vec<u64>,
    pub bits: Option<(u32, u32)>,
    pub shape: &'s Shape<'a>,
    pub as_text: bool,
}

impl<'s, 'a> Spot<'s, 'a> {
    /// A whole value. If it is `behind_pointer`, the root holds only its address.
    pub fn whole(shape: &'s Shape<'a>, behind_pointer: bool) -> Self {
        Self { offset: 0, hops: Vec::from_iter(behind_pointer.then_some(0)), bits: None, shape, as_text: false }
    }

    pub fn follow(mut self, path: &Path) -> Result<Self> {
        for part in &path.parts {
            let stepped = match part {
                Part::Field(name) => self.enter_field(name),
                Part::Index(index) => self.enter_element(*index),
            };
            stepped.with_context(|| format!("cannot follow `{}`", path.text))?;
        }
        self.as_text = path.as_text;
        ensure!(!path.as_text || matches!(self.shape.form(), Form::Pointer(_)), "`{}` needs a pointer", path.text);
        Ok(self)
    }

    /// The offset and the length of what is read after each hop.
    pub fn reads(&self, limits: Limits) -> impl Iterator<Item = (u64, u64)> {
        let last = match (self.bits, self.shape.form()) {
            (Some((shift, width)), _) => u64::from(shift + width).div_ceil(8),
            (_, Form::Array(element, None)) if element.is_char() => limits.length + 1,
            _ => self.shape.size,
        };
        (1..).zip(&self.hops).map(move |(hop, &offset)| (offset, if hop == self.hops.len() { last } else { 8 }))
    }

    /// Moves on within the object that has been reached.
    pub fn advance(&mut self, by: u64) {
        let offset = self.hops.last_mut().unwrap_or(&mut self.offset);
        *offset = offset.saturating_add(by);
    }

    /// Goes through the pointers that a field or an index sees past.
    pub fn see_past_pointers(&mut self) {
        while let Form::Pointer(target) = self.shape.form()
            && !target.is_char()
            && self.hops.len() < DEEPEST
        {
            self.hops.push(0);
            self.shape = target;
        }
    }

    fn enter_field(&mut self, name: &str) -> Result<()> {
        self.see_past_pointers();
        let ty = self.shape.ty;
        let members = match self.shape.form() {
            Form::Struct(members) => members,
            Form::Variants(..) => bail!("`{ty}` is an enum; show it whole, or compare it with a variant's name"),
            _ => bail!("`{ty}` has no fields"),
        };
        let Some((offset, member)) = find(members, name, &mut 1000) else {
            let names: Vec<_> = members.iter().map(|member| member.name).collect();
            bail!("`{ty}` has no field `{name}`{}", suggestion(name, &names));
        };
        self.advance(offset);
        (self.bits, self.shape) = (member.bits, &member.shape);
        Ok(())
    }

    fn enter_element(&mut self, index: u64) -> Result<()> {
        let ty = self.shape.ty;
        self.shape = match self.shape.form() {
            Form::Array(_, Some(count)) if index >= *count && *count > 1 => bail!("`{ty}` has only {count} elements"),
            Form::Array(element, _) => element,
            Form::Pointer(target) if target.size > 0 => {
                self.hops.push(0);
                target
            }
            Form::Sequence(_) => bail!("the length of `{ty}` varies; show it whole"),
            _ => bail!("`{ty}` is neither an array nor a pointer to something known"),
        };
        self.advance(index.saturating_mul(self.shape.size));
        Ok(())
    }
}

/// A member and its offset, among `members` or else in up to `bases` of their base classes.
fn find<'s, 'a>(members: &'s [Member<'a>], name: &str, bases: &mut u32) -> Option<(u64, &'s Member<'a>)> {
    let own = members.iter().find(|member| member.name == name).map(|member| (member.offset, member));
    own.or_else(|| {
        members.iter().filter(|member| member.is_base).find_map(|base| {
            *bases = bases.checked_sub(1)?;
            let Form::Struct(inherited) = base.shape.form() else { return None };
            find(inherited, name, bases).map(|(offset, member)| (offset.saturating_add(base.offset), member))
        })
    })
}

/// Continues a sentence which says that `typed` is none of `names`.
pub fn suggestion(typed: &str, names: &[impl AsRef<str>]) -> String {
    let names = names.iter().map(AsRef::as_ref);
    let scored = names.clone().map(|name| (strsim::normalized_damerau_levenshtein(typed, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.6 => format!("; did you mean `{}`?", Plain(name)),
        Some(_) if names.len() <= 12 => format!("; there are {}", Plain(Vec::from_iter(names).join(", "))),
        _ => String::new(),
    }
}
