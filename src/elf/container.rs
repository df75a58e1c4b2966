//! The smallest ELF file that standard tools can open.

use super::binary::LAYOUT;
use anyhow::Result;
use goblin::elf::{Header, SectionHeader, header, section_header};
use scroll::Pwrite;

/// An ELF file whose one section, `name`, holds `contents`.
pub fn container(name: &str, contents: &[u8]) -> Result<Vec<u8>> {
    let names = format!("\0.shstrtab\0{name}\0");
    let mut header = Header::new(LAYOUT);
    (header.e_type, header.e_machine, header.e_shoff) = (header::ET_DYN, header::EM_X86_64, header.e_ehsize.into());
    (header.e_shnum, header.e_shstrndx) = (3, 1);
    let mut file = vec![0; Header::size(LAYOUT) + 3 * SectionHeader::size(LAYOUT)];
    let mut offset = file.pwrite_with(header, 0, LAYOUT.le)? + SectionHeader::size(LAYOUT);
    let sections = [(1, section_header::SHT_STRTAB, names.as_bytes()), (11, section_header::SHT_PROGBITS, contents)];
    for (sh_name, sh_type, bytes) in sections {
        let (sh_offset, sh_size) = (file.len() as u64, bytes.len() as u64);
        let section = SectionHeader { sh_name, sh_type, sh_offset, sh_size, sh_addralign: 1, ..Default::default() };
        file.gwrite_with(section, &mut offset, LAYOUT)?;
        file.extend(bytes);
    }
    Ok(file)
}
