//! A plan's image in the target: loaded once, kept after a detach, and used again when the same patch returns.

use super::Session;
use super::ledger::{Body, Kept, Ledger, Loaded, Readiness};
use super::succession::Succession;
use crate::address::Span;
use crate::loader::Prepared;
use crate::plan::{Digest, Plan, Replacement, Variable, fingerprint};
use crate::refusal::Violation;
use anyhow::Result;
use hotfix_injector::{Address, Mapping, Module, Process};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// An image that is to be attached.
pub struct Candidate<'a> {
    module: &'a Module,
    plan: &'a Plan,
    digest: Digest,
    name: String,
    prepared: Prepared<'a>,
    /// As in [`Loaded`].
    needs: Vec<usize>,
    /// As in [`Loaded`].
    hooks: u64,
    pub succession: Succession,
}

impl<'a> Candidate<'a> {
    /// Refuses an image that needs what neither the process nor another patch can give.
    pub fn new(
        target: (&Process, &[Mapping]),
        module: &'a Module,
        (plan, digest): (&'a Plan, Digest),
        (name, arg): (&OsStr, Option<&OsStr>),
        ledger: &Ledger,
    ) -> Result<Self> {
        let others = || ledger.patches.iter().rev().filter(|patch| patch.name != name).map(|patch| patch.image);
        let exports: Vec<_> = others().flat_map(|index| ledger.images[index].exports.clone()).collect();
        let name = name.to_string_lossy().into_owned();
        let prepared = Prepared::new(target, module, &plan.image, &name, &exports)?;
        let used = prepared.used_exports();
        let needs = others().filter(|&index| ledger.images[index].exports.iter().any(|(_, at)| used.contains(at)));
        let hooks = fingerprint(&[&plan.image.hooks.to_le_bytes(), arg.unwrap_or_default().as_bytes()].concat());
        let (needs, succession) = (needs.collect(), Succession::none(&plan.image));
        Ok(Self { module, plan, digest, name, prepared, needs, hooks, succession })
    }

    /// Takes over from the version that it replaces.
    pub fn succeed(&mut self, earlier: &Loaded, violations: &mut Vec<Violation>) {
        self.succession = Succession::new(earlier, &self.plan.image, self.hooks, violations);
    }

    /// Its entry in the ledger, if it is mapped with this bias.
    pub fn at(&self, bias: Address) -> Loaded {
        let (module, image) = (self.module, &self.plan.image);
        let place = |span: Span| span.at(bias);
        let body = |Replacement { original, entry, assumes, .. }: &Replacement| {
            let assumes = assumes.iter().map(|callee| module.bias + callee.0).collect();
            (module.bias + original.body.start.0, Body { code: bias + entry.0, assumes })
        };
        let kept = |(&Variable { identity, file, layout, span, .. }, inherited): (&Variable, &Option<Address>)| Kept {
            identity,
            file,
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
            variables: image.variables.iter().zip(&self.succession.inherited).map(kept).collect(),
            premises: image.premises.iter().map(|premise| (premise.identity, premise.digest)).collect(),
            bindings: self.prepared.bindings,
            hooks: self.hooks,
            readiness: if self.succession.is_constructed { Readiness::Constructed } else { Readiness::Linked },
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
            && image.bindings == self.prepared.bindings
            && image
                .variables
                .iter()
                .zip(&self.succession.inherited)
                .all(|(kept, wanted)| wanted.is_none_or(|at| at == kept.at))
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
        if !is_hooked && !candidate.succession.takes_hooks {
            candidate.prepared.on_attach(self.tracer, bias, arg, self.timeout)?;
            let image = &mut self.ledger_mut().images[index];
            (image.is_hooked, image.hooks) = (true, candidate.hooks);
            self.commit()?;
        }
        Ok(())
    }
}
