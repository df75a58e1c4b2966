//! A loaded module's dynamic symbols, looked up as the system's loader does it: through the hash
//! table that the dynamic segment names. That works without the file, and without section headers.

use crate::elf::string_at;
use goblin::elf::dynamic::*;
use goblin::elf::program_header::PT_DYNAMIC;
use goblin::elf::section_header::SHN_ABS;
use goblin::elf::sym;
use hotfix_injector::{Address, Contents, Module};
use rustc_hash::FxHashMap;
use scroll::{Endian, Pread, ctx::TryFromCtx};
use std::cell::OnceCell;

const SYMBOL_SIZE: usize = 24;
/// Marks a version that only an import which names it gets.
const HIDDEN: u16 = 0x8000;

pub struct Exports {
    pub contents: Contents,
    entries: Vec<(u64, u64)>,
    /// The offset of each version's name, by its number.
    versions: OnceCell<FxHashMap<u16, u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Definition {
    Address(Address),
    /// An ifunc's resolver.
    Resolver(Address),
    /// An offset in the module's TLS block.
    ThreadLocal(u64),
}

struct Symbol<'a> {
    name: &'a [u8],
    info: u8,
    section: u16,
    value: u64,
}

fn number<'b, T: TryFromCtx<'b, Endian, Error = scroll::Error>>(bytes: &'b [u8], offset: usize) -> Option<T> {
    bytes.pread_with(offset, Endian::Little).ok()
}

/// The offsets of records that each hold, at `link`, the distance to the next.
fn chain(bytes: &[u8], first: usize, link: usize) -> impl Iterator<Item = usize> {
    let next =
        move |&at: &usize| Some(at + number::<u32>(bytes, at + link).filter(|&distance| distance != 0)? as usize);
    std::iter::successors(Some(first), next)
}

impl Exports {
    pub fn new(module: &Module) -> Self {
        let contents = module.contents();
        let dynamic = module.segment(PT_DYNAMIC).and_then(|segment| contents.from(module.range_of(segment).start));
        let entries = (0..1 << 12)
            .map_while(|index| Some((number::<u64>(dynamic?, 16 * index)?, number::<u64>(dynamic?, 16 * index + 8)?)));
        let entries = entries.take_while(|&(tag, _)| tag != DT_NULL).collect();
        Self { contents, entries, versions: OnceCell::new() }
    }

    pub fn module(&self) -> &Module {
        self.contents.module()
    }

    /// Where the value of a dynamic entry lies in the process.
    pub fn entry_address(&self, wanted: u64) -> Option<Address> {
        let index = self.entries.iter().position(|&(tag, _)| tag == wanted)?;
        Some(self.dynamic_address()? + 16 * index as u64 + 8)
    }

    pub fn dynamic_address(&self) -> Option<Address> {
        self.module().segment(PT_DYNAMIC).map(|segment| self.module().range_of(segment).start)
    }

    fn values(&self, wanted: u64) -> impl Iterator<Item = u64> {
        self.entries.iter().filter(move |(tag, _)| *tag == wanted).map(|(_, value)| *value)
    }

    fn table(&self, tag: u64) -> Option<&[u8]> {
        // In memory, glibc has added the bias to some of these.
        let (module, value) = (self.module(), self.values(tag).next()?);
        self.contents.from(if module.range.contains(&Address(value)) { Address(value) } else { module.bias + value })
    }

    fn string(&self, offset: u64) -> &[u8] {
        string_at(self.table(DT_STRTAB).unwrap_or_default(), offset as usize)
    }

    /// The texts of the entries with this tag, such as `DT_NEEDED`.
    pub fn strings(&self, tag: u64) -> impl Iterator<Item = &[u8]> {
        self.values(tag).map(|offset| self.string(offset))
    }

