use super::failure::Usage;
use super::options::Waiting;
use super::output::{GOOD, Output, count};
use super::target::Target;
use super::{progress, time};
use anyhow::{Result, bail};
use hotfix::live::{self, Detached};
use hotfix::select::{self, Surveyed};
use hotfix::text::Plain;
use hotfix_injector::{Pid, Process};
use serde::Serialize;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Instant;

pub const NONE_PATCHED: &str = "no process that you may trace has a patch";

/// Roll back one patch, or all patches and probes
///
/// The patch's file is not needed. With no target, it takes the one patched process; if there are several, it lists
/// them and stops, unless --all is given. The daemon puts a deployed patch back: use `hotfix undeploy` for those.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix detach
  hotfix detach --pid 1234 patch.so
  hotfix detach --all patch.so")]
pub struct Arguments {
    /// The patch to roll back, as `hotfix status` names it [default: all]
    name: Option<PathBuf>,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
struct Report<'a> {
    pid: Pid,
    result: &'static str,
    #[serde(flatten)]
    detached: &'a Detached,
    elapsed_ns: u64,
}

pub fn run(Arguments { name, waiting, target }: Arguments, output: Output) -> Result<()> {
    // The path that was given to attach names the patch too.
    let name = name.as_deref().map(|path| path.file_name().unwrap_or(path.as_os_str()));
    if target.is_given() {
        return target.each(output, |process| detach(process, name, &waiting, output));
    }
    let has_it =
        |found: &Surveyed| name.is_none_or(|name| found.patches.iter().any(|it| it.name == name.to_string_lossy()));
    let (chosen, others): (Vec<_>, Vec<_>) = select::patched()?.into_iter().partition(has_it);
    if chosen.is_empty() {
        return none_chosen(name, &others, output);
    }
    let chosen: Vec<_> = chosen.into_iter().map(|found| found.process).collect();
    target.each_of(&target.choose(&chosen, "are patched")?, output, |process| detach(process, name, &waiting, output))
}

fn none_chosen(name: Option<&OsStr>, patched: &[Surveyed], output: Output) -> Result<()> {
    let json = serde_json::json!({"result": "already-detached"});
    let Some(name) = name else { return output.result(json, NONE_PATCHED) };
    if let Some(pid) = name.to_str().and_then(|name| name.parse::<Pid>().ok()) {
        bail!(Usage(format!("no patch is named {pid}; to name a process, use --pid {pid}")));
    }
    let others: BTreeSet<&str> = patched.iter().flat_map(|found| &found.patches).map(|patch| &*patch.name).collect();
    let others = if others.is_empty() {
        String::new()
    } else {
        format!("; still attached: {}", Vec::from_iter(others).join(", "))
    };
    output.result(json, Plain(format_args!("{NONE_PATCHED} named {}{others}", name.display())))
}

fn detach(process: &Process, name: Option<&OsStr>, waiting: &Waiting, output: Output) -> Result<()> {
    let (pid, began) = (process.pid(), Instant::now());
    let detached = progress::during(format_args!("detaching from process {pid}"), || {
        live::detach(process, name, waiting.timeout, waiting.allow_active)
    })?;
    let elapsed = began.elapsed();
    let (result, text) = match detached.patches.is_empty() && detached.probes == 0 {
        true => ("already-detached", nothing_to_do(process, name)?),
        false => {
            let probes = (detached.probes > 0).then(|| count(detached.probes, "probe"));
            let patches = Plain(Vec::from_iter(detached.patches.iter().cloned().chain(probes)).join(", "));
            let times = time::of_change(elapsed, detached.longest_pause);
            let functions = super::verdict::names("restores", &detached.functions);
            ("detached", format!("{GOOD}detached{GOOD:#} {patches} from process {pid} {times}{functions}"))
        }
    };
    output.result(Report { pid, result, detached: &detached, elapsed_ns: elapsed.as_nanos() as u64 }, text)
}

/// Names the patches that stay, so that a mistyped name does not pass for a rollback.
fn nothing_to_do(process: &Process, name: Option<&OsStr>) -> Result<String> {
    let pid = process.pid();
    let others: Vec<_> = live::status(process)?.into_iter().map(|patch| patch.name).collect();
    Ok(match name {
        Some(name) if !others.is_empty() => {
            let (name, others) = (Plain(name.display()), Plain(others.join(", ")));
            format!("process {pid} has no patch named {name}; it still has {others}")
        }
        _ => format!("process {pid} has no patches"),
    })
}
