//! Turns the differences that new code reaches into violations: the causes, each once.

use super::Touched;
use super::difference::{Aspect, Difference};
use super::graph::{PairId, Via};
use super::model::{Kind, Signature, Type};
use super::private::{Privacy, is_closure, is_suspended_state};
use super::reach::{Reach, Root, RootRole, Source};
use super::record::bare_name;
use super::spell::qualified_name;
use super::table::changed_row;
use crate::dwarf::{Language, Node};
use crate::refusal::{Comparison, Row, Rule, Violation};
use anyhow::Result;
use rustc_hash::FxHashSet;

pub(super) fn violations(reach: &Reach, touched: &Touched) -> Result<Vec<Violation>> {
    let mut judge = Judge { reach, privacy: None, calls_may_mix: touched.calls_may_mix };
    let mut violations = Vec::new();
    for root in &reach.roots {
        if root.retyped {
            violations.extend(root.old.map(|old| variable_violation(old, root.new)).transpose()?);
        } else if let Some(pair) = root.signature
            && let Some(difference) = &reach.graph.pairs[pair].difference
            && !judge.is_confined(pair)?
        {
            violations.push(signature_violation(root, difference)?);
        }
    }
    let mut changed = Vec::new();
    for &pair in &reach.order {
        if let Some(difference) = &reach.graph.pairs[pair].difference
            && (is_renumbered(reach.graph.pairs[pair].new, difference)? || !judge.is_excused(pair)?)
        {
            changed.push((pair, difference));
        }
    }
    let all: FxHashSet<PairId> = changed.iter().map(|&(pair, _)| pair).collect();
    let is_effect = |&(pair, difference): &(PairId, &Difference)| {
        let mut held = reach.graph.pairs[pair].links.iter().filter(|link| !link.via.through_pointer);
        difference.only_moves && held.any(|link| all.contains(&link.to))
    };
    // Only damaged DWARF has records that hold each other, and so no cause.
    let has_cause = !changed.iter().all(is_effect);
    for (pair, difference) in changed.into_iter().filter(|change| !(has_cause && is_effect(change))) {
        violations.push(layout_violation(reach, touched, pair, difference)?);
    }
    for &(function, class) in &reach.undescribed {
        violations.push(undescribed_violation(function, class)?);
    }
    // Each unit has its own copy of a header's types. Only C lets several types have one name.
    let mut seen = FxHashSet::default();
    violations.retain(|violation| {
        let line = violation.place.as_ref().map(|place| place.line).filter(|_| violation.subject.contains(' '));
        seen.insert((violation.summary.clone(), line.filter(|_| !violation.subject.contains('<'))))
    });
    Ok(violations)
}

/// Even a local enum's values outlive a call in any integer.
fn is_renumbered(ty: Type, difference: &Difference) -> Result<bool> {
    Ok(difference.aspect == Aspect::Values && matches!(ty.kind()?, Kind::Enum(_)))
}

struct Judge<'r, 'a> {
    reach: &'r Reach<'a>,
    /// Of the old side and the new; read only once a difference is found.
    privacy: Option<(Privacy<'a>, Privacy<'a>)>,
    calls_may_mix: bool,
}

