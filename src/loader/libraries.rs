//! Libraries that a patch needs and the process has not loaded: finding their files, so that a
//! missing name is refused beforehand, and having the process's own loader open them.

use super::runtime::{Runtime, blame};
use super::scope::Scope;
use crate::elf::{Binary, Dynamic, demangle};
use crate::plan::{Image, Import};
use crate::refusal::{Rule, Violation};
use anyhow::{Context, Result, bail};
use goblin::elf::dynamic::{DT_RPATH, DT_RUNPATH};
use hotfix_injector::{Address, Script};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SYSTEM_FOLDERS: [&str; 7] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/local/lib",
    "/usr/lib",
];

/// One call of `dlopen`.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub name: Vec<u8>,
    pub flags: i32,
}

impl Wanted {
    /// Its names stay out of the target's own lookups.
    pub fn local(name: Vec<u8>) -> Self {
        Self { name, flags: libc::RTLD_NOW | libc::RTLD_LOCAL }
    }

    /// The handle is never closed: pointers into the library may outlive the patch.
    pub fn open(&self, runtime: &Runtime) -> Result<()> {
        let (scope, shown) = (runtime.scope, String::from_utf8_lossy(&self.name));
        // Before glibc 2.34, `dlopen` is in a library that the target may lack.
        let dlopen = scope.address("dlopen").or_else(|| scope.address("__libc_dlopen_mode"));
        let dlopen = dlopen.with_context(|| format!("the process has no loader with which to open {shown}"))?;
        let mut script = Script::new();
        let arguments = [script.string(&self.name), self.flags.into()];
        let mut calls = vec![(dlopen, arguments.into())];
        calls.extend(scope.address("dlerror").map(|dlerror| (dlerror, Vec::new())));
        let results = runtime.call_all(script, &calls).map_err(|error| blame(&format!("loading {shown}"), error))?;
        if results[0] == 0 {
            let reason = results.get(1).map(|&text| scope.process.read_string(Address(text))).unwrap_or_default();
            bail!("the process cannot load {shown}: {}", String::from_utf8_lossy(&reason));
        }
        Ok(())
    }
}

/// Opens `path` as a process whose root folder is `root` would, absolute symbolic links included.
pub(super) fn open_in(root: &Path, path: &Path, flags: OFlag) -> std::io::Result<File> {
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    Ok(openat2(File::open(root)?, path, how)?.into())
}

/// The x86-64 library that a loader under `root` would take for `name`, trying `folders` first.
pub fn find_library(root: &Path, folders: &[PathBuf], name: &str) -> Option<Binary> {
    let open = |path: PathBuf| Binary::from_file(&open_in(root, &path, OFlag::O_RDONLY).ok()?, &path).ok();
    if name.contains('/') {
        return open(name.into());
    }
    let cached = std::iter::once_with(|| cached_paths(root, name)).flatten();
    let system = SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    folders.iter().map(|folder| folder.join(name)).chain(cached).chain(system).find_map(open)
}

/// Every format of `ld.so.cache` ends in a table of C strings that holds each library's path.
fn cached_paths(root: &Path, name: &str) -> Vec<PathBuf> {
    let mut cache = Vec::new();
    let file = open_in(root, Path::new("/etc/ld.so.cache"), OFlag::O_RDONLY);
    let _ = file.and_then(|file| file.take(64 << 20).read_to_end(&mut cache));
    let paths = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    // Builds for particular processors are listed first, and may not run on this one.
    let general = |path: &&Path| path.is_absolute() && !path.iter().any(|part| part == "glibc-hwcaps");
    paths.filter(|path| path.ends_with(name)).filter(general).map(Into::into).collect()
}

/// The libraries that an image asks for and that are not loaded.
pub struct Unloaded {
    /// Each one's path, and the names that it and the libraries that it needs define.
    found: Vec<(PathBuf, FxHashSet<String>)>,
    missing: Vec<String>,
}

