//! What redirecting a function needs to know of it.

use super::{Class, Id, Pointer, Program, Region, Use, names};
use crate::address::{FileAddress, Span};
use crate::elf::{Binary, Symbols};
use crate::plan::{self, Original};
use anyhow::Result;
use iced_x86::{FlowControl, Mnemonic, OpKind};

/// How far from an entry padding is of use: a short jump, from a site a little way in.
const NEAR: u64 = 160;

/// Every function of `binary` that can be redirected.
pub fn originals(binary: &Binary) -> Result<Vec<Original>> {
    let symbols = Symbols::read(binary);
    let program = Program::read(binary, &symbols, None)?;
    program.of_class(Class::Code).filter(|&id| program.is_entry(id)).map(|id| program.original(id)).collect()
}

impl Program<'_> {
    /// Whether `id` is a function with a name and the usual calling convention, rather than a clone or a cold part.
    pub fn is_entry(&self, id: Id) -> bool {
        let item = &self[id];
        let is_whole = |name| !names::is_derived(name) || !names::is_cold(name) && self.is_open(id);
        item.class == Class::Code && item.symbols.iter().any(|symbol| is_whole(symbol.name))
    }

    /// The clones and cold parts that function `id` jumps to, and those that they jump to.
    pub fn parts(&self, id: Id) -> Vec<Id> {
        let mut found = vec![id];
        let mut next = 0;
        while let Some(&from) = found.get(next) {
            next += 1;
            for reference in self.references(from) {
                let table =
                    (reference.how == Use::Address && reference.item.is_none()).then(|| self.extent(reference.address));
                let cases = self.words(table.unwrap_or_default()).iter().filter_map(|word| self.follow(word).item());
                let cases = cases.filter(|&case| names::is_cold(self[case].symbol()));
                for to in reference.item.filter(|_| reference.how == Use::Jump).into_iter().chain(cases) {
                    if self[to].class == Class::Code && !self.is_entry(to) && !found.contains(&to) {
                        found.push(to);
                    }
                }
            }
        }
        found.split_off(1)
    }

    pub fn original(&self, id: Id) -> Result<Original> {
        let body = self[id].span;
        let parts: Vec<_> = self.parts(id).into_iter().map(|part| self[part].span).collect();
        Ok(Original {
            name: self[id].name(),
            digest: plan::digest([body].iter().chain(&parts).map(|&span| self.bytes(span))),
            landings: self.landings(id)?,
            padding: self.padding_near(body.start),
            body,
            parts,
        })
    }

    fn landings(&self, id: Id) -> Result<Vec<FileAddress>> {
        let body = self[id].span;
        let branches =
            self.instructions(body).filter(|found| found.op0_kind() == OpKind::NearBranch64 && !found.is_call_near());
        let branches = branches.map(|branch| FileAddress(branch.near_branch_target()));
        let from_code = self.uses(id).filter(|(_, reference)| reference.route == super::Route::Direct);
        let from_data = self.holders(id).filter_map(|at| match self.word_at(at)?.pointer {
            Pointer::Address(address) => Some(address),
            _ => None,
        });
        let labels = self.symbols_in(body);
        let inner = from_code.map(|(_, reference)| reference.address).chain(from_data).chain(labels);
        let pads = self.exception_tables(id)?.into_iter().flat_map(|table| table.landing_pads);
        let all = inner.filter(|&address| address != body.start).chain(branches).chain(pads);
        Ok(super::sorted(all.filter(|&address| body.contains(address))))
    }

    fn symbols_in(&self, span: Span) -> impl Iterator<Item = FileAddress> {
        let all = self.symbols.all();
        let tail = &all[all.partition_point(|symbol| symbol.span.start < span.start)..];
        let inside = tail.iter().take_while(move |symbol| symbol.span.start < span.end);
        inside.filter(|symbol| symbol.kind != crate::elf::SymbolKind::ThreadLocal).map(|symbol| symbol.span.start)
    }

    fn padding_near(&self, entry: FileAddress) -> Vec<Span> {
        let window = Span::new(FileAddress(entry.0.saturating_sub(NEAR + 64)), 2 * NEAR + 64);
        let gaps = self.items_in(window).filter(|&id| self[id].class == Class::Code).filter_map(|id| {
            let start = self[id].span.end;
            let (section, _) = self.region(start).filter(|(_, region)| *region == Region::Code)?;
            let next = self.items.get(id.index() + 1).map_or(section.end, |next| next.span.start.min(section.end));
            let end = self.symbols_in(Span { start, end: next }).next().unwrap_or(next);
            Some((id, Span { start, end }))
                .filter(|(_, gap)| window.contains(gap.start) && (1..=4096).contains(&gap.len()))
        });
        let is_filler =
            |gap| self.instructions(gap).all(|found| matches!(found.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
        // Compilers end a function with a call only if it never returns.
        let runs_on = |id: Id| {
            let last = self.instructions(self[id].span).filter(|found| found.mnemonic() != Mnemonic::Nop).last();
            last.is_none_or(|last| matches!(last.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch))
        };
        gaps.filter(|&(id, gap)| is_filler(gap) && !runs_on(id)).map(|(_, gap)| gap).collect()
    }
}
