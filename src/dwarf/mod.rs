//! DWARF, read lazily: a unit is opened, and then indexed, only when a question needs it.
//!
//! [`DebugFiles`] finds the files, and [`DebugInfo`] answers questions with [`Entity`] values. A
//! [`Node`] is one raw entry, for the code that reads types.

mod debuginfod;
mod entity;
mod files;
mod index;
mod lines;
mod locations;
mod lookup;
mod node;
mod pieces;
mod sections;
mod sieve;
mod split;
mod unit;

pub use entity::{Die, Entity, Inlining, Storage, UNNAMED};
pub use files::{DebugFiles, Search};
pub use lines::LineRow;
pub use locations::Location;
pub use node::Node;
pub use pieces::Flag;
pub use unit::{Language, UnitId, UnitInfo};

use crate::address::{FileAddress, Span};
use anyhow::{Context, Result, anyhow};
use goblin::elf::section_header::SHF_EXECINSTR;
use rustc_hash::{FxHashMap, FxHashSet};
use sections::Sections;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use unit::{Slot, UnitRef};

type Reader<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

fn reader(bytes: &[u8]) -> Reader<'_> {
    Reader::new(bytes, gimli::LittleEndian)
}

/// The longest chain of references, and the deepest nesting of entries or types, that is followed.
pub const MAX_DEPTH: usize = 256;

/// The debug information of one program or library.
pub struct DebugInfo {
    files: DebugFiles,
    /// Every unit that can be listed without opening more files, in the order of its section.
    slots: Vec<Slot>,
    /// Which slots are from the main file's `.debug_info`, and which from that of dwz's common file.
    main: Range<usize>,
    supplement: Range<usize>,
    common_strings: bytes::Bytes,
    type_units: FxHashMap<u64, UnitId>,
    package: split::Package,
    /// Linkers leave the entries of discarded code in place, with addresses outside this span.
    code: Span,
    /// How often all units have been searched.
    searches: AtomicUsize,
    listed_ranges: Lazy<SpanMap<UnitId>>,
    unlisted_ranges: Lazy<SpanMap<UnitId>>,
}

impl DebugInfo {
    /// `None` if the files hold no DWARF.
    pub fn new(files: &DebugFiles) -> Result<Option<Self>> {
        let Some(binary) = files.with_dwarf() else {
            return Ok(None);
        };
        Self::list_units(files).with_context(|| damaged(binary)).map(Some)
    }

    fn list_units(files: &DebugFiles) -> Result<Self> {
        let mut slots = Vec::new();
        let mut add = |all: Vec<(sections::Kind, Sections)>| -> Result<Range<usize>> {
            let mut of_info = None;
            for (kind, sections) in all {
                let start = slots.len();
                slots.extend(Slot::list(sections, kind)?);
                of_info.get_or_insert(start..slots.len());
            }
            Ok(of_info.unwrap_or_default())
        };
        let read = |binary: Option<_>| binary.map(Sections::read).transpose().map(Option::unwrap_or_default);
        let main = add(read(files.with_dwarf())?)?;
        let common = read(files.supplement())?;
        let common_strings = common.first().map(|(_, sections)| sections.str.clone()).unwrap_or_default();
        let supplement = add(common)?;
        let signatures = slots.iter().zip(0..).filter_map(|(slot, id)| Some((slot.signature()?, UnitId(id))));
        let code = files.module().sections().iter().filter(|section| section.has(SHF_EXECINSTR));
        let code = code.map(|section| section.span());
        let code = code.reduce(|a, b| Span { start: a.start.min(b.start), end: a.end.max(b.end) });
        Ok(Self {
            type_units: signatures.collect(),
            package: split::Package::default(),
            code: code.unwrap_or(Span::new(FileAddress(1), i64::MAX as u64)),
            files: files.clone(),
            slots,
            main,
            supplement,
            common_strings,
            searches: AtomicUsize::new(0),
            listed_ranges: Lazy::default(),
            unlisted_ranges: Lazy::default(),
        })
    }

    pub fn files(&self) -> &DebugFiles {
        &self.files
    }

    /// Every unit, including those that hold only types or what dwz found to be common.
    pub fn units(&self) -> impl Iterator<Item = UnitId> + use<> {
        (0..self.slots.len() as u32).map(UnitId)
    }

    /// Reads ahead of need the unit that is nearly all of an amalgamation. A failure comes out when the unit is asked.
    pub fn index_dominant_unit(&self) {
        let total: usize = self.slots.iter().map(|slot| slot.bytes.len()).sum();
        let dominant = self.units().find(|&id| self.slot(id).bytes.len() > total - total / 8);
        let _ = dominant.map(|id| self.open(id)?.index().map(drop));
    }

