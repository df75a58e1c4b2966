//! A plan's image in the target: loaded once, kept after a detach, and used again when the same patch returns.

use super::Session;
use super::ledger::{Body, Kept, Loaded, Readiness};
use crate::address::Span;
use crate::loader::Prepared;
use crate::plan::{Digest, Image, Plan, Replacement, Variable};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use hotfix_injector::{Address, Module, fail_point};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::time::Duration;

/// The ledger's entry for an image at `bias` that has inherited no variable.
pub fn describe(module: &Module, plan: &Plan, digest: Digest, bias: Address) -> Loaded {
    let place = |span: Span| bias + span.start.0..bias + span.end.0;
    let body = |Replacement { original, entry, assumes, .. }: &Replacement| {
        let assumes = assumes.iter().map(|callee| module.bias + callee.0).collect();
        (module.bias + original.body.start.0, Body { code: bias + entry.0, assumes })
    };
    let kept = |&Variable { identity, layout, span, .. }: &Variable| Kept { identity, layout, at: place(span).start };
    let image = &plan.image;
    Loaded {
        digest,
        module: module.range.start,
        bias,
        functions: image.functions.iter().map(|function| (function.name.clone(), place(function.span))).collect(),
        eh_frame: place(image.eh_frame),
        bodies: plan.replacements.iter().map(body).collect(),
        variables: image.variables.iter().map(kept).collect(),
        readiness: Readiness::Linked,
        is_hooked: false,
        on_detach: image.on_detach.map(|hook| bias + hook.0),
        exports: Vec::new(),
        needs: Vec::new(),
    }
}

/// Where the `earlier` version has each of the image's variables.
pub fn inherit(image: &Image, earlier: Option<&Loaded>, violations: &mut Vec<Violation>) -> Vec<Option<Address>> {
    let kept: HashMap<_, _> = earlier.iter().flat_map(|it| &it.variables).map(|kept| (kept.identity, kept)).collect();
    let place = |Variable { name, identity, layout, .. }: &Variable| {
        let kept = kept.get(identity)?;
        if kept.layout != *layout {
            let summary = format!("changes the type of `{name}`, which its earlier version added");
            let violation = Violation::new(Rule::VariableType, name, summary)
                .because("The variable keeps its value from one version to the next, and this one would misread it.")
                .advise("Give the variable a new name, or detach the earlier version first.");
            violations.push(violation);
        }
        Some(kept.at)
    };
    image.variables.iter().map(place).collect()
}

impl Session<'_> {
    /// Returns the index of an image of the plan that has the `inherited` variables, loading one if need be.
    pub(super) fn load(
        &mut self,
        prepared: &Prepared,
        module: &Module,
        (plan, digest): (&Plan, Digest),
        inherited: &[Option<Address>],
        label: &str,
    ) -> Result<usize> {
        let suits = |image: &Loaded| {
            (image.digest, image.module) == (digest, module.range.start)
                && image.readiness != Readiness::Spoiled
                && image.variables.iter().zip(inherited).all(|(kept, wanted)| wanted.is_none_or(|at| at == kept.at))
        };
        if let Some(index) = self.ledger().images.iter().position(suits) {
            return Ok(index);
        }
        // The redirects' regions would be lost if the loader refused.
        self.commit()?;
        let mut image = describe(module, plan, digest, prepared.map(self.tracer, &format!("patch:{label}"))?);
        fail_point("image-mapped");
        image.variables.iter_mut().zip(inherited).for_each(|(kept, at)| kept.at = at.unwrap_or(kept.at));
        prepared.link(self.tracer, image.bias, &Vec::from_iter(image.variables.iter().map(|kept| kept.at)))?;
        fail_point("image-linked");
        self.ledger_mut().images.push(image);
        self.commit()?;
        Ok(self.ledger().images.len() - 1)
    }

    /// Runs what the image has yet to run before it is in force: its constructors, and its hook.
    pub(super) fn start(&mut self, prepared: &Prepared, index: usize, arg: Option<&OsStr>, timeout: Duration) -> Result<()> {
        let Loaded { bias, readiness, is_hooked, .. } = self.ledger().images[index];
        if readiness == Readiness::Linked {
            self.ledger_mut().images[index].readiness = Readiness::Spoiled;
            self.commit()?;
            prepared.construct(self.tracer, bias, timeout)?;
            self.ledger_mut().images[index].readiness = Readiness::Constructed;
        }
        if !is_hooked {
            prepared.on_attach(self.tracer, bias, arg, timeout)?;
            self.ledger_mut().images[index].is_hooked = true;
        }
        self.commit()
    }
}
