//! The probes' code and its board in a target. They are mapped once and stay: a call may return through a link
//! at any time, even from a coroutine that no stack walk can see.

use super::plan::REFUSED;
use super::source::Source;
use crate::address::{FileAddress, Span};
use crate::live::ledger::{Ledger, Probing};
use crate::plan::Image;
use crate::refusal::{Rule, Violation};
use crate::{live, loader};
use anyhow::{Context, Result};
use goblin::elf::Elf;
use hotfix_agent::probe::board::{Board, Session, Site};
use hotfix_injector::{Address, Module, PAGE, Protection, Region, Script, fail_point};
use iced_x86::code_asm::{CodeAssembler, qword_ptr};
use iced_x86::{Decoder, DecoderOptions, Instruction};
use std::mem::offset_of;

const FILE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.so"));
const LABEL: &str = "probes";
const STUB_SIZE: u64 = 32;

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Resident {
    /// The way in is its first instruction.
    code: Address,
    board: Address,
}

impl Resident {
    /// This build's, if the process has it.
    pub fn find(ledger: &Ledger) -> Option<Self> {
        let (code, _) = ledger.probe_code.last().filter(|_| ledger.probing.checksum == crc32fast::hash(FILE))?;
        Some(Self { code: code.start, board: code.end })
    }

    pub fn load(live: &mut live::Session, near: &Module) -> Result<Self> {
        if let Some(resident) = Self::find(live.ledger()) {
            return Ok(resident);
        }
        if live.ledger().redirects.values().any(|redirect| redirect.probe.is_some()) {
            let violation = Violation::new(Rule::Target, "probes", "cannot join those of another version of hotfix");
            return Err(violation
                .advise("End that command, or remove its probes with `hotfix detach`.")
                .refuse(REFUSED));
        }
        let (process, elf) = (live.process(), Elf::parse(FILE)?);
        let image = &FILE[elf.program_headers[0].file_range()];
        let (len, board_len) = (image.len() as u64, size_of::<Board>() as u64);
        let code = process.free_near(&near.range, len + board_len)?;
        let resident = Self { code, board: code + len };
        let regions = [(code, len, Protection::READ_EXECUTE), (resident.board, board_len, Protection::READ_WRITE)];
        live.tracer
            .map(LABEL, &regions.map(|(start, len, protection)| Region { start: Some(start), len, protection }))?;
        // With the links' table written too, no call has to fault a page of it in.
        process.write(code, &[image, &vec![0; offset_of!(Board, armed)]].concat())?;
        process.write(resident.board + offset_of!(Board, uses_vectors) as u64, &[uses_vectors()?.into()])?;
        resident.disarm_children(live)?;
        let table = section(".eh_frame")?;
        let ledger = live.ledger_mut();
        ledger.probe_code.push((code..resident.board, code + table.start.0..code + table.end.0));
        ledger.probing = Probing { checksum: crc32fast::hash(FILE), ..Probing::default() };
        live.commit()?;
        fail_point("probes-loaded");
        Ok(resident)
    }