impl Unloaded {
    pub fn find(scope: &Scope, image: &Image) -> Self {
        let is_loaded = |name: &str| scope.members.iter().any(|member| member.is_called(name.as_bytes()));
        let mut unloaded = Self { found: Vec::new(), missing: Vec::new() };
        let (root, folders) = (scope.process.root(), search_path(scope, image));
        for name in image.libraries.iter().filter(|name| !is_loaded(name)) {
            let Some(first) = find_library(&root, &folders, name).filter(|_| !scope.is_static()) else {
                unloaded.missing.push(name.clone());
                continue;
            };
            let (path, mut names, mut seen) = (first.path().to_owned(), FxHashSet::default(), FxHashSet::default());
            let mut pending = vec![first];
            while let Some(binary) = pending.pop() {
                let dynamic = Dynamic::read(&binary);
                names.extend(
                    dynamic.symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name.into()),
                );
                let more = dynamic.needed.iter().filter(|name| !is_loaded(name) && seen.insert(name.to_string()));
                pending.extend(more.filter_map(|name| find_library(&root, &folders, name)));
            }
            unloaded.found.push((path, names));
        }
        unloaded
    }

    pub fn provider(&self, import: &Import) -> Option<Wanted> {
        let (path, _) = self.found.iter().find(|(_, names)| names.contains(&import.name))?;
        Some(Wanted::local(path.as_os_str().as_bytes().into()))
    }

    /// Why `import` cannot be had.
    pub fn violation(&self, scope: &Scope, import: &Import) -> Violation {
        let name = demangle(&import.name);
        let unresolved = |summary| Violation::new(Rule::UnresolvedSymbol, &name, summary);
        if let (Some(version), Some((member, _))) = (&import.version, scope.definitions(&import.name, None).next()) {
            return unresolved(format!(
                "needs version {version} of `{name}`, which the process's {} lacks",
                member.module().name()
            ))
            .advise("Build the patch against the libraries that the process runs with.");
        }
        let violation = unresolved(format!("uses `{name}`, which neither the process nor the patch defines"));
        let missing = self.missing.join(", ");
        match (missing.is_empty(), scope.is_static()) {
            (_, true) => violation
                .because("A static program holds only the library functions that it already used.")
                .advise("Define it in the patch, or put its library inside with `hotfix build --bundle`."),
            (true, _) => violation.advise("Define it in the patch, or link the patch with the library that has it."),
            (false, _) => violation
                .because(format!("The process cannot find {missing}, which the patch needs."))
                .advise("Install it where the process can load it, or put it inside with `hotfix build --bundle`."),
        }
    }
}

pub fn no_loader(library: &str) -> Violation {
    Violation::new(Rule::Target, library, format!("needs the system's loader for {library}, and the program is static"))
        .advise("Build the patch with --bundle instead of --unpack.")
}

/// The patch's folders, then the process's `LD_LIBRARY_PATH`, then the program's folders.
fn search_path(scope: &Scope, image: &Image) -> Vec<PathBuf> {
    let environment = fs::read(scope.process.proc_path("environ")).unwrap_or_default();
    let variable = environment.split(|&byte| byte == 0).filter_map(|entry| entry.strip_prefix(b"LD_LIBRARY_PATH="));
    let program = scope.members.iter().take(1);
    let own = program.flat_map(|member| member.exports.strings(DT_RUNPATH).chain(member.exports.strings(DT_RPATH)));
    let origin = scope.members.first().and_then(|program| program.module().path.parent()).unwrap_or(Path::new("/"));
    let lists = image.search_path.iter().map(String::as_bytes).chain(variable).chain(own);
    let folders =
        lists.flat_map(|list| list.split(|&byte| byte == b':')).map(|folder| Path::new(OsStr::from_bytes(folder)));
    let expand = |folder: &Path| match folder.strip_prefix("$ORIGIN").or(folder.strip_prefix("${ORIGIN}")) {
        Ok(rest) => origin.join(rest),
        Err(_) => folder.into(),
    };
    folders.map(expand).filter(|folder| folder.is_absolute()).collect()
}
