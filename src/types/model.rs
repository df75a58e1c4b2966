//! A type as the machine sees it, read from DWARF one level at a time.

use super::record::Record;
use crate::dwarf::{Language, MAX_DEPTH, Node};
use anyhow::{Result, bail, ensure};
use gimli::{AttributeValue, constants as dw};
use rustc_hash::FxHashMap;

/// A type as the source writes it, typedefs and qualifiers included.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type<'a>(pub(super) Option<Node<'a>>);

/// What a type is, under its typedefs and qualifiers.
pub enum Kind<'a> {
    Void,
    Scalar(Scalar),
    /// A reference too.
    Pointer(Type<'a>),
    /// A C++ pointer to a member of this type.
    MemberPointer(Type<'a>),
    Array(Array<'a>),
    Enum(Enumeration<'a>),
    /// A struct, class or union, or a Rust enum with data. It may be only declared.
    Record(Record<'a>),
    /// Read it with [`Signature::of`].
    Function(Node<'a>),
    /// Such as `decltype(nullptr)`, and the types of other languages.
    Other(Node<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    pub class: ScalarClass,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarClass {
    Bool,
    Signed,
    Unsigned,
    Float,
    /// `long double`, which has the size of a `__float128`.
    X87,
    Complex,
    ComplexX87,
    Other(u8),
}

pub struct Array<'a> {
    pub element: Type<'a>,
    /// For each dimension, outermost first; `None` where the length is open or variable.
    pub counts: Vec<Option<u64>>,
    /// A SIMD vector.
    pub is_vector: bool,
}

#[derive(Clone, Copy)]
pub struct Enumeration<'a>(pub Node<'a>);

pub struct Signature<'a> {
    pub result: Type<'a>,
    /// With `this` first, for a method.
    pub parameters: Vec<Parameter<'a>>,
    pub variadic: bool,
    /// False for C's `f()`, which says nothing of its parameters.
    pub is_prototype: bool,
    pub convention: dw::DwCc,
}

#[derive(Clone, Copy)]
pub struct Parameter<'a> {
    pub name: Option<&'a str>,
    pub ty: Type<'a>,
}

pub(super) const TOO_DEEP: &str = "types contain each other in a cycle, or nest more than 256 deep";

/// `Iterator::any`, for a test that reads DWARF.
pub(super) fn any<T>(items: impl IntoIterator<Item = T>, mut test: impl FnMut(T) -> Result<bool>) -> Result<bool> {
    items.into_iter().try_fold(false, |found, item| Ok(found || test(item)?))
}

impl<'a> Type<'a> {
    /// The type of a variable, member or parameter, or the result of a function.
    pub fn of(node: Node<'a>) -> Result<Self> {
        if node.has(dw::DW_AT_type) {
            return node.follow(dw::DW_AT_type).map(Self);
        }
        let typed = node.lineage()?.into_iter().find(|node| node.has(dw::DW_AT_type));
        typed.map_or(Ok(Self(None)), Self::of)
    }

    /// The type that an entry describes.
    pub fn at(node: Node<'a>) -> Self {
        Self(Some(node))
    }

    /// Visits each typedef and qualifier, and returns the entry beneath them.
    pub(super) fn peel(self, mut visit: impl FnMut(Node<'a>)) -> Result<Option<Node<'a>>> {
        let mut next = self.0;
        for _ in 0..MAX_DEPTH {
            let Some(node) = next else { return Ok(None) };
            next = match node.tag() {
                dw::DW_TAG_typedef
                | dw::DW_TAG_template_alias
                | dw::DW_TAG_const_type
                | dw::DW_TAG_volatile_type
                | dw::DW_TAG_restrict_type
                | dw::DW_TAG_atomic_type => {
                    visit(node);
                    node.follow(dw::DW_AT_type)?
                }
                _ if node.has(dw::DW_AT_signature) => node.follow(dw::DW_AT_signature)?,
                _ => return Ok(next),
            };
        }
        bail!(TOO_DEEP)
    }

    /// The entry under the typedefs and qualifiers; `None` for `void`.
    pub fn bare(self) -> Result<Option<Node<'a>>> {
        self.peel(|_| ())
    }

    /// The entry that names the type: itself, or for `typedef struct {...} name` the typedef.
    pub fn namer(self) -> Result<Option<Node<'a>>> {
        let mut typedef = None;
        let bare = self.peel(|node| typedef = Some(node).filter(|node| node.has(dw::DW_AT_name)).or(typedef))?;
        let (Some(bare), Some(typedef)) = (bare, typedef) else { return Ok(bare.filter(|it| it.has(dw::DW_AT_name))) };
        if bare.has(dw::DW_AT_name) {
            return Ok(Some(bare));
        }
        // Any template that a lambda is passed to may have a typedef for it.
        let holder = |node: Node| node.parent().map(|parent| parent.map(Node::tag));
        Ok((holder(typedef)? == holder(bare)? || holder(bare)?.is_none()).then_some(typedef))
    }

    /// The name that [`Self::namer`] gives.
    pub fn label(self) -> Result<Option<&'a str>> {
        Ok(self.namer()?.and_then(Node::name))
    }

    pub fn kind(self) -> Result<Kind<'a>> {
        let Some(node) = self.bare()? else { return Ok(Kind::Void) };
        Ok(match node.tag() {
            dw::DW_TAG_base_type => Kind::Scalar(Scalar::of(node)),
            dw::DW_TAG_pointer_type | dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type => {
                Kind::Pointer(Self::of(node)?)
            }
            dw::DW_TAG_ptr_to_member_type => Kind::MemberPointer(Self::of(node)?),
            dw::DW_TAG_array_type => Kind::Array(Array::of(node)?),
            dw::DW_TAG_enumeration_type => Kind::Enum(Enumeration(node)),
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type => Kind::Record(Record(node)),
            dw::DW_TAG_subroutine_type | dw::DW_TAG_subprogram => Kind::Function(node),
            _ => Kind::Other(node),
        })
    }

    /// What is left under all arrays, and the length of each.
    pub fn element(self) -> Result<(Self, Vec<Option<u64>>)> {
        let (mut element, mut counts) = (self, Vec::new());
        for _ in 0..MAX_DEPTH {
            match element.kind()? {
                Kind::Array(array) if !array.is_vector => {
                    counts.extend(array.counts);
                    element = array.element;
                }
                _ => return Ok((element, counts)),
            }
        }
        bail!(TOO_DEEP)
    }

    /// In bytes; `None` for `void`, functions, open arrays and types that nothing defines.
    pub fn size(self) -> Result<Option<u64>> {
        let (element, counts) = self.element()?;
        let times = |size, counts: &[Option<u64>]| counts.iter().try_fold(size, |size: u64, &n| size.checked_mul(n?));
        let stated = |node: Node| node.number(dw::DW_AT_byte_size);
        let size = match element.kind()? {
            Kind::Void | Kind::Function(_) => None,
            Kind::Scalar(scalar) => Some(scalar.size),
            // Rust describes the type of a function item as a pointer of no size.
            Kind::Pointer(_) => element.bare()?.and_then(stated).or(Some(8)),
            Kind::MemberPointer(target) => Some(if matches!(target.kind()?, Kind::Function(_)) { 16 } else { 8 }),
            Kind::Array(vector) => vector.element.bare()?.and_then(stated).and_then(|size| times(size, &vector.counts)),
            Kind::Enum(enumeration) => Some(enumeration.scalar()?.size),
            Kind::Record(record) => record.definition()?.map(Record::size),
            Kind::Other(node) => stated(node).or(Some(8)),
        };
        Ok(size.and_then(|size| times(size, &counts)))
    }

    /// DWARF states an alignment only where the source does, and never says `packed`: that shows
    /// only where it moves a field or trims the size.
    pub fn alignment(self) -> Result<u64> {
        self.alignment_within(&mut FxHashMap::default(), 0)
    }

    fn alignment_within(self, known: &mut FxHashMap<Self, u64>, depth: usize) -> Result<u64> {
        ensure!(depth < MAX_DEPTH, TOO_DEEP);
        if let Some(&alignment) = known.get(&self) {
            return Ok(alignment);
        }
        let mut of_typedef = None;
        let bare = self.peel(|node| of_typedef = of_typedef.or(node.number(dw::DW_AT_alignment)))?;
        let natural = match self.kind()? {
            Kind::Array(array) if !array.is_vector => array.element.alignment_within(known, depth + 1)?,
            Kind::Scalar(Scalar { class: ScalarClass::Complex | ScalarClass::ComplexX87, size }) => size / 2,
            Kind::MemberPointer(_) => 8,
            Kind::Record(record) => {
                let record = record.definition()?.unwrap_or(record);
                let (mut widest, mut is_packed) = (1, false);
                for field in record.layout()?.fields {
                    let own = field.alignment.map_or_else(|| field.ty.alignment_within(known, depth + 1), Ok)?.max(1);
                    let misplaced = field.bit_size.is_none() && !field.offset().is_multiple_of(own);
                    is_packed |= misplaced || !record.size().is_multiple_of(own);
                    widest = widest.max(own);
                }
                if is_packed { 1 } else { widest }
            }
            _ => self.size()?.unwrap_or(1),
        };
        let stated = bare.and_then(|node| node.number(dw::DW_AT_alignment));
        let alignment = of_typedef.unwrap_or(natural.max(stated.unwrap_or(1))).clamp(1, 1 << 32);
        known.insert(self, alignment);
        Ok(alignment)
    }
}

impl Scalar {
    fn of(node: Node) -> Self {
        let size = node.number(dw::DW_AT_byte_size).unwrap_or(0);
        let is_ieee = || node.name().is_some_and(|name| name.contains("128"));
        let class = match node.value(dw::DW_AT_encoding) {
            Some(AttributeValue::Encoding(encoding)) => match encoding {
                dw::DW_ATE_boolean => ScalarClass::Bool,
                dw::DW_ATE_signed | dw::DW_ATE_signed_char => ScalarClass::Signed,
                dw::DW_ATE_unsigned | dw::DW_ATE_unsigned_char | dw::DW_ATE_UTF => ScalarClass::Unsigned,
                dw::DW_ATE_float if size == 16 && !is_ieee() => ScalarClass::X87,
                dw::DW_ATE_float => ScalarClass::Float,
                dw::DW_ATE_complex_float if size == 32 && !is_ieee() => ScalarClass::ComplexX87,
                dw::DW_ATE_complex_float => ScalarClass::Complex,
                other => ScalarClass::Other(other.0),
            },
            _ => ScalarClass::Other(0),
        };
        Self { class, size }
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class, ScalarClass::Signed | ScalarClass::Unsigned)
    }

    /// The number that the low bytes of `bits` stand for.
    pub fn value(self, bits: u128) -> i128 {
        let unused = 128 - 8 * self.size.clamp(1, 16) as u32;
        match self.class {
            ScalarClass::Signed => (bits << unused) as i128 >> unused,
            _ => (bits << unused >> unused) as i128,
        }
    }
}

