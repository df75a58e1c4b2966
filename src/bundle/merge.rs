//! Turns whole shared libraries into more of an image: segments, fixups, imports and constructors.

use crate::address::{FileAddress, Span};
use crate::elf::{Binary, Dynamic, Reach, Relocation, Symbol, SymbolKind, Symbols, demangle};
use crate::plan::{Access, Chunk, Field, Fixup, Function, Image, Import, ImportKind, Segment, Value};
use anyhow::{Context, Result, bail, ensure};
use goblin::elf::program_header::{PT_LOAD, PT_TLS};
use goblin::elf::reloc::*;
use goblin::elf::section_header::{SHN_LORESERVE, SHT_INIT_ARRAY};
use hotfix_injector::PAGE;
use rustc_hash::FxHashMap;

/// All of an image must lie within 2 GiB of its module.
const LARGEST: u64 = 1 << 30;

pub fn is_exported(symbol: &Symbol) -> bool {
    symbol.is_defined() && u32::from(symbol.section) < SHN_LORESERVE && symbol.reach == Reach::Everyone
}

/// A library, and how far up in the image it is moved.
struct Placed<'a> {
    binary: &'a Binary,
    dynamic: Dynamic<'a>,
    shift: i64,
}

/// `linked_in` are the symbols of the module that the libraries may use.
pub fn merge(image: &mut Image, libraries: &[Binary], linked_in: &[Symbol]) -> Result<()> {
    let explain = |library: &Binary| format!("cannot bundle {}", library.path().display());
    let mut placed = Vec::new();
    for binary in libraries {
        let shift = image.segments.last().map_or(0, |last| last.span.end.0 as i64);
        let library = Placed { binary, dynamic: Dynamic::read(binary), shift };
        library.add_contents(image).with_context(|| explain(binary))?;
        placed.push(library);
    }
    let mut binder = Binder::new(&placed, linked_in);
    let imports = std::mem::take(&mut image.imports);
    for fixup in &mut image.fixups {
        if let Value::Import(index) = fixup.value {
            fixup.value = binder.bind(imports[index as usize].clone())?;
        }
    }

    for library in &placed {
        let relocations = Dynamic::relocations(library.binary).into_iter();
        let fixups = relocations.filter_map(|relocation| library.fixup(relocation, &mut binder).transpose());
        let fixups = fixups.collect::<Result<Vec<_>>>().with_context(|| explain(library.binary))?;
        image.bundled_constructors.extend(library.constructors(&fixups));
        image.fixups.extend(fixups);
    }

    image.imports = binder.imports;
    Ok(())
}

