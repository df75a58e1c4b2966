//! A plan's image in the target: loaded once, kept after a detach, and used again when the same patch returns.

use super::Session;
use super::ledger::{Body, Kept, Ledger, Loaded, Readiness};
use crate::address::Span;
use crate::loader::Prepared;
use crate::plan::{Digest, Plan, Replacement, Value, Variable};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use hotfix_injector::{Address, Mapping, Module, Process};
use std::collections::HashMap;
use std::ffi::OsStr;

/// An image that is to be attached.
pub struct Candidate<'a> {
    module: &'a Module,
    plan: &'a Plan,
    digest: Digest,
    name: String,
    prepared: Prepared<'a>,
    /// As in [`Loaded`].
    needs: Vec<usize>,
    /// Where each of the image's variables is, if an earlier version has it.
    inherited: Vec<Option<Address>>,
    /// False if its constructors would only reset what it inherits.
    must_construct: bool,
}

impl<'a> Candidate<'a> {
    /// Refuses an image that needs what neither the process nor another patch can give.
    pub fn new(
        target: (&Process, &[Mapping]),
        module: &'a Module,
        (plan, digest): (&'a Plan, Digest),
        name: &OsStr,
        ledger: &Ledger,
    ) -> Result<Self> {
        let others = || ledger.patches.iter().rev().filter(|patch| patch.name != name).map(|patch| patch.image);
        let exports: Vec<_> = others().flat_map(|index| ledger.images[index].exports.clone()).collect();
        let name = name.to_string_lossy().into_owned();
        let prepared = Prepared::new(target, module, &plan.image, &name, &exports)?;
        let used = prepared.used_exports();
        let needs = others().filter(|&index| ledger.images[index].exports.iter().any(|(_, at)| used.contains(at)));
        let (needs, inherited) = (needs.collect(), vec![None; plan.image.variables.len()]);
        Ok(Self { module, plan, digest, name, prepared, needs, inherited, must_construct: true })
    }

    /// Takes over the variables of the version that it replaces.
    pub fn inherit(&mut self, earlier: &Loaded) -> Vec<Violation> {
        let kept: HashMap<_, _> = earlier.variables.iter().map(|kept| (kept.identity, kept)).collect();
        let mut violations = Vec::new();
        for (variable, inherited) in self.plan.image.variables.iter().zip(&mut self.inherited) {
            let Some(kept) = kept.get(&variable.identity) else { continue };
            *inherited = Some(kept.at);
            violations.extend((kept.layout != variable.layout).then(|| retyped(&variable.name)));
        }
        let (old, new): (Vec<_>, Vec<_>) = self.constructed().into_iter().partition(|&it| self.inherited[it].is_some());
        self.must_construct = old.is_empty();
        let name = |&index: &usize| self.plan.image.variables[index].name.as_str();
        violations.extend(old.first().zip(new.first()).map(|(old, new)| merged(name(old), name(new))));
        violations
    }

    /// The variables that the constructors name; or all, if they leave the work to other functions.
    fn constructed(&self) -> Vec<usize> {
        let image = &self.plan.image;
        let spans = image.functions.iter().map(|function| function.span);
        let spans: Vec<_> = spans.filter(|span| image.constructors.iter().any(|&it| span.contains(it))).collect();
        let fixups = image.fixups.iter().filter(|fixup| spans.iter().any(|span| span.contains(fixup.at)));
        let named = fixups.filter_map(|fixup| match fixup.value {
            Value::Variable(index) => Some(index as usize).filter(|&index| index < image.variables.len()),
            _ => None,
        });
        let named: Vec<_> = named.collect();
        if named.is_empty() && !spans.is_empty() { (0..image.variables.len()).collect() } else { named }
    }

    /// Its entry in the ledger, if it is mapped with this bias.
    pub fn at(&self, bias: Address) -> Loaded {
        let (module, image) = (self.module, &self.plan.image);
        let place = |span: Span| span.at(bias);
        let body = |Replacement { original, entry, assumes, .. }: &Replacement| {
            let assumes = assumes.iter().map(|callee| module.bias + callee.0).collect();
            (module.bias + original.body.start.0, Body { code: bias + entry.0, assumes })
        };
        let kept = |(&Variable { identity, layout, span, .. }, inherited): (&Variable, &Option<Address>)| Kept {
            identity,
            layout,
            at: inherited.unwrap_or(place(span).start),
        };
        Loaded {
            digest: self.digest,
            module: module.range.start,
            bias,
            functions: image.functions.iter().map(|function| (function.name.clone(), place(function.span))).collect(),
            eh_frame: place(image.eh_frame),
            bundled_eh_frames: image.bundled_eh_frames.iter().copied().map(place).collect(),
            bodies: self.plan.replacements.iter().map(body).collect(),
            variables: image.variables.iter().zip(&self.inherited).map(kept).collect(),
            readiness: if self.must_construct { Readiness::Linked } else { Readiness::Constructed },
            is_hooked: false,
            on_detach: image.on_detach.map(|hook| bias + hook.0),
            folder: self.prepared.unpacked_folder(),
            exports: image.exports.iter().map(|(name, at)| (name.clone(), bias + at.0)).collect(),
            needs: self.needs.clone(),
        }
    }

    fn is_loaded_as(&self, image: &Loaded) -> bool {
        (image.digest, image.module, &image.needs) == (self.digest, self.module.range.start, &self.needs)
            && image.readiness != Readiness::Spoiled
            && image.variables.iter().zip(&self.inherited).all(|(kept, wanted)| wanted.is_none_or(|at| at == kept.at))
    }
}

impl Session<'_> {
    /// Returns the image's index in the ledger, after loading it if it is not there yet.
    pub(super) fn load(&mut self, candidate: &Candidate) -> Result<usize> {
        if let Some(index) = self.ledger().images.iter().position(|image| candidate.is_loaded_as(image)) {
            return Ok(index);
        }
        // What has been mapped so far would be lost if the loader failed.
        self.commit()?;
        let Candidate { prepared, name, .. } = candidate;
        let image = candidate.at(prepared.map(self.tracer, &format!("patch:{name}"))?);
        prepared.link(self.tracer, image.bias, &Vec::from_iter(image.variables.iter().map(|kept| kept.at)))?;
        self.ledger_mut().images.push(image);
        self.commit()?;
        Ok(self.ledger().images.len() - 1)
    }

