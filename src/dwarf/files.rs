//! Finds the files that hold a module's DWARF, and proves that they belong to its build.

use super::sections::has_dwarf;
use super::{debuginfod, reader};
use crate::elf::{Binary, Symbols, string_at};
use anyhow::{Result, bail, ensure};
use gimli::Reader as _;
use goblin::elf::section_header::{SHF_ALLOC, SHT_PROGBITS};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DEBUG_FOLDER: &str = "/usr/lib/debug";

/// Where to look, beyond the module itself.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// The user's `--debug-file`. It is an error if it belongs to another build.
    pub debug_file: Option<PathBuf>,
    /// The target's root folder, such as `/proc/1234/root`. It is searched before ours.
    pub root: Option<PathBuf>,
}

/// A module and its debug files, mapped but not yet read.
#[derive(Clone)]
pub struct DebugFiles {
    module: Binary,
    separate: Option<Binary>,
    /// dwz's file of what several modules have in common.
    supplement: Option<Binary>,
    /// Whether that file is needed, and missing.
    is_incomplete: bool,
    root: Option<PathBuf>,
    passed_over: Vec<String>,
}

impl DebugFiles {
    pub fn find(module: &Binary, search: &Search) -> Result<Self> {
        let root = search.root.clone();
        let mut files = Self {
            module: module.clone(),
            separate: None,
            supplement: None,
            is_incomplete: false,
            root,
            passed_over: Vec::new(),
        };
        if let Some(path) = &search.debug_file {
            let given = Binary::open(path)?;
            files.check_build(&given)?;
            ensure!(has_dwarf(&given), "{} holds no DWARF; give the file that was built with -g", path.display());
            files.separate = Some(given);
        } else if !has_dwarf(module) {
            files.separate = files.find_separate();
        }
        files.supplement = files.find_supplement();
        Ok(files)
    }

    pub fn module(&self) -> &Binary {
        &self.module
    }

    /// The module's symbols, which are in its debug file if it is stripped.
    pub fn symbols(&self) -> Symbols<'_> {
        let own = Symbols::read(self.module());
        self.separate().map(Symbols::read).filter(|separate| separate.all().len() > own.all().len()).unwrap_or(own)
    }

    /// The debug file, if the module's DWARF is in one. It also has a stripped module's `.symtab`.
    pub fn separate(&self) -> Option<&Binary> {
        self.separate.as_ref()
    }

    /// Why each file or server that might have had the DWARF was not used, in whole clauses.
    pub fn passed_over(&self) -> &[String] {
        &self.passed_over
    }

    pub(super) fn with_dwarf(&self) -> Option<&Binary> {
        Some(self.separate.as_ref().unwrap_or(&self.module)).filter(|binary| has_dwarf(binary) && !self.is_incomplete)
    }

    pub(super) fn supplement(&self) -> Option<&Binary> {
        self.supplement.as_ref()
    }

    /// The regular files that `paths` name, in the target's root and then in ours.
    pub(super) fn existing(&self, paths: Vec<PathBuf>) -> Vec<PathBuf> {
        let rooted = self.root.iter().flat_map(|root| paths.iter().map(move |path| below(root, path)));
        // Names come from untrusted files, and merely opening a device can have effects.
        rooted.chain(paths.iter().cloned()).filter(|path| path.is_file()).collect()
    }

    fn find_separate(&mut self) -> Option<Binary> {
        let id = self.module.build_id().to_vec();
        let mut paths: Vec<_> = by_build_id(&id).into_iter().collect();
        if let Some((name, _)) = debug_link(&self.module) {
            for folder in folders_of(&self.module) {
                let mirror = below(Path::new(DEBUG_FOLDER), &folder);
                paths.extend([folder.join(name), folder.join(".debug").join(name), mirror.join(name)]);
            }
        }
        self.first_fit(paths, &id, |files, candidate| {
            files.check_build(candidate)?;
            let useful = has_dwarf(candidate) || candidate.section(".symtab").is_some();
            ensure!(useful, "{} holds no DWARF", candidate.path().display());
            Ok(())
        })
    }

    fn find_supplement(&mut self) -> Option<Binary> {
        let holder = self.with_dwarf()?.clone();
        let (name, id) = supplement_link(&holder)?;
        // A link under /proc/PID/root cannot be resolved from here, but a path through it can be followed.
        let folders = holder.path().parent().map(PathBuf::from).into_iter().chain(folders_of(&holder));
        let paths = folders.map(|folder| folder.join(name)).chain(by_build_id(id)).collect();
        let found = self.first_fit(paths, id, |_, candidate| {
            let same = candidate.build_id() == id || supplement_link(candidate).is_some_and(|(_, own)| own == id);
            ensure!(same, "{} is from another build", candidate.path().display());
            Ok(())
        });
        if found.is_none() {
            self.is_incomplete = true;
            let (holder, name) = (holder.path().display(), name.display());
            self.passed_over.push(format!("the debug info in {holder} needs {name}, which dwz split from it"));
        }
        found
    }

    /// The first of `paths` that `fits`, or else what a debuginfod server has for `id`.
    fn first_fit(
        &mut self,
        paths: Vec<PathBuf>,
        id: &[u8],
        fits: impl Fn(&Self, &Binary) -> Result<()>,
    ) -> Option<Binary> {
        let local = self.existing(paths).into_iter().map(|path| Binary::open_debug(&path));
        for candidate in local.chain(debuginfod::candidates(id)) {
            match candidate.and_then(|candidate| fits(self, &candidate).map(|()| candidate)) {
                Ok(candidate) => return Some(candidate),
                Err(error) => {
                    let reason = format!("{error:#}");
                    if !self.passed_over.contains(&reason) {
                        self.passed_over.push(reason);
                    }
                }
            }
        }
        None
    }

    fn check_build(&self, candidate: &Binary) -> Result<()> {
        let (module, file) = (self.module.name(), candidate.path().display());
        let (wanted, found) = (self.module.build_id(), candidate.build_id());
        if !wanted.is_empty() {
            let found_text = if found.is_empty() { "none".into() } else { hex::encode(found) };
            ensure!(
                wanted == found,
                "{file} is for another build: its build-id is {found_text}, and that of {module} is {}",
                hex::encode(wanted)
            );
        } else if !same_contents(&self.module, candidate) {
            let Some((_, checksum)) = debug_link(&self.module) else {
                bail!(
                    "nothing shows that {file} is for this build: {module} has no build-id or .gnu_debuglink, \
                     and their code is not the same; give the unstripped program itself"
                );
            };
            ensure!(
                crc32fast::hash(candidate.data()) == checksum,
                "{file} is for another build: its checksum is not the one in {module}"
            );
        }
        Ok(())
    }
}

