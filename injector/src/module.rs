//! The ELF files that a process has loaded, as its memory describes them.

use crate::{Address, Mapping, PAGE, Process};
use anyhow::{Result, anyhow};
use goblin::container::{Container, Ctx, Endian};
use goblin::elf::program_header::{PT_LOAD, PT_NOTE};
use goblin::elf::{Elf, ProgramHeader, SectionHeader, header, note, section_header};
use memmap2::Mmap;
use std::cell::OnceCell;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const LAYOUT: Ctx = Ctx { container: Container::Big, le: Endian::Little };

#[derive(Clone, Debug)]
pub struct Module {
    /// As the kernel shows it. Another file may be there by now: use [`Module::open`].
    pub path: PathBuf,
    /// Whether the file has been deleted or replaced.
    pub deleted: bool,
    /// Where the file's address zero is.
    pub bias: Address,
    /// From the first page of the first segment to the last page of the last.
    pub range: Range<Address>,
    /// The GNU build-id, as in memory; empty if there is none.
    pub build_id: Vec<u8>,
    /// Whether it is the program itself rather than a library.
    pub is_executable: bool,
    pub segments: Vec<ProgramHeader>,
    first: Mapping,
    process: Process,
}

pub(crate) fn find_all(process: &Process, mappings: &[Mapping], entry: Address) -> Vec<Module> {
    // Reading any other file's pages might touch a device, or pull data from a disk.
    let code: std::collections::HashSet<_> =
        mappings.iter().filter(|mapping| mapping.protection.execute).map(|mapping| mapping.inode).collect();
    let mut modules: Vec<Module> = Vec::new();
    for mapping in mappings {
        let starts_file = mapping.offset == 0 && mapping.inode != 0 && !mapping.shared && mapping.label().is_none();
        let seen = modules.last().is_some_and(|last| last.range.contains(&mapping.range.start));
        if starts_file && !seen && code.contains(&mapping.inode) {
            let module = Module::at(process, mapping).filter(|module| module.is_loaded(mappings));
            modules.extend(module.map(|module| Module { is_executable: module.range.contains(&entry), ..module }));
        }
    }
    modules
}

impl Module {
    /// The module whose ELF header starts `first`.
    pub(crate) fn at(process: &Process, first: &Mapping) -> Option<Self> {
        let start = first.range.start;
        let header = Elf::parse_header(&process.read_array::<64>(start).ok()?).ok()?;
        if header.e_machine != header::EM_X86_64 || header.e_ident[header::EI_CLASS] != header::ELFCLASS64 {
            return None;
        }
        let count = usize::from(header.e_phnum);
        let table = process.read_vec(start + header.e_phoff, count * ProgramHeader::size(LAYOUT)).ok()?;
        let segments = ProgramHeader::parse(&table, 0, count, LAYOUT).ok()?;
        let loads = || segments.iter().filter(|segment| segment.p_type == PT_LOAD);
        let bias = start - (loads().next()?.p_vaddr & !(PAGE - 1));
        let end = loads().map(|segment| bias + segment.p_vaddr + segment.p_memsz).max()?.align_up(PAGE);
        let build_id = segments.iter().filter(|segment| segment.p_type == PT_NOTE).find_map(|segment| {
            let notes = process.read_vec(bias + segment.p_vaddr, segment.p_filesz.min(PAGE) as usize).ok()?;
            build_id_in(&notes).map(Vec::from)
        });
        Some(Self {
            path: first.path.clone(),
            deleted: first.deleted,
            bias,
            range: start..end,
            build_id: build_id.unwrap_or_default(),
            is_executable: false,
            segments,
            first: first.clone(),
            process: process.clone(),
        })
    }

    /// Programs also map ELF files just to read them, as backtrace printers do.
    fn is_loaded(&self, mappings: &[Mapping]) -> bool {
        self.code().next().and_then(|code| Mapping::holding(mappings, code.start)).is_some_and(|mapping| {
            // Code that was moved to huge pages is no longer the file's.
            mapping.protection.execute && (mapping.inode == self.first.inode || mapping.offset == 0)
        })
    }

    /// The file's name, without its folder.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Where a segment lies in the process.
    pub fn range_of(&self, segment: &ProgramHeader) -> Range<Address> {
        let start = self.bias + segment.p_vaddr;
        start..start + segment.p_memsz
    }

    /// The first segment of a `PT_` type.
    pub fn segment(&self, kind: u32) -> Option<&ProgramHeader> {
        self.segments.iter().find(|segment| segment.p_type == kind)
    }

    /// The executable segments.
    pub fn code(&self) -> impl Iterator<Item = Range<Address>> {
        let code = self.segments.iter().filter(|segment| segment.p_type == PT_LOAD && segment.is_executable());
        code.map(|segment| self.range_of(segment))
    }

