//! The options that name processes, and the loop that gives each process its own result.

use super::failure::{self, Exit, Reported, Usage};
use super::output::{ClosedPipe, Output, count};
use super::table::Table;
use anyhow::{Result, bail};
use hotfix::select::{self, Tree};
use hotfix::text::Plain;
use hotfix_injector::{Error, Listed, Pid, Process};
use regex::bytes::Regex;
use serde_json::json;
use std::collections::HashSet;

/// Flatten this into a command's arguments.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Target")]
pub struct Target {
    /// The process with this id; repeat it, or give several with commas
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(Pid).range(1..))]
    pids: Vec<Pid>,
    /// The process whose command line matches, as with `pgrep -f`
    #[arg(short = 'm', long = "match", value_name = "REGEX", conflicts_with = "pids")]
    pattern: Option<Regex>,
    /// Take every process, where several fit
    #[arg(long)]
    pub all: bool,
    /// Add their descendants, parent first
    #[arg(long)]
    pub tree: bool,
    #[arg(skip)]
    observed: bool,
}

impl Target {
    /// For a command that stops no thread, and so works while a debugger has the process.
    pub fn observed(&self) -> Self {
        Self { observed: true, ..self.clone() }
    }

    pub fn is_given(&self) -> bool {
        !self.pids.is_empty() || self.pattern.is_some()
    }

    /// The processes that the options name, without descendants.
    pub fn roots(&self) -> Result<Vec<Pid>> {
        let Some(pattern) = &self.pattern else {
            if self.pids.is_empty() {
                bail!(Usage("name the process with --pid PID or --match REGEX; `hotfix list` shows them".into()));
            }
            let mut seen = HashSet::new();
            return Ok(self.pids.iter().copied().filter(|&pid| seen.insert(pid)).collect());
        };
        let found = select::matching(pattern)?;
        if found.is_empty() {
            bail!("no process matches `{pattern}`; `hotfix list` shows the running ones");
        }
        self.choose(&found, &format!("match `{}`", Plain(pattern)))
    }

    /// The pids of `found`, which all `fit` in some way; a usage error if they are several and `--all` is missing.
    pub fn choose(&self, found: &[Listed], fit: &str) -> Result<Vec<Pid>> {
        if found.len() > 1 && !self.all {
            let mut table = Table::new(["PID", "COMMAND"]);
            found.iter().for_each(|process| table.row([&process.pid, &process.command.display()]));
            let table = anstream::adapter::strip_str(&table.to_string()).to_string().replace('\n', "\n    ");
            let several = count(found.len(), "process");
            bail!(Usage(format!(
                "{several} {fit}\n\n    {table}\n\n  Choose one with --pid, or take them all with --all."
            )));
        }
        Ok(found.iter().map(|process| process.pid).collect())
    }

    /// The process, for a command that works on only one.
    pub fn one(&self) -> Result<Process> {
        match self.expand(&self.roots()?).collect::<Vec<_>>()[..] {
            [pid] => Ok(self.open(pid)?),
            ref pids => bail!(Usage(format!("this command takes one process, not {pids:?}; choose one with --pid"))),
        }
    }

    /// Calls `work` on each process, and shows each failure as it comes. One that exits meanwhile is no failure.
    pub fn each(&self, output: Output, work: impl FnMut(&Process) -> Result<()>) -> Result<()> {
        self.each_of(&self.roots()?, output, work)
    }

    /// As [`Self::each`], for `roots` that were found in another way.
    pub fn each_of(&self, roots: &[Pid], output: Output, mut work: impl FnMut(&Process) -> Result<()>) -> Result<()> {
        let several = roots.len() > 1 || self.tree;
        // A pid that names nothing from the start is the user's mistake. The first is opened at once, and shows that.
        let missing = |&pid: &Pid| !several || Listed::read(pid).is_none_or(|process| process.zombie);
        let mistaken: HashSet<Pid> = self.pids.iter().copied().filter(missing).collect();
        let mut exits: Vec<Exit> = Vec::new();
        let mut written = Ok(());
        for pid in self.expand(roots) {
            let (outcome, gone) = match self.open(pid) {
                Ok(process) => (work(&process), !process.is_alive()),
                Err(error) => (Err(error.clone().into()), error.is_gone() && !mistaken.contains(&pid)),
            };
            match outcome {
                Ok(()) => {}
                // A reader that leaves must not leave the remaining processes unpatched.
                Err(error) if error.is::<ClosedPipe>() => written = Err(error),
                Err(_) if gone => written = output.result(json!({"pid": pid, "result": "exited"}), Error::Exited(pid)),
                Err(error) => {
                    if several && !error.is::<Error>() {
                        output.note(format_args!("process {pid}:"));
                    }
                    exits.extend(failure::report(output, Some(pid), &error));
                }
            }
        }
        exits.into_iter().min().map_or(written, |exit| Err(Reported(exit).into()))
    }

    fn open(&self, pid: Pid) -> Result<Process, Error> {
        if self.observed { Process::observe(pid) } else { Process::open(pid) }
    }

    fn expand(&self, roots: &[Pid]) -> Box<dyn Iterator<Item = Pid>> {
        if self.tree { Box::new(Tree::of(roots)) } else { Box::new(Vec::from(roots).into_iter()) }
    }
}
