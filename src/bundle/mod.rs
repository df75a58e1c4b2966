//! Libraries that travel inside a built patch.
//!
//! A bundled library becomes part of the patch's image: it is bound when the patch is built, loads
//! from memory, and shows its names to nobody else. An unpacked one is carried as a file, for the
//! system's loader.

mod merge;

use crate::elf::{Binary, Dynamic, Symbols};
use crate::plan::{Image, Unpacked};
use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;
use std::path::PathBuf;

#[derive(Default)]
pub struct Libraries {
    /// Each list has a library's dependencies before it.
    bundled: Vec<Binary>,
    unpacked: Vec<Binary>,
    names: FxHashSet<String>,
}

impl Libraries {
    pub fn open(bundle: &[PathBuf], unpack: &[PathBuf]) -> Result<Self> {
        let (bundled, unpacked) = (open_all(bundle)?, open_all(unpack)?);
        let (mut names, mut sonames) = (FxHashSet::default(), FxHashSet::default());
        for library in bundled.iter().chain(&unpacked) {
            ensure!(sonames.insert(soname(library)), "{} is given twice; name each library once", soname(library));
            let symbols = Dynamic::read(library).symbols.into_iter();
            names.extend(symbols.filter(merge::is_exported).map(|symbol| symbol.name.to_owned()));
        }
        Ok(Self { bundled, unpacked, names })
    }

    /// Whether a name that the patch leaves undefined means one of these libraries' own.
    pub fn provides(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Puts the libraries into `image`, and binds its imports to them.
    pub fn add_to(&self, image: &mut Image, module: &Binary) -> Result<()> {
        if !self.bundled.is_empty() {
            // In a static program, the C library that they call is part of the module.
            let dynamic = Dynamic::read(module);
            let linked_in = (dynamic.is_executable && dynamic.needed.is_empty()).then(|| Symbols::read(module));
            merge::merge(image, &self.bundled, linked_in.as_ref().map_or(&[], Symbols::all))?;
        }
        let carried: Vec<_> = self.bundled.iter().chain(&self.unpacked).map(soname).collect();
        image.libraries.retain(|name| !carried.contains(name));
        let file = |library: &Binary| Unpacked { name: library.name(), bytes: library.data().into() };
        image.unpacked.extend(self.unpacked.iter().map(file));
        Ok(())
    }
}

fn soname(library: &Binary) -> String {
    Dynamic::read(library).soname.map_or_else(|| library.name(), Into::into)
}

fn open_all(paths: &[PathBuf]) -> Result<Vec<Binary>> {
    let mut waiting = Vec::new();
    for path in paths {
        let library = Binary::open(path)?;
        let dynamic = Dynamic::read(&library);
        let is_library = !dynamic.is_executable && !dynamic.symbols.is_empty();
        ensure!(is_library, "{} is not a shared library; build it with -shared -fPIC", path.display());
        // A second C library would have its own heap and its own idea of the threads.
        let is_libc = dynamic.symbols.iter().any(|symbol| symbol.name == "__libc_start_main" && symbol.is_defined());
        ensure!(!is_libc, "{} is a C library, and a process can have only one", path.display());
        waiting.push(library);
    }
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let later: Vec<_> = waiting.iter().map(soname).collect();
        let is_ready = |library| !Dynamic::read(library).needed.iter().any(|name| later.iter().any(|own| own == name));
        ordered.push(waiting.remove(waiting.iter().position(is_ready).unwrap_or(0)));
    }
    Ok(ordered)
}
