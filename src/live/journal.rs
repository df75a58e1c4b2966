//! The journal: a header at the start of a mapping of that name, and two copies of the ledger. A commit
//! writes the idle copy and then one byte, so a reader finds a whole ledger whenever the writer dies.

use super::ledger::Ledger;
use anyhow::{Context, Result, bail, ensure};
use hotfix_agent::{Control, Phase};
use hotfix_injector::{Address, Mapping, Process};
use std::mem::offset_of;

/// Covers the header, the ledger, and the layouts and decisions in the agent's crate.
pub const VERSION: u64 = 1;
pub const LABEL: &str = "journal";
const MAGIC: u64 = u64::from_le_bytes(*b"hotfix\0\0");
const LARGEST_LEDGER: u64 = 256 << 20;

#[repr(C)]
pub struct Header {
    /// Written last. Until then the mapping is as good as unused.
    magic: u64,
    version: u64,
    /// The process in which the last command found the journal. A forked child has another's id here.
    pub owner: u64,
    /// Which copy is whole.
    current: u64,
    copies: [Copy; 2],
    pub control: Control,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Copy {
    at: u64,
    capacity: u64,
    len: u64,
    checksum: u64,
}

#[derive(Default)]
pub struct Journal {
    /// Null until the target has one.
    pub at: Address,
    pub ledger: Ledger,
    /// As in [`Control`].
    state: u64,
    current: usize,
    copies: [Copy; 2],
}

impl Journal {
    /// The mapping that has, or was meant to have, the header.
    pub fn mapping(mappings: &[Mapping]) -> Option<&Mapping> {
        mappings.iter().find(|mapping| mapping.label() == Some(LABEL) && mapping.offset == 0)
    }

    /// Needs no lock, and stops no thread. It is empty if hotfix has never been in the process.
    pub fn read(process: &Process, mappings: &[Mapping]) -> Result<Self> {
        let Some(at) = Self::mapping(mappings).map(|mapping| mapping.range.start) else { return Ok(Self::default()) };
        let header = || process.read_array::<{ size_of::<Header>() }>(at);
        let mut seen = header()?;
        // Another command may be committing. If the header holds still, the damage is real.
        for _ in 0..100 {
            let outcome = Self::parse(process, at, &seen);
            let before = std::mem::replace(&mut seen, header()?);
            if before == seen {
                return outcome;
            }
        }
        bail!("the journal of process {} keeps changing; try again", process.pid())
    }

    fn parse(process: &Process, at: Address, header: &[u8]) -> Result<Self> {
        let (words, pid) = (header.as_chunks::<8>().0, process.pid());
        let word = |offset: usize| u64::from_le_bytes(words[offset / 8]);
        if word(offset_of!(Header, magic)) == 0 {
            return Ok(Self::default());
        }
        let damaged = || format!("the journal of process {pid} is damaged; only a restart removes its patches");
        ensure!(word(offset_of!(Header, magic)) == MAGIC, damaged());
        let version = word(offset_of!(Header, version));
        ensure!(
            version == VERSION,
            "process {pid} has a journal of format {version}, and this hotfix knows format {VERSION}; \
             use the hotfix that patched it"
        );
        let copies = [0, 1].map(|index| {
            let [at, capacity, len, checksum] = std::array::from_fn(|field| word(Self::offset_of(index) + 8 * field));
            Copy { at, capacity, len, checksum }
        });
        let current = word(offset_of!(Header, current)) as usize % 2;
        let ledger = Self::read_ledger(process, copies[current]).with_context(damaged)?;
        Ok(Self { at, ledger, state: word(offset_of!(Header, control.state)), current, copies })
    }

    fn read_ledger(process: &Process, copy: Copy) -> Result<Ledger> {
        ensure!(copy.len <= LARGEST_LEDGER, "it claims to have {} bytes", copy.len);
        let bytes = process.read_vec(Address(copy.at), copy.len as usize)?;
        ensure!(u64::from(crc32fast::hash(&bytes)) == copy.checksum, "its checksum is wrong");
        let ledger: Ledger = postcard::from_bytes(&bytes)?;
        ledger.validate()?;
        Ok(ledger)
    }

    fn offset_of(copy: usize) -> usize {
        offset_of!(Header, copies) + copy * size_of::<Copy>()
    }

    /// The address of the header's field at `offset`.
    pub fn field(&self, offset: usize) -> Address {
        self.at + offset as u64
    }

    pub fn control(&self) -> Address {
        self.field(offset_of!(Header, control))
    }

    /// Records the ledger; or returns the length of a buffer that [`Self::provide`] must be given first.
    pub fn commit(&mut self, process: &Process) -> Result<Option<u64>> {
        let (bytes, idle) = (postcard::to_stdvec(&self.ledger)?, 1 - self.current);
        let (len, copy) = (bytes.len() as u64, &mut self.copies[idle]);
        ensure!(len <= LARGEST_LEDGER, "the journal of process {} is full; restart it", process.pid());
        if len > copy.capacity {
            return Ok(Some(2 * len + 512));
        }
        (copy.len, copy.checksum) = (len, crc32fast::hash(&bytes).into());
        let Copy { at, capacity, len, checksum } = *copy;
        process.write(Address(at), &bytes)?;
        process.write(self.field(Self::offset_of(idle)), &words([at, capacity, len, checksum]))?;
        process.write(self.field(offset_of!(Header, current)), &[idle as u8])?;
        self.current = idle;
        Ok(None)
    }

    pub fn provide(&mut self, at: Address, capacity: u64) {
        self.copies[1 - self.current] = Copy { at: at.0, capacity, ..Copy::default() };
    }

    /// Makes a new journal count, once it has had its first commit.
    pub fn publish(&self, process: &Process) -> Result<()> {
        process.write(self.field(offset_of!(Header, version)), &VERSION.to_le_bytes())?;
        process.write(self.field(offset_of!(Header, magic)), &MAGIC.to_le_bytes())
    }

    pub fn phase(&self) -> Phase {
        Phase::of(self.state)
    }

    /// One byte, which every thread sees change at one instant.
    pub fn set_phase(&mut self, process: &Process, phase: Phase) -> Result<()> {
        self.state = self.state & !0xff | phase as u64;
        process.write(self.field(offset_of!(Header, control.state)), &[phase as u8])
    }

    /// Makes gates distrust what they have read so far. Only equality matters, so the bytes need no order.
    pub fn count_change(&mut self, process: &Process) -> Result<()> {
        self.state = self.state.wrapping_add(0x100);
        process.write(self.field(offset_of!(Header, control.state)), &self.state.to_le_bytes())
    }
}

/// The bytes of a `repr(C)` struct of 64-bit fields.
pub fn words(fields: impl IntoIterator<Item = u64>) -> Vec<u8> {
    fields.into_iter().flat_map(u64::to_le_bytes).collect()
}

#[cfg(test)]
mod tests;
