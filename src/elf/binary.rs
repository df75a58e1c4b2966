//! An x86-64 executable, shared object or debug file: its headers, sections and bytes.

use crate::address::{FileAddress, Span};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use goblin::container::{Container, Ctx, Endian};
use goblin::elf::{Elf, ProgramHeader, SectionHeader, header, program_header, section_header};
use hotfix_injector::Module;
use hotfix_injector::build_id_in;
use memmap2::Mmap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub(crate) const LAYOUT: Ctx = Ctx { container: Container::Big, le: Endian::Little };

#[derive(Clone)]
pub struct Binary {
    path: PathBuf,
    data: Bytes,
    fixed_address: bool,
    entry: FileAddress,
    segments: Vec<ProgramHeader>,
    sections: Vec<Section>,
}

#[derive(Clone)]
pub struct Section {
    pub name: String,
    pub header: SectionHeader,
}

impl Section {
    pub fn span(&self) -> Span {
        Span::new(FileAddress(self.header.sh_addr), self.header.sh_size)
    }

    /// Whether the section has this `SHF_` flag.
    pub fn has(&self, flag: u32) -> bool {
        self.header.sh_flags & u64::from(flag) != 0
    }
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_file(&open_file(path)?, path)
    }

    /// Reads an open file; `path` names it in messages and is where its debug files are sought.
    pub fn from_file(file: &File, path: &Path) -> Result<Self> {
        Self::parse(file, path, false).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The file that is really mapped.
    pub fn of_module(module: &Module) -> Result<Self> {
        Self::from_file(&module.open()?, &module.path)
    }

    /// Opens a debug file. Those of split DWARF and dwz are marked as object files.
    pub fn open_debug(path: &Path) -> Result<Self> {
        Self::parse(&open_file(path)?, path, true).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(file: &File, path: &Path, may_be_object: bool) -> Result<Self> {
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        // SAFETY: the bytes are only parsed, with bounds checks. A writer can make them inconsistent,
        // or end this process with SIGBUS by truncating the file; neither reaches a target.
        #[expect(unsafe_code, reason = "mapping a file")]
        let data = Bytes::from_owner(unsafe { Mmap::map(file) }?);
        ensure!(!data.is_empty(), "it is empty; has its build finished?");
        ensure!(
            data.starts_with(header::ELFMAG),
            "it is not an ELF file; give a compiled one, such as `cc -g -O2 -shared -fPIC fix.c -o patch.so` makes"
        );
        const CUT: &str = "it is truncated or damaged; build or copy it again";
        let header = Elf::parse_header(&data).context(CUT)?;
        ensure!(
            header.e_machine == header::EM_X86_64 && header.e_ident[header::EI_CLASS] == header::ELFCLASS64,
            "it is {}-bit code for {}, and hotfix handles only 64-bit x86-64",
            u32::from(header.e_ident[header::EI_CLASS]) * 32,
            header::machine_to_str(header.e_machine)
        );
        match header.e_type {
            header::ET_EXEC | header::ET_DYN => {}
            header::ET_REL if may_be_object => {}
            header::ET_REL => bail!("it is an object file; compile with -g -fPIC and link with -shared"),
            other => bail!("it is an ELF file of type {}, not a program or library", header::et_to_str(other)),
        }
        let segments =
            ProgramHeader::parse(&data, header.e_phoff as usize, header.e_phnum.into(), LAYOUT).context(CUT)?;
        let headers =
            SectionHeader::parse(&data, header.e_shoff as usize, header.e_shnum.into(), LAYOUT).context(CUT)?;
        let whole = headers.iter().all(|header| contents(&data, header).is_some());
        ensure!(whole, CUT);
        let names = headers.get(usize::from(header.e_shstrndx)).and_then(|header| contents(&data, header));
        let sections = headers.into_iter().map(|header| {
            let name = string_at(names.unwrap_or_default(), header.sh_name);
            // Overlapping names of any length would make this quadratic.
            let name = String::from_utf8_lossy(&name[..name.len().min(256)]).into_owned();
            Section { name, header }
        });
        Ok(Self {
            path: path.into(),
            fixed_address: header.e_type == header::ET_EXEC,
            entry: FileAddress(header.e_entry),
            segments,
            sections: sections.collect(),
            data,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's name, without its folder.
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The whole file.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    pub fn is_fixed_address(&self) -> bool {
        self.fixed_address
    }

    pub fn entry(&self) -> FileAddress {
        self.entry
    }

    pub fn segments(&self) -> &[ProgramHeader] {
        &self.segments
    }

    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name)
    }

    /// A section's bytes as the file stores them: still compressed, and none for `SHT_NOBITS`.
    pub fn contents(&self, section: &Section) -> &[u8] {
        contents(&self.data, &section.header).unwrap_or_default()
    }

    /// The bytes of the section that `section` links to, such as a symbol table's strings.
    pub(super) fn linked_contents(&self, section: &Section) -> &[u8] {
        self.sections.get(section.header.sh_link as usize).map_or(&[], |linked| self.contents(linked))
    }

    /// As [`Self::contents`], but keeping the file mapped for as long as the result lives.
    pub fn shared_contents(&self, section: &Section) -> Bytes {
        self.data.slice_ref(self.contents(section))
    }

    /// The bytes that get loaded at `span`, if the file holds them all.
    pub fn bytes(&self, span: Span) -> Option<&[u8]> {
        self.bytes_from(span.start)?.get(..span.len() as usize)
    }

    /// The bytes that get loaded from `start` to the end of its segment.
    pub fn bytes_from(&self, start: FileAddress) -> Option<&[u8]> {
        let mut loads = self.segments.iter().filter(|segment| segment.p_type == program_header::PT_LOAD);
        let segment =
            loads.find(|segment| Span::new(FileAddress(segment.p_vaddr), segment.p_filesz).contains(start))?;
        slice(&self.data, segment.p_offset, segment.p_filesz)?.get((start.0 - segment.p_vaddr) as usize..)
    }

    /// The GNU build-id; empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        // A debug file's program headers describe the file that it was split from, so sections come first.
        let in_sections = self.sections.iter().filter(|section| section.header.sh_type == section_header::SHT_NOTE);
        let in_segments = self.segments.iter().filter(|segment| segment.p_type == program_header::PT_NOTE);
        in_sections
            .map(|section| self.contents(section))
            .chain(in_segments.filter_map(|segment| slice(&self.data, segment.p_offset, segment.p_filesz)))
            .find_map(build_id_in)
            .unwrap_or_default()
    }
}

fn open_file(path: &Path) -> Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

fn slice(data: &[u8], offset: u64, size: u64) -> Option<&[u8]> {
    data.get(offset as usize..)?.get(..size as usize)
}

fn contents<'a>(data: &'a [u8], header: &SectionHeader) -> Option<&'a [u8]> {
    match header.sh_type {
        section_header::SHT_NOBITS | section_header::SHT_NULL => Some(&[]),
        _ => slice(data, header.sh_offset, header.sh_size),
    }
}

/// The NUL-terminated string at `offset` in a string table, cut at 64 KiB; empty if there is none.
pub(crate) fn string_at(table: &[u8], offset: usize) -> &[u8] {
    let tail = table.get(offset..).unwrap_or_default();
    let tail = &tail[..tail.len().min(1 << 16)];
    &tail[..memchr::memchr(0, tail).unwrap_or(tail.len())]
}
