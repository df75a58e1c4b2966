//! Split DWARF: the `.dwo` file, or the part of a `.dwp` package, that a skeleton unit stands for.

use super::files::folders_of;
use super::sections::{Kind, Sections};
use super::unit::{Slot, UnitRef};
use super::{DebugInfo, Lazy, Node, reader};
use crate::elf::Binary;
use anyhow::{Context, Result};
use bytes::Bytes;
use gimli::{IndexSectionId, UnitType, constants as dw};
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};

/// The units of one `.dwo` file.
pub(super) struct SplitFile {
    pub slots: Vec<Slot>,
    /// The slot that the skeleton stands for.
    main: usize,
    type_units: FxHashMap<u64, usize>,
}

/// The module's `.dwp` file, opened when the first skeleton is met.
#[derive(Default)]
pub(super) struct Package(Lazy<Option<PackageFile>>);

struct PackageFile {
    sections: Vec<(Kind, Sections)>,
    unit_index: Bytes,
    type_index: Bytes,
    /// By row of the type index, less one.
    type_units: Vec<Lazy<Vec<Slot>>>,
}

/// The file that a skeleton's root entry names.
pub(super) fn file_name<'a>(root: Node<'a>) -> Option<&'a str> {
    root.string(dw::DW_AT_dwo_name).or_else(|| root.string(dw::DW_AT_GNU_dwo_name))
}

/// The unit that `skeleton` stands for; `None` if it is no skeleton, or no file has the unit.
pub(super) fn full_unit(skeleton: UnitRef) -> Result<Option<UnitRef>> {
    let file = skeleton.unit.split.get(|| find(skeleton))?;
    file.as_ref().map(|file| file.slots[file.main].open(skeleton.info, skeleton.id)).transpose()
}

/// The `.dwo` file that `unit` is from.
pub(super) fn file_of(unit: UnitRef<'_>) -> Result<Option<&SplitFile>> {
    let skeleton = unit.home()?;
    Ok(skeleton.unit.split.get(|| find(skeleton))?.as_ref())
}

/// The type unit that a split unit means by `signature`.
pub(super) fn type_unit(from: UnitRef<'_>, signature: u64) -> Result<Option<&Slot>> {
    if let Some(file) = file_of(from)?
        && let Some(&slot) = file.type_units.get(&signature)
    {
        return Ok(Some(&file.slots[slot]));
    }
    let Some(package) = package(from.info)? else { return Ok(None) };
    let index = gimli::DebugTuIndex::from(reader(&package.type_index)).index()?;
    let Some(row) = index.find(signature) else { return Ok(None) };
    let cell = package.type_units.get((row as usize).wrapping_sub(1)).context("bad row in the package's index")?;
    Ok(cell.get(|| package.slots(&index, row))?.first())
}

fn identity(unit: UnitRef) -> Result<Option<u64>> {
    Ok(match unit.slot.kind {
        UnitType::Skeleton(id) | UnitType::SplitCompilation(id) => Some(id.0),
        _ => unit.root()?.number(dw::DW_AT_GNU_dwo_id),
    })
}

fn find(skeleton: UnitRef) -> Result<Option<SplitFile>> {
    let (root, files) = (skeleton.root()?, skeleton.info.files());
    let (Some(name), Some(id)) = (file_name(root).map(Path::new), identity(skeleton)?) else { return Ok(None) };
    if let Some(package) = package(skeleton.info)? {
        let index = gimli::DebugCuIndex::from(reader(&package.unit_index)).index()?;
        if let Some(row) = index.find(id) {
            return SplitFile::new(package.slots(&index, row)?, skeleton, id);
        }
    }
    let mut paths = vec![Path::new(root.string(dw::DW_AT_comp_dir).unwrap_or_default()).join(name)];
    for folder in [Some(files.module()), files.separate()].into_iter().flatten().flat_map(folders_of) {
        paths.extend([folder.join(name), folder.join(name.file_name().unwrap_or_default())]);
    }
    for path in files.existing(paths) {
        let read = || -> Result<Option<SplitFile>> {
            let mut slots = Vec::new();
            for (kind, sections) in Sections::read_split(&Binary::open_debug(&path)?)? {
                slots.extend(Slot::list(sections, kind)?);
            }
            SplitFile::new(slots, skeleton, id)
        };
        if let Some(file) = read().with_context(|| format!("in {}", path.display()))? {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

impl SplitFile {
    /// `None` if no unit has the identity `id`: a later build has overwritten the file.
    fn new(slots: Vec<Slot>, skeleton: UnitRef, id: u64) -> Result<Option<Self>> {
        let mut main = None;
        let mut type_units = FxHashMap::default();
        for (number, slot) in slots.iter().enumerate() {
            if let Some(signature) = slot.signature() {
                type_units.insert(signature, number);
            } else if identity(slot.open(skeleton.info, skeleton.id)?)? == Some(id) {
                main = Some(number);
            }
        }
        Ok(main.map(|main| Self { slots, main, type_units }))
    }
}

fn package(info: &DebugInfo) -> Result<Option<&PackageFile>> {
    let found = info.package.0.get(|| {
        let files = info.files();
        let beside = [Some(files.module()), files.separate()]
            .into_iter()
            .flatten()
            .flat_map(|binary| [binary.path().with_added_extension("dwp"), binary.path().with_extension("dwp")]);
        let paths: Vec<PathBuf> = files.existing(beside.collect());
        let open = |path: &PathBuf| PackageFile::open(path).with_context(|| format!("in {}", path.display()));
        paths.first().map(open).transpose()
    });
    Ok(found?.as_ref())
}

impl PackageFile {
    fn open(path: &Path) -> Result<Self> {
        let binary = Binary::open_debug(path)?;
        let index = |name| binary.section(name).map(|section| binary.shared_contents(section)).unwrap_or_default();
        let (unit_index, type_index) = (index(".debug_cu_index"), index(".debug_tu_index"));
        let rows = gimli::DebugTuIndex::from(reader(&type_index)).index()?.unit_count() as usize;
        let type_units = (0..rows.min(type_index.len())).map(|_| Lazy::default()).collect();
        Ok(Self { sections: Sections::read_split(&binary)?, unit_index, type_index, type_units })
    }

    /// The unit in one row of an index, with its share of each section.
    fn slots(&self, index: &gimli::UnitIndex<super::Reader>, row: u32) -> Result<Vec<Slot>> {
        let in_types = index.sections(row)?.any(|part| part.section == IndexSectionId::DebugTypes && part.size > 0);
        let kind = if in_types { Kind::Types } else { Kind::Info };
        let whole = self.sections.iter().find(|(found, _)| *found == kind).context("the package has no units")?;
        let mut sections = whole.1.clone();
        for part in index.sections(row)? {
            let section = match part.section {
                IndexSectionId::DebugInfo if !in_types => &mut sections.units,
                IndexSectionId::DebugTypes if in_types => &mut sections.units,
                IndexSectionId::DebugAbbrev => &mut sections.abbrev,
                IndexSectionId::DebugLine => &mut sections.line,
                IndexSectionId::DebugLoc => &mut sections.loc,
                IndexSectionId::DebugLocLists => &mut sections.loclists,
                IndexSectionId::DebugRngLists => &mut sections.rnglists,
                IndexSectionId::DebugStrOffsets => &mut sections.str_offsets,
                _ => continue,
            };
            let range = part.offset as usize..part.offset as usize + part.size as usize;
            *section = section.slice_ref(section.get(range).context("the package's index points outside it")?);
        }
        Slot::list(sections, kind)
    }
}
