//! Starts a program with patches in force before its `main`.

use crate::address::FileAddress;
use crate::elf::{Binary, Symbols};
use crate::refusal::{Refusal, Rule};
use crate::{AttachOptions, Patch};
use anyhow::{Context, Result};
use goblin::elf::program_header::PT_INTERP;
use hotfix_injector::{Address, Process};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, Register};
use std::convert::Infallible;
use std::process::Command;

/// Becomes `command`. The caller must have only one thread.
///
/// `warn` and `fail` run in another process. `fail` shows why the program cannot be patched, and returns the status
/// with which it exits instead of running `main`.
pub fn exec(
    command: &mut Command,
    patches: &[Patch],
    options: &AttachOptions,
    warn: impl Fn(String),
    fail: impl Fn(anyhow::Error) -> u8,
) -> Result<Infallible> {
    let attach = |process: &Process, patch: &Patch| {
        let Err(error) = patch.attach(process, options) else { return Ok(()) };
        // An upgrade is no reason for an outage: the new build may well have the fix.
        let outdated = error.downcast_ref::<Refusal>().filter(|_| patch.build_id().is_some());
        let outdated = outdated.and_then(|refusal| refusal.violations.iter().find(|it| it.rule == Rule::OtherProgram));
        let Some(summary) = outdated.map(|violation| &violation.summary) else { return Err(error) };
        warn(format!("{} {summary}; starting without it", patch.name().display()));
        Ok(())
    };
    let attach_all = |process: &Process| patches.iter().try_for_each(|patch| attach(process, patch));
    hotfix_injector::exec_and_hold(command, find_main, attach_all, fail)
}

/// At `main`, constructors have run, so a patch's hooks find the program as they do at any later attach.
fn find_main(process: &Process) -> Result<Address> {
    let modules = process.modules()?;
    let module = modules.iter().find(|module| module.is_executable).context("the program is no x86-64 ELF file")?;
    let binary = Binary::of_module(module)?;
    let symbols = Symbols::read(&binary);
    let named = symbols.all().iter().find(|symbol| symbol.name == "main" && symbol.is_code() && symbol.is_defined());
    let main = named.map(|symbol| symbol.span.start).or_else(|| first_argument_of_start(&binary));
    // The loader has set libc up by the time that it jumps to the entry; a static program has yet to.
    let main = main.or(module.segment(PT_INTERP).map(|_| binary.entry()));
    Ok(module.bias + main.with_context(|| format!("cannot find `main` in {}", binary.name()))?.0)
}

/// A stripped program's entry still passes `main` to `__libc_start_main`: glibc's at once, musl's after one call.
fn first_argument_of_start(binary: &Binary) -> Option<FileAddress> {
    let mut at = binary.entry();
    for _ in 0..64 {
        let instruction = Decoder::with_ip(64, binary.bytes_from(at)?, at.0, DecoderOptions::NONE).decode();
        let to_first_argument = instruction.op0_register().full_register() == Register::RDI;
        at = FileAddress(match instruction.mnemonic() {
            Mnemonic::Lea if to_first_argument && instruction.is_ip_rel_memory_operand() => {
                return Some(FileAddress(instruction.ip_rel_memory_address()));
            }
            Mnemonic::Mov if to_first_argument && instruction.try_immediate(1).is_ok() => {
                return Some(FileAddress(instruction.immediate(1)));
            }
            Mnemonic::Call if instruction.is_call_near() => instruction.near_branch_target(),
            _ if instruction.flow_control() != FlowControl::Next => return None,
            _ => instruction.next_ip(),
        });
    }
    None
}