/// Whether `candidate` is an unstripped copy of `module`.
fn same_contents(module: &Binary, candidate: &Binary) -> bool {
    fn loaded(binary: &Binary) -> impl Iterator<Item = (u64, &[u8])> {
        let sections = binary.sections().iter();
        let sections = sections.filter(|section| section.has(SHF_ALLOC) && section.header.sh_type == SHT_PROGBITS);
        sections.map(|section| (section.header.sh_addr, binary.contents(section)))
    }
    loaded(module).next().is_some() && loaded(module).eq(loaded(candidate))
}

/// The folder that holds a file, and the one that holds what it links to.
pub(super) fn folders_of(binary: &Binary) -> Vec<PathBuf> {
    let paths = [std::path::absolute(binary.path()), binary.path().canonicalize()];
    let mut folders: Vec<_> = paths.iter().flatten().filter_map(|path| path.parent().map(PathBuf::from)).collect();
    folders.dedup();
    folders
}

fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    Some(format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{}.debug", hex::encode(rest)).into())
}

/// Splits a NUL-terminated path from what follows it.
fn leading_path(bytes: &[u8]) -> Option<(&Path, &[u8])> {
    let name = string_at(bytes, 0);
    Some((Path::new(OsStr::from_bytes(name)), bytes.get(name.len() + 1..)?))
}

/// The name and CRC-32 of the debug file.
fn debug_link(binary: &Binary) -> Option<(&Path, u32)> {
    let (name, rest) = leading_path(binary.contents(binary.section(".gnu_debuglink")?))?;
    Some((name, u32::from_le_bytes(*rest.last_chunk()?)))
}

/// The name and identity of dwz's common file, in GNU's form or DWARF 5's.
fn supplement_link(binary: &Binary) -> Option<(&Path, &[u8])> {
    if let Some(section) = binary.section(".gnu_debugaltlink") {
        return leading_path(binary.contents(section));
    }
    const VERSION_AND_FLAG: usize = 3;
    let (name, rest) = leading_path(binary.contents(binary.section(".debug_sup")?).get(VERSION_AND_FLAG..)?)?;
    let mut rest = reader(rest);
    let length = rest.read_uleb128().ok()?;
    Some((name, rest.slice().get(..length as usize)?))
}
