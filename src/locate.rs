//! Which module of a process a patch belongs to.

use crate::built::Built;
use crate::dwarf::{DebugFiles, Search};
use crate::elf::{Binary, Dynamic, Reach, Symbols};
use crate::refusal::{Rule, Violation};
use anyhow::{Context, Result};
use hotfix_injector::Module;
use rustc_hash::FxHashSet;

/// The module that a built patch is for.
pub fn by_build<'m>(modules: &'m [Module], built: &Built, patch: &str) -> Result<&'m Module> {
    let mut candidates = modules.iter().filter(|module| module.build_id == built.plan.build_id);
    let found = candidates
        .find(|module| !module.build_id.is_empty() || Binary::of_module(module).is_ok_and(|old| built.is_for(&old)));
    found.ok_or_else(|| built.other_build("the process runs").refuse(patch))
}

/// The module with the patch's own name, or else the one that has most of its functions.
pub fn by_names<'m>(modules: &'m [Module], patch: &Binary, search: &Search) -> Result<&'m Module> {
    let program = modules.iter().find(|module| module.is_executable).context("the process has no program mapped")?;
    let dynamic = Dynamic::read(patch);
    if dynamic.is_executable {
        return Ok(program);
    }
    let own_name = patch.name();
    let is_namesake = |module: &&Module| module.name() == own_name || dynamic.soname == Some(&module.name());
    if let Some(namesake) = modules.iter().find(is_namesake) {
        return Ok(namesake);
    }
    let symbols = Symbols::read(patch);
    // A Rust cdylib's private functions are mostly its copy of std, so exports speak first.
    let exported: FxHashSet<_> = function_names(&dynamic.symbols).collect();
    let wanted = if exported.is_empty() { function_names(symbols.all()).collect() } else { exported };
    let count = |binary: &Binary| {
        let symbols = Symbols::read(binary);
        let shared: FxHashSet<_> = function_names(symbols.all()).filter(|name| wanted.contains(name)).collect();
        (shared.len(), symbols.is_complete())
    };
    // Debug files cost more to find, so they are sought only if no module has every name itself.
    let mut scores = Vec::new();
    for module in std::iter::once(program).chain(modules.iter().filter(|module| !module.is_executable)) {
        let binary = match Binary::of_module(module) {
            Ok(binary) => binary,
            Err(error) if module.is_executable => return Err(error),
            Err(_) => continue,
        };
        let (shared, complete) = count(&binary);
        if module.is_executable && shared == wanted.len() {
            return Ok(program);
        }
        scores.push((shared, module, (!complete).then_some(binary)));
    }
    let settled = scores.iter().any(|(shared, ..)| *shared == wanted.len());
    for (shared, module, stripped) in &mut scores {
        let Some(binary) = stripped.as_ref().filter(|_| module.is_executable || !settled) else { continue };
        // A debug file that is for another module is no error here.
        let files = DebugFiles::find(binary, search).ok();
        *shared = files.as_ref().and_then(DebugFiles::separate).map_or(*shared, |separate| count(separate).0);
    }
    let best = scores.iter().map(|(shared, ..)| *shared).max().unwrap_or(0);
    let leaders: Vec<_> = scores.iter().filter(|(shared, ..)| *shared == best).map(|(_, module, _)| *module).collect();
    match leaders[..] {
        [first, second, ..] if !first.is_executable => {
            let summary = format!("fits both {} and {}", first.name(), second.name());
            let advice = "Name the one that you mean: link the patch with -Wl,-soname,NAME.";
            Err(Violation::new(Rule::Ambiguous, first.name(), summary).advise(advice).refuse(&own_name))
        }
        _ => Ok(leaders[0]),
    }
}

fn function_names<'a>(symbols: &[crate::elf::Symbol<'a>]) -> impl Iterator<Item = &'a str> {
    let functions = symbols.iter().filter(|symbol| symbol.is_code() && symbol.is_defined() && !symbol.span.is_empty());
    // Every module has its own `_init` and `_fini`, and none has the hooks.
    let telling = functions.filter(|symbol| symbol.reach == Reach::File || !matches!(symbol.name, "_init" | "_fini"));
    telling.map(|symbol| symbol.name).filter(|name| !name.starts_with("hotfix_on_"))
}
