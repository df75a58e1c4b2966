//! The modules of a process, and their functions and variables by the names that the source gives them.

use super::path::suggestion;
use crate::address::{FileAddress, Span};
use crate::dwarf::{DebugFiles, DebugInfo, Entity, Search};
use crate::elf::{self, Binary, Symbol, SymbolKind, Symbols, demangle};
use crate::program::names;
use anyhow::{Context, Result, bail, ensure};
use hotfix_injector::{Address, Module, Process};
use regex::Regex;
use std::cell::OnceCell;
use std::path::PathBuf;

/// Where to look for names.
#[derive(Clone, Debug, Default)]
pub struct Lookup {
    /// The start of a module's file name. Without it, the program comes first and then its libraries.
    pub module: Option<String>,
    /// The DWARF of that module, or of the program.
    pub debug_file: Option<PathBuf>,
}

/// Every module of a process. Their files are opened when they are first needed.
pub struct Sources {
    pub process: Process,
    lookup: Lookup,
    modules: Vec<(Module, OnceCell<Source>)>,
}

pub struct Source {
    pub module: Module,
    pub binary: Binary,
    files: DebugFiles,
    info: OnceCell<Option<DebugInfo>>,
    frames: OnceCell<Vec<elf::Frame>>,
}

/// A piece of code that calls of a function arrive at. An optimiser may make several.
#[derive(Clone)]
pub struct Function<'s> {
    pub source: &'s Source,
    pub name: String,
    pub symbol: String,
    pub span: Span,
}

impl Sources {
    pub fn open(process: &Process, lookup: Lookup) -> Result<Self> {
        let modules: Vec<_> = process.modules()?.into_iter().map(|module| (module, OnceCell::new())).collect();
        let sources = Self { process: process.clone(), lookup, modules };
        let all: Vec<_> = sources.modules.iter().map(|(module, _)| module.name()).collect();
        let wanted = sources.lookup.module.as_deref().unwrap_or_default();
        let found = sources.searched().next().is_some();
        ensure!(found, "process {} has no module called `{wanted}`{}", process.pid(), suggestion(wanted, &all));
        Ok(sources)
    }

    fn searched(&self) -> impl Iterator<Item = usize> {
        let wanted = self.lookup.module.as_deref().unwrap_or_default();
        (0..self.modules.len()).filter(move |&index| self.modules[index].0.name().starts_with(wanted))
    }

    fn source(&self, index: usize) -> Result<&Source> {
        let (module, cell) = &self.modules[index];
        once(cell, || {
            let debug_file = self.lookup.debug_file.clone().filter(|_| self.searched().next() == Some(index));
            let binary = Binary::of_module(module)?;
            let files = DebugFiles::find(&binary, &Search { debug_file, root: Some(self.process.root()) })?;
            Ok(Source { module: module.clone(), binary, files, info: OnceCell::new(), frames: OnceCell::new() })
        })
    }

    pub fn program(&self) -> Result<&Source> {
        self.source(0)
    }

    pub fn holding(&self, address: Address) -> Option<Result<&Source>> {
        Some(self.source(self.modules.iter().position(|(module, _)| module.range.contains(&address))?))
    }

    /// What `find` gives for the first module that is searched, or if that is nothing, for all the others.
    pub fn search<'s, T>(&'s self, find: impl Fn(&'s Source) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let mut indices = self.searched();
        let mut found = indices.next().map_or(Ok(Vec::new()), |first| find(self.source(first)?))?;
        if found.is_empty() {
            // One library whose file has gone does not hide the rest.
            for source in indices.filter_map(|index| self.source(index).ok()) {
                found.extend(find(source)?);
            }
        }
        Ok(found)
    }

    /// The functions that any of `patterns` names. Each must name some.
    pub fn functions(&self, patterns: &[String]) -> Result<Vec<Function<'_>>> {
        let mut all: Vec<Function> = Vec::new();
        for pattern in patterns {
            let wildcard = wildcard(pattern)?;
            let found = self.search(|source| source.functions_called(pattern, &wildcard))?;
            if found.is_empty() {
                return Err(self.why_missing(pattern)?);
            }
            all.extend(found);
        }
        all.sort_by_key(Function::entry);
        all.dedup_by_key(|function| function.entry());
        Ok(all)
    }

    fn why_missing(&self, pattern: &str) -> Result<anyhow::Error> {
        let first = self.source(self.searched().next().unwrap_or(0))?;
        let bare = pattern.rsplit("::").next().unwrap_or(pattern);
        let described = first.info()?.map(|info| info.functions_named(bare)).transpose()?.unwrap_or_default();
        if let Some(entity) = described.iter().find(|entity| names::is_called(&entity.qualified_name(), pattern)) {
            bail!("`{pattern}` is never called: it {}", first.inlining(entity)?.unwrap_or("was optimised away".into()));
        }
        let functions = first.functions(|_| true);
        let names =
            functions.iter().filter_map(|function| names::without_parameters(&function.name).rsplit("::").next());
        let hint = match first.symbols().is_complete() {
            true => suggestion(bare, &Vec::from_iter(names)),
            false => {
                format!("; {} is stripped, so install its debug symbols or give --debug-file", first.module.name())
            }
        };
        Ok(anyhow::anyhow!("process {} has no function called `{pattern}`{hint}", self.process.pid()))
    }
}

