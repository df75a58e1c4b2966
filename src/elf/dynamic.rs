//! What the dynamic loader reads: needed libraries, dynamic symbols with their versions, and relocations.

use super::symbols::{table, text_at};
use super::{Binary, Section, Symbol};
use crate::address::{FileAddress, Span};
use goblin::elf::{dynamic, program_header, reloc, section_header};
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};

const SHT_RELR: u32 = 19;

#[derive(Default)]
pub struct Dynamic<'a> {
    pub soname: Option<&'a str>,
    pub needed: Vec<&'a str>,
    /// `DT_RUNPATH` and `DT_RPATH` folders.
    pub search_path: Vec<&'a str>,
    pub is_executable: bool,
    /// `DT_INIT`.
    pub init: Option<FileAddress>,
    /// By index, as relocations name them.
    pub symbols: Vec<Symbol<'a>>,
    versions: &'a [[u8; 2]],
    version_names: FxHashMap<u16, &'a str>,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub at: FileAddress,
    /// An `R_X86_64_` constant.
    pub kind: u32,
    pub symbol: u32,
    pub addend: i64,
}

impl<'a> Dynamic<'a> {
    pub fn read(binary: &'a Binary) -> Self {
        let mut read = Self::default();
        let has_loader = binary.segments().iter().any(|segment| segment.p_type == program_header::PT_INTERP);
        for section in binary.sections() {
            match section.header.sh_type {
                section_header::SHT_DYNAMIC if read.needed.is_empty() => read.read_entries(binary, section),
                section_header::SHT_DYNSYM if read.symbols.is_empty() => read.symbols.extend(table(binary, section)),
                section_header::SHT_GNU_VERSYM => read.versions = binary.contents(section).as_chunks().0,
                section_header::SHT_GNU_VERNEED => read.version_names = needed_versions(binary, section),
                _ => {}
            }
        }
        // libc has an interpreter too, so that it can print its version.
        read.is_executable |= binary.is_fixed_address() || has_loader && read.soname.is_none();
        read
    }

    fn read_entries(&mut self, binary: &'a Binary, section: &Section) {
        let text = |offset| text_at(binary.linked_contents(section), offset as usize);
        for [tag, value] in words::<2>(binary.contents(section)).take(1 << 12) {
            match tag {
                dynamic::DT_NULL => break,
                dynamic::DT_NEEDED => self.needed.push(text(value)),
                dynamic::DT_SONAME => self.soname = Some(text(value)),
                dynamic::DT_RUNPATH | dynamic::DT_RPATH => self.search_path.extend(text(value).split(':').take(64)),
                dynamic::DT_INIT => self.init = Some(FileAddress(value)),
                dynamic::DT_FLAGS_1 => self.is_executable |= value & dynamic::DF_1_PIE != 0,
                _ => {}
            }
        }
    }

    /// The absolute folders of the search path. Those relative to the file need its `path`.
    pub fn search_folders(&self, path: Option<&Path>) -> impl Iterator<Item = PathBuf> {
        let origin = path.and_then(|path| Some(std::path::absolute(path).ok()?.parent()?.to_owned()));
        self.search_path.iter().filter_map(move |folder| {
            match folder.strip_prefix("$ORIGIN").or_else(|| folder.strip_prefix("${ORIGIN}")) {
                Some(rest) => Some(origin.as_ref()?.join(rest.trim_start_matches('/'))),
                None => folder.starts_with('/').then(|| folder.into()),
            }
        })
    }

    /// The version that the file asks for when it imports symbol `index`.
    pub fn version(&self, index: u32) -> Option<&'a str> {
        let number = u16::from_le_bytes(*self.versions.get(index as usize)?) & 0x7fff;
        self.version_names.get(&number).copied()
    }

    /// Whether symbol `index` is an old version, which only an import that names it gets.
    pub fn is_superseded(&self, index: u32) -> bool {
        self.versions.get(index as usize).is_some_and(|&number| u16::from_le_bytes(number) & 0x8000 != 0)
    }

    /// The relocations that the loader (or a static executable's start-up code) applies.
    pub fn relocations(binary: &Binary) -> Vec<Relocation> {
        let mut all = Vec::new();
        // Each relocation needs a word of the file to itself, which bounds what overlapping tables can claim.
        let limit = binary.data().len() / 8;
        for section in binary.sections().iter().filter(|section| section.has(section_header::SHF_ALLOC)) {
            let room = limit - all.len();
            match section.header.sh_type {
                section_header::SHT_RELA => all.extend(explicit(binary.contents(section)).take(room)),
                SHT_RELR => all.extend(packed(binary, binary.contents(section)).take(room)),
                _ => {}
            }
        }
        all
    }
}

/// The linker's own relocations of loaded sections, which `--emit-relocs` keeps.
pub fn kept_relocations(binary: &Binary) -> impl Iterator<Item = Relocation> {
    let is_kept = |section: &&Section| {
        let subject = binary.sections().get(section.header.sh_info as usize);
        section.header.sh_type == section_header::SHT_RELA
            && !section.has(section_header::SHF_ALLOC)
            && subject.is_some_and(|subject| subject.has(section_header::SHF_ALLOC))
    };
    let tables = binary.sections().iter().filter(is_kept);
    tables.flat_map(|section| explicit(binary.contents(section))).take(binary.data().len() / 24)
}

fn words<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u64; N]> {
    bytes.as_chunks::<8>().0.as_chunks::<N>().0.iter().map(|entry| entry.map(u64::from_le_bytes))
}

fn explicit(bytes: &[u8]) -> impl Iterator<Item = Relocation> {
    words::<3>(bytes).map(|[at, info, addend]| Relocation {
        at: FileAddress(at),
        kind: info as u32,
        symbol: (info >> 32) as u32,
        addend: addend as i64,
    })
}

/// An even entry is an address; an odd one is a bitmap of the 63 words that follow.
fn packed(binary: &Binary, bytes: &[u8]) -> impl Iterator<Item = Relocation> {
    let mut next = FileAddress(0);
    let places = words::<1>(bytes).flat_map(move |[entry]| {
        let (first, bits, count) = if entry & 1 == 0 { (FileAddress(entry), 1, 1) } else { (next, entry >> 1, 63) };
        next = first.offset(8 * count);
        (0..count).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| first.offset(8 * bit))
    });
    places.map_while(|at| {
        let [addend] = words::<1>(binary.bytes(Span::new(at, 8))?).next()?;
        Some(Relocation { at, kind: reloc::R_X86_64_RELATIVE, symbol: 0, addend: addend as i64 })
    })
}

/// `Verneed` and `Vernaux` records are both four 32-bit words, chained by the offset in their last word.
fn needed_versions<'a>(binary: &'a Binary, section: &Section) -> FxHashMap<u16, &'a str> {
    let bytes = binary.contents(section);
    let record = |offset: usize| {
        let words: [[u8; 4]; 4] = bytes.get(offset..)?.get(..16)?.as_chunks().0.try_into().ok()?;
        Some((offset, words.map(|word| u32::from_le_bytes(word) as usize)))
    };
    let chain = |offset| {
        std::iter::successors(record(offset), move |&(at, [.., next])| record(at + next).filter(|_| next != 0))
    };
    let versions = chain(0).flat_map(|(at, [_, _, first, _])| chain(at + first)).take(1 << 15);
    let named = |(_, [_, number, name, _]): (usize, [usize; 4])| {
        ((number >> 16) as u16, text_at(binary.linked_contents(section), name))
    };
    versions.map(named).collect()
}
