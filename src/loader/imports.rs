//! Finding an image's imports: first as a check that touches nothing, then for real.
//!
//! The order is: the patch's unpacked libraries; the process's lasting libraries; what earlier
//! patches export; any other loaded library; and last the libraries that the patch asks for.

use super::exports::Definition;
use super::libraries::{self, Wanted};
use super::runtime::Runtime;
use super::scope::{Lifetime, Member, Scope};
use super::unpack;
use crate::elf::demangle;
use crate::plan::{Image, Import, ImportKind};
use crate::refusal::{Refusal, Rule, Violation};
use anyhow::{Context, Result};
use hotfix_injector::{Address, Script, Tracer};

/// Each call adds to the frame on the borrowed thread's stack.
const RESOLVERS_AT_ONCE: usize = 16;
/// A resolver may go through lazy binding, which saves the vector registers on the stack.
const RESOLVER_STACK: u64 = 8 << 10;

pub struct Imports<'a> {
    image: &'a Image,
    /// Where each of the image's imports will come from.
    sources: Vec<Source>,
    /// What has to be given to `dlopen` first.
    wanted: Vec<Wanted>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// The module's own ifunc resolver.
    Resolver(Address),
    Unpacked,
    Library,
    Export(Address),
    /// It is weak, and nobody has it.
    Nowhere,
}

impl<'a> Imports<'a> {
    pub fn check(scope: &Scope, image: &'a Image, patch: &str, exports: &[(String, Address)]) -> Result<Self> {
        let mut check = Check { scope, image, exports, wanted: Vec::new(), unloaded: None };
        let unpacked = unpack::definitions(&image.unpacked)?;
        let (mut sources, mut violations) = (Vec::new(), Vec::new());
        for import in &image.imports {
            let source = if unpacked.contains(&*import.name) { Ok(Source::Unpacked) } else { check.source(import) };
            match source {
                Ok(source) => sources.push(source),
                Err(violation) if !violations.contains(&*violation) => violations.push(*violation),
                Err(_) => {}
            }
        }
        if !image.unpacked.is_empty() && scope.is_static() {
            violations.push(libraries::no_loader(&image.unpacked[0].name));
        }
        if !violations.is_empty() {
            return Err(Refusal { patch: patch.into(), violations }.into());
        }
        Ok(Self { image, sources, wanted: check.wanted })
    }

    pub fn used_exports(&self) -> Vec<Address> {
        self.sources
            .iter()
            .filter_map(|source| if let Source::Export(at) = source { Some(*at) } else { None })
            .collect()
    }

    /// Returns the new scope, if there was anything to load.
    pub fn load_libraries(&self, tracer: &Tracer, scope: &Scope) -> Result<Option<Scope>> {
        let unpacked = unpack::prepare(scope, &self.image.unpacked)?;
        if self.wanted.is_empty() && unpacked.is_empty() {
            return Ok(None);
        }
        let runtime = Runtime::new(tracer, scope);
        self.wanted.iter().chain(&unpacked).try_for_each(|library| library.open(&runtime))?;
        scope.read_again().map(Some)
    }

    /// The value of each import.
    pub fn resolve(&self, tracer: &Tracer, scope: &Scope) -> Result<Vec<u64>> {
        let (mut values, mut resolvers) = (Vec::new(), Vec::new());
        let folder = unpack::folder(&scope.process, &self.image.unpacked);
        for (import, &source) in self.image.imports.iter().zip(&self.sources) {
            let is_ours = |member: &Member| member.module().path.parent().is_some_and(|own| own.ends_with(&folder));
            let found = match source {
                Source::Nowhere => Some(Definition::Address(Address(0))),
                Source::Export(address) => Some(Definition::Address(address)),
                Source::Resolver(address) => Some(Definition::Resolver(address)),
                Source::Library => public_definition(scope, import).and_then(|found| adapt(scope, import, found)),
                Source::Unpacked => (scope.definitions(&import.name, None).find(|(member, _)| is_ours(member)))
                    .and_then(|found| adapt(scope, import, found)),
            };
            values.push(match found.with_context(|| format!("the process has no usable `{}`", import.name))? {
                Definition::Resolver(resolver) => {
                    resolvers.push((values.len(), resolver));
                    0
                }
                Definition::Address(Address(value)) | Definition::ThreadLocal(value) => value,
            });
        }
        for batch in resolvers.chunks(RESOLVERS_AT_ONCE) {
            let mut script = Script::new();
            script.needs_stack(RESOLVER_STACK);
            let steps: Vec<_> = batch.iter().map(|&(_, resolver)| script.call(resolver, &[])).collect();
            let results = tracer.run(&script)?;
            batch.iter().zip(steps).for_each(|(&(index, _), step)| values[index] = results.value(step));
        }
        Ok(values)
    }
}