impl<'a> Array<'a> {
    fn of(node: Node<'a>) -> Result<Self> {
        let count = |range: Node| {
            let from_bound = || Some(range.number(dw::DW_AT_upper_bound)?.wrapping_add(1));
            range.number(dw::DW_AT_count).or_else(from_bound).filter(|&count| count != u64::MAX)
        };
        let ranges = node.children()?.into_iter().filter(|child| child.tag() == dw::DW_TAG_subrange_type);
        let counts: Vec<_> = ranges.map(count).collect();
        ensure!(counts.len() < MAX_DEPTH, TOO_DEEP);
        Ok(Self { element: Type::of(node)?, counts, is_vector: node.flag(dw::DW_AT_GNU_vector) })
    }
}

impl<'a> Enumeration<'a> {
    /// How its values are stored.
    pub fn scalar(self) -> Result<Scalar> {
        let base = Type::of(self.0)?.bare()?.map(Scalar::of);
        let size = self.0.number(dw::DW_AT_byte_size).or(base.map(|base| base.size)).unwrap_or(4);
        Ok(Scalar { class: base.map_or(ScalarClass::Signed, |base| base.class), size })
    }

    pub fn enumerators(self) -> Result<Vec<(&'a str, i128)>> {
        let scalar = self.scalar()?;
        let read = |node: Node<'a>| Some((node.name()?, scalar.value(node.wide_number(dw::DW_AT_const_value)?)));
        Ok(self.0.children()?.into_iter().filter(|node| node.tag() == dw::DW_TAG_enumerator).filter_map(read).collect())
    }
}

