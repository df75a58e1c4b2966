//! A binary as the analysis sees it: functions and data, and every reference between them.

pub mod flow;
mod items;
pub mod names;
mod original;
mod pointers;
mod scan;
mod sorted;
pub mod source;
mod tables;

pub use items::{Class, Id, Item, Region};
pub use original::originals;
pub use pointers::{Pointer, TlsModel, Word};
pub use scan::{Reference, Route, Use};

use crate::address::{FileAddress, Span};
use crate::dwarf::DebugInfo;
use crate::elf::{self, Binary, Dynamic, ExceptionTable, Frame, Reach, Symbol, Symbols};
use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, Instruction};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use sorted::{Placed, Sorted};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::OnceLock;

/// Thread-locals get addresses from here up, so that they can be items like any other.
pub const TLS_BASE: FileAddress = FileAddress(1 << 62);

pub struct Program<'a> {
    pub binary: &'a Binary,
    pub dynamic: Dynamic<'a>,
    pub symbols: &'a Symbols<'a>,
    pub debug: Option<&'a DebugInfo>,
    frames: Sorted<Frame>,
    regions: Vec<(Span, Region)>,
    /// Disjoint.
    items: Sorted<Item<'a>>,
    words: Sorted<Word>,
    /// Sorted by place.
    references: Vec<Reference>,
    /// Where each item's references start, and the last one's end.
    first_references: Vec<u32>,
    /// Places at which an unnamed constant may end.
    boundaries: Sorted<FileAddress>,
    /// The index of each name that the loader can see.
    dynamic_names: FxHashMap<&'a str, u32>,
    mostly_rust: bool,
    users: OnceLock<Vec<(Id, Id)>>,
    holders: OnceLock<Vec<(Id, FileAddress)>>,
    /// Each symbol by the hash of its name, which sorts far faster than the name.
    by_name: OnceLock<Vec<(u64, Id, u32)>>,
}

