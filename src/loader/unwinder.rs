//! Telling the target's unwinders of an image, so that exceptions, panics, cancellation and
//! backtraces pass through its frames.

use super::libraries::{Wanted, find_library};
use super::runtime::{Runtime, blame};
use super::scope::{Lifetime, Member, Scope};
use crate::address::{FileAddress, Span};
use crate::elf::Symbols;
use crate::plan::{Image, Unwinder};
use crate::refusal::{Rule, Violation};
use anyhow::{Context, Result};
use hotfix_injector::{Address, Module, PAGE, Script, Tracer};
use std::ops::Range;

/// Room for libgcc's `struct object`, whose size its start-up files have fixed.
const RECORD_SIZE: usize = 64;
const CALLS_AT_ONCE: usize = 16;
const LIBGCC: &str = "libgcc_s.so.1";

/// An image's unwind tables.
pub fn tables(image: &Image) -> impl Iterator<Item = Span> {
    image.bundled_eh_frames.iter().copied().chain([image.eh_frame]).filter(|table| !table.is_empty())
}

/// The unwinder that a file holds, if any, by its symbols.
pub fn unwinder_in(symbols: &Symbols) -> Option<Unwinder> {
    identify(|name| symbols.all().iter().find(|symbol| symbol.name == name).map(|symbol| symbol.span.start))
}

fn identify(find: impl Fn(&str) -> Option<FileAddress>) -> Option<Unwinder> {
    find("_Unwind_RaiseException")?;
    // LLVM's unwinder has libgcc's names too, but with other meanings.
    let is_llvm = find("unw_init_local").or_else(|| find("__unw_init_local")).is_some();
    let found = match is_llvm {
        true => find("__register_frame").map(Unwinder::Llvm),
        false => find("__register_frame_info").map(Unwinder::Gcc),
    };
    Some(found.unwrap_or(Unwinder::Sealed))
}

fn unwinder_of(member: &Member) -> Option<Unwinder> {
    let bias = member.module().bias;
    let exported = identify(|name| member.exports.address(name).map(|address| FileAddress(address - bias)));
    if let Some(unwinder) = exported {
        // A library that exports an unwinder with no way to register, as libunwind.so.8 does, is not the one in use.
        return Some(unwinder).filter(|&unwinder| unwinder != Unwinder::Sealed);
    }
    // Sorting a symbol table costs far more than searching its strings.
    let may_hold = !member.exports.imports("_Unwind_RaiseException")
        && member.exports.contents.may_name("_Unwind_RaiseException\0");
    unwinder_in(&Symbols::read(may_hold.then(|| member.binary())??))
}

/// Each unwinder of a process, with the bias of its module.
pub struct Unwinders(Vec<(Address, Unwinder)>);

impl Unwinders {
    pub fn find(scope: &Scope, module: &Module, image: &Image) -> Result<Self, Box<Violation>> {
        let mut found = Vec::new();
        for member in scope.members.iter().filter(|_| tables(image).next().is_some()) {
            let is_home = member.module().range == module.range;
            match image.unwinder.filter(|_| is_home).or_else(|| unwinder_of(member)) {
                Some(Unwinder::Sealed) if is_home => return Err(sealed(module).into()),
                // The private unwinder of some plug-in sees only that plug-in's exceptions.
                Some(_) if member.lifetime == Lifetime::Unknown && !member.is_called(LIBGCC.as_bytes()) => {}
                unwinder => found.extend(unwinder.map(|unwinder| (member.module().bias, unwinder))),
            }
        }
        Ok(Self(found))
    }

