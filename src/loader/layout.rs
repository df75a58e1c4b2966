//! Where an image goes, and the bytes that go there.

use crate::address::{FileAddress, Span};
use crate::plan::{Access, Field, Fixup, Image, Segment, Value};
use anyhow::{Context, Result, ensure};
use hotfix_injector::{Address, PAGE, Process, Protection, Region, Tracer, free_near};
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;

pub struct Layout<'a> {
    image: &'a Image,
    /// Sorted. Pages that are never written cost nothing, so neighbours with one access are joined.
    segments: Vec<Segment>,
    /// A writable page for the unwinders' records of the image.
    scratch: Span,
}

impl<'a> Layout<'a> {
    pub fn new(image: &'a Image) -> Result<Self> {
        let end = image.segments.last().map_or(FileAddress(0), |last| last.span.end);
        let scratch = Span::new(end, PAGE);
        let mut segments: Vec<Segment> = Vec::new();
        for &segment in image.segments.iter().chain([&Segment { span: scratch, access: Access::ReadWrite }]) {
            let Span { start, end } = segment.span;
            let in_order = segments.last().is_none_or(|last| last.span.end <= start) && start <= end;
            ensure!(in_order && (start.0 | end.0).is_multiple_of(PAGE), "the patch's segments are damaged");
            match segments.last_mut() {
                Some(last) if last.access == segment.access => last.span.end = end,
                _ if start == end => {}
                _ => segments.push(segment),
            }
        }
        ensure!(image.alignment == 0 || image.alignment.is_power_of_two(), "the patch's alignment is damaged");
        Ok(Self { image, segments, scratch })
    }

    fn span(&self) -> Span {
        Span { start: self.segments[0].span.start, end: self.scratch.end }
    }

    pub fn scratch(&self, bias: Address) -> Address {
        bias + self.scratch.start.0
    }

    /// Returns the bias.
    pub fn map(&self, tracer: &Tracer, module: &Range<Address>, label: &str) -> Result<Address> {
        let low_addresses = self.image.fixups.iter().any(|fixup| fixup.field == Field::Absolute32);
        let near = if low_addresses { Address(0)..module.end } else { module.clone() };
        let mut tries = 0..8;
        loop {
            let mappings = if tries.start == 0 { tracer.known_mappings()? } else { tracer.mappings()? };
            let slack = self.image.alignment.saturating_sub(PAGE);
            let start = free_near(&mappings, &near, self.span().len().saturating_add(slack))
                .context("the process has no room for the patch within 2 GiB of the code that it fixes")?;
            let bias = (start - self.span().start.0 + slack).align_down(PAGE + slack);
            let start = bias + self.span().start.0;
            let regions: Vec<_> = self.segments.iter().map(|segment| region(bias, segment)).collect();
            // Profilers know a mapping by its name alone, and versions of a patch have one label.
            match tracer.map(&format!("{label}@{:x}", start.0), &regions) {
                // The target maps memory of its own meanwhile.
                Err(error) if is_taken(&error) && tries.next().is_some() => {}
                outcome => return outcome.map(|_| bias),
            }
        }
    }

    pub fn unmap(&self, tracer: &Tracer, bias: Address) -> Result<()> {
        let range = |segment: &Segment| segment.span.at(bias);
        tracer.unmap(&Vec::from_iter(self.segments.iter().map(range)))
    }

    pub fn write(&self, process: &Process, bias: Address, value_of: impl Fn(Value) -> Result<u64>) -> Result<()> {
        let mut pages = Pages { layout: self, pages: BTreeMap::new() };
        for chunk in &self.image.chunks {
            pages.put(chunk.start, &chunk.bytes)?;
        }
        for fixup in &self.image.fixups {
            let (bytes, width) = encode(fixup, value_of(fixup.value)?, bias).with_context(|| {
                format!("what the patch refers to at {} is more than 2 GiB away; compile it with -fPIC", fixup.at)
            })?;
            pages.put(fixup.at, &bytes[..width])?;
        }
        let mut used = pages.pages.iter().filter(|(_, bytes)| **bytes != [0; PAGE as usize]);
        used.try_for_each(|(page, bytes)| process.write(bias + page * PAGE, bytes))
    }
}

fn region(bias: Address, segment: &Segment) -> Region {
    let protection = match segment.access {
        Access::Read => Protection::READ,
        Access::ReadExecute => Protection::READ_EXECUTE,
        Access::ReadWrite => Protection::READ_WRITE,
    };
    Region { start: Some(bias + segment.span.start.0), len: segment.span.len(), protection }
}

fn is_taken(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::AlreadyExists)
}

/// A field's bytes and their number, if the value fits.
fn encode(fixup: &Fixup, value: u64, bias: Address) -> Option<([u8; 8], usize)> {
    let target = Address(value).offset(fixup.addend);
    let narrow = match fixup.field {
        Field::Absolute64 => return Some((target.0.to_le_bytes(), 8)),
        Field::Absolute32 => i32::try_from(target.0).ok()?,
        Field::Relative32 => i32::try_from(target.since(bias + fixup.at.0)).ok()?,
    };
    Some((i64::from(narrow).to_le_bytes(), 4))
}

/// The pages of an image that hold anything, by number.
struct Pages<'l> {
    layout: &'l Layout<'l>,
    pages: BTreeMap<u64, Vec<u8>>,
}

impl Pages<'_> {
    fn put(&mut self, mut at: FileAddress, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            // Between the segments may lie memory that is the target's.
            let segments = &self.layout.segments;
            let segment = segments.get(segments.partition_point(|segment| segment.span.end <= at));
            ensure!(segment.is_some_and(|segment| segment.span.contains(at)), "the patch is damaged at {at}");
            let page = self.pages.entry(at.0 / PAGE).or_insert_with(|| vec![0; PAGE as usize]);
            let room = &mut page[(at.0 % PAGE) as usize..];
            let (now, later) = bytes.split_at(bytes.len().min(room.len()));
            room[..now.len()].copy_from_slice(now);
            (at, bytes) = (at.offset(now.len() as i64), later);
        }
        Ok(())
    }
}
