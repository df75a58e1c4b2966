//! Walking the stacks of one process: finds each function's unwind table, and feeds in memory.

use crate::unwind::{self, Entry, Registers};
use crate::{Address, Contents, Frame, Mapping, Module, PAGE, Process, Snapshot, Stack, Stopped};
use anyhow::Result;
use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, LittleEndian, UnwindSection};
use goblin::elf::{Elf, program_header::PT_GNU_EH_FRAME};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

pub struct Walker {
    pub(crate) process: Process,
    pub(crate) mappings: Vec<Mapping>,
    /// Found on first use: a scan needs none.
    modules: OnceCell<Vec<ModuleTables>>,
    entry: OnceCell<Option<u64>>,
    added: Vec<AddedTable>,
    aliases: HashMap<Address, Address>,
}

struct ModuleTables {
    module: Module,
    contents: OnceCell<Contents>,
    /// For a module with no `.eh_frame_hdr`, as static executables often are.
    index: OnceCell<Option<Index>>,
}

struct AddedTable {
    code: Range<Address>,
    bytes: Vec<u8>,
    index: Index,
}

/// The entries of an `.eh_frame`, sorted by the address of their code.
struct Index {
    section: Range<Address>,
    entries: Vec<(u64, usize)>,
}

impl Walker {
    pub fn new(process: &Process) -> Result<Self> {
        Ok(Self::with_mappings(process, process.mappings()?))
    }

    /// For a caller that has the mappings at hand.
    pub fn with_mappings(process: &Process, mappings: Vec<Mapping>) -> Self {
        Self {
            process: process.clone(),
            mappings,
            modules: OnceCell::new(),
            entry: OnceCell::new(),
            added: Vec::new(),
            aliases: HashMap::new(),
        }
    }

    /// Takes note of stacks and libraries that have come or gone.
    pub fn refresh(&mut self) -> Result<()> {
        let fresh = self.process.mappings()?;
        let code = |mapping: &&Mapping| mapping.protection.execute && mapping.label().is_none();
        if !fresh.iter().filter(code).eq(self.mappings.iter().filter(code)) {
            self.modules.take();
        }
        self.mappings = fresh;
        Ok(())
    }

    /// Describes code that belongs to no module, by an `.eh_frame` in the target's memory.
    pub fn add_eh_frame(&mut self, code: Range<Address>, eh_frame: Range<Address>) {
        // A table that cannot be read leaves walks through its code incomplete.
        let bytes = self.process.read_vec(eh_frame.start, (eh_frame.end - eh_frame.start) as usize).unwrap_or_default();
        self.added.push(AddedTable { code, index: Index::new(eh_frame.start, &bytes), bytes });
    }

    /// Makes a frame that is interrupted at `pc` unwind as if it were at `stands_for`. This serves
    /// copied instructions, which have no table of their own.
    pub fn add_alias(&mut self, pc: Address, stands_for: Address) {
        self.aliases.insert(pc, stands_for);
    }

    /// Opens every module's tables now, so that no thread is held while that is done.
    pub fn warm(&self) {
        for tables in self.modules() {
            tables.module.code().for_each(|code| _ = tables.find(code.start));
        }
    }

    pub fn walk(&self, thread: &Stopped) -> Stack {
        self.walk_registers(thread.registers())
    }

    /// Walks from registers that were saved somewhere, over a stack that is holding still.
    pub fn walk_registers(&self, registers: &libc::user_regs_struct) -> Stack {
        let (mut start, mut window) = (Address(0), Vec::new());
        self.walk_with(unwind::from_ptrace(registers), |address| {
            word_at(start, &window, address).or_else(|| {
                // Callers lie above, and a frame's other saved registers just below.
                start = (address - 128).max(address.align_down(PAGE));
                window.resize(PAGE as usize, 0);
                let read = self.process.read_some(start, &mut window);
                window.truncate(read);
                word_at(start, &window, address)
            })
        })
    }

    /// Only the pc and the stack pointer are known, so this is incomplete where a frame pointer is
    /// needed that no inner frame has saved.
    pub fn walk_sleeper(&self, snapshot: &Snapshot) -> Stack {
        let registers = unwind::from_pc_and_sp(snapshot.pc, snapshot.sp);
        self.walk_copy(registers, snapshot.sp, &snapshot.stack)
    }

    /// Where the frame that `return_address` leads to has its own, if its stack pointer is `sp` on return.
    pub fn return_slot(&self, snapshot: &Snapshot, return_address: Address, sp: Address) -> Option<Address> {
        let registers = unwind::from_pc_and_sp(return_address - 1, sp);
        let stack = self.walk_with(registers, |address| word_at(snapshot.sp, &snapshot.stack, address));
        stack.frames.first()?.return_slot
    }

    /// Walks a copy of a stack that began at `start`, given the registers by their DWARF numbers,
    /// with the pc last.
    pub fn walk_copy(&self, registers: [Option<u64>; 17], start: Address, stack: &[u8]) -> Stack {
        // A probe keeps the return address that it has replaced in memory of ours, where it never changes.
        let is_ours = |address| Mapping::holding(&self.mappings, address).is_some_and(|it| it.label().is_some());
        self.walk_with(registers, |address| {
            word_at(start, stack, address).or_else(|| is_ours(address).then(|| self.process.read_u64(address).ok())?)
        })
    }