impl Source {
    pub fn info(&self) -> Result<Option<&DebugInfo>> {
        once(&self.info, || DebugInfo::new(&self.files)).map(Option::as_ref)
    }

    pub fn frames(&self) -> Result<&[elf::Frame]> {
        once(&self.frames, || elf::frames(&self.binary)).map(Vec::as_slice)
    }

    pub fn symbols(&self) -> Symbols<'_> {
        self.files.symbols()
    }

    pub fn address(&self, place: FileAddress) -> Address {
        self.module.bias + place.0
    }

    fn functions_called(&self, pattern: &str, wildcard: &Regex) -> Result<Vec<Function<'_>>> {
        let symbols = self.symbols();
        let is_resolver = |symbol: &Symbol| symbol.kind == SymbolKind::Resolver && symbol.name == pattern;
        ensure!(
            !symbols.all().iter().any(is_resolver),
            "`{pattern}` stands for one of several versions, by the processor; try the pattern '*{pattern}_*'"
        );
        // Demangling every symbol of a large program takes seconds, and a plain name appears in its symbol as it is.
        let last =
            pattern.rsplit("::").next().filter(|last| last.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
        let candidates = symbols.all().iter().filter(|symbol| symbol.name.contains(last.unwrap_or_default()));
        let (exact, mut others): (Vec<_>, Vec<_>) = candidates
            .filter_map(|symbol| self.function(symbol))
            .partition(|function| function.symbol == pattern || names::is_called(&function.name, pattern));
        others.retain(|function| wildcard.is_match(names::without_parameters(&function.name)));
        let mut found = if exact.is_empty() { others } else { exact };
        found.dedup_by_key(|function| function.span.start);
        Ok(found)
    }

    /// The functions whose names are `wanted`, by address.
    pub fn functions(&self, wanted: impl Fn(&str) -> bool) -> Vec<Function<'_>> {
        let symbols = self.symbols();
        let all = symbols.all().iter().filter_map(|symbol| self.function(symbol));
        let mut found: Vec<_> = all.filter(|function| wanted(&function.name)).collect();
        found.dedup_by_key(|function| function.span.start);
        found
    }

    /// `None` for what is no function, or only the rest of a call that began elsewhere.
    pub fn function(&self, symbol: &Symbol) -> Option<Function<'_>> {
        let is_whole = !names::is_cold(symbol.name) && !symbol.name.contains(".part.");
        (symbol.kind == SymbolKind::Function && !symbol.span.is_empty() && is_whole).then(|| Function {
            source: self,
            name: demangle(names::base(symbol.name)),
            symbol: symbol.name.into(),
            span: symbol.span,
        })
    }

    /// Continues a sentence about the function, if the compiler has built it into others.
    fn inlining(&self, entity: &Entity) -> Result<Option<String>> {
        const SHOWN: usize = 4;
        let info = self.info()?.context("its module has no DWARF")?;
        let inlining = info.inlining(entity)?;
        // gcc splits a function, and then builds the parts into each other.
        let others = inlining.callers.iter().filter_map(|&caller| info.function_at(caller).ok()?);
        let names: Vec<_> = others.filter(|it| it.origin != entity.origin).map(|it| it.qualified_name()).collect();
        Ok(match names.len() {
            0 => (inlining.declared && inlining.callers.is_empty()).then(|| "is inlined".into()),
            1..=SHOWN => Some(format!("is inlined into {}", names.join(", "))),
            count => Some(format!("is inlined into {} and {} more", names[..SHOWN].join(", "), count - SHOWN)),
        })
    }
}

impl Function<'_> {
    pub fn entry(&self) -> Address {
        self.source.address(self.span.start)
    }

    pub fn entity(&self) -> Result<Option<Entity>> {
        Ok(self.source.info()?.map(|info| info.function_at(self.span.start)).transpose()?.flatten())
    }

    /// A sentence on the calls that a probe cannot see, if there are any.
    pub fn unseen_calls(&self) -> Result<Option<String>> {
        let inlining = self.entity()?.map(|entity| self.source.inlining(&entity)).transpose()?.flatten();
        Ok(inlining.map(|inlining| format!("`{}` {inlining}; calls of inlined copies are not seen", self.name)))
    }
}

/// `*` and `?` are wildcards. Outer scopes, template arguments and ABI tags may be left out.
fn wildcard(pattern: &str) -> Result<Regex> {
    let escaped = regex::escape(pattern).replace(r"\*", ".*").replace(r"\?", ".");
    Regex::new(&format!(r"(^|::){escaped}(\[abi:\w+\])?((::)?<.*>)?$")).context("the function's name is too long")
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

#[cfg(test)]
mod tests {
    use super::wildcard;

    #[test]
    fn wildcards_match_whole_names_in_any_scope() {
        let fits = |pattern, name| wildcard(pattern).unwrap().is_match(name);
        assert!(fits("z*Command", "zaddCommand") && fits("Cart::?dd", "shop::Cart::add"));
        assert!(fits("largest", "shop::largest<int>") && fits("label", "label[abi:cxx11]"));
        assert!(!fits("add", "readd") && !fits("add", "add::inner") && !fits("a.d", "add"));
    }
}
