//! Units: listing them, opening one, and what its root entry says.

use super::index::Index;
use super::lines::LineTable;
use super::sections::{Kind, Sections};
use super::split::SplitFile;
use super::{DebugInfo, Lazy, Node, Reader, reader};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use gimli::{AttributeValue, Encoding, UnitHeader, UnitType, constants as dw};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A unit of one [`DebugInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnitId(pub(super) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cpp,
    Rust,
    Assembly,
    Other,
}

/// How a unit was compiled.
#[derive(Clone, Debug)]
pub struct UnitInfo {
    /// The source file as the compiler was given it; `<artificial>` for gcc's link-time units.
    pub file: String,
    /// The folder in which the compiler ran.
    pub folder: String,
    /// The compiler and its version. gcc adds its flags.
    pub producer: String,
    pub language: Language,
    /// False for `-g1`, line tables only, assembly, and a split unit whose file is missing.
    pub has_types: bool,
    pub optimised: bool,
    /// The `.dwo` file that holds the unit, if none for this build was found.
    pub missing: Option<String>,
}

/// A unit of which only the header has been read.
pub(super) struct Slot {
    pub sections: Arc<Sections>,
    /// The header's offset in its section.
    pub start: usize,
    /// The whole unit, so that an entry's offset is an index into it.
    pub bytes: Bytes,
    pub encoding: Encoding,
    pub kind: UnitType<usize>,
    pub header_size: usize,
    abbreviations: Arc<AbbreviationTable>,
    unit: Lazy<Unit>,
}

/// dwz and type units share one table between many units.
struct AbbreviationTable {
    bytes: Bytes,
    parsed: Lazy<Arc<gimli::Abbreviations>>,
}

/// An open unit.
pub(super) struct Unit {
    pub abbreviations: Arc<gimli::Abbreviations>,
    pub bases: Bases,
    pub index: Lazy<Index>,
    pub lines: LineTable,
    pub split: Lazy<Option<SplitFile>>,
}

/// Where a unit's share of each indexed table starts.
#[derive(Clone, Copy, Default)]
pub(super) struct Bases {
    pub str_offsets: usize,
    pub addr: usize,
    pub rnglists: usize,
    /// DWARF 4's base for the ranges of a skeleton's split unit.
    pub split_ranges: usize,
}

#[derive(Clone, Copy)]
pub(super) struct UnitRef<'a> {
    pub info: &'a DebugInfo,
    /// For all that a split file holds, that of its skeleton.
    pub id: UnitId,
    pub slot: &'a Slot,
    pub unit: &'a Unit,
}

impl Slot {
    pub fn list(sections: Sections, kind: Kind) -> Result<Vec<Self>> {
        let sections = Arc::new(sections);
        let mut headers = Vec::new();
        let mut info = gimli::DebugInfo::from(reader(&sections.units)).units();
        let mut types = gimli::DebugTypes::from(reader(&sections.units)).units();
        while let Some(header) =
            if kind == Kind::Info { info.next() } else { types.next() }.context("bad unit header")?
        {
            ensure!(header.address_size() == 8, "a unit has {}-byte addresses", header.address_size());
            ensure!(header.length_including_self() <= u32::MAX as usize, "a unit is larger than 4 GiB");
            headers.push(header);
        }
        let tables = abbreviation_tables(&sections.abbrev, &headers)?;
        let mut start = 0;
        let slots = headers.iter().map(|header| {
            let range = start..start + header.length_including_self();
            start = range.end;
            Self {
                sections: sections.clone(),
                start: range.start,
                bytes: sections.units.slice(range),
                encoding: header.encoding(),
                kind: header.type_(),
                header_size: header.header_size(),
                abbreviations: tables[&header.debug_abbrev_offset().0].clone(),
                unit: Lazy::default(),
            }
        });
        Ok(slots.collect())
    }

    /// A type unit's signature.
    pub fn signature(&self) -> Option<u64> {
        self.defined_type().map(|(signature, _)| signature)
    }

    /// A type unit's signature, and the offset of its type.
    pub fn defined_type(&self) -> Option<(u64, usize)> {
        match self.kind {
            UnitType::Type { type_signature, type_offset } | UnitType::SplitType { type_signature, type_offset } => {
                Some((type_signature.0, type_offset.0))
            }
            _ => None,
        }
    }

    pub fn header(&self) -> UnitHeader<Reader<'_>> {
        UnitHeader::new(
            self.encoding,
            self.bytes.len() - usize::from(self.encoding.format.initial_length_size()),
            self.kind,
            gimli::DebugAbbrevOffset(0),
            gimli::DebugInfoOffset(self.start).into(),
            reader(&self.bytes[self.header_size..]),
        )
    }

    pub fn open<'a>(&'a self, info: &'a DebugInfo, id: UnitId) -> Result<UnitRef<'a>> {
        let unit = self.unit.get(|| {
            let table = &self.abbreviations;
            let parse = || gimli::DebugAbbrev::from(reader(&table.bytes)).abbreviations(gimli::DebugAbbrevOffset(0));
            let mut unit = Unit {
                abbreviations: table.parsed.get(|| parse().map(Arc::new).context("bad abbreviations"))?.clone(),
                bases: Bases::default(),
                index: Lazy::default(),
                lines: LineTable::default(),
                split: Lazy::default(),
            };
            unit.bases = self.bases(UnitRef { info, id, slot: self, unit: &unit }.root()?);
            Ok(unit)
        })?;
        Ok(UnitRef { info, id, slot: self, unit })
    }

    fn bases(&self, root: Node) -> Bases {
        let base = |name| root.raw(name).and_then(|attribute| attribute.offset_value());
        let file = if self.sections.split { gimli::DwarfFileType::Dwo } else { gimli::DwarfFileType::Main };
        let str_offsets = gimli::DebugStrOffsetsBase::default_for_encoding_and_file(self.encoding, file);
        let rnglists = gimli::DebugRngListsBase::default_for_encoding_and_file(self.encoding, file);
        Bases {
            str_offsets: base(dw::DW_AT_str_offsets_base).unwrap_or(str_offsets.0),
            addr: base(dw::DW_AT_addr_base).or(base(dw::DW_AT_GNU_addr_base)).unwrap_or(0),
            rnglists: base(dw::DW_AT_rnglists_base).unwrap_or(rnglists.0),
            split_ranges: base(dw::DW_AT_GNU_ranges_base).unwrap_or(0),
        }
    }
}

/// Each table is cut where the next starts, so that parsing them all takes linear time.
fn abbreviation_tables(
    section: &Bytes,
    headers: &[UnitHeader<Reader>],
) -> Result<BTreeMap<usize, Arc<AbbreviationTable>>> {
    let mut starts: Vec<usize> = headers.iter().map(|header| header.debug_abbrev_offset().0).collect();
    starts.sort_unstable();
    starts.dedup();
    ensure!(starts.last().is_none_or(|&last| last < section.len()), "a unit's abbreviations are missing");
    let ends = starts.iter().skip(1).copied().chain([section.len()]);
    let table = |range| Arc::new(AbbreviationTable { bytes: section.slice(range), parsed: Lazy::default() });
    Ok(starts.iter().zip(ends).map(|(&start, end)| (start, table(start..end))).collect())
}

impl<'a> UnitRef<'a> {
    pub fn root(self) -> Result<Node<'a>> {
        self.node(self.slot.header_size)
    }

    /// The unit in the main file, which keeps the addresses and lines of a split one.
    pub fn home(self) -> Result<Self> {
        if self.slot.sections.split { self.info.skeleton(self.id) } else { Ok(self) }
    }

    /// The source file. rustc appends the name of the codegen unit, which changes with every build.
    pub fn file(self) -> Result<&'a str> {
        let name = self.root()?.name().unwrap_or_default();
        Ok(name.split("/@/").next().unwrap_or(name))
    }

    pub fn language(self) -> Result<Language> {
        let Some(AttributeValue::Language(code)) = self.root()?.value(dw::DW_AT_language) else {
            return Ok(Language::Other);
        };
        Ok(match code {
            dw::DW_LANG_C | dw::DW_LANG_C89 | dw::DW_LANG_C99 | dw::DW_LANG_C11 | dw::DW_LANG_C17 => Language::C,
            dw::DW_LANG_C_plus_plus
            | dw::DW_LANG_C_plus_plus_03
            | dw::DW_LANG_C_plus_plus_11
            | dw::DW_LANG_C_plus_plus_14
            | dw::DW_LANG_C_plus_plus_17
            | dw::DW_LANG_C_plus_plus_20 => Language::Cpp,
            dw::DW_LANG_Rust => Language::Rust,
            dw::DW_LANG_Mips_Assembler => Language::Assembly,
            _ => Language::Other,
        })
    }
}

impl DebugInfo {
    pub fn unit(&self, id: UnitId) -> Result<UnitInfo> {
        self.naming_file(|| {
            let unit = self.open(id)?;
            let (root, home, index) = (unit.root()?, unit.home()?.root()?, unit.index()?);
            let producer = root.string(dw::DW_AT_producer).unwrap_or_default();
            let last_flag = |fits: fn(&str) -> bool| producer.rsplit(' ').find(|flag| fits(flag));
            let level = last_flag(|flag| flag.starts_with("-O"));
            let detail = last_flag(|flag| matches!(flag.trim_end_matches(['1', '2', '3']), "-g" | "-ggdb"));
            let missing = super::split::file_name(root).filter(|_| !unit.slot.sections.split);
            // A unit of functions that take and return nothing has no type, however it was compiled.
            let full_detail = match producer.starts_with("GNU ") {
                true => detail.is_some_and(|flag| !flag.ends_with('1')),
                false => producer.contains("clang") && index.has_declarations,
            };
            Ok(UnitInfo {
                file: unit.file()?.into(),
                folder: home.string(dw::DW_AT_comp_dir).unwrap_or_default().into(),
                producer: producer.into(),
                language: unit.language()?,
                has_types: missing.is_none() && (index.has_types || full_detail),
                optimised: level.map_or(detail.is_none() && index.looks_optimised, |level| level != "-O0"),
                missing: missing.map(String::from),
            })
        })
    }
}
