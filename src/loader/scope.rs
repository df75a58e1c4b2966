//! The modules of a process, in the order in which its loader searches them for a name.

use super::exports::{Definition, Exports};
use crate::elf::Binary;
use anyhow::{Context, Result};
use goblin::elf::dynamic::{DT_DEBUG, DT_NEEDED, DT_SONAME};
use goblin::elf::program_header::{PT_INTERP, PT_TLS};
use hotfix_injector::{Address, Module, Process};
use std::cell::OnceCell;
use std::os::unix::ffi::OsStrExt;

/// Fields of `struct r_debug` and `struct link_map`, which every loader keeps for debuggers.
const FIRST_LINK: u64 = 8;
const LINK_NAME: u64 = 8;
const LINK_DYNAMIC: u64 = 16;
const LINK_NEXT: u64 = 24;
const MOST_LINKS: usize = 1 << 16;

pub struct Scope {
    pub process: Process,
    /// The program and the libraries that it started with; then what `home` needs; then the rest.
    pub members: Vec<Member>,
    /// The module on whose behalf names are sought.
    pub home: Module,
}

pub struct Member {
    pub exports: Exports,
    pub lifetime: Lifetime,
    /// Its `struct link_map`.
    link: Option<Address>,
    /// Its place in the order of loading.
    position: usize,
    binary: OnceCell<Option<Binary>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lifetime {
    Process,
    /// It stays for as long as the scope's home module does.
    Home,
    /// The target may unload it at any time.
    Unknown,
}

impl Member {
    pub fn module(&self) -> &Module {
        self.exports.module()
    }

    /// Under `ld.so PROGRAM`, the kernel takes the loader for the executable.
    pub fn is_program(&self) -> bool {
        if self.link.is_some() { self.position == 0 } else { self.module().is_executable }
    }

    /// Its file, for the symbols that it does not export.
    pub fn binary(&self) -> Option<&Binary> {
        self.binary.get_or_init(|| Binary::of_module(self.module()).ok()).as_ref()
    }

    /// Whether a `DT_NEEDED` entry means this module.
    pub fn is_called(&self, name: &[u8]) -> bool {
        let file = self.module().path.file_name().unwrap_or_default();
        self.exports.strings(DT_SONAME).chain([file.as_bytes()]).any(|own| own == name)
    }
}

impl Scope {
    pub fn read(process: &Process, home: &Module) -> Result<Self> {
        Ok(Self::new(process, &process.modules()?, home))
    }

    /// The scope of the program itself.
    pub fn read_program(process: &Process) -> Result<Self> {
        let modules = process.modules()?;
        Ok(Self::new(process, &modules, modules.first().context("the process has no program mapped")?))
    }

    /// The same scope, after more libraries have been loaded.
    pub fn read_again(&self) -> Result<Self> {
        Self::read(&self.process, &self.home)
    }

    pub fn new(process: &Process, modules: &[Module], home: &Module) -> Self {
        let member = |module| Member {
            exports: Exports::new(module),
            lifetime: Lifetime::Unknown,
            link: None,
            position: usize::MAX,
            binary: OnceCell::new(),
        };
        let members = modules.iter().map(member).collect();
        let mut scope = Self { process: process.clone(), members, home: home.clone() };
        scope.sort_by_load_order();
        // Preloaded libraries come before the last one that the program needs, and later loads after it.
        let started_with = scope.needed_by(0).into_iter().max().map_or(0, |last| last + 1);
        let home = scope.members.iter().position(|member| member.module().range == home.range);
        for index in home.map(|home| scope.needed_by(home)).unwrap_or_default() {
            scope.members[index].lifetime = Lifetime::Home;
        }
        scope.members.iter_mut().take(started_with).for_each(|member| member.lifetime = Lifetime::Process);
        scope.members.sort_by_key(|member| member.lifetime);
        scope
    }

