//! The functions, constants and variables of a binary.

use super::{Placed, Program, TLS_BASE};
use crate::address::{FileAddress, Span};
use crate::elf::{Binary, Relocation, Symbol, SymbolKind, demangle};
use goblin::elf::reloc::R_X86_64_COPY;
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHF_TLS, SHF_WRITE};
use rustc_hash::FxHashMap;

/// An item of one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(super) u32);

impl Id {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    Code,
    Constant,
    Variable,
    ThreadLocal,
    /// An executable's copy of this dynamic symbol, which is a library's variable.
    Copy(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Code,
    Plt,
    Got,
    /// Never written once it is relocated.
    Constant,
    Variable,
}

pub struct Item<'a> {
    pub span: Span,
    pub class: Class,
    /// Its names, the most public first. Code that only has an unwind record has none.
    pub symbols: &'a [Symbol<'a>],
}

impl Placed for Item<'_> {
    fn address(&self) -> FileAddress {
        self.span.start
    }
}

impl<'a> Item<'a> {
    pub fn symbol(&self) -> &'a str {
        self.symbols.first().map_or("", |symbol| symbol.name)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.symbols.iter().any(|symbol| super::names::plain(symbol.name) == name)
    }

    /// As the source spells it.
    pub fn name(&self) -> String {
        match self.symbol() {
            "" => format!("the code at {}", self.span.start),
            symbol if self.class == Class::Code => demangle(super::names::base(symbol)),
            symbol => demangle(super::names::without_number(symbol)),
        }
    }
}

pub(super) fn regions(binary: &Binary) -> Vec<(Span, Region)> {
    let loaded = binary.sections().iter().filter(|section| section.has(SHF_ALLOC) && !section.has(SHF_TLS));
    let classified = loaded.filter(|section| !section.span().is_empty()).map(|section| {
        let name = section.name.as_str();
        let region = match (section.has(SHF_EXECINSTR), section.has(SHF_WRITE)) {
            (true, _) if name.starts_with(".plt") || name == ".iplt" => Region::Plt,
            (true, _) => Region::Code,
            _ if name.starts_with(".got") => Region::Got,
            (_, true) if !name.starts_with(".data.rel.ro") => Region::Variable,
            _ => Region::Constant,
        };
        (section.span(), region)
    });
    let mut regions: Vec<_> = classified.collect();
    regions.sort_unstable_by_key(|&(span, _)| span);
    regions
}

pub(super) fn collect<'a>(program: &Program<'a>, relocations: &[Relocation]) -> Vec<Item<'a>> {
    let copies = relocations.iter().filter(|relocation| relocation.kind == R_X86_64_COPY);
    let copies: FxHashMap<_, _> = copies.map(|relocation| (relocation.at, relocation.symbol)).collect();
    let is_tls = |symbol: &Symbol| symbol.kind == SymbolKind::ThreadLocal;
    let together = |a: &Symbol, b: &Symbol| {
        (a.span.start, a.span.is_empty(), is_tls(a)) == (b.span.start, b.span.is_empty(), is_tls(b))
    };
    let named = program.symbols.all().chunk_by(together).filter_map(|symbols| {
        let mut span = symbols.iter().map(|symbol| symbol.span).max()?;
        let class = if is_tls(&symbols[0]) {
            span = Span::new(TLS_BASE.offset(i64::from(u32::try_from(span.start.0).ok()?)), span.len().min(1 << 32));
            Class::ThreadLocal
        } else {
            let (section, region) = program.region(span.start)?;
            if span.is_empty() && symbols[0].is_code() {
                // Assembly often states no size, yet has an unwind record.
                span = program.frames_in(Span::new(span.start, 1)).first()?.code;
            }
            span.end = span.end.min(section.end);
            match (copies.get(&span.start), region) {
                (Some(&symbol), _) => Class::Copy(symbol),
                (_, Region::Code) if symbols[0].kind != SymbolKind::Object => Class::Code,
                // The pointers that exception tables go through are in .data, and never written.
                (_, Region::Variable) if !symbols[0].name.starts_with("DW.ref.") => Class::Variable,
                (_, Region::Plt | Region::Got) => return None,
                _ if symbols.iter().all(|symbol| super::names::is_label(symbol.name)) => return None,
                _ => Class::Constant,
            }
        };
        Some(Item { span, class, symbols })
    });
    let unnamed = program.frames.iter().filter_map(|frame| {
        let (section, _) = program.region(frame.code.start).filter(|(_, region)| *region == Region::Code)?;
        let span = Span { end: frame.code.end.min(section.end), ..frame.code };
        Some(Item { span, class: Class::Code, symbols: &[] })
    });
    let mut items: Vec<_> = named.chain(unnamed).filter(|item| !item.span.is_empty()).collect();
    items.sort_by_key(|item| item.span.start);
    let mut end = FileAddress(0);
    items.retain(|item| {
        let apart = item.span.start >= end;
        end = if apart { item.span.end } else { end };
        apart
    });
    items
}