    /// Nobody reads a forked child's records, and it may be about to forbid itself the probes' one system call.
    /// The kernel wipes only anonymous pages at a fork, and can name them only if it was built to.
    fn disarm_children(self, live: &live::Session) -> Result<()> {
        let (mut script, page) = (Script::new(), self.armed(0).into());
        let (access, flags) =
            (Protection::READ_WRITE.bits(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        let mapped = script.syscall(libc::SYS_mmap, &[page, PAGE.into(), access.into(), flags.into(), u64::MAX.into()]);
        script.syscall(libc::SYS_madvise, &[page, PAGE.into(), libc::MADV_WIPEONFORK.into()]);
        let name = script.string(format!("hotfix:{LABEL}").as_bytes());
        script.syscall(
            libc::SYS_prctl,
            &[libc::PR_SET_VMA.into(), libc::PR_SET_VMA_ANON_NAME.into(), page, PAGE.into(), name],
        );
        live.tracer.run(&script)?.check(mapped).map(drop).context("cannot map a page for the probes")
    }

    /// Lets exceptions, panics and cancellation pass a link, whichever unwinder the code of `source` uses.
    pub fn register(self, live: &mut live::Session, source: &Source) -> Result<()> {
        let image = Image {
            eh_frame: section(".eh_frame")?,
            unwinder: loader::unwinder_in(&source.symbols()),
            ..Image::default()
        };
        let (tracer, scratch) = (live.tracer, self.board + offset_of!(Board, unwinders) as u64);
        let known = &mut live.ledger_mut().probing.unwinders;
        let registered = loader::register_late(tracer, &source.module, (&image, self.code), scratch, known)?;
        live.commit()?;
        registered.map_err(|violation| violation.refuse(REFUSED))
    }

    /// The word that holds the address of the session in `slot`.
    pub fn session(self, slot: usize) -> Address {
        self.board + (offset_of!(Board, sessions) + 8 * slot) as u64
    }

    /// The byte that says whether it records.
    pub fn armed(self, slot: usize) -> Address {
        self.board + (offset_of!(Board, armed) + slot) as u64
    }

    /// The stub that a redirect's calls go to when it is probed, and its [`Site`].
    pub fn site(self, live: &mut live::Session, module: &Module, entry: Address) -> Result<(Address, Address)> {
        let route = live.ledger().redirects[&entry].route;
        if let Some(&made) = live.ledger().probing.sites.get(&route) {
            return Ok(made);
        }
        let site = live.allocate_data(size_of::<Site>() as u64, 8)?;
        let next = route + offset_of!(hotfix_agent::Route, next) as u64;
        live.process().write(site, &[next.0.to_le_bytes(), [0; 8]].concat())?;
        let stub = live.allocate_code(Some(&module.range), STUB_SIZE, 16)?;
        live.process().write(stub, &self.stub(stub, site)?)?;
        live.ledger_mut().probing.sites.insert(route, (stub, site));
        Ok((stub, site))
    }

    fn stub(self, at: Address, site: Address) -> Result<Vec<u8>> {
        let mut code = CodeAssembler::new(64)?;
        let (mut site_word, mut code_word) = (code.create_label(), code.create_label());
        code.push(qword_ptr(site_word))?;
        code.jmp(qword_ptr(code_word))?;
        code.set_label(&mut site_word)?;
        code.dq(&[site.0])?;
        code.set_label(&mut code_word)?;
        code.dq(&[self.code.0])?;
        Ok(code.assemble(at.0)?)
    }
}

/// Fresh memory for a session. It takes the place of `old` in one step, since a straggler may still be using that.
pub fn map_session(live: &live::Session, old: Option<Address>) -> Result<Address> {
    let (mut script, len) = (Script::new(), size_of::<Session>() as u64);
    let mapped =
        script.map(live.process(), LABEL, &[Region { start: None, len, protection: Protection::READ_WRITE }])?;
    let (fresh, how) = (mapped.step(0).into(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    let moved =
        old.map(|old| script.syscall(libc::SYS_mremap, &[fresh, len.into(), len.into(), how.into(), old.into()]));
    let results = live.tracer.run(&script)?;
    let fresh = mapped.finish(live.tracer, &results)?[0];
    moved.map_or(Ok(fresh), |moved| results.check(moved).map(Address).context("cannot clear the probes' memory"))
}

/// Whether the compiled part of the code names a vector register. It has no need to, but a compiler is free to.
fn uses_vectors() -> Result<bool> {
    let (elf, text) = (Elf::parse(FILE)?, section(".text")?);
    let code = &FILE[elf.program_headers[0].file_range()][text.start.0 as usize..text.end.0 as usize];
    let has_vector = |it: Instruction| (0..it.op_count()).any(|operand| it.op_register(operand).is_vector_register());
    Ok(Decoder::new(64, code, DecoderOptions::NONE).into_iter().any(has_vector))
}

fn section(name: &str) -> Result<Span> {
    let elf = Elf::parse(FILE)?;
    let found = elf.section_headers.iter().find(|section| elf.shdr_strtab.get_at(section.sh_name) == Some(name));
    found.map(|it| Span::new(FileAddress(it.sh_addr), it.sh_size)).with_context(|| format!("the probes have no {name}"))
}
