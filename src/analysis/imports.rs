//! Imports, checked against the libraries on disk when there is no process to ask.

use super::Findings;
use crate::elf::{Binary, Dynamic};
use crate::loader::find_library;
use crate::plan::Plan;
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::path::Path;

/// Refuses imports that no library of `old` or `patch` defines. If one of those is not here, nothing can be said.
pub fn find_imports(old: &Binary, patch: &Binary, plan: &Plan) -> Result<()> {
    let own = Dynamic::read(old);
    // An import with a version was found in a library when the patch was linked.
    let open = plan.image.imports.iter().filter(|import| !import.weak && import.resolver.is_none());
    let open = open.filter(|import| import.version.is_none() || own.needed.is_empty() && own.is_executable);
    let mut missing: Vec<_> = open.map(|import| import.name.as_str()).collect();
    missing.retain(|name| own.symbols.iter().all(|symbol| symbol.name != *name));
    let is_static = own.is_executable && own.needed.is_empty();
    let (mut work, mut seen) =
        (if is_static { Vec::new() } else { vec![old.clone(), patch.clone()] }, FxHashSet::default());
    while let Some(binary) = work.pop().filter(|_| !missing.is_empty()) {
        let dynamic = Dynamic::read(&binary);
        missing.retain(|name| !dynamic.symbols.iter().any(|symbol| symbol.is_defined() && symbol.name == *name));
        let folders: Vec<_> = dynamic.search_folders(Some(binary.path())).collect();
        for name in dynamic.needed.iter().filter(|name| seen.insert(name.to_string())) {
            let Some(library) = find_library(Path::new("/"), &folders, name) else { return Ok(()) };
            work.push(library);
        }
    }
    let violations = missing.into_iter().map(|name| unresolved(name, &old.name())).collect();
    Findings { violations, notes: Vec::new() }.settle(patch).map(drop)
}

fn unresolved(symbol: &str, module: &str) -> Violation {
    let name = crate::elf::demangle(symbol);
    Violation::new(
        Rule::UnresolvedSymbol,
        &name,
        format!("uses `{name}`, which neither {module} nor its libraries have"),
    )
    .advise("Check the spelling. Define it in the patch, or link the patch with the library that has it.")
}
