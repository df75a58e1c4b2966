//! How much of the module a patch holds.

use crate::program::{Class, Program, names};
use crate::refusal::{Rule, Violation};
use rustc_hash::FxHashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The whole library or executable, built again.
    Rebuild,
    /// Some of its source files, or a file with only the fixed functions.
    Excerpt,
    /// A Rust cdylib from another crate: only its exports replace anything.
    ForeignCrate,
}

impl Kind {
    pub fn of(old: &Program, new: &Program) -> Self {
        let has_all = || covers(&files(old), &files(new), 80) && covers(&exports(old), &exports(new), 80);
        if new.dynamic.is_executable || !old.dynamic.is_executable && has_all() {
            Self::Rebuild
        } else if new.of_class(Class::Code).any(|id| names::is_rust(new[id].symbol())) {
            Self::ForeignCrate
        } else {
            Self::Excerpt
        }
    }
}

/// Refuses a whole program or library that is not a build of this one.
pub fn other_program(old: &Program, new: &Program) -> Option<Violation> {
    let (old_name, patch_name) = (old.binary.name(), new.binary.name());
    let fault = if new.dynamic.is_executable && !old.dynamic.is_executable {
        format!("is a program, and {old_name} is a library")
    } else if let Some((theirs, ours)) = new.dynamic.soname.zip(old.dynamic.soname).filter(|(a, b)| a != b) {
        let is_same_family = theirs.split(".so").next() == ours.split(".so").next();
        // Build systems give every shared object its file's name as a soname, patches too.
        (is_same_family || theirs != patch_name).then(|| format!("is a build of {theirs}, not of {ours}"))?
    } else if new.dynamic.is_executable && !are_akin(old, new) {
        format!("is another program than {old_name}: they have few functions in common")
    } else {
        return None;
    };
    let advice = "Check the process and the file. A patch is the same program built again, or some of its source.";
    Some(Violation::new(Rule::OtherProgram, old_name, fault).advise(advice))
}

fn are_akin(old: &Program, new: &Program) -> bool {
    // Tiny programs have little to compare, and their `main` is judged anyway.
    let [old, new] = [old, new].map(|program| {
        let own = program.of_class(Class::Code).map(|id| names::base(program[id].symbol()));
        let own = own.filter(|name| !name.is_empty() && !matches!(*name, "_start" | "main") && !name.starts_with("_R"));
        own.map(|name| names::stem(name, true)).collect::<FxHashSet<_>>()
    });
    old.is_empty() || new.is_empty() || covers(&old, &new, 50) || covers(&new, &old, 50)
}

/// The source files that the symbol table names, without the C runtime's.
pub fn files<'a>(program: &Program<'a>) -> FxHashSet<&'a str> {
    program.symbols.files().iter().copied().filter(|file| !file.is_empty() && !file.starts_with("crt")).collect()
}

fn exports<'a>(program: &Program<'a>) -> FxHashSet<&'a str> {
    let defined = program.dynamic.symbols.iter().filter(|symbol| symbol.is_defined() && symbol.is_code());
    defined.map(|symbol| symbol.name).collect()
}

fn covers<T: std::hash::Hash + Eq>(wanted: &FxHashSet<T>, present: &FxHashSet<T>, percent: usize) -> bool {
    100 * wanted.intersection(present).count() >= percent * wanted.len()
}