impl Placed<'_> {
    fn moved(&self, span: Span) -> Span {
        Span::new(span.start.offset(self.shift), span.len())
    }

    fn add_contents(&self, image: &mut Image) -> Result<()> {
        for segment in self.binary.segments() {
            ensure!(segment.p_type != PT_TLS, "it has thread-local variables; give it to --unpack instead");
            if segment.p_type != PT_LOAD {
                continue;
            }
            let access = match (segment.is_write(), segment.is_executable()) {
                (true, true) => bail!("it has writable code; give it to --unpack instead"),
                (true, false) => Access::ReadWrite,
                (false, true) => Access::ReadExecute,
                (false, false) => Access::Read,
            };
            let (start, stored) = (FileAddress(segment.p_vaddr), segment.p_filesz);
            let end = Span::new(start, segment.p_memsz).end.0;
            ensure!(end < LARGEST, "it takes more than 1 GiB of memory; give it to --unpack instead");
            let span = self.moved(Span {
                start: FileAddress(start.0 & !(PAGE - 1)),
                end: FileAddress(end.next_multiple_of(PAGE)),
            });
            let apart = image.segments.last().is_none_or(|last| last.span.end <= span.start);
            let bytes = if stored == 0 { Some(&[][..]) } else { self.binary.bytes(Span::new(start, stored)) };
            let bytes = bytes.filter(|_| apart && stored <= segment.p_memsz).context("its segments are damaged")?;
            image.segments.push(Segment { span, access });
            image.chunks.push(Chunk { start: start.offset(self.shift), bytes: bytes.into() });
        }
        if let Some(table) = self.binary.section(".eh_frame").filter(|table| !table.span().is_empty()) {
            let ended = self.binary.contents(table).ends_with(&[0; 4]);
            ensure!(ended, "its unwind table has no end mark; link it without -nostartfiles");
            image.bundled_eh_frames.push(self.moved(table.span()));
        }
        let symbols = Symbols::read(self.binary);
        let code = symbols.all().iter().filter(|symbol| symbol.is_code() && !symbol.span.is_empty());
        image
            .functions
            .extend(code.map(|symbol| Function { name: demangle(symbol.name), span: self.moved(symbol.span) }));
        image.functions.dedup_by_key(|function| function.span.start);
        let new = self.dynamic.needed.iter().filter(|&name| !image.libraries.iter().any(|known| known == name));
        image.libraries.extend(new.map(ToString::to_string).collect::<Vec<_>>());
        Ok(())
    }

    fn fixup(&self, relocation: Relocation, binder: &mut Binder) -> Result<Option<Fixup>> {
        let Relocation { at, kind, symbol: index, addend } = relocation;
        let fixup = |value| Some(Fixup { at: at.offset(self.shift), field: Field::Absolute64, value, addend });
        let kind = match kind {
            R_X86_64_NONE => return Ok(None),
            R_X86_64_RELATIVE => return Ok(fixup(Value::Image(FileAddress(0).offset(self.shift)))),
            R_X86_64_64 | R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT => ImportKind::Address,
            R_X86_64_DTPMOD64 => ImportKind::TlsId,
            R_X86_64_DTPOFF64 => ImportKind::TlsOffset,
            R_X86_64_TPOFF64 => ImportKind::ThreadPointerOffset,
            other => {
                let name = r_to_str(other, goblin::elf::header::EM_X86_64);
                bail!("only the system's loader applies its {name} relocations; give it to --unpack instead")
            }
        };
        let symbol = self.dynamic.symbols.get(index as usize).context("its relocations are damaged")?;
        if symbol.is_defined() {
            return self.own(symbol).map(fixup);
        }
        let (name, version) = (symbol.name.into(), self.dynamic.version(index).map(Into::into));
        binder.bind(Import { name, version, weak: symbol.weak, kind, resolver: None }).map(fixup)
    }

    fn own(&self, symbol: &Symbol) -> Result<Value> {
        let (name, library) = (symbol.name, self.binary.name());
        ensure!(
            symbol.kind != SymbolKind::Resolver,
            "`{name}` of {library} is an ifunc, which only the system's loader resolves; give it to --unpack instead"
        );
        Ok(Value::Image(symbol.span.start.offset(self.shift)))
    }

    /// `_init`, and then what the fixups put into the array of initialisers.
    fn constructors(&self, fixups: &[Fixup]) -> Vec<FileAddress> {
        let arrays = self.binary.sections().iter().filter(|section| section.header.sh_type == SHT_INIT_ARRAY);
        let arrays: Vec<_> = arrays.map(|section| self.moved(section.span())).collect();
        let mut entries: Vec<_> =
            fixups.iter().filter(|fixup| arrays.iter().any(|array| array.contains(fixup.at))).collect();
        entries.sort_by_key(|fixup| fixup.at);
        let listed = entries.into_iter().filter_map(|fixup| match fixup.value {
            Value::Image(place) => Some(place.offset(fixup.addend)),
            _ => None,
        });
        self.dynamic.init.map(|init| init.offset(self.shift)).into_iter().chain(listed).collect()
    }
}

/// Binds names to the bundled libraries, and numbers the imports that remain.
struct Binder<'a> {
    exported: FxHashMap<&'a str, (&'a Placed<'a>, &'a Symbol<'a>)>,
    linked_in: FxHashMap<&'a str, &'a Symbol<'a>>,
    imports: Vec<Import>,
    numbers: FxHashMap<Import, u32>,
}

impl<'a> Binder<'a> {
    fn new(libraries: &'a [Placed<'a>], linked_in: &'a [Symbol<'a>]) -> Self {
        let mut exported = FxHashMap::default();
        for library in libraries {
            let symbols = (0..).zip(&library.dynamic.symbols);
            let current =
                symbols.filter(|&(index, symbol)| is_exported(symbol) && !library.dynamic.is_superseded(index));
            exported.extend(current.map(|(_, symbol)| (symbol.name, (library, symbol))));
        }
        // A name that everyone can use comes last, and so wins over a private one.
        let mut usable: Vec<_> = linked_in.iter().filter(|symbol| symbol.kind != SymbolKind::ThreadLocal).collect();
        usable.retain(|symbol| symbol.reach != Reach::File);
        usable.sort_by_key(|symbol| symbol.reach == Reach::Everyone);
        let linked_in = usable.into_iter().map(|symbol| (symbol.name, symbol)).collect();
        Self { exported, linked_in, imports: Vec::new(), numbers: FxHashMap::default() }
    }

    fn bind(&mut self, mut import: Import) -> Result<Value> {
        if let Some((library, symbol)) = self.exported.get(&*import.name) {
            return library.own(symbol);
        }
        match self.linked_in.get(&*import.name) {
            Some(symbol) if symbol.kind == SymbolKind::Resolver => import.resolver = Some(symbol.span.start),
            Some(symbol) => return Ok(Value::Module(symbol.span.start)),
            None => {}
        }
        let number = self.numbers.entry(import).or_insert_with_key(|import| {
            self.imports.push(import.clone());
            self.imports.len() as u32 - 1
        });
        Ok(Value::Import(*number))
    }
}
