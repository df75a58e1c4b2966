//! The private folder, in the target's own `/tmp`, for libraries that need a real file.

use super::libraries::{Wanted, open_in};
use super::scope::Scope;
use crate::plan::{self, Unpacked};
use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, sym};
use hotfix_injector::{Listed, Process};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{Mode, mkdirat};
use rustc_hash::FxHashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

const PARENT: &str = "/tmp";
const PREFIX: &str = "hotfix-unpacked-";

/// The folder's name. It is the same whenever these libraries return to this process.
pub fn folder(process: &Process, libraries: &[Unpacked]) -> String {
    let digest = plan::digest(libraries.iter().flat_map(|library| [library.name.as_bytes(), &library.bytes]));
    format!("{PREFIX}{}-{}", process.pid(), hex::encode(&digest[..8]))
}

pub fn is_unpacked(library: &Path) -> bool {
    library
        .parent()
        .and_then(Path::file_name)
        .is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

/// The names that the libraries define.
pub fn definitions(libraries: &[Unpacked]) -> Result<FxHashSet<&str>> {
    let mut names = FxHashSet::default();
    for library in libraries {
        let elf = Elf::parse(&library.bytes).with_context(|| format!("the patch's {} is damaged", library.name))?;
        let defined = elf.dynsyms.iter().filter(|symbol| symbol.st_shndx != 0 && symbol.st_bind() != sym::STB_LOCAL);
        names.extend(defined.filter_map(|symbol| elf.dynstrtab.get_at(symbol.st_name)));
    }
    Ok(names)
}

/// Writes the libraries, and says how to open them.
pub fn prepare(scope: &Scope, libraries: &[Unpacked]) -> Result<Vec<Wanted>> {
    write(&scope.process, libraries)?;
    let folder = Path::new(PARENT).join(folder(&scope.process, libraries));
    // A library must call its own functions, and not those of another version that the target has.
    // Only then is it put first, since it thereby also passes over the target's own allocator.
    let shadowed = |name: &&str| !name.starts_with('_') || name.starts_with("_Z");
    let clashes = definitions(libraries)?.into_iter().filter(shadowed).any(|name| scope.address(name).is_some());
    let wanted = libraries.iter().map(|library| {
        let plain = Wanted::local(folder.join(&library.name).into_os_string().into_vec());
        Wanted { flags: plain.flags | if clashes { libc::RTLD_DEEPBIND } else { 0 }, ..plain }
    });
    Ok(wanted.collect())
}

/// Makes the folder and its files, unless they are there.
pub fn write(process: &Process, libraries: &[Unpacked]) -> Result<()> {
    if libraries.is_empty() {
        return Ok(());
    }
    let name = folder(process, libraries);
    write_folder(process, &name, libraries).with_context(|| {
        format!("cannot unpack into {PARENT}/{name} of process {}; --bundle needs no folder", process.pid())
    })
}

/// Others can write to the parent, and the target to the folder, so no link is followed in either.
fn write_folder(process: &Process, name: &str, libraries: &[Unpacked]) -> Result<()> {
    let owner = Listed::read(process.pid()).context("the process has exited")?.uid;
    let parent = open_parent(process)?;
    remove_folders(&parent, |pid, _| Listed::read(pid).is_none_or(|listed| listed.zombie));
    let made = mkdirat(&parent, name, Mode::S_IRWXU).is_ok();
    let no_links = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let folder = File::from(openat(&parent, name, no_links | OFlag::O_DIRECTORY, Mode::empty())?);
    if made {
        fchown(&folder, Some(owner), None)?;
    }
    let found = folder.metadata()?;
    ensure!(found.uid() == owner && found.mode() & 0o077 == 0, "it is there already, and is not private");
    for library in libraries {
        ensure!(!library.name.contains('/'), "the patch's library has a path for a name");
        let path = by_descriptor(&folder).join(&library.name);
        if fs::symlink_metadata(&path).is_ok_and(|file| file.is_file() && file.len() == library.bytes.len() as u64) {
            continue;
        }
        let _ = fs::remove_file(&path);
        let flags = no_links | OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
        let mut file = File::from(openat(&folder, &*library.name, flags, Mode::S_IRUSR | Mode::S_IXUSR)?);
        fchown(&file, Some(owner), None)?;
        file.write_all(&library.bytes)?;
    }
    Ok(())
}

/// Removes the folders of a process, but for those named in `keep`. What is loaded stays mapped.
pub fn remove_unpacked(process: &Process, keep: &[String]) {
    if let Ok(parent) = open_parent(process) {
        remove_folders(&parent, |pid, name| pid == process.pid() && !keep.iter().any(|kept| kept == name));
    }
}

fn open_parent(process: &Process) -> Result<File> {
    Ok(open_in(&process.root(), Path::new(PARENT), OFlag::O_DIRECTORY)?)
}

/// Removes those of our folders that `is_stale` picks, given the pid in each one's name and that name.
fn remove_folders(parent: &File, is_stale: impl Fn(i32, &str) -> bool) {
    for entry in fs::read_dir(by_descriptor(parent)).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let pid = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-')?.0.parse().ok());
        if pid.is_some_and(|pid| is_stale(pid, &name)) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn by_descriptor(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}
