use super::output::{HEADING, Output, WARNING, count};
use super::target::Target;
use anyhow::Result;
use hotfix::live::{self, PatchState, PatchStatus};
use hotfix::select;
use hotfix::text::Plain;
use hotfix_injector::{Listed, Process};
use serde_json::json;
use std::fmt::{self, Display};

/// Show each patch's name, digest, time, user and functions
///
/// With no target, it shows every patched process. It never stops a process.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix status
  hotfix status --match redis-server --json")]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
}

pub fn run(Arguments { target }: Arguments, output: Output) -> Result<()> {
    let pids = match target.is_given() {
        true => target.roots()?,
        false => select::patched()?.iter().map(|found| found.process.pid).collect(),
    };
    if pids.is_empty() {
        return output.text(super::detach::NONE_PATCHED);
    }
    target.observed().each_of(&pids, output, |process| show(process, output))
}

fn show(process: &Process, output: Output) -> Result<()> {
    let (pid, patches) = (process.pid(), live::status(process)?);
    let command = Listed::read(pid).map(|process| process.command.to_string_lossy().into_owned()).unwrap_or_default();
    let summary = if patches.is_empty() { "no patches".into() } else { count(patches.len(), "patch") };
    let details: String = patches.iter().map(|patch| Details(patch).to_string()).collect();
    let probes = hotfix::probe::probes(process)?;
    let details = probes.iter().fold(details, |details, probe| format!("{details}\n  probe on {probe}"));
    output.result(
        json!({"pid": pid, "command": command, "patches": patches, "probes": probes}),
        format_args!("process {pid} ({}) has {summary}{details}", Plain(&command)),
    )
}

struct Details<'a>(&'a PatchStatus);

impl Display for Details<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let PatchStatus { name, digest, time, user, module, functions, overridden, state, deployed } = self.0;
        write!(f, "\n  {HEADING}{}{HEADING:#}", Plain(name))?;
        let unusual = match state {
            PatchState::InForce => None,
            PatchState::Unfinished => Some("switched, unfinished: a call from before may still be in old code"),
            PatchState::Attaching => Some("not in force: its attach is under way, or was interrupted"),
            PatchState::Detaching => Some("not in force: its detach is under way, or was interrupted"),
        };
        if let Some(unusual) = unusual {
            write!(f, "  {WARNING}{unusual}{WARNING:#}")?;
        }
        write!(f, "\n    digest      {}", Plain(digest.get(..super::verdict::DIGEST_SHOWN).unwrap_or(digest)))?;
        write!(f, "\n    attached    {} by {}", humantime::format_rfc3339_seconds(*time), Plain(user))?;
        if *deployed {
            write!(f, ", through the daemon")?;
        }
        write!(f, "\n    module      {}", Plain(module))?;
        for (label, names) in [("functions", functions), ("overridden", overridden)] {
            for (index, name) in names.iter().enumerate() {
                write!(f, "\n    {:12}{}", if index == 0 { label } else { "" }, Plain(name))?;
            }
        }
        Ok(())
    }
}