/// What a patch has unpacked is private to it.
fn public_definition<'s>(scope: &'s Scope, import: &Import) -> Option<(&'s Member, Definition)> {
    let mut all = scope.definitions(&import.name, import.version.as_deref());
    all.find(|(member, _)| !unpack::is_unpacked(&member.module().path))
}

/// A definition as the kind of import needs it, if it can be had so.
fn adapt(scope: &Scope, import: &Import, (member, definition): (&Member, Definition)) -> Option<Definition> {
    match (import.kind, definition) {
        (ImportKind::Address, Definition::ThreadLocal(_)) => None,
        (ImportKind::Address, _) | (ImportKind::TlsOffset, Definition::ThreadLocal(_)) => Some(definition),
        (ImportKind::TlsId, Definition::ThreadLocal(_)) => scope.tls_id(member.module()).map(Definition::ThreadLocal),
        (ImportKind::ThreadPointerOffset, Definition::ThreadLocal(offset)) => {
            Some(Definition::ThreadLocal(offset.wrapping_sub(scope.tls_offset(member)?)))
        }
        _ => None,
    }
}

struct Check<'c> {
    scope: &'c Scope,
    image: &'c Image,
    exports: &'c [(String, Address)],
    wanted: Vec<Wanted>,
    /// The libraries that the patch asks for and the process lacks, once they have been looked for.
    unloaded: Option<libraries::Unloaded>,
}

impl Check<'_> {
    fn source(&mut self, import: &Import) -> Result<Source, Box<Violation>> {
        let scope = self.scope;
        if let Some(resolver) = import.resolver {
            return Ok(Source::Resolver(scope.home.bias + resolver.0));
        }
        let found = public_definition(scope, import);
        let export = self.exports.iter().find(|(name, _)| *name == import.name && import.kind == ImportKind::Address);
        match (found, export) {
            (Some(found @ (member, _)), _) if member.lifetime != Lifetime::Unknown || export.is_none() => {
                adapt(scope, import, found).ok_or_else(|| wrong_kind(import, member))?;
                // A reference of our own keeps the target from unloading it under the patch.
                let transient = Some(member).filter(|member| member.lifetime == Lifetime::Unknown);
                self.want(transient.and_then(|member| scope.loaded_name(member)).map(Wanted::local));
                Ok(Source::Library)
            }
            (_, Some(&(_, address))) => Ok(Source::Export(address)),
            _ if import.weak => Ok(Source::Nowhere),
            _ => {
                let unloaded = self.unloaded.get_or_insert_with(|| libraries::Unloaded::find(scope, self.image));
                let library = unloaded.provider(import).ok_or_else(|| unloaded.violation(scope, import))?;
                self.want(Some(library));
                Ok(Source::Library)
            }
        }
    }

    fn want(&mut self, library: Option<Wanted>) {
        let new = library.filter(|library| !self.wanted.contains(library));
        self.wanted.extend(new);
    }
}

fn wrong_kind(import: &Import, member: &Member) -> Violation {
    let (name, library) = (demangle(&import.name), member.module().name());
    Violation::new(Rule::ThreadLocal, &name, format!("cannot reach `{name}` of {library} in the way that it tries"))
        .advise("Declare it as the library does, and compile the patch with -fPIC and no -ftls-model.")
}
