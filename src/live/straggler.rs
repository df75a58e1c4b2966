//! Naming the threads that hold a change up, and their frames.

use super::ledger::Ledger;
use super::lookout::Seen;
use super::{Call, Session, Straggler};
use crate::address::FileAddress;
use crate::elf::{Binary, Symbols};
use hotfix_injector::{Address, Tid};
use std::cell::OnceCell;

/// Runaway recursion must not make a report of megabytes.
const DEEPEST: usize = 256;

impl Session<'_> {
    pub(super) fn stragglers(&self, threads: impl IntoIterator<Item = (Tid, Seen)>) -> Vec<Straggler> {
        let (process, ledger) = (self.process(), self.ledger());
        let modules = process.modules_in(&self.mappings).unwrap_or_default();
        let binaries: Vec<OnceCell<Option<Binary>>> = modules.iter().map(|_| OnceCell::new()).collect();
        let symbols: Vec<OnceCell<Symbols>> = modules.iter().map(|_| OnceCell::new()).collect();
        let describe = |at: Address| {
            let Some(index) = modules.iter().position(|module| module.range.contains(&at)) else {
                return ledger.describe(at).unwrap_or_else(|| Call { function: at.to_string(), module: None });
            };
            let (module, place) = (&modules[index], FileAddress(at - modules[index].bias));
            let binary = binaries[index].get_or_init(|| Binary::of_module(module).ok()).as_ref();
            let name = binary.and_then(|binary| symbols[index].get_or_init(|| Symbols::read(binary)).name_at(place));
            Call { function: name.unwrap_or_else(|| place.to_string()), module: Some(module.name()) }
        };
        let straggler = |(tid, seen): (Tid, Seen)| Straggler {
            tid,
            thread: process.thread_name(tid),
            function: seen.function.map(|entry| ledger.name_of(entry)),
            stack: seen.stack.frames.iter().take(DEEPEST).map(|frame| describe(frame.site())).collect(),
        };
        threads.into_iter().map(straggler).collect()
    }
}

impl Ledger {
    /// Names an address in code that hotfix has put into the target.
    pub fn describe(&self, at: Address) -> Option<Call> {
        let call = |function: &str, module: &str| Call { function: function.into(), module: Some(module.into()) };
        let in_patch = self.images.iter().enumerate().find_map(|(index, image)| {
            let patch = self.patches.iter().find(|patch| patch.image == index);
            let patch = patch.map_or("a detached patch".into(), |patch| patch.name.to_string_lossy());
            Some(call(&image.function_at(at)?.0, &patch))
        });
        let in_trampoline = || self.redirects.values().find(|redirect| redirect.trampoline.contains(&at));
        let in_gate = || self.regions.iter().any(|region| region.range.contains(&at)).then(|| call("a gate", "hotfix"));
        in_patch.or_else(|| Some(call(&in_trampoline()?.name, "trampoline"))).or_else(in_gate)
    }
}
