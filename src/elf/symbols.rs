//! Symbol tables.

use super::binary::string_at;
use super::{Binary, Section};
use crate::address::{FileAddress, Span};
use goblin::elf::{section_header, sym};

#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// Without any `@version`.
    pub name: &'a str,
    /// The source file of a private symbol, as the compiler named it; otherwise empty.
    pub file: &'a str,
    /// For a thread-local, offsets in the module's TLS block.
    pub span: Span,
    pub kind: SymbolKind,
    pub reach: Reach,
    pub weak: bool,
    /// The index of its section; zero if the symbol is only used here.
    pub section: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// An ifunc: the address is that of its resolver.
    Resolver,
    Object,
    ThreadLocal,
    Other,
}

/// Who can name a symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Everyone,
    Module,
    File,
}

impl Symbol<'_> {
    pub fn is_defined(&self) -> bool {
        self.section != 0
    }

    pub fn is_code(&self) -> bool {
        matches!(self.kind, SymbolKind::Function | SymbolKind::Resolver)
    }
}

/// The symbols that a file defines, sorted by address.
pub struct Symbols<'a> {
    list: Vec<Symbol<'a>>,
    files: Vec<&'a str>,
    complete: bool,
}

impl<'a> Symbols<'a> {
    /// Reads the full symbol table, or the dynamic one of a stripped file.
    pub fn read(binary: &'a Binary) -> Self {
        let of_type = |kind| binary.sections().iter().find(|section| section.header.sh_type == kind);
        let full = of_type(section_header::SHT_SYMTAB);
        let section = full.or_else(|| of_type(section_header::SHT_DYNSYM));
        let (mut list, mut files) = (Vec::new(), Vec::new());
        for symbol in section.into_iter().flat_map(|section| table(binary, section)) {
            if symbol.name.is_empty() {
                files.extend(Some(symbol.file).filter(|file| files.last() != Some(file)));
            } else if symbol.is_defined() && u32::from(symbol.section) < section_header::SHN_LORESERVE {
                list.push(symbol);
            }
        }
        list.sort_unstable_by_key(|symbol| (symbol.span.start, symbol.span.is_empty(), symbol.reach, symbol.name));
        Self { list, files, complete: full.is_some() }
    }

    /// Whether private symbols are known too.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// The source files that were compiled, by the last part of their paths.
    pub fn files(&self) -> &[&'a str] {
        &self.files
    }

    pub fn all(&self) -> &[Symbol<'a>] {
        &self.list
    }

    /// The symbols that start at `address`.
    pub fn starting_at(&self, address: FileAddress) -> impl Iterator<Item = &Symbol<'a>> {
        let first = self.list.partition_point(|symbol| symbol.span.start < address);
        let here = self.list[first..].iter().take_while(move |symbol| symbol.span.start == address);
        here.filter(|symbol| symbol.kind != SymbolKind::ThreadLocal)
    }

    /// The demangled name of the function that holds `address`.
    pub fn name_at(&self, address: FileAddress) -> Option<String> {
        let before = &self.list[..self.list.partition_point(|symbol| symbol.span.start <= address)];
        let nearest = before.iter().rfind(|symbol| symbol.is_code() && !symbol.span.is_empty())?;
        let best = self.starting_at(nearest.span.start).find(|symbol| symbol.span.contains(address))?;
        Some(demangle(best.name))
    }
}

/// Every entry of a symbol table, in order. Entries for files and sections have no name.
pub(super) fn table<'a>(binary: &'a Binary, section: &Section) -> impl Iterator<Item = Symbol<'a>> + use<'a> {
    let strings = binary.linked_contents(section);
    let mut file = "";
    binary.contents(section).as_chunks::<24>().0.iter().map(move |entry| {
        let word = |index: usize| u64::from_le_bytes(entry.as_chunks::<8>().0[index]);
        let [_, _, _, _, info, other, low, high] = word(0).to_le_bytes();
        let mut name = text_at(strings, word(0) as u32 as usize);
        if sym::st_type(info) == sym::STT_FILE {
            file = std::mem::take(&mut name).rsplit('/').next().unwrap_or_default();
        }
        let reach = match (sym::st_bind(info), sym::st_visibility(other)) {
            (_, sym::STV_HIDDEN | sym::STV_INTERNAL) => Reach::Module,
            // GNU ld lists hidden symbols as local ones, after a file with no name.
            (sym::STB_LOCAL, _) if file.is_empty() => Reach::Module,
            (sym::STB_LOCAL, _) => Reach::File,
            _ => Reach::Everyone,
        };
        Symbol {
            name: memchr::memchr(b'@', name.as_bytes()).map_or(name, |at| &name[..at]),
            file: if reach == Reach::File { file } else { "" },
            span: Span::new(FileAddress(word(1)), word(2)),
            kind: match sym::st_type(info) {
                sym::STT_FUNC => SymbolKind::Function,
                sym::STT_GNU_IFUNC => SymbolKind::Resolver,
                sym::STT_OBJECT | sym::STT_COMMON => SymbolKind::Object,
                sym::STT_TLS => SymbolKind::ThreadLocal,
                _ => SymbolKind::Other,
            },
            reach,
            weak: sym::st_bind(info) == sym::STB_WEAK,
            section: u16::from_le_bytes([low, high]),
        }
    })
}

/// A string of a string table, up to its first byte that is not UTF-8.
pub(super) fn text_at(table: &[u8], offset: usize) -> &str {
    let bytes = string_at(table, offset);
    str::from_utf8(bytes).or_else(|error| str::from_utf8(&bytes[..error.valid_up_to()])).unwrap_or_default()
}

/// A symbol's name as the source spells it.
pub fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    // The C++ demangler would read a C name such as `f` as a type.
    let parsed = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    let options = cpp_demangle::DemangleOptions::new().no_return_type();
    parsed.and_then(|symbol| symbol.demangle(&options).ok()).unwrap_or_else(|| name.into())
}