/// What an address names, once PLT stubs and GOT slots are seen through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Item(Id, i64),
    /// A dynamic symbol that another module defines, and an addend.
    Import(u32, i64),
    Unnamed(FileAddress),
    /// Whatever this ifunc resolver returns.
    Resolved(Id),
    /// The slot by which code finds a thread-local; with no variable, the module's whole block.
    ThreadLocal(TlsModel, Option<TlsVariable>),
    /// A relocation of a type that is not understood.
    Unknown(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TlsVariable {
    Item(Id, i64),
    Import(u32),
}

impl Target {
    pub fn item(self) -> Option<Id> {
        match self {
            Self::Item(id, _) | Self::Resolved(id) | Self::ThreadLocal(_, Some(TlsVariable::Item(id, _))) => Some(id),
            _ => None,
        }
    }
}

impl<'a> Program<'a> {
    /// `symbols` may come from the binary's debug file.
    pub fn read(binary: &'a Binary, symbols: &'a Symbols<'a>, debug: Option<&'a DebugInfo>) -> Result<Self> {
        let frames = elf::frames(binary).with_context(|| format!("{} has damaged unwind data", binary.name()))?;
        let dynamic = Dynamic::read(binary);
        let functions = || symbols.all().iter().filter(|symbol| symbol.is_code());
        let mut program = Self {
            dynamic_names: dynamic.symbols.iter().map(|symbol| symbol.name).zip(0..).skip(1).collect(),
            regions: items::regions(binary),
            binary,
            dynamic,
            symbols,
            debug,
            frames: Sorted::new(frames),
            items: Sorted::default(),
            words: Sorted::default(),
            first_references: Vec::new(),
            references: Vec::new(),
            boundaries: Sorted::default(),
            mostly_rust: 2 * functions().filter(|symbol| names::is_rust(symbol.name)).count() > functions().count(),
            users: OnceLock::new(),
            holders: OnceLock::new(),
            by_name: OnceLock::new(),
        };
        let relocations = Dynamic::relocations(binary);
        program.items = Sorted::new(items::collect(&program, &relocations));
        program.words = Sorted::new(pointers::collect(&program, &relocations));
        scan::run(&mut program);
        Ok(program)
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.items.len() as u32).map(Id)
    }

    pub fn of_class(&self, class: Class) -> impl Iterator<Item = Id> {
        self.ids().filter(move |&id| self[id].class == class)
    }

    pub fn item_at(&self, address: FileAddress) -> Option<Id> {
        let index = self.items.up_to(address).checked_sub(1)?;
        self.items[index].span.contains(address).then_some(Id(index as u32))
    }

    /// The items that overlap `span`.
    pub fn items_in(&self, span: Span) -> impl Iterator<Item = Id> + use<> {
        let first = self.item_at(span.start).map_or(self.items.before(span.start), Id::index);
        (first as u32..self.items.before(span.end) as u32).map(Id)
    }

    /// The items that have a symbol called exactly `name`.
    pub fn named(&self, name: &str) -> impl Iterator<Item = (Id, &'a Symbol<'a>)> {
        let index = self.by_name.get_or_init(|| {
            let entries =
                |id: Id| self[id].symbols.iter().zip(0..).map(move |(symbol, nth)| (hash(symbol.name), id, nth));
            sorted(self.ids().flat_map(entries))
        });
        let key = hash(name);
        let found = index[index.partition_point(|entry| entry.0 < key)..].iter().take_while(move |it| it.0 == key);
        found.map(|&(_, id, nth)| (id, &self[id].symbols[nth as usize])).filter(move |(_, symbol)| symbol.name == name)
    }

    /// The section that holds `address`, and what kind of memory it is.
    pub fn region(&self, address: FileAddress) -> Option<(Span, Region)> {
        let index = self.regions.partition_point(|(span, _)| span.start <= address).checked_sub(1)?;
        Some(self.regions[index]).filter(|(span, _)| span.contains(address))
    }

    pub fn is_in(&self, address: FileAddress, region: Region) -> bool {
        self.region(address).is_some_and(|(_, found)| found == region)
    }

    /// The bytes that the file gives `span`. Any that are left out are zero.
    pub fn bytes(&self, span: Span) -> &'a [u8] {
        let bytes =
            if span.start >= TLS_BASE { self.tls_image(span.start) } else { self.binary.bytes_from(span.start) };
        let bytes = bytes.unwrap_or_default();
        &bytes[..bytes.len().min(span.len() as usize)]
    }

    pub fn tls_segment(&self) -> Option<&'a goblin::elf::ProgramHeader> {
        self.binary.segments().iter().find(|segment| segment.p_type == goblin::elf::program_header::PT_TLS)
    }

    fn tls_image(&self, start: FileAddress) -> Option<&'a [u8]> {
        let segment = self.tls_segment()?;
        self.binary
            .bytes(Span::new(FileAddress(segment.p_vaddr), segment.p_filesz))?
            .get(start.since(TLS_BASE) as usize..)
    }

    pub fn instructions(&self, span: Span) -> impl Iterator<Item = Instruction> + use<'a> {
        self.decoder(span).into_iter()
    }

    pub fn decoder(&self, span: Span) -> Decoder<'a> {
        Decoder::with_ip(64, self.bytes(span), span.start.0, DecoderOptions::NONE)
    }

    /// The references that an item's instructions make.
    pub fn references(&self, id: Id) -> &[Reference] {
        &self.references[self.first_references[id.index()] as usize..self.first_references[id.index() + 1] as usize]
    }

    /// The pointers that data holds in `span`.
    pub fn words(&self, span: Span) -> &[Word] {
        self.words.within(span)
    }

    pub fn all_words(&self) -> &[Word] {
        &self.words
    }

    pub fn word_at(&self, at: FileAddress) -> Option<&Word> {
        self.words.at(at)
    }

    /// From `start` to the next place where another constant may begin.
    pub fn extent(&self, start: FileAddress) -> Span {
        let limit = self.region(start).map_or(start, |(section, _)| section.end);
        let next = self.boundaries.get(self.boundaries.up_to(start));
        Span { start, end: next.map_or(limit, |&next| next.min(limit)) }
    }

    /// The extent that holds `address`.
    pub fn piece_at(&self, address: FileAddress) -> Span {
        let limit = self.region(address).map_or(address, |(section, _)| section.start);
        let last = self.boundaries[..self.boundaries.up_to(address)].last();
        self.extent(last.map_or(limit, |&last| last.max(limit)))
    }

    /// Every place in constant data that code or data names.
    pub fn constant_starts(&self) -> impl Iterator<Item = FileAddress> {
        self.boundaries.iter().copied()
    }

    /// Where `target` is, if it is in constant data.
    pub fn constant_at(&self, target: Target) -> Option<FileAddress> {
        match target {
            Target::Item(id, offset) if self[id].class == Class::Constant => Some(self[id].span.start.offset(offset)),
            Target::Unnamed(at) if self.is_in(at, Region::Constant) || self.is_in(at, Region::Got) => Some(at),
            _ => None,
        }
    }

    /// All that may be read by way of the constant address `start`.
    pub fn constant_extent(&self, start: FileAddress, in_rust: bool) -> Span {
        if let Some(id) = self.item_at(start) {
            return Span { start, end: self[id].span.end };
        }
        // Linkers let one C string end with another. Rust's have no terminator.
        let string = self.c_string(start).filter(|_| !in_rust).unwrap_or_default();
        self.extent(start).max(Span::new(start, string.len() as u64))
    }

    /// Whether function `id` is Rust; with none, whether most functions are.
    pub fn is_rust(&self, id: Option<Id>) -> bool {
        id.filter(|&id| self[id].class == Class::Code).map_or(self.mostly_rust, |id| names::is_rust(self[id].symbol()))
    }

    /// The C string at `start`, with its terminator, if what is there reads as one.
    pub fn c_string(&self, start: FileAddress) -> Option<&'a [u8]> {
        let (section, _) = self.region(start).filter(|(_, region)| *region == Region::Constant)?;
        let bytes = self.bytes(Span { start, end: section.end.min(start.offset(1 << 20)) });
        let length = memchr::memchr(0, bytes).filter(|&length| length >= 2)?;
        self.words(Span::new(start, length as u64)).is_empty().then(|| &bytes[..=length])
    }

    pub fn frames_in(&self, span: Span) -> &[Frame] {
        self.frames.within(span)
    }

    pub fn exception_tables(&self, id: Id) -> Result<Vec<ExceptionTable>> {
        let starts =
            self.frames_in(self[id].span).iter().filter_map(|frame| Some((frame.exception_table?, frame.code)));
        starts.map(|(table, code)| ExceptionTable::read(self.binary, table, code.start)).collect()
    }

    /// The functions whose instructions refer to `id`.
    pub fn users(&self, id: Id) -> impl Iterator<Item = Id> {
        let index = self.users.get_or_init(|| {
            let used = |user| self.references(user).iter().filter_map(move |reference| Some((reference.item?, user)));
            // One number sorts several times as fast as a pair.
            let mut all: Vec<_> = self.ids().flat_map(used).collect();
            all.sort_unstable_by_key(|&(Id(item), Id(user))| u64::from(item) << 32 | u64::from(user));
            all.dedup();
            all
        });
        values_of(index, id)
    }

    /// The places in data that hold a pointer to `id`, GOT slots aside.
    pub fn holders(&self, id: Id) -> impl Iterator<Item = FileAddress> {
        let index = self.holders.get_or_init(|| {
            let in_data = self.words.iter().filter(|word| !self.is_in(word.at, Region::Got));
            sorted(in_data.filter_map(|word| Some((self.follow(word).item()?, word.at))))
        });
        values_of(index, id)
    }

    /// The references that other code makes to `id`, each with its function.
    pub fn uses(&self, id: Id) -> impl Iterator<Item = (Id, &Reference)> {
        let all = self.users(id).flat_map(|user| self.references(user).iter().map(move |reference| (user, reference)));
        all.filter(move |(_, reference)| reference.item == Some(id))
    }

    /// The functions `from`, then those that they lead to by way of functions that `enters` accepts, nearest first.
    pub fn reached_from(&self, from: &[Id], enters: impl Fn(Id) -> bool) -> impl Iterator<Item = Id> {
        let (mut work, mut seen) = (VecDeque::from(from.to_vec()), FxHashSet::from_iter(from.iter().copied()));
        std::iter::from_fn(move || {
            let id = work.pop_front()?;
            let named = self.references(id).iter().filter_map(|reference| reference.item);
            work.extend(named.filter(|&to| self[to].class == Class::Code && enters(to) && seen.insert(to)));
            Some(id)
        })
    }

    /// Whether two items are code of one source function, such as its hot and cold parts.
    pub fn are_parts(&self, one: Id, other: Id) -> bool {
        let base = |id: Id| (self[id].class == Class::Code).then(|| names::base(self[id].symbol()));
        base(one).is_some() && base(one) == base(other)
    }

    /// Whether live data may hold the address of function `id`.
    pub fn is_address_taken(&self, id: Id) -> bool {
        let is_entry = |target| target == Target::Item(id, 0);
        self.holders(id).filter_map(|at| self.word_at(at)).any(|word| is_entry(self.follow(word)))
            || self.uses(id).any(|(_, reference)| reference.how == Use::Address && is_entry(self.target(reference)))
    }

    pub fn dynamic_index(&self, name: &str) -> Option<u32> {
        self.dynamic_names.get(name).copied()
    }

    /// Whether other modules can name `id`.
    pub fn is_exported(&self, id: Id) -> bool {
        let public = self[id].symbols.iter().filter(|symbol| symbol.reach == Reach::Everyone);
        public.into_iter().any(|symbol| self.dynamic_index(symbol.name).is_some())
    }

    /// Whether code that cannot be seen here may call function `id`.
    pub fn is_open(&self, id: Id) -> bool {
        self.is_exported(id) || self.is_address_taken(id)
    }

    /// The functions that the loader runs at start-up, in order.
    pub fn initialisers(&self) -> Vec<Id> {
        let arrays = self.binary.section(".preinit_array").into_iter().chain(self.binary.section(".init_array"));
        let words = arrays.flat_map(|section| self.words(section.span()));
        words.filter_map(|word| self.follow(word).item()).filter(|&id| self[id].class == Class::Code).collect()
    }

    /// The name of a symbol with no size that marks `address`.
    pub fn marker(&self, address: FileAddress) -> Option<&'a str> {
        self.symbols.starting_at(address).next().map(|symbol| symbol.name)
    }

    pub fn import_name(&self, symbol: u32) -> &'a str {
        self.dynamic.symbols.get(symbol as usize).map_or("", |symbol| symbol.name)
    }
}

impl<'a> std::ops::Index<Id> for Program<'a> {
    type Output = Item<'a>;

    fn index(&self, id: Id) -> &Item<'a> {
        &self.items[id.index()]
    }
}

impl Placed for Frame {
    fn address(&self) -> FileAddress {
        self.code.start
    }
}

fn hash(name: &str) -> u64 {
    FxBuildHasher.hash_one(name)
}

fn sorted<T: Ord>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.dedup();
    values
}

fn values_of<T: Copy>(index: &[(Id, T)], id: Id) -> impl Iterator<Item = T> {
    let tail = &index[index.partition_point(|&(key, _)| key < id)..];
    tail.iter().take_while(move |&&(key, _)| key == id).map(|&(_, value)| value)
}
