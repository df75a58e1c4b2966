//! Plans what a probe copies of a call, and reads the values back from its record.
//!
//! All that is shown is copied while the call is being made. Memory that was read later might have changed.

use super::arguments::{Byte, Operand};
use super::decode::{Decoder, Limits, Memory, from};
use super::path::Spot;
use super::shape::{DEEPEST, Form, Shape};
use super::value::Value;
use hotfix_agent::probe::board::field;
use hotfix_agent::probe::program::{KEPT, STEPS, Step};
use hotfix_injector::Address;
use std::collections::VecDeque;

/// Each pointer costs the target a system call.
const MOST_POINTERS: usize = 32;
const LARGEST_BLOCK: u64 = 4096;
const LARGEST_RECORD: usize = 2048;

/// The steps that fill one probe's records.
pub struct Capture {
    pub steps: Vec<Step>,
    /// The length of a record so far.
    pub words: usize,
    /// Whether any pointer was left alone because the record was full.
    pub is_short: bool,
}

/// Part of a value, yet to be searched for pointers.
struct Pending<'s, 'a> {
    shape: &'s Shape<'a>,
    bytes: Vec<Byte>,
    depth: u32,
    nesting: usize,
}

impl Capture {
    /// `kept` is the place of the word that the return will need.
    pub fn new(kept: Option<u32>) -> Self {
        let mut capture = Self { steps: Vec::new(), words: field::VALUES, is_short: false };
        kept.map(|place| capture.copy(place));
        capture
    }

    /// Adds the steps for some values, and gives the place in the record of each one's root.
    pub fn add(&mut self, values: &[(&Operand, Spot)], limits: Limits) -> Vec<Vec<Byte>> {
        let first = self.steps.len();
        let roots: Vec<_> = values.iter().map(|(operand, _)| self.copy_all(&operand.bytes, first)).collect();
        let mut pending = VecDeque::new();
        for ((_, spot), root) in values.iter().zip(&roots) {
            let start = from(root, spot.offset).to_vec();
            let bytes =
                spot.reads(limits).fold(start, |pointer, (offset, length)| self.follow(&pointer, offset, length));
            if spot.as_text {
                self.follow(&bytes, 0, limits.length + 1);
            } else {
                pending.push_back(Pending { shape: spot.shape, bytes, depth: limits.depth, nesting: 0 });
            }
        }
        // Breadth first, so that one large argument does not crowd out the others.
        for _ in 0..10_000 {
            let Some(next) = pending.pop_front() else { break };
            pending.extend(self.parts_of(&next, limits).into_iter().filter(|part| !part.bytes.is_empty()));
        }
        roots
    }