    fn sort_by_load_order(&mut self) {
        let read = |address| self.process.read_address(address).ok().filter(|address| !address.is_null());
        let from_program = self.members.iter().find_map(|member| read(member.exports.entry_address(DT_DEBUG)?));
        let debug = from_program.or_else(|| self.address("_r_debug"));
        let links =
            std::iter::successors(debug.and_then(|debug| read(debug + FIRST_LINK)), |&link| read(link + LINK_NEXT));
        let links: Vec<_> = links.take(MOST_LINKS).map(|link| (link, read(link + LINK_DYNAMIC))).collect();
        for member in &mut self.members {
            let dynamic = member.exports.dynamic_address();
            if let Some(position) = links.iter().position(|&(_, found)| found.is_some() && found == dynamic) {
                (member.position, member.link) = (position, Some(links[position].0));
            }
        }
        self.members.sort_by_key(|member| member.position);
    }

    /// The indices of a member and of all that it needs.
    fn needed_by(&self, first: usize) -> Vec<usize> {
        let (mut found, mut next) = (vec![first], 0);
        while let Some(member) = found.get(next).and_then(|&index| self.members.get(index)) {
            for name in member.exports.strings(DT_NEEDED) {
                let index = self.members.iter().position(|member| member.is_called(name));
                found.extend(index.filter(|index| !found.contains(index)));
            }
            next += 1;
        }
        found
    }

    /// Every definition of a name, the one that counts first.
    pub fn definitions(&self, name: &str, version: Option<&str>) -> impl Iterator<Item = (&Member, Definition)> {
        self.members.iter().filter_map(move |member| Some((member, member.exports.find(name, version)?)))
    }

    /// The address of a plain function or variable.
    pub fn address(&self, name: &str) -> Option<Address> {
        self.members.iter().find_map(|member| member.exports.address(name))
    }

    /// The member that is the C library; none in a static program.
    pub fn libc(&self) -> Option<&Member> {
        let mut libraries = self.members.iter().skip(1);
        libraries.find(|member| member.exports.address("__libc_start_main").is_some())
    }

    pub fn is_static(&self) -> bool {
        self.members.first().is_none_or(|program| program.module().segment(PT_INTERP).is_none())
    }

    /// The name by which the loader knows a member.
    pub fn loaded_name(&self, member: &Member) -> Option<Vec<u8>> {
        Some(self.process.read_string(self.process.read_address(member.link? + LINK_NAME).ok()?))
    }

    /// The number by which `__tls_get_addr` knows a module.
    pub fn tls_id(&self, module: &Module) -> Option<u64> {
        let member = self.members.iter().find(|member| member.module().range == module.range)?;
        self.link_field(member, "l_tls_modid").or_else(|| {
            // Loaders count from 1 as they load. Only glibc unloads, and so gives numbers out again.
            let in_order = member.lifetime == Lifetime::Process || self.address("gnu_get_libc_version").is_none();
            let earlier = self.members.iter().filter(|other| other.position <= member.position);
            in_order.then(|| earlier.filter(|other| other.module().segment(PT_TLS).is_some()).count() as u64)
        })
    }

    /// How far below the thread pointer a member's TLS block starts, if that is the same in every thread.
    pub fn tls_offset(&self, member: &Member) -> Option<u64> {
        if member.is_program() {
            let block = member.module().segment(PT_TLS)?;
            return Some(
                block.p_vaddr.wrapping_add(block.p_memsz).checked_next_multiple_of(block.p_align.max(1))?
                    - block.p_vaddr,
            );
        }
        self.link_field(member, "l_tls_offset").filter(|&offset| offset as i64 > 0)
    }

    /// A private field of glibc's `struct link_map`, at the offset that glibc publishes for debuggers.
    fn link_field(&self, member: &Member, field: &str) -> Option<u64> {
        let description = self.address(&format!("_thread_db_link_map_{field}"))?;
        let holder = self.members.iter().find(|member| member.module().range.contains(&description))?;
        let offset = u32::from_le_bytes(*holder.exports.contents.from(description + 8)?.first_chunk()?);
        self.process.read_u64(member.link? + u64::from(offset)).ok()
    }
}