    fn symbol(&self, index: usize) -> Option<Symbol<'_>> {
        let entry = self.table(DT_SYMTAB)?.get(index * SYMBOL_SIZE..)?;
        let (name, value) = (self.string(number::<u32>(entry, 0)?.into()), number::<u64>(entry, 8)?);
        Some(Symbol { name, info: entry[4], section: number::<u16>(entry, 6)?, value })
    }

    /// With no `version`, the default one.
    pub fn find(&self, name: &str, version: Option<&str>) -> Option<Definition> {
        self.candidates(name).find_map(|index| {
            let symbol = self.symbol(index).filter(|symbol| symbol.name == name.as_bytes())?;
            let address = self.module().bias + symbol.value;
            let kind = sym::st_type(symbol.info);
            // A fixed-address program gives a function the address of its own PLT entry, for everyone.
            let defined = symbol.section != 0 || (kind == sym::STT_FUNC && symbol.value != 0);
            (defined && sym::st_bind(symbol.info) != sym::STB_LOCAL && self.has_version(index, version)).then_some(
                match kind {
                    sym::STT_TLS => Definition::ThreadLocal(symbol.value),
                    sym::STT_GNU_IFUNC => Definition::Resolver(address),
                    _ if u32::from(symbol.section) == SHN_ABS => Definition::Address(Address(symbol.value)),
                    _ => Definition::Address(address),
                },
            )
        })
    }

    /// The address of a plain function or variable.
    pub fn address(&self, name: &str) -> Option<Address> {
        if let Definition::Address(address) = self.find(name, None)? { Some(address) } else { None }
    }

    /// Whether the module takes `name` from another.
    pub fn imports(&self, name: &str) -> bool {
        // The GNU table leaves out the first symbols, which are the undefined ones.
        let count =
            self.table(DT_GNU_HASH).or(self.table(DT_HASH)).and_then(|table| number::<u32>(table, 4)).unwrap_or(0);
        let mut symbols = (0..count as usize).map_while(|index| self.symbol(index));
        symbols.any(|symbol| symbol.section == 0 && symbol.name == name.as_bytes())
    }

    /// The indices of the symbols that may have this name.
    fn candidates(&self, name: &str) -> Box<dyn Iterator<Item = usize> + '_> {
        let gnu = self.table(DT_GNU_HASH).map(|table| gnu_chain(table, name));
        match (gnu, self.table(DT_HASH)) {
            (Some(chain), _) => Box::new(chain.into_iter().flatten()),
            (None, table) => Box::new(table.and_then(|table| sysv_chain(table, name)).into_iter().flatten()),
        }
    }

    fn has_version(&self, index: usize, wanted: Option<&str>) -> bool {
        let Some(number) = self.table(DT_VERSYM).and_then(|table| number::<u16>(table, 2 * index)) else { return true };
        let name = self.versions.get_or_init(|| self.read_versions()).get(&(number & !HIDDEN));
        match (wanted, name.filter(|_| number & !HIDDEN > 1)) {
            (Some(wanted), Some(&name)) => self.string(name.into()) == wanted.as_bytes(),
            _ => number & HIDDEN == 0,
        }
    }

    /// A program's copy of a library's variable has one of the versions that the program needs.
    fn read_versions(&self) -> FxHashMap<u16, u32> {
        let (defined, needed) = (self.table(DT_VERDEF).unwrap_or_default(), self.table(DT_VERNEED).unwrap_or_default());
        let own = chain(defined, 0, 16).map_while(|at| {
            Some((
                number::<u16>(defined, at + 4)?,
                number::<u32>(defined, at + number::<u32>(defined, at + 12)? as usize)?,
            ))
        });
        let files = chain(needed, 0, 12).map_while(|at| Some(at + number::<u32>(needed, at + 8)? as usize));
        let others = files.flat_map(|first| chain(needed, first, 12));
        let others = others.map_while(|at| Some((number::<u16>(needed, at + 6)?, number::<u32>(needed, at + 8)?)));
        own.chain(others).take(1 << 15).collect()
    }
}

fn gnu_chain<'t>(table: &'t [u8], name: &str) -> Option<impl Iterator<Item = usize> + use<'t>> {
    let word = move |index: usize| number::<u32>(table, 4 * index).map(|word| word as usize);
    let (buckets, first_hashed, buckets_at) = (word(0)?, word(1)?, 4 + 2 * word(2)?);
    let hash = goblin::elf64::gnu_hash::hash(name) as usize;
    let first = word(buckets_at + hash.checked_rem(buckets)?).filter(|&first| first >= first_hashed.max(1))?;
    let stored = move |index: usize| word(buckets_at + buckets + index - first_hashed);
    // The lowest bit of a stored hash ends its chain.
    let chain = std::iter::successors(Some(first), move |&index| (stored(index)? & 1 == 0).then_some(index + 1));
    Some(chain.filter(move |&index| stored(index).is_some_and(|stored| stored | 1 == hash | 1)))
}

fn sysv_chain<'t>(table: &'t [u8], name: &str) -> Option<impl Iterator<Item = usize> + use<'t>> {
    let word = move |index: usize| number::<u32>(table, 4 * index).map(|word| word as usize).filter(|&word| word != 0);
    let buckets = word(0)?;
    let first = word(2 + sysv_hash(name) as usize % buckets);
    Some(std::iter::successors(first, move |&index| word(2 + buckets + index)).take(table.len() / 4))
}

fn sysv_hash(name: &str) -> u32 {
    name.bytes().fold(0, |hash: u32, byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ (hash & 0xf000_0000) >> 24) & 0x0fff_ffff
    })
}
