//! Symbol files that give patched frames their names in gdb and perf.
//!
//! Neither tool knows of code that no loader has announced. Both can be pointed at an ELF file that
//! describes it: gdb by `add-symbol-file`, and perf by `--symfs`, under the name of the mapping.

use crate::elf::{Builder, LAYOUT};
use crate::live::{self, ledger::Loaded};
use anyhow::{Context, Result};
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHT_NOBITS, SHT_PROGBITS, SHT_SYMTAB};
use goblin::elf::{ProgramHeader, Sym, header, program_header, sym};
use hotfix_injector::{Mapping, Process};
use scroll::Pwrite;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

/// The file of gdb commands that [`write`] makes.
pub const GDB_SCRIPT: &str = "hotfix.gdb";

/// Fills a new `folder` with a file for each patch that the process has loaded, and returns their number.
pub fn write(process: &Process, folder: &Path) -> Result<usize> {
    let (ledger, mappings) = (live::ledger(process)?, process.mappings()?);
    fs::create_dir(folder).with_context(|| format!("cannot make {}; name a new folder", folder.display()))?;
    let (folder, mut script, mut count) = (folder.canonicalize()?, String::new(), 0);
    for image in &ledger.images {
        let first = image.functions.first().and_then(|(_, code)| Mapping::holding(&mappings, code.start));
        let Some((first, label)) = first.and_then(|first| Some((first, first.label()?))) else { continue };
        let code: Vec<_> =
            mappings.iter().filter(|other| other.protection.execute && other.path == first.path).collect();
        let name = format!("patch-{count}.debug");
        fs::write(folder.join(&name), symbol_file(process, image, &code)?)?;
        if !label.contains('/') {
            symlink(&name, folder.join(format!("memfd:hotfix:{label} (deleted)")))?;
        }
        script += &format!("add-symbol-file {}\n", quoted(&folder.join(name)));
        count += 1;
    }
    fs::write(folder.join(GDB_SCRIPT), script)?;
    // With --symfs, perf looks for every other file under the folder too.
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        symlink(entry.path(), folder.join(entry.file_name()))?;
    }
    Ok(count)
}

fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('\n', ""))
}

/// Like a separate debug file, it holds no code. Its addresses are those of the process.
fn symbol_file(process: &Process, image: &Loaded, code: &[&Mapping]) -> Result<Vec<u8>> {
    let (mut file, mut segments) = (Builder::default(), Vec::new());
    for mapping in code {
        let (address, size) = (mapping.range.start.0, mapping.range.end - mapping.range.start);
        let section = file.section(".text", SHT_NOBITS, &[]);
        (section.sh_addr, section.sh_offset, section.sh_size) = (address, mapping.offset, size);
        section.sh_flags = (SHF_ALLOC | SHF_EXECINSTR).into();
        let segment = ProgramHeader { p_flags: program_header::PF_R | program_header::PF_X, ..ProgramHeader::new() };
        segments.push(ProgramHeader {
            p_offset: mapping.offset,
            p_vaddr: address,
            p_memsz: size,
            p_align: 1,
            ..segment
        });
    }
    let mut symbols = vec![0; Sym::size(LAYOUT.container) * (1 + image.functions.len())];
    let mut offset = Sym::size(LAYOUT.container);
    for (name, range) in &image.functions {
        let Some(index) = code.iter().position(|mapping| mapping.range.contains(&range.start)) else { continue };
        let (st_name, st_info) = (file.string(name), sym::STB_GLOBAL << 4 | sym::STT_FUNC);
        let (st_value, st_size) = (range.start.0, range.end - range.start);
        let symbol = Sym { st_name, st_info, st_other: 0, st_shndx: 1 + index, st_value, st_size };
        symbols.gwrite_with(symbol, &mut offset, LAYOUT)?;
    }
    let table = process.read_vec(image.eh_frame.start, (image.eh_frame.end - image.eh_frame.start) as usize)?;
    let section = file.section(".eh_frame", SHT_PROGBITS, &table);
    (section.sh_addr, section.sh_flags) = (image.eh_frame.start.0, SHF_ALLOC.into());
    let strings = file.next_section() as u32 + 1;
    let section = file.section(".symtab", SHT_SYMTAB, &symbols[..offset]);
    (section.sh_link, section.sh_info, section.sh_entsize) = (strings, 1, Sym::size(LAYOUT.container) as u64);
    file.finish(header::ET_EXEC, segments)
}