    /// The unit whose code covers `address`.
    pub fn unit_at(&self, address: FileAddress) -> Result<Option<UnitId>> {
        self.naming_file(|| {
            let listed = self.listed_ranges.get(|| self.read_aranges())?;
            match listed.get(address) {
                Some(unit) => Ok(Some(unit)),
                None => Ok(self.unlisted_ranges.get(|| self.read_unit_ranges(listed))?.get(address)),
            }
        })
    }

    fn read_aranges(&self) -> Result<SpanMap<UnitId>> {
        let mut spans = Vec::new();
        let section = self.slots.first().map_or(&[][..], |slot| &slot.sections.aranges);
        let mut headers = gimli::DebugAranges::from(reader(section)).headers();
        while let Some(header) = headers.next()? {
            let Some(unit) = self.slot_at(self.main.clone(), header.debug_info_offset().0) else { continue };
            let mut entries = header.entries();
            while let Some(entry) = entries.next()? {
                spans.extend(self.live(entry.range()).map(|span| (span, unit)));
            }
        }
        Ok(SpanMap::new(spans))
    }

    /// clang writes no `.debug_aranges`, and a program may mix its units with gcc's.
    fn read_unit_ranges(&self, listed: &SpanMap<UnitId>) -> Result<SpanMap<UnitId>> {
        let known: FxHashSet<UnitId> = listed.iter().map(|(_, unit)| unit).collect();
        let mut spans = Vec::new();
        for id in self.units().take(self.main.end).filter(|id| !known.contains(id)) {
            if self.slot(id).signature().is_none() {
                spans.extend(self.skeleton(id)?.root()?.spans()?.into_iter().map(|span| (span, id)));
                anyhow::ensure!(spans.len() as u64 <= self.code.len(), "units overlap without end");
            }
        }
        Ok(SpanMap::new(spans))
    }

    fn live(&self, range: gimli::Range) -> Option<Span> {
        let span = Span { start: FileAddress(range.begin), end: FileAddress(range.end) };
        (self.code.contains(span.start) && !span.is_empty()).then_some(span)
    }

    fn slot(&self, id: UnitId) -> &Slot {
        &self.slots[id.0 as usize]
    }

    /// Of the slots `among`, the last that starts at or before this offset in their section.
    fn slot_at(&self, among: Range<usize>, offset: usize) -> Option<UnitId> {
        let before = self.slots[among.clone()].partition_point(|slot| slot.start <= offset);
        Some(UnitId((among.start + before.checked_sub(1)?) as u32))
    }

    /// The unit as the main file has it: for split DWARF, only a skeleton.
    fn skeleton(&self, id: UnitId) -> Result<UnitRef<'_>> {
        self.slot(id).open(self, id)
    }

    fn open(&self, id: UnitId) -> Result<UnitRef<'_>> {
        let skeleton = self.skeleton(id)?;
        Ok(split::full_unit(skeleton)?.unwrap_or(skeleton))
    }

    /// Runs `read`, and says which file is at fault if it fails.
    pub fn naming_file<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().map_err(|error| match error.is::<Damaged>() {
            true => error,
            false => error.context(damaged(self.files.with_dwarf().unwrap_or(self.files.module()))),
        })
    }
}

/// The context of every error that bad DWARF causes.
#[derive(Debug)]
struct Damaged(std::path::PathBuf);

fn damaged(binary: &crate::elf::Binary) -> Damaged {
    Damaged(binary.path().into())
}

impl std::fmt::Display for Damaged {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "cannot read the debug info of {}", self.0.display())
    }
}

/// A value that is computed once; a failure is remembered too.
struct Lazy<T>(OnceLock<Result<T, String>>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> Lazy<T> {
    fn is_known(&self) -> bool {
        self.0.get().is_some()
    }

    fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let made = self.0.get_or_init(|| make().map_err(|error| format!("{error:#}")));
        made.as_ref().map_err(|message| anyhow!("{message}"))
    }
}

/// Values by span. Spans are disjoint, or equal where a linker folded code.
#[derive(Default)]
struct SpanMap<T>(Vec<(Span, T)>);

impl<T: Copy> SpanMap<T> {
    fn new(mut entries: Vec<(Span, T)>) -> Self {
        entries.sort_by_key(|(span, _)| span.start);
        Self(entries)
    }

    fn get(&self, address: FileAddress) -> Option<T> {
        self.all(address).next()
    }

    fn all(&self, address: FileAddress) -> impl Iterator<Item = T> {
        let before = &self.0[..self.0.partition_point(|(span, _)| span.start <= address)];
        let start = before.last().map(|(span, _)| span.start);
        let nearest = &before[before.partition_point(|(span, _)| Some(span.start) < start)..];
        nearest.iter().filter(move |(span, _)| span.contains(address)).map(|&(_, value)| value)
    }

    fn iter(&self) -> impl Iterator<Item = (Span, T)> {
        self.0.iter().copied()
    }
}
