//! The probes that one command wants, checked against the files but not yet in the process.

use super::arguments::Operands;
use super::capture::Capture;
use super::clock::Clock;
use super::condition;
use super::expression::Condition;
use super::prologue::Body;
use super::source::{Function, Source, Sources};
use crate::plan::Original;
use crate::program::Program;
use crate::refusal::{Rule, Violation};
use anyhow::{Context, Result, ensure};
use hotfix_agent::probe::board::{PROBES, field};
use hotfix_agent::probe::filter::Filter;
use hotfix_agent::probe::program::{Probe, role};
use hotfix_injector::Process;

/// The subject of a probe's refusals.
pub const REFUSED: &str = "the probe";

pub struct Plan<'s> {
    pub(super) sources: &'s Sources,
    pub(super) clock: Clock,
    /// A record names its probe by its index here.
    pub(super) probes: Vec<Planned<'s>>,
    pub(super) record_words: usize,
    /// Whether any probe reads through a pointer: to show what is there, or to filter by it.
    pub(super) shows_pointers: bool,
    pub(super) tests_pointers: bool,
    /// What the user should know, in whole sentences.
    pub notes: Vec<String>,
}

pub(super) struct Planned<'s> {
    pub function: Function<'s>,
    pub probe: Probe,
}

impl<'s> Plan<'s> {
    pub(super) fn new(sources: &'s Sources) -> Self {
        let (probes, notes, clock) = (Vec::new(), Vec::new(), Clock::measure());
        Self {
            sources,
            clock,
            probes,
            record_words: field::VALUES + 1,
            shows_pointers: false,
            tests_pointers: false,
            notes,
        }
    }

    pub fn process(&self) -> &Process {
        &self.sources.process
    }

    /// The functions that the user has named.
    pub(super) fn choose(&mut self, patterns: &[String]) -> Result<Vec<Function<'s>>> {
        let functions = self.sources.functions(patterns)?;
        let count = self.probes.len() + functions.len();
        ensure!(count <= PROBES, "{count} functions match, and one command can probe {PROBES}; narrow the pattern");
        for function in &functions {
            function.unseen_calls()?.inspect(|sentence| self.note(sentence));
        }
        Ok(functions)
    }

    pub(super) fn note(&mut self, sentence: &str) {
        if !self.notes.iter().any(|note| note == sentence) {
            self.notes.push(sentence.into());
        }
    }

    pub(super) fn filter(&self, function: &Function, operands: &Operands, when: Option<&Condition>) -> Result<Filter> {
        let filter = when.map(|condition| condition::compile(condition, operands, self.clock)).transpose();
        Ok(filter.with_context(|| format!("cannot filter calls of `{}`", function.name))?.unwrap_or_default())
    }

    /// Adds a probe that copies no values.
    pub(super) fn add_plain(&mut self, function: Function<'s>, role: u8, when: Option<&Condition>) -> Result<()> {
        let operands = if when.is_some() { Operands::of(&function)? } else { Operands::default() };
        let (filter, capture) = (self.filter(&function, &operands, when)?, Capture::new(operands.kept()));
        self.add(function, role, filter, &capture, capture.steps.len())
    }

    /// The first `early` steps run at the entry.
    pub(super) fn add(
        &mut self,
        function: Function<'s>,
        role: u8,
        filter: Filter,
        capture: &Capture,
        early: usize,
    ) -> Result<()> {
        ensure!(role != role::ENTRY || !filter.needs_return(), "`return` and `ns` are not known at a call's entry");
        let probe = Probe::new(role, filter, &capture.steps, early).context("the probe has too many steps")?;
        self.record_words = self.record_words.max(capture.words);
        self.shows_pointers |= capture.steps.iter().any(|step| step.length > 0);
        self.tests_pointers |= filter.tests.iter().any(|test| test.hops > 0);
        self.probes.push(Planned { function, probe });
        Ok(())
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.probes.iter().map(|planned| planned.function.name.clone()).collect()
    }

    /// The modules that the probes are in.
    pub(super) fn homes(&self) -> Vec<&'s Source> {
        let mut homes: Vec<_> = self.probes.iter().map(|planned| planned.function.source).collect();
        homes.sort_by_key(|source| source.module.bias);
        homes.dedup_by_key(|source| source.module.bias);
        homes
    }

    /// For each probe, what redirecting its function needs, or why it must not be.
    pub(super) fn originals(&self) -> Result<Vec<Result<Original, Violation>>> {
        let mut originals = std::collections::BTreeMap::new();
        for source in self.homes() {
            let symbols = source.symbols();
            let program = Program::read(&source.binary, &symbols, None)?;
            for (index, planned) in
                self.probes.iter().enumerate().filter(|it| std::ptr::eq(it.1.function.source, source))
            {
                let id = program.item_at(planned.function.span.start).context("a function lies outside the code")?;
                let original = program.original(id)?;
                originals.insert(index, planned.hazard(&original)?.map_or(Ok(original), Err));
            }
        }
        Ok(originals.into_values().collect())
    }
}

impl Planned<'_> {
    pub fn is_timed(&self) -> bool {
        self.probe.role != u64::from(role::ENTRY)
    }

    fn hazard(&self, original: &Original) -> Result<Option<Violation>> {
        let Function { source, name, span, .. } = &self.function;
        let violation = |summary: String, consequence, advice| {
            Ok(Some(Violation::new(Rule::Unsupported, name, summary).because(consequence).advise(advice)))
        };
        if source.binary.section(".gopclntab").is_some() && self.function.symbol.contains('.') {
            let consequence = "Go's stacks have no room to spare, and its runtime must know every return address.";
            return violation(format!("cannot enter `{name}`, which is Go"), consequence, "Use Go's own tools.");
        }
        let body = Body::read(&source.binary, source.frames()?, *span)?;
        if original.body.start != span.start || !body.is_called() {
            let consequence = "It is reached in some other way than by a call.";
            return violation(format!("cannot enter `{name}`"), consequence, "Probe its callers instead.");
        }
        if self.is_timed() && body.reads_return_address() {
            let consequence = "It looks at its own return address, and would find the probe's instead of its caller's.";
            let advice = "Use `hotfix watch --entry` or `hotfix stack`, which leave returns alone.";
            return violation(format!("cannot time `{name}`"), consequence, advice);
        }
        Ok(None)
    }
}