    /// Runs what the image has yet to run before it is in force: its constructors, and its hook.
    pub(super) fn start(&mut self, candidate: &Candidate, index: usize, arg: Option<&OsStr>) -> Result<()> {
        let Loaded { bias, readiness, is_hooked, .. } = self.ledger().images[index];
        if readiness == Readiness::Linked && !candidate.plan.image.constructors.is_empty() {
            self.ledger_mut().images[index].readiness = Readiness::Spoiled;
            self.commit()?;
            candidate.prepared.construct(self.tracer, bias, self.timeout)?;
            self.ledger_mut().images[index].readiness = Readiness::Constructed;
            self.commit()?;
        }
        if !is_hooked {
            candidate.prepared.on_attach(self.tracer, bias, arg, self.timeout)?;
            self.ledger_mut().images[index].is_hooked = true;
            self.commit()?;
        }
        Ok(())
    }
}

fn retyped(name: &str) -> Violation {
    Violation::new(Rule::VariableType, name, format!("changes the type of `{name}`, which its earlier version added"))
        .because("The variable keeps its value from one version to the next, and this one would misread it.")
        .advise("Give the variable a new name, or detach the earlier version first.")
}

fn merged(old: &str, new: &str) -> Violation {
    Violation::new(Rule::Constructor, new, format!("constructs the new `{new}` together with `{old}`"))
        .because(format!("`{old}` comes from the earlier version and keeps its value, so that code cannot run again."))
        .advise(format!("Make `{new}` a static inside a function."))
}
