//! `symbols`: the functions of a process, and what is in force for each.

use super::install;
use super::resident::Resident;
use super::source::{Function, Sources};
use crate::address::FileAddress;
use crate::live::{self, ledger::Ledger};
use crate::refusal::Place;
use crate::types::Signature;
use anyhow::Result;
use hotfix_injector::{Address, Process};
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter, OpKind};
use regex::Regex;
use serde::Serialize;
use std::ops::Range;

#[derive(Clone, Debug, Serialize)]
pub struct Listed {
    pub pid: i32,
    pub function: String,
    pub symbol: String,
    pub module: String,
    pub address: String,
    pub size: u64,
    pub signature: Option<String>,
    pub place: Option<Place>,
    /// The patch whose code it runs.
    pub patch: Option<String>,
    pub probed: bool,
    /// The code in force, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Vec<Instruction>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Instruction {
    pub address: String,
    pub text: String,
    /// The name of the other function that it calls or jumps to.
    pub target: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProbeStatus {
    pub function: String,
    /// False once the command that put it there has died.
    pub has_reader: bool,
}

impl std::fmt::Display for ProbeStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let state = if self.has_reader { "" } else { " (silent: its command has gone; `hotfix detach` removes it)" };
        write!(f, "{}{state}", crate::text::Plain(&self.function))
    }
}

/// The functions whose names `pattern` is found in, by name.
pub fn list(sources: &Sources, pattern: Option<&Regex>, disassemble: bool) -> Result<Vec<Listed>> {
    let ledger = live::ledger(&sources.process)?;
    let owners = ledger.owners(&ledger.patches);
    let mut functions =
        sources.search(|source| Ok(source.functions(|name| pattern.is_none_or(|it| it.is_match(name)))))?;
    functions.sort_by(|a, b| a.name.cmp(&b.name));
    let listed = |function: Function| {
        let (entry, entity) = (function.entry(), function.entity()?);
        let node =
            function.source.info()?.zip(entity.as_ref()).map(|(info, entity)| info.node(entity.die)).transpose()?;
        let has_types =
            function.source.info()?.zip(entity.as_ref()).map(|(info, entity)| info.unit(entity.unit)).transpose()?;
        let signature = node.filter(|_| has_types.is_some_and(|unit| unit.has_types)).map(Signature::of).transpose()?;
        let patched = owners.get(&entry).and_then(|owner| Some((owner.patch, owner.body?.code)));
        let body = patched.and_then(|(patch, code)| ledger.images[patch.image].function_at(code));
        let body = body.map_or(entry..entry + function.span.len(), |(_, range)| range.clone());
        Ok(Listed {
            pid: sources.process.pid(),
            module: function.source.module.name(),
            address: entry.to_string(),
            size: function.span.len(),
            signature: signature.map(|it| it.declare(crate::program::names::without_parameters(&function.name))),
            place: entity.and_then(|entity| entity.place),
            patch: patched.map(|(patch, _)| patch.name.to_string_lossy().into_owned()),
            probed: ledger.redirects.get(&entry).is_some_and(|redirect| redirect.probe.is_some()),
            code: disassemble.then(|| instructions(sources, &ledger, &function, body)).transpose()?,
            function: function.name,
            symbol: function.symbol,
        })
    };
    functions.into_iter().map(listed).collect()
}

/// As they are in the process now, with any jump that hotfix has written.
fn instructions(
    sources: &Sources,
    ledger: &Ledger,
    function: &Function,
    body: Range<Address>,
) -> Result<Vec<Instruction>> {
    let bytes = sources.process.read_vec(body.start, (body.end - body.start) as usize)?;
    let (symbols, mut formatter) = (function.source.symbols(), IntelFormatter::new());
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_space_after_operand_separator(true);
    let name = |at: Address| {
        ledger
            .describe(at)
            .map(|call| call.to_string())
            .or_else(|| symbols.name_at(FileAddress(at - function.source.module.bias)))
    };
    let shown = Decoder::with_ip(64, &bytes, body.start.0, DecoderOptions::NONE).into_iter().map(|instruction| {
        let (mut text, target) = (String::new(), Address(instruction.near_branch_target()));
        formatter.format(&instruction, &mut text);
        let leaves = instruction.op0_kind() == OpKind::NearBranch64 && !body.contains(&target);
        Instruction {
            address: Address(instruction.ip()).to_string(),
            text,
            target: leaves.then(|| name(target)).flatten(),
        }
    });
    Ok(shown.collect())
}

/// The functions that have a probe. Stops no thread.
pub fn probes(process: &Process) -> Result<Vec<ProbeStatus>> {
    let ledger = live::ledger(process)?;
    let sites: std::collections::BTreeMap<_, _> =
        install::sites(&ledger).filter(|_| Resident::find(&ledger).is_some()).collect();
    let is_read = |slot: usize| {
        ledger.probing.sessions.get(slot).is_some_and(|&it| install::is_leased(process, it).unwrap_or(false))
    };
    let probed = ledger.redirects.iter().filter(|(_, redirect)| redirect.probe.is_some());
    let status = probed.map(|(entry, redirect)| {
        let slots = sites.get(entry).map(|&site| install::slots_at(process, site)).transpose()?;
        Ok(ProbeStatus { function: redirect.name.clone(), has_reader: slots.into_iter().flatten().any(is_read) })
    });
    status.collect()
}