    fn walk_with(&self, registers: Registers, read: impl FnMut(Address) -> Option<u64>) -> Stack {
        let find = |frame: &Frame| {
            let alias = self.aliases.get(&frame.pc).filter(|_| !frame.is_return_address);
            let site = alias.copied().unwrap_or(frame.site());
            Some((self.find(site)?, site))
        };
        let mut stack = unwind::walk(registers, find, read);
        // The program's entry is the base of the main stack, though musl gives it no table that says so.
        let at_entry = |frame: &Frame| {
            let entry = self.entry.get_or_init(|| self.process.auxiliary(libc::AT_ENTRY).ok().flatten());
            entry.is_some_and(|entry| frame.site() - Address(entry) < 16)
        };
        stack.complete =
            stack.complete || stack.frames.last().is_some_and(|frame| at_entry(frame) || self.starts_context(frame));
        stack
    }

    /// Whether a frame is glibc's `__start_context`, the base of every stack that `makecontext` sets up.
    fn starts_context(&self, frame: &Frame) -> bool {
        // `mov rsp, rbx; mov rdi, [rsp]`, perhaps after an `endbr64`.
        const CODE: [u8; 7] = [0x48, 0x89, 0xdc, 0x48, 0x8b, 0x3c, 0x24];
        let code = self.process.read_array::<11>(frame.pc);
        frame.is_return_address && code.is_ok_and(|code| code.starts_with(&CODE) || code.ends_with(&CODE))
    }

    fn find(&self, pc: Address) -> Option<Entry<'_>> {
        let mut added = self.added.iter().filter(|table| table.code.contains(&pc));
        added
            .find_map(|table| table.index.find(&table.bytes, pc))
            .or_else(|| self.modules().iter().find(|tables| tables.module.range.contains(&pc))?.find(pc))
    }

    fn modules(&self) -> &[ModuleTables] {
        self.modules.get_or_init(|| {
            let vdso = self.mappings.iter().filter(|mapping| mapping.is("[vdso]"));
            let vdso = vdso.filter_map(|mapping| Module::at(&self.process, mapping));
            let modules = self.process.modules_in(&self.mappings).unwrap_or_default().into_iter().chain(vdso);
            modules.map(|module| ModuleTables { module, contents: OnceCell::new(), index: OnceCell::new() }).collect()
        })
    }
}

fn word_at(start: Address, bytes: &[u8], address: Address) -> Option<u64> {
    bytes.get((address - start) as usize..)?.first_chunk().copied().map(u64::from_le_bytes)
}

impl ModuleTables {
    fn find(&self, pc: Address) -> Option<Entry<'_>> {
        let contents = self.contents.get_or_init(|| self.module.contents());
        let Some(header) = self.module.segment(PT_GNU_EH_FRAME) else {
            let index = self.index.get_or_init(|| Index::of_file(contents)).as_ref()?;
            return index.find(contents.from(index.section.start)?, pc);
        };
        let header_start = self.module.range_of(header).start;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header_start.0);
        let header = EhFrameHdr::new(contents.from(header_start)?, LittleEndian).parse(&bases, 8).ok()?;
        let start = header.eh_frame_ptr().direct().ok()?;
        let offset = header.table()?.lookup(pc.0, &bases).ok()?.direct().ok()?.checked_sub(start)?;
        entry_at(Address(start), contents.from(Address(start))?, offset as usize, pc)
    }
}

impl Index {
    fn new(start: Address, bytes: &[u8]) -> Self {
        let (section, bases) = (EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(start.0));
        let mut all = section.entries(&bases);
        let mut entries: Vec<_> = std::iter::from_fn(|| all.next().ok()?)
            .filter_map(|entry| match entry {
                CieOrFde::Fde(partial) => partial.parse(EhFrame::cie_from_offset).ok(),
                CieOrFde::Cie(_) => None,
            })
            .map(|fde| (fde.initial_address(), fde.offset()))
            .collect();
        entries.sort_unstable();
        Self { section: start..start + bytes.len() as u64, entries }
    }

    fn of_file(contents: &Contents) -> Option<Self> {
        let elf = Elf::parse(contents.file()?).ok()?;
        let mut sections = elf.section_headers.iter();
        let section = sections.find(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(".eh_frame"))?;
        let start = contents.module().bias + section.sh_addr;
        Some(Self::new(start, contents.from(start)?.get(..section.sh_size as usize)?))
    }

    fn find<'a>(&self, bytes: &'a [u8], pc: Address) -> Option<Entry<'a>> {
        let index = self.entries.partition_point(|&(start, _)| start <= pc.0).checked_sub(1)?;
        entry_at(self.section.start, bytes, self.entries[index].1, pc)
    }
}

/// The entry at `offset` in the `.eh_frame` that lies at `start`, if it covers `pc`.
fn entry_at(start: Address, bytes: &[u8], offset: usize, pc: Address) -> Option<Entry<'_>> {
    let (section, bases) = (EhFrame::new(bytes, LittleEndian), BaseAddresses::default().set_eh_frame(start.0));
    let fde = section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
    fde.contains(pc.0).then_some(Entry { section, bases, fde })
}
