use super::attach::attach;
use super::failure;
use super::options::{Attaching, RuleOptions};
use super::output::{ClosedPipe, Output};
use super::target::Target;
use anyhow::{Context, Result};
use hotfix::rewrites::{self, Rewrites};
use hotfix::text::Plain;
use hotfix::{AttachOptions, Patch, Rules};
use hotfix_injector::Process;
use std::path::PathBuf;

/// Attach a patch again whenever its file is rewritten
///
/// Save, rebuild, and the process has the change. A file that is still being written is waited for. A refusal leaves
/// the last good version in force, and so does Ctrl-C. The command ends when the process does.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix dev --match ./shop patch.so
  hotfix dev --pid 1234 target/debug/server")]
pub struct Arguments {
    /// The file that your build writes; it need not exist yet
    patch: PathBuf,
    #[command(flatten)]
    attaching: Attaching,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    rules: RuleOptions,
}

pub fn run(Arguments { patch: path, attaching, target, rules }: Arguments, output: Output) -> Result<()> {
    let (options, rules) = (AttachOptions::from(attaching), Rules::from(rules));
    // Unlike a pid, an open process cannot come to mean another.
    let mut processes = target.roots()?.into_iter().map(Process::open).collect::<Result<Vec<_>, _>>()?;
    let mut rewrites = Rewrites::of(&path);
    output.note(format_args!("watching {}; Ctrl-C stops, and leaves the patch in force", Plain(path.display())));
    loop {
        std::thread::sleep(rewrites::INTERVAL);
        processes.retain(Process::is_alive);
        if processes.is_empty() {
            output.note("the target has exited");
            return Ok(());
        }
        let Some(version) = rewrites.poll().with_context(|| format!("cannot read {}", path.display()))? else {
            continue;
        };
        let opened = Patch::open(&path, rules.clone());
        if !version.is_current() {
            continue;
        }
        let pids: Vec<_> = processes.iter().map(Process::pid).collect();
        match opened.and_then(|patch| target.each_of(&pids, output, |it| attach(&patch, it, &options, output))) {
            Ok(()) => {}
            Err(error) if error.is::<ClosedPipe>() => return Err(error),
            Err(error) => {
                failure::report(output, None, &error);
                output.note("waiting for the next version");
            }
        }
    }
}
