//! Writing the smallest ELF files that standard tools can open.

use super::binary::LAYOUT;
use anyhow::Result;
use goblin::elf::{Header, ProgramHeader, SectionHeader, header, section_header};
use scroll::Pwrite;

/// An ELF file whose one section, `name`, holds `contents`.
pub fn container(name: &str, contents: &[u8]) -> Result<Vec<u8>> {
    let mut file = Builder::default();
    file.section(name, section_header::SHT_PROGBITS, contents);
    file.finish(header::ET_DYN, Vec::new())
}

/// An ELF file in the making. One string table, the last section, names both sections and symbols.
pub struct Builder {
    bytes: Vec<u8>,
    strings: Vec<u8>,
    sections: Vec<SectionHeader>,
}

impl Default for Builder {
    fn default() -> Self {
        Self { bytes: vec![0; Header::size(LAYOUT)], strings: vec![0], sections: vec![SectionHeader::default()] }
    }
}

impl Builder {
    /// Returns the offset of `text` in the string table.
    pub fn string(&mut self, text: &str) -> usize {
        let offset = self.strings.len();
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    /// The index that the next section will get.
    pub fn next_section(&self) -> usize {
        self.sections.len()
    }

    pub fn section(&mut self, name: &str, sh_type: u32, contents: &[u8]) -> &mut SectionHeader {
        let (sh_name, sh_size) = (self.string(name), contents.len() as u64);
        let sh_offset = self.reserve(contents.len());
        self.bytes[sh_offset..].copy_from_slice(contents);
        let sh_offset = sh_offset as u64;
        self.sections.push_mut(SectionHeader {
            sh_name,
            sh_type,
            sh_offset,
            sh_size,
            sh_addralign: 1,
            ..Default::default()
        })
    }

    fn reserve(&mut self, len: usize) -> usize {
        let offset = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(offset + len, 0);
        offset
    }

    pub fn finish(mut self, kind: u16, segments: Vec<ProgramHeader>) -> Result<Vec<u8>> {
        const NAME: &str = ".strtab";
        let strings = [&self.strings, NAME.as_bytes(), b"\0"].concat();
        self.section(NAME, section_header::SHT_STRTAB, &strings);
        let mut header = Header { e_type: kind, e_machine: header::EM_X86_64, ..Header::new(LAYOUT) };
        (header.e_phnum, header.e_shnum) = (segments.len().try_into()?, self.sections.len().try_into()?);
        header.e_shstrndx = header.e_shnum - 1;
        let mut offset = self.reserve(segments.len() * ProgramHeader::size(LAYOUT));
        header.e_phoff = if segments.is_empty() { 0 } else { offset as u64 };
        for segment in segments {
            self.bytes.gwrite_with(segment, &mut offset, LAYOUT)?;
        }
        header.e_shoff = self.reserve(self.sections.len() * SectionHeader::size(LAYOUT)) as u64;
        for section in self.sections {
            self.bytes.gwrite_with(section, &mut offset, LAYOUT)?;
        }
        self.bytes.pwrite_with(header, 0, LAYOUT.le)?;
        Ok(self.bytes)
    }
}