    /// Opens the file that is really mapped, whatever is at its path now.
    pub fn open(&self) -> Result<File> {
        let Range { start, end } = self.first.range;
        // This needs CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE, and then no further proof.
        let mapped = format!("map_files/{:x}-{:x}", start.0, end.0);
        let is_same = |file: &File| file.metadata().is_ok_and(|found| found.ino() == self.first.inode);
        if let Some(file) = File::open(format!("/proc/{}/{mapped}", self.process.pid())).ok().filter(is_same) {
            return Ok(file);
        }
        let folder = self.process.proc_path("");
        let inside_root = folder.join("root").join(self.path.strip_prefix("/").unwrap_or(&self.path));
        let direct = [folder.join(mapped), folder.join("exe")];
        let descriptors = std::iter::once_with(|| fs::read_dir(folder.join("fd"))).flatten().flatten().flatten();
        let by_path = [inside_root, self.path.clone()];
        let mut places = direct.into_iter().chain(by_path).chain(descriptors.map(|entry| entry.path()));
        places.find_map(|place| self.open_if_same(&place)).ok_or_else(|| {
            let state = if self.deleted { "has been deleted or replaced" } else { "cannot be read" };
            self.process.explain(anyhow!(
                "{} of process {} {state}, and only root may open the mapped copy; \
                 run hotfix with sudo, or put the same build back at that path",
                self.path.display(),
                self.process.pid()
            ))
        })
    }

    fn open_if_same(&self, path: &Path) -> Option<File> {
        // Merely opening a device or a FIFO can have effects.
        let same_inode = fs::metadata(path).ok().filter(|found| found.is_file())?.ino() == self.first.inode;
        if !same_inode && self.build_id.is_empty() {
            return None;
        }
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
        // Device numbers in `maps` differ from those of `stat` on overlayfs and btrfs, so the headers decide.
        let notes = self.segments.iter().filter(|segment| segment.p_type == PT_NOTE);
        let notes = notes.map(|note| (self.bias + note.p_vaddr, note.p_offset, note.p_filesz.min(PAGE)));
        let same = notes.chain([(self.range.start, 0, 40)]).all(|(address, offset, len)| {
            let mut on_disk = vec![0; len as usize];
            file.read_exact_at(&mut on_disk, offset).is_ok()
                && self.process.read_vec(address, on_disk.len()).is_ok_and(|in_memory| in_memory == on_disk)
        });
        same.then_some(file)
    }

    /// Its constant bytes.
    pub fn contents(&self) -> Contents {
        let file = if self.first.inode == 0 { None } else { self.open().ok() };
        // SAFETY: the bytes are only parsed, with bounds checks. Truncating the file would end this
        // process with SIGBUS, as it would the target.
        let file = file.and_then(|file| unsafe { Mmap::map(&file) }.ok());
        Contents { copies: vec![OnceCell::new(); self.segments.len()], module: self.clone(), file }
    }
}

/// The bytes of a module that never change, such as its symbol and unwind tables.
///
/// They come from the file where it can be opened: to read them from the process would make its
/// resident size grow by 64 KiB for each page that it had not yet touched.
pub struct Contents {
    module: Module,
    file: Option<Mmap>,
    copies: Vec<OnceCell<Vec<u8>>>,
}

impl Contents {
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The bytes from `start` to the end of its segment.
    pub fn from(&self, start: Address) -> Option<&[u8]> {
        let module = &self.module;
        let holds = |segment: &ProgramHeader| segment.p_type == PT_LOAD && module.range_of(segment).contains(&start);
        let (segment, copy) = module.segments.iter().zip(&self.copies).find(|(segment, _)| holds(segment))?;
        let (base, len) = (module.bias + segment.p_vaddr, segment.p_filesz as usize);
        let bytes = match &self.file {
            Some(file) => file.get(segment.p_offset as usize..)?.get(..len)?,
            None => copy.get_or_init(|| module.process.read_vec(base, len).unwrap_or_default()),
        };
        bytes.get((start - base) as usize..)
    }

    /// Whether the file may have a full symbol table that holds `name`.
    pub fn may_name(&self, name: &str) -> bool {
        let names = |file: &'_ [u8]| {
            let header = Elf::parse_header(file).ok()?;
            let sections = SectionHeader::parse(file, header.e_shoff as usize, header.e_shnum.into(), LAYOUT).ok()?;
            let symbols = sections.iter().find(|section| section.sh_type == section_header::SHT_SYMTAB)?;
            memchr::memmem::find(file.get(sections.get(symbols.sh_link as usize)?.file_range()?)?, name.as_bytes())
        };
        self.file().and_then(names).is_some()
    }

    /// The whole file, if it could be opened.
    pub fn file(&self) -> Option<&[u8]> {
        self.file.as_deref()
    }
}

/// The GNU build-id in a run of ELF notes.
pub fn build_id_in(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let (&[name_size, size, kind], _) = notes.get(..12)?.as_chunks::<4>() else {
            return None;
        };
        let [name_size, size] = [name_size, size].map(|word| u32::from_le_bytes(word) as usize);
        let start = 12 + name_size.next_multiple_of(4);
        if u32::from_le_bytes(kind) == note::NT_GNU_BUILD_ID && notes.get(12..12 + name_size)? == b"GNU\0" {
            return notes.get(start..start + size);
        }
        notes = notes.get(start + size.next_multiple_of(4)..)?;
    }
}
