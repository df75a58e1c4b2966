use super::options::{Attaching, RuleOptions};
use super::output::{GOOD, Output};
use super::target::Target;
use super::{progress, time, verdict};
use anyhow::Result;
use hotfix::live::Outcome;
use hotfix::text::Plain;
use hotfix::{AttachOptions, Patch};
use hotfix_injector::Process;
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

/// Check a patch, load it into a running process, and switch to it
///
/// PATCH is a file of the fixed functions or the edited source file, compiled with `cc -g -O2 -shared -fPIC`; or the
/// rebuilt library or executable; or the output of `hotfix build`. Variables keep their values.
///
/// A patch's name is its file's name. Patches with different names stack, and the latest wins for each function. The
/// same name replaces the earlier version in one switch. The same content again changes nothing.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  cc -g -O2 -shared -fPIC shop.c -o patch.so
  hotfix attach --pid 1234 patch.so
  hotfix attach --match 'nginx: worker' --all objs/nginx")]
pub struct Arguments {
    /// The file that holds the fixed code
    patch: PathBuf,
    /// Check all that can be checked, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    attaching: Attaching,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    rules: RuleOptions,
}

pub fn run(Arguments { patch, dry_run, attaching, target, rules }: Arguments, output: Output) -> Result<()> {
    let pids = target.roots()?;
    let patch = Patch::open(&patch, rules.into())?;
    let options = AttachOptions { dry_run, ..attaching.into() };
    target.each_of(&pids, output, |process| attach(&patch, process, &options, output))
}

pub fn attach(patch: &Patch, process: &Process, options: &AttachOptions, output: Output) -> Result<()> {
    let (pid, name, began) = (process.pid(), Plain(patch.name().display()), Instant::now());
    let (verdict, attached) =
        progress::during(format_args!("attaching {name} to process {pid}"), || patch.attach(process, options))?;
    let elapsed = began.elapsed();

    let place = format!("{} in process {pid}", Plain(&verdict.module));
    let times = time::of_change(elapsed, attached.longest_pause);
    let details = verdict::names("restores", &attached.restored) + &verdict::details(&verdict);
    let text = match attached.outcome {
        Outcome::Attached => format!("{GOOD}attached{GOOD:#} {name} to {place} {times}{details}"),
        Outcome::Updated => format!("{GOOD}updated{GOOD:#} {name} on {place} {times}{details}"),
        Outcome::AlreadyAttached => format!("{name} is already attached to {place}; nothing changed"),
        Outcome::DryRun => {
            format!("{GOOD}dry run:{GOOD:#} {name} can be attached to {place}; nothing changed{details}")
        }
    };
    let mut json = verdict::json(&verdict, attached.outcome);
    json["pid"] = pid.into();
    json["restored"] = json!(attached.restored);
    json["elapsed_ns"] = json!(elapsed.as_nanos() as u64);
    json["longest_pause_ns"] = json!(attached.longest_pause.as_nanos() as u64);
    json["stopped_all"] = attached.stopped_all.into();
    output.result(json, text)
}