    /// `scratch` is a zeroed page that stays.
    pub fn register(&self, runtime: &Runtime, tables: &[Range<Address>], scratch: Address) -> Result<()> {
        let mut records = (0..PAGE).step_by(RECORD_SIZE).map(|offset| scratch + offset);
        let mut calls = Vec::new();
        for (&(bias, unwinder), table) in self.0.iter().flat_map(|one| tables.iter().map(move |table| (one, table))) {
            match unwinder {
                Unwinder::Gcc(at) => {
                    let record = records.next().context("the patch bundles too many libraries")?;
                    calls.push((bias + at.0, vec![table.start.into(), record.into()]));
                }
                Unwinder::Llvm(at) => {
                    let bytes = runtime.scope.process.read_vec(table.start, (table.end - table.start) as usize)?;
                    calls.extend(
                        function_records(&bytes).map(|offset| (bias + at.0, vec![(table.start + offset).into()])),
                    );
                }
                Unwinder::Sealed => {}
            }
        }
        let registered =
            calls.chunks(CALLS_AT_ONCE).try_for_each(|batch| runtime.call_all(Script::new(), batch).map(drop));
        registered.map_err(|error| blame("registering the patch with the unwinder", error))
    }
}

/// Tells of `image`'s table, in code that stays for good and may be called from `module`, each unwinder whose bias
/// is not among the `known` yet. `scratch` is the same page every time.
pub fn register_late(
    tracer: &Tracer,
    module: &Module,
    (image, bias): (&Image, Address),
    scratch: Address,
    known: &mut Vec<Address>,
) -> Result<Result<(), Box<Violation>>> {
    let scope = Scope::read(tracer.process(), module)?;
    let scope = load_if_wanted(tracer, &scope, module, image).unwrap_or(scope);
    let mut unwinders = match Unwinders::find(&scope, module, image) {
        Ok(unwinders) => unwinders,
        Err(violation) => return Ok(Err(violation)),
    };
    unwinders.0.retain(|(bias, _)| !known.contains(bias));
    let used = known.len() * RECORD_SIZE;
    anyhow::ensure!(used + unwinders.0.len() * RECORD_SIZE <= PAGE as usize, "the process has too many unwinders");
    let table = image.eh_frame.at(bias);
    unwinders.register(&Runtime::new(tracer, &scope), &[table], scratch + used as u64)?;
    known.extend(unwinders.0.iter().map(|&(bias, _)| bias));
    Ok(Ok(()))
}

/// The offsets of the FDEs in an `.eh_frame`.
fn function_records(table: &[u8]) -> impl Iterator<Item = u64> {
    let word = |at: usize| Some(u32::from_le_bytes(*table.get(at..)?.first_chunk()?)).filter(|&word| word != 0);
    let records = std::iter::successors(Some(0), move |&at| Some(at + 4 + word(at)? as usize));
    records.filter(move |&at| word(at).and(word(at + 4)).is_some()).map(|at| at as u64)
}

/// glibc loads its unwinder only when `backtrace` is first called, and by then we are gone. For a
/// program that may call it or load a plug-in, loads the unwinder now; returns the new scope if that worked.
///
/// Cancellation needs no such care. Code with clean-ups in its unwind tables has loaded the unwinder
/// already, and glibc runs the others when the unwinder finds no table.
pub fn load_if_wanted(tracer: &Tracer, scope: &Scope, module: &Module, image: &Image) -> Option<Scope> {
    let absent =
        tables(image).next().is_some() && !scope.members.iter().any(|member| member.is_called(LIBGCC.as_bytes()));
    let mut users = scope.members.iter().filter(|member| member.is_program() || member.module().range == module.range);
    // A plug-in may bring exceptions to a program that has had none.
    let wanted = absent
        && (image.imports.iter().any(|import| import.name == "backtrace")
            || users.any(|member| ["backtrace", "dlopen"].iter().any(|name| member.exports.imports(name))));
    find_library(&wanted.then(|| scope.process.root())?, &[], LIBGCC)?;
    Wanted::local(LIBGCC.into()).open(&Runtime::new(tracer, scope)).ok()?;
    scope.read_again().ok()
}

fn sealed(module: &Module) -> Violation {
    let name = module.name();
    Violation::new(Rule::Target, &name, format!("cannot be made known to the unwinder that is linked into {name}"))
        .because("An exception or a panic that reached hotfix's code would end the process.")
        .advise("Link the program with -Wl,--undefined=__register_frame, or with a shared unwinder.")
}