impl<'a> Judge<'_, 'a> {
    /// `None` if `ty` plainly is not private: C has no generics to carry a local type out of its function.
    fn sides(&mut self, ty: Type<'a>) -> Result<Option<&mut (Privacy<'a>, Privacy<'a>)>> {
        let is_global_c = |node: Node| anyhow::Ok(node.language()? == Language::C && node.parent()?.is_none());
        if self.calls_may_mix || ty.bare()?.map_or(Ok(true), is_global_c)? {
            return Ok(None);
        }
        if self.privacy.is_none() {
            let changed =
                self.reach.roots.iter().filter(|root| matches!(root.role, RootRole::Replaced | RootRole::Added));
            let used =
                self.reach.roots.iter().filter(|root| matches!(root.role, RootRole::Variable | RootRole::Called));
            let new: Vec<_> = changed.clone().map(|root| root.new).collect();
            let new = Privacy::new(self.reach.new, &new, used.clone().map(|root| root.new).collect(), None)?;
            let old: Vec<_> = changed.filter_map(|root| root.old).collect();
            let old = Privacy::new(self.reach.old, &old, used.filter_map(|root| root.old).collect(), Some(&new))?;
            self.privacy = Some((old, new));
        }
        Ok(self.privacy.as_mut())
    }

    /// Whether a function, in both versions, is called only within a call of changed code.
    fn is_confined(&mut self, signatures: PairId) -> Result<bool> {
        let pair = &self.reach.graph.pairs[signatures];
        let Some((old, new)) = self.sides(pair.new)? else { return Ok(false) };
        Ok(new.is_confined(pair.new)? && old.is_confined(pair.old)?)
    }

    /// Whether a new type is confined to calls, as is every type that leads to it, and no function
    /// that uses it can be handed an old object instead.
    fn is_excused(&mut self, pair: PairId) -> Result<bool> {
        let reach = self.reach;
        let Some((old, new)) = self.sides(reach.graph.pairs[pair].new)? else { return Ok(false) };
        let (mut pending, mut seen) = (vec![pair], FxHashSet::from_iter([pair]));
        while let Some(pair) = pending.pop() {
            if !new.is_confined(reach.graph.pairs[pair].new)? {
                return Ok(false);
            }
            for &(source, _) in &reach.sources[&pair] {
                match source {
                    Source::Pair(holder) => pending.extend(seen.insert(holder).then_some(holder)),
                    Source::Root(root) => {
                        let Root { role, old: function, .. } = reach.roots[root];
                        if role == RootRole::Variable || !function.map_or(Ok(true), |it| old.admits_no_stray(it))? {
                            return Ok(false);
                        }
                    }
                }
            }
        }
        Ok(true)
    }
}

fn variable_violation(old: Node, new: Node) -> Result<Violation> {
    let name = qualified_name(new)?;
    let (was, is) = (Type::of(old)?, Type::of(new)?);
    let mut rows =
        vec![Row { key: "type".into(), running: was.to_string(), patch: is.to_string(), note: "changed".into() }];
    rows.extend(was.size()?.zip(is.size()?).and_then(|(was, is)| changed_row("size", was, is)));
    let violation = Violation::new(Rule::VariableType, &name, format!("changes the type of the variable `{name}`"))
        .at(new.place()?)
        .because(format!("The process keeps `{name}` where it is, with the size and the value that it has."))
        .advise("Keep its type and add a variable with another name, or restart the process.");
    Ok(Violation { comparison: Some(Comparison { key: String::new(), rows }), ..violation })
}

fn signature_violation(root: &Root, difference: &Difference) -> Result<Violation> {
    let name = qualified_name(root.new)?;
    let running = Signature::of(root.old.unwrap_or(root.new))?.declare(&name);
    let violation = match root.role {
        RootRole::Called => Violation::new(Rule::Signature, &name, format!("calls `{name}` with another signature"))
            .because(format!("The process has {running}, which the patch does not replace."))
            .advise("Declare it as the process has it, or give the new function another name."),
        _ => Violation::new(Rule::Signature, &name, format!("changes the signature of `{name}`"))
            .because(format!("Code and function pointers in the process still call it as {running}."))
            .advise("Keep the signature and put the new one on a function with another name, or restart the process."),
    };
    Ok(Violation { comparison: Some(difference.comparison.clone()), ..violation.at(root.new.place()?) })
}

fn undescribed_violation(function: Node, class: Type) -> Result<Violation> {
    let (name, function_name) = (class.to_string(), short_name(function)?);
    let summary = format!("may change the layout of `{name}`, which its debug info only declares");
    Ok(Violation::new(Rule::NoDebugInfo, name, summary)
        .at(function.place()?)
        .because(format!("{function_name} now uses other offsets, and nothing shows that the class is the same."))
        .advise(
            "Include the class's header and compile with -femit-class-debug-always (gcc) or -fstandalone-debug \
             (clang), or give a rebuild of the whole program.",
        ))
}

