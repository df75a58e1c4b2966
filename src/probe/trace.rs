//! `trace`: the tree of calls below a function, with times.

use super::expression::Condition;
use super::plan::Plan;
use super::session::{Moment, Record, Session};
use super::source::{Function, Source, Sources};
use crate::address::FileAddress;
use crate::live::{self, ledger::Ledger};
use crate::program::{Class, Id, Program};
use anyhow::Result;
use hotfix_agent::probe::board::{LARGEST_TREE, PROBES, TREES, field};
use hotfix_agent::probe::program::role;
use hotfix_injector::{Address, Process};
use iced_x86::{Decoder, DecoderOptions};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use std::collections::VecDeque;

pub struct Trace {
    depth: usize,
    /// The calls that have returned within a traced call that has not, by the thread's place among the trees.
    pending: FxHashMap<usize, VecDeque<Record>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Traced {
    #[serde(flatten)]
    pub moment: Moment,
    pub ns: u64,
    pub own_ns: u64,
    pub children: Vec<Tree>,
    /// Calls below it that are not in the tree: too many, or left by an exception. Their time counts as their callers' own.
    pub missing_calls: u64,
}

/// All the calls that one node of the tree made to one function.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tree {
    pub function: String,
    pub calls: u64,
    pub ns: u64,
    /// What is left after the calls that are shown below it.
    pub own_ns: u64,
    /// In the order in which they were first called.
    pub children: Vec<Tree>,
}

impl Trace {
    /// `also` names functions that are reached through pointers or in other modules.
    pub fn plan<'s>(
        sources: &'s Sources,
        patterns: &[String],
        also: &[String],
        depth: usize,
        when: Option<&Condition>,
    ) -> Result<(Self, Plan<'s>)> {
        let mut plan = Plan::new(sources);
        for root in plan.choose(patterns)? {
            plan.add_plain(root, role::ROOT, when)?;
        }
        let mut below = plan.choose(also)?;
        for source in plan.homes() {
            let roots = plan.probes.iter().map(|planned| &planned.function);
            below.extend(callees(sources, source, roots, below.iter(), depth)?);
        }
        let mut seen: FxHashSet<_> = plan.probes.iter().map(|planned| planned.function.entry()).collect();
        below.retain(|function| seen.insert(function.entry()));
        let room = PROBES - plan.probes.len();
        if below.len() > room {
            plan.note(&format!(
                "{} of the deepest functions are left out, since one command can probe {PROBES}",
                below.len() - room
            ));
        }
        below.into_iter().take(room).try_for_each(|function| plan.add_plain(function, role::BRANCH, None))?;
        Ok((Self { depth, pending: FxHashMap::default() }, plan))
    }

    /// The whole tree, if this is the record of its root.
    pub fn tree(&mut self, session: &mut Session, record: Record) -> Option<Traced> {
        let pending = self.pending.entry(record.who.tid as usize % TREES).or_default();
        if record.who.role != role::ROOT {
            // A root that fails its filter sends no record to clear these.
            pending.drain(..usize::from(pending.len() as u64 == LARGEST_TREE));
            pending.push_back(record);
            return None;
        }
        let mut calls = Vec::from(std::mem::take(pending));
        calls.retain(|call| call.who.tid == record.who.tid && call.start >= record.start);
        calls.sort_by_key(|call| call.start);
        let made = u64::from_le_bytes(record.bytes.as_chunks().0[field::VALUES]);
        let ns = session.nanoseconds(record.ticks()?);
        let mut root = Tree { ns, own_ns: ns, ..Tree::default() };
        root.adopt(session, &calls, self.depth);
        let missing_calls = made.saturating_sub(calls.len() as u64);
        Some(Traced {
            moment: session.moment(&record),
            ns,
            own_ns: root.own_ns,
            children: root.children,
            missing_calls,
        })
    }
}

impl Tree {
    /// Adds `calls`, which were all made within one call of this node, and are sorted by their start.
    fn adopt(&mut self, session: &Session, mut calls: &[Record], depth: usize) {
        while let (Some((call, rest)), 1..) = (calls.split_first(), depth) {
            let (within, after) = rest.split_at(rest.partition_point(|later| Some(later.start) < call.end));
            let (function, ns) =
                (&session.names[usize::from(call.who.probe)], session.nanoseconds(call.ticks().unwrap_or(0)));
            let index = self.children.iter().position(|child| child.function == *function).unwrap_or_else(|| {
                self.children.push(Self { function: function.clone(), ..Self::default() });
                self.children.len() - 1
            });
            self.own_ns = self.own_ns.saturating_sub(ns);
            let child = &mut self.children[index];
            (child.calls, child.ns, child.own_ns) =
                (child.calls + 1, child.ns.saturating_add(ns), child.own_ns.saturating_add(ns));
            child.adopt(session, within, depth - 1);
            calls = after;
        }
    }
}

/// The functions of `source` that are within `depth` direct calls of `roots`, nearest first. The `seconds` are
/// taken to be one call down.
fn callees<'f, 's: 'f>(
    sources: &Sources,
    source: &'s Source,
    roots: impl Iterator<Item = &'f Function<'s>>,
    seconds: impl Iterator<Item = &'f Function<'s>>,
    depth: usize,
) -> Result<Vec<Function<'s>>> {
    let symbols = source.symbols();
    let program = Program::read(&source.binary, &symbols, None)?;
    let id =
        |function: &Function| program.item_at(function.span.start).filter(|_| std::ptr::eq(function.source, source));
    let mut pending: VecDeque<(Id, usize)> = roots.filter_map(id).map(|id| (id, 0)).collect();
    pending.extend(seconds.filter_map(id).map(|id| (id, 1)));
    let ledger = live::ledger(&sources.process)?;
    let in_force = ledger.code_in_force(&ledger.patches);
    let (mut seen, mut found) = (FxHashSet::from_iter(pending.iter().map(|&(id, _)| id)), Vec::new());
    while let Some((caller, level)) = pending.pop_front().filter(|&(_, level)| level < depth) {
        // Unoptimised Rust loads the address of each function that it calls.
        let mut used = Vec::from_iter(program.references(caller).iter().filter_map(|reference| reference.item));
        if let Some(&code) = in_force.get(&source.address(program[caller].span.start)) {
            let targets = patch_branches(&sources.process, &ledger, code).into_iter();
            used.extend(targets.filter_map(|target| program.item_at(FileAddress(target - source.module.bias))));
        }
        for callee in used.into_iter().filter(|&callee| program[callee].class == Class::Code && seen.insert(callee)) {
            match program[callee].symbols.first().and_then(|symbol| source.function(symbol)) {
                Some(function) => {
                    found.push(function);
                    pending.push_back((callee, level + 1));
                }
                None => pending.push_front((callee, level)),
            }
        }
    }
    Ok(found)
}

/// Where the function of a patch at `code` calls or jumps to, itself or through the patch's other functions.
fn patch_branches(process: &Process, ledger: &Ledger, code: Address) -> FxHashSet<Address> {
    let (mut pending, mut found) = (vec![code], FxHashSet::default());
    while let Some(start) = pending.pop() {
        let Some((_, body)) = ledger.images.iter().find_map(|image| image.function_at(start)) else { continue };
        let bytes = process.read_vec(body.start, (body.end - body.start) as usize).unwrap_or_default();
        let instructions = Decoder::with_ip(64, &bytes, body.start.0, DecoderOptions::NONE).into_iter();
        let targets = instructions.map(|instruction| Address(instruction.near_branch_target()));
        pending.extend(targets.filter(|target| !body.contains(target) && found.insert(*target)));
    }
    found
}