    fn parts_of<'s, 'a>(&mut self, whole: &Pending<'s, 'a>, limits: Limits) -> Vec<Pending<'s, 'a>> {
        let Pending { shape, ref bytes, depth, nesting } = *whole;
        let part = |shape: &'s Shape<'a>, bytes: &[Byte], depth| {
            let bytes = bytes.iter().copied().take(shape.size as usize).collect();
            Pending { shape, bytes, depth, nesting: nesting + 1 }
        };
        let elements = |element: &'s Shape<'a>, bytes: &[Byte]| {
            let each = bytes.chunks(element.size.max(1) as usize).take(limits.elements() as usize);
            each.map(|bytes| part(element, bytes, depth)).collect()
        };
        match shape.form() {
            _ if nesting == DEEPEST => Vec::new(),
            Form::Struct(members) => members.iter().map(|it| part(&it.shape, from(bytes, it.offset), depth)).collect(),
            // Which variant it is shows only later. A read through what turns out to be no pointer does no harm.
            Form::Variants(_, variants) => variants.iter().map(|variant| part(&variant.shape, bytes, depth)).collect(),
            Form::Array(element, _) if element.size >= 8 => elements(element, bytes),
            Form::Pointer(target) if target.is_char() => {
                self.follow(bytes, 0, limits.length + 1);
                Vec::new()
            }
            Form::Pointer(target) if depth > 0 => vec![part(target, &self.follow(bytes, 0, target.size), depth - 1)],
            Form::Sequence(sequence) => {
                let contents = self.follow(from(bytes, sequence.pointer), 0, sequence.most_bytes(limits));
                sequence.element.as_ref().map(|element| elements(element, &contents)).unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    /// Copies the words of the frame that hold `bytes`, unless a step from `first` on has.
    fn copy_all(&mut self, bytes: &[Byte], first: usize) -> Vec<Byte> {
        let mut copy = |byte| {
            let Byte::At(offset) = byte else { return byte };
            if offset / 8 == KEPT {
                return Byte::At(8 * field::VALUES as u32 + offset % 8);
            }
            let done = self.steps[first..].iter().find(|step| step.from == offset / 8).map(|step| step.to);
            done.or_else(|| self.copy(offset / 8)).map_or(Byte::Unknown, |word| Byte::At(word * 8 + offset % 8))
        };
        bytes.iter().map(|&byte| copy(byte)).collect()
    }

    /// Copies a word of the frame, and gives its index in the record.
    pub fn copy(&mut self, place: u32) -> Option<u32> {
        let has_room = self.steps.len() < STEPS;
        self.is_short |= !has_room;
        has_room.then(|| self.push(Step { from: place, ..Step::default() }))
    }

    /// Copies what a pointer in the record points to, and gives the place of the copy; none if it cannot.
    fn follow(&mut self, pointer: &[Byte], offset: u64, length: u64) -> Vec<Byte> {
        let length = length.min(LARGEST_BLOCK) as u32;
        let (Some(from), Ok(offset), 1..) = (Byte::run(pointer, 8), offset.try_into(), length) else {
            return Vec::new();
        };
        let covers = |step: &&Step| (step.from, step.offset) == (from, offset) && step.length >= length;
        let to = match self.steps.iter().find(covers) {
            Some(step) => step.to,
            None if self.has_room_for(length) => self.push(Step { from, to: 0, offset, length }),
            None => {
                self.is_short = true;
                return Vec::new();
            }
        };
        Byte::at(Some(to + 1), length.into())
    }

    fn has_room_for(&self, length: u32) -> bool {
        let pointers = self.steps.iter().filter(|step| step.length > 0).count();
        self.steps.len() < STEPS && pointers < MOST_POINTERS && self.words + (length as usize) / 8 < LARGEST_RECORD
    }

    pub fn push(&mut self, step: Step) -> u32 {
        let to = self.words as u32;
        self.words += 1 + step.length.div_ceil(8) as usize;
        self.steps.push(Step { to, ..step });
        to
    }
}

/// A record, and the steps that filled it.
pub struct Captured<'r> {
    pub steps: &'r [Step],
    pub bytes: &'r [u8],
    /// Whether the target could follow pointers at all.
    pub may_read: bool,
}

impl Captured<'_> {
    pub fn value(&self, spot: &Spot, root: &[Byte], limits: Limits) -> Value {
        let resolve = |&byte| match byte {
            Byte::Unknown => None,
            Byte::Known(value) => Some(value),
            Byte::At(offset) => self.bytes.get(offset as usize).copied(),
        };
        Decoder::new(self, limits).spot(spot, &Vec::from_iter(root.iter().map(resolve)))
    }

    pub fn word_at(&self, offset: u32) -> u64 {
        from(self.bytes, offset.into()).first_chunk().copied().map_or(0, u64::from_le_bytes)
    }
}

impl Memory for Captured<'_> {
    fn fetch(&self, address: Address, length: u64) -> Option<Vec<u8>> {
        let reads = self.steps.iter().filter(|step| step.length > 0 && self.may_read);
        let here = reads.filter(|step| Address(self.word_at(step.from)) + step.offset.into() == address);
        let step = here.max_by_key(|step| step.length)?;
        let count = self.word_at(step.to * 8).min(step.length.into()).min(length);
        from(self.bytes, u64::from(step.to + 1) * 8).get(..count as usize).map(Vec::from)
    }
}