impl<'a> Signature<'a> {
    /// Of a function or a function type. A clone has the signature that the source gives.
    pub fn of(function: Node<'a>) -> Result<Self> {
        let origin = function.origin()?;
        let stated = function.lineage()?.into_iter().find_map(|node| node.number(dw::DW_AT_calling_convention));
        let (result, convention) = (Type::of(function)?, stated.map_or(dw::DW_CC_normal, |code| dw::DwCc(code as u8)));
        let mut signature = Self { result, parameters: Vec::new(), variadic: false, is_prototype: true, convention };
        signature.add_parameters(origin)?;
        // A definition may leave out unused parameters that its declaration has.
        if let Some(declaration) = origin.follow(dw::DW_AT_specification)? {
            let defined = std::mem::take(&mut signature.parameters);
            signature.add_parameters(declaration)?;
            if defined.len() >= signature.parameters.len() {
                signature.parameters = defined;
            }
        }
        if !origin.flag(dw::DW_AT_prototyped) && signature.parameters.is_empty() && origin.language()? == Language::C {
            signature.is_prototype = origin.tag() == dw::DW_TAG_subprogram && !origin.flag(dw::DW_AT_declaration);
            signature.variadic = false;
        }
        Ok(signature)
    }

    fn add_parameters(&mut self, parent: Node<'a>) -> Result<()> {
        for child in parent.children()? {
            match child.tag() {
                dw::DW_TAG_unspecified_parameters => self.variadic = true,
                dw::DW_TAG_GNU_formal_parameter_pack => self.add_parameters(child)?,
                // gcc describes all variants of a constructor as one, with the hidden parameters of each.
                dw::DW_TAG_formal_parameter if child.flag(dw::DW_AT_artificial) && !self.parameters.is_empty() => {}
                dw::DW_TAG_formal_parameter => {
                    self.parameters.push(Parameter { name: child.name(), ty: Type::of(child)? });
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The result, then the parameters.
    pub fn types(&self) -> impl Iterator<Item = Type<'a>> {
        [self.result].into_iter().chain(self.parameters.iter().map(|parameter| parameter.ty))
    }
}
