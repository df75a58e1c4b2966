//! The agent's shared object, which this binary carries, and how it gets into the target.

use super::Session;
use super::ledger::Agent;
use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, reloc::R_X86_64_RELATIVE};
use hotfix_injector::{Address, fail_point};
use std::ops::Range;

const FILE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent.so"));

/// This build's agent, in a target.
pub struct Resident {
    at: Address,
    elf: Elf<'static>,
}

impl Resident {
    /// The address of a function that the agent exports.
    pub fn function(&self, name: &str) -> Result<Address> {
        let mut symbols = self.elf.dynsyms.iter();
        let symbol = symbols.find(|symbol| self.elf.dynstrtab.get_at(symbol.st_name) == Some(name));
        Ok(self.at + symbol.with_context(|| format!("the agent lacks {name}"))?.st_value)
    }

    /// The one segment that the target needs, which starts at address zero.
    fn image(&self) -> &'static [u8] {
        &FILE[self.elf.program_headers[0].file_range()]
    }

    fn relocated(&self) -> Result<Vec<u8>> {
        let mut image = self.image().to_vec();
        for relocation in &self.elf.dynrelas {
            ensure!(relocation.r_type == R_X86_64_RELATIVE, "the agent has a relocation that needs a loader");
            let value = self.at.offset(relocation.r_addend.unwrap_or(0));
            image[relocation.r_offset as usize..][..8].copy_from_slice(&value.0.to_le_bytes());
        }
        Ok(image)
    }

    fn eh_frame(&self) -> Result<Range<Address>> {
        let mut sections = self.elf.section_headers.iter();
        let section = sections.find(|section| self.elf.shdr_strtab.get_at(section.sh_name) == Some(".eh_frame"));
        let section = section.context("the agent has no unwind table")?;
        Ok(self.at + section.sh_addr..self.at + section.sh_addr + section.sh_size)
    }
}

impl Session<'_> {
    /// Loads the agent if this build's is not there yet. It can be anywhere, but `near` a module it shares its
    /// pages with that module's stubs.
    pub fn agent(&mut self, near: Option<&Range<Address>>) -> Result<Resident> {
        let (elf, checksum) = (Elf::parse(FILE)?, crc32fast::hash(FILE));
        if let Some(agent) = self.ledger().agents.iter().find(|agent| agent.checksum == checksum) {
            return Ok(Resident { at: agent.code.start, elf });
        }
        let mut resident = Resident { at: Address(0), elf };
        let len = resident.image().len() as u64;
        resident.at = self.allocate_code(near, len, 64)?;
        self.process().write(resident.at, &resident.relocated()?)?;
        let agent = Agent { checksum, code: resident.at..resident.at + len, eh_frame: resident.eh_frame()? };
        self.ledger_mut().agents.push(agent);
        self.commit()?;
        fail_point("agent-loaded");
        Ok(resident)
    }
}
