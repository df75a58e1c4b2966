//! The DWARF sections of one file, decompressed.

use crate::elf::{Binary, Section};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use goblin::elf::section_header::SHF_COMPRESSED;
use std::io::Read;

/// DWARF's own 32-bit offsets stop here.
const MAX_EXPANDED: u64 = 4 << 30;
/// Real DWARF shrinks by a factor of 3 to 20. Tables of near-identical rows shrink more, but are small.
const MAX_RATIO: u64 = 200;
const ALWAYS_ALLOWED: u64 = 64 << 20;

#[derive(Clone, Default)]
pub(super) struct Sections {
    /// `.debug_info`, or DWARF 4's `.debug_types`.
    pub units: Bytes,
    pub abbrev: Bytes,
    pub addr: Bytes,
    pub aranges: Bytes,
    pub line: Bytes,
    pub line_str: Bytes,
    pub loc: Bytes,
    pub loclists: Bytes,
    pub ranges: Bytes,
    pub rnglists: Bytes,
    pub str: Bytes,
    pub str_offsets: Bytes,
    /// Whether these are from a `.dwo` or `.dwp` file.
    pub split: bool,
}

/// Which section holds some units.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Info,
    Types,
}

impl Sections {
    /// One set for each section of units, with `.debug_info` first.
    pub fn read(binary: &Binary) -> Result<Vec<(Kind, Self)>> {
        Self::read_with_suffix(binary, "")
    }

    pub fn read_split(binary: &Binary) -> Result<Vec<(Kind, Self)>> {
        Self::read_with_suffix(binary, ".dwo")
    }

    fn read_with_suffix(binary: &Binary, suffix: &str) -> Result<Vec<(Kind, Self)>> {
        let mut allowance = (binary.data().len() as u64).saturating_mul(MAX_RATIO).clamp(ALWAYS_ALLOWED, MAX_EXPANDED);
        let mut all = |name: &str| -> Result<Vec<Bytes>> {
            let name = format!("{name}{suffix}");
            let sections = named(binary, &name).map(|section| {
                expand(binary, section, &mut allowance).with_context(|| format!("cannot expand {}", section.name))
            });
            sections.collect()
        };
        // gcc gives each type unit of a .dwo file a section of its own.
        let mut info = all("info")?;
        // dwz's common file may hold only strings.
        info.resize(info.len().max(1), Bytes::new());
        let units = [(Kind::Info, info), (Kind::Types, all("types")?)];
        let mut one = |name: &str| all(name).map(|found| found.into_iter().next().unwrap_or_default());
        let common = Self {
            units: Bytes::new(),
            abbrev: one("abbrev")?,
            addr: one("addr")?,
            aranges: one("aranges")?,
            line: one("line")?,
            line_str: one("line_str")?,
            loc: one("loc")?,
            loclists: one("loclists")?,
            ranges: one("ranges")?,
            rnglists: one("rnglists")?,
            str: one("str")?,
            str_offsets: one("str_offsets")?,
            split: !suffix.is_empty(),
        };
        let units = units.into_iter().flat_map(|(kind, all)| all.into_iter().map(move |units| (kind, units)));
        Ok(units.map(|(kind, units)| (kind, Self { units, ..common.clone() })).collect())
    }
}

pub(super) fn has_dwarf(binary: &Binary) -> bool {
    named(binary, "info").any(|section| !binary.contents(section).is_empty())
}

fn named<'a>(binary: &'a Binary, name: &'a str) -> impl Iterator<Item = &'a Section> {
    binary.sections().iter().filter(move |section| {
        section.name.strip_prefix(".debug_").or_else(|| section.name.strip_prefix(".zdebug_")) == Some(name)
    })
}

/// A section's contents, whose size is taken from `allowance`.
fn expand(binary: &Binary, section: &Section, allowance: &mut u64) -> Result<Bytes> {
    const ZLIB: u32 = 1;
    const ZSTD: u32 = 2;
    let stored = binary.shared_contents(section);
    let (method, size, packed) = if section.has(SHF_COMPRESSED) {
        let (header, packed) = stored.split_first_chunk::<24>().context("its header is cut short")?;
        (Some(u32::from_le_bytes(header[..4].try_into()?)), u64::from_le_bytes(header[8..16].try_into()?), packed)
    } else if let Some((size, packed)) = stored.strip_prefix(b"ZLIB").and_then(|rest| rest.split_first_chunk())
        && section.name.starts_with(".zdebug_")
    {
        (Some(ZLIB), u64::from_be_bytes(*size), packed)
    } else {
        (None, stored.len() as u64, &stored[..])
    };
    *allowance = allowance.checked_sub(size).with_context(|| {
        format!("it claims {size} bytes; the limit for all sections is {MAX_RATIO} times the file's size, or 4 GiB")
    })?;
    let mut plain = Vec::new();
    match method {
        None => return Ok(stored),
        Some(ZLIB) => {
            plain.try_reserve_exact(size as usize)?;
            flate2::bufread::ZlibDecoder::new(packed).take(size + 1).read_to_end(&mut plain)?;
        }
        Some(ZSTD) => {
            // Linkers compress in parallel, into many frames.
            plain.try_reserve_exact(size as usize)?;
            ruzstd::decoding::FrameDecoder::new().decode_all_to_vec(packed, &mut plain)?;
        }
        Some(other) => bail!("its compression method, {other}, is neither zlib nor zstd"),
    }
    ensure!(plain.len() as u64 == size, "it does not hold the {size} bytes that it claims");
    Ok(plain.into())
}
