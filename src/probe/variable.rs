//! `get`: a variable's value now. It is read from outside while the process runs.

use super::decode::{Decoder, Limits};
use super::expression::Path;
use super::path::{Spot, suggestion};
use super::shape::Shape;
use super::source::{Source, Sources};
use super::value::Value;
use crate::dwarf::{Entity, Storage};
use crate::elf::{SymbolKind, demangle};
use crate::program::names;
use crate::refusal::Place;
use crate::types::Type;
use anyhow::{Context, Result, anyhow, bail, ensure};
use gimli::constants as dw;
use hotfix_injector::Address;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Variable {
    pub pid: i32,
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
    /// Where the variable that `name` starts with is declared.
    pub place: Option<Place>,
    pub value: Value,
}

/// One for each variable that the path's first name fits: several files may have a static of one name.
pub fn get(sources: &Sources, path: &Path, limits: Limits) -> Result<Vec<Variable>> {
    let bare = path.root.rsplit("::").next().unwrap_or(&path.root);
    let mut found = sources.search(|source| {
        let named = source.info()?.map(|info| info.variables_named(bare)).transpose()?.unwrap_or_default();
        let fitting = named.into_iter().filter(|(entity, _)| names::is_called(&entity.qualified_name(), &path.root));
        Ok(fitting.map(|(entity, storage)| (source, entity, storage)).collect())
    })?;
    ensure!(!found.is_empty(), why_missing(sources, &path.root)?);
    // C++ describes an inline variable in every file that uses it.
    let mut seen = rustc_hash::FxHashSet::default();
    found.retain(|(source, _, storage)| seen.insert((source.module.bias, *storage)));
    found.iter().map(|(source, entity, storage)| read(sources, source, (entity, *storage), path, limits)).collect()
}

fn read(
    sources: &Sources,
    source: &Source,
    variable: (&Entity, Storage),
    path: &Path,
    limits: Limits,
) -> Result<Variable> {
    let (entity, Storage::Static(place)) = variable else {
        bail!("`{}` is thread-local, and hotfix reads only variables that all threads share", path.root);
    };
    let node = source.info()?.context("its module has no DWARF")?.node(entity.die)?;
    let locations = node.locations(dw::DW_AT_location, place)?;
    ensure!(
        locations.iter().all(|it| it.operations.len() == 1),
        "the optimiser has changed how `{}` is stored",
        path.root
    );
    let shape = Shape::of(Type::of(node)?);
    let spot = Spot::whole(&shape, true).follow(path)?;
    let address =
        copy_in_program(sources, entity)?.filter(|_| !source.module.is_executable).unwrap_or(source.address(place));
    let value = Decoder::new(&sources.process, limits).spot(&spot, &address.0.to_le_bytes().map(Some));
    ensure!(sources.process.is_alive(), hotfix_injector::Error::Exited(sources.process.pid()));
    let name = if path.text == path.root { entity.qualified_name() } else { path.text.clone() };
    Ok(Variable { pid: sources.process.pid(), name, ty: spot.shape.ty.to_string(), place: entity.place.clone(), value })
}

/// A program keeps its own copy of each library variable that it names, and the library then uses that one.
fn copy_in_program(sources: &Sources, entity: &Entity) -> Result<Option<Address>> {
    let (program, name) = (sources.program()?, entity.linkage_name.as_ref().unwrap_or(&entity.name));
    let exports = crate::elf::Dynamic::read(&program.binary).symbols;
    let copy = exports.iter().find(|symbol| entity.external && symbol.is_defined() && symbol.name == name);
    Ok(copy.map(|symbol| program.address(symbol.span.start)))
}

fn why_missing(sources: &Sources, name: &str) -> Result<anyhow::Error> {
    let program = sources.program()?;
    let symbols = program.symbols();
    let objects = symbols.all().iter().filter(|symbol| symbol.kind == SymbolKind::Object);
    let known: Vec<_> = objects.map(|symbol| demangle(names::without_number(symbol.name))).collect();
    let hint = match program.info()? {
        None => {
            format!("; {} has no debug info, so install its debug symbols or give --debug-file", program.module.name())
        }
        Some(info) if !info.declarations(name)?.is_empty() => "; the optimiser may have removed it".into(),
        Some(_) => suggestion(name, &known),
    };
    Ok(anyhow!("process {} has no variable called `{name}`{hint}", sources.process.pid()))
}