/// The arguments of a generic function can run to pages.
fn short_name(node: Node) -> Result<String> {
    const LONG: usize = 80;
    let name = qualified_name(node)?;
    let own = node.source_name()?.unwrap_or_default();
    Ok(match name.strip_suffix(own) {
        Some(scope) if own.len() > LONG => format!("{scope}{}<...>", bare_name(own)),
        _ => name,
    })
}

fn layout_violation(reach: &Reach, touched: &Touched, id: PairId, difference: &Difference) -> Result<Violation> {
    let ty = reach.graph.pairs[id].new;
    let (root, steps) = path_to(reach, id);
    let start = short_name(root.new)?;
    let mut path: Vec<_> = steps.iter().map(|via| via.ty.declare(via.name)).collect();
    if root.role == RootRole::Caster {
        path[0] = format!("a cast to {}", steps[0].ty);
    }
    let user = match root.role {
        RootRole::Variable => format!("Code that uses `{start}`"),
        _ => {
            path.insert(0, start.clone());
            Signature::of(root.new)?.call(&start)
        }
    };
    path.splice(..0, touched.users.get(&root.new.entity()?.die).cloned());
    let (bare, namer) = (ty.bare()?, ty.namer()?);
    let is_generated = namer.and_then(Node::name).is_none_or(|name| name.starts_with('{'));
    let name = match namer.or(bare) {
        Some(node) if is_generated && !node.scope()?.is_empty() => qualified_name(node)?,
        _ if matches!(ty.kind()?, Kind::Scalar(_)) => ty.to_string(),
        _ if namer.is_none() => steps.last().map(|via| via.ty.declare(via.name)).unwrap_or_default(),
        node => Type(node).to_string(),
    };
    let [what, consequence, advice] = wording(bare, difference.aspect)?;
    // rustc does not say where a type is defined.
    let place = bare.map(Node::place).transpose()?.flatten().or(root.new.place()?);
    let violation = Violation::new(Rule::Layout, &name, format!("changes {what} `{name}`"))
        .at(place)
        .because(format!("{user} {consequence}."))
        .advise(format!("{advice}, or restart the process."));
    Ok(Violation { comparison: Some(difference.comparison.clone()), path, ..violation })
}

/// What changed, what would go wrong, and the way forward.
fn wording(ty: Option<Node>, aspect: Aspect) -> Result<[&'static str; 3]> {
    let is_closure = ty.map(is_closure).transpose()?.unwrap_or(false);
    Ok(match aspect {
        _ if ty.is_some_and(is_suspended_state) => [
            "the state kept in",
            "would misread the tasks that are suspended in the process",
            "Keep the suspension points and what lives across them, and move the fix into a plain function",
        ],
        _ if is_closure => [
            "the captures of",
            "would misread the closures that the process may already hold",
            "Capture the same variables in the same order",
        ],
        Aspect::Values => [
            "the values of",
            "would misread the values that the process already holds",
            "Keep the old values and, in C and C++, add new ones after them",
        ],
        Aspect::Variants => [
            "the variants of",
            "could leave a value on which old code, still running or back after a detach, has undefined behaviour",
            "Keep the variants and tell the new case apart in another way",
        ],
        Aspect::Vtable => [
            "the virtual functions of",
            "would go through the old vtable, to which existing objects point",
            "Keep the virtual functions and their order, and add plain functions instead",
        ],
        Aspect::Fields | Aspect::Signature => [
            "the layout of",
            "would misread the objects of this type that the process already holds",
            "Keep the layout and hold new data in a side table",
        ],
    })
}

/// The shortest way to a pair: its root, and at least one step.
fn path_to<'r, 'a>(reach: &'r Reach<'a>, mut pair: PairId) -> (&'r Root<'a>, Vec<Via<'a>>) {
    let mut steps = Vec::new();
    loop {
        let (source, via) = reach.sources[&pair][0];
        steps.push(via);
        match source {
            Source::Pair(holder) => pair = holder,
            Source::Root(root) => return (&reach.roots[root], steps.into_iter().rev().collect()),
        }
    }
}
