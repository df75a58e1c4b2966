use super::output::Output;
use super::table::Table;
use anyhow::Result;
use hotfix::select::{self, Surveyed};
use hotfix_injector::{Error, Pid};
use nix::unistd::User;
use regex::bytes::Regex;
use serde::Serialize;
use std::collections::HashMap;

/// Show processes, their patches, and whether each can be patched
///
/// A process can be patched if you may trace it. Whether it has the debug information that a given patch needs is for
/// `hotfix attach --dry-run` to say. No process is stopped, and kernel threads are left out.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix list redis
  hotfix list --patched --json")]
pub struct Arguments {
    /// Only processes whose command line matches
    #[arg(value_name = "REGEX")]
    pattern: Option<Regex>,
    /// Only processes that have a patch
    #[arg(long)]
    patched: bool,
}

#[derive(Serialize)]
struct Row {
    pid: Pid,
    user: String,
    threads: u32,
    command: String,
    patches: Vec<String>,
    patchable: bool,
    /// Why it cannot be patched, and the cure.
    reason: Option<String>,
    #[serde(skip)]
    brief_reason: Option<&'static str>,
}

pub fn run(arguments: Arguments, output: Output) -> Result<()> {
    let pids = match &arguments.pattern {
        Some(pattern) => select::matching(pattern)?.iter().map(|process| process.pid).collect(),
        None => hotfix_injector::pids()?,
    };
    let (own, mut users) = (std::process::id() as Pid, HashMap::new());
    let wanted = |it: &Surveyed| it.process.pid != own && (it.is_patched() || !arguments.patched);
    let mut rows: Vec<_> =
        select::survey(&pids).into_iter().filter(wanted).map(|it| Row::new(it, &mut users)).collect();
    rows.sort_by_key(|row| row.pid);
    if output.json {
        return output.json_lines(&rows);
    }
    let mut table = Table::new(["PID", "USER", "THREADS", "PATCHABLE", "PATCHES", "COMMAND"]);
    for row in &rows {
        let patchable = row.brief_reason.map_or("yes".into(), |reason| format!("no: {reason}"));
        let patches = if row.patches.is_empty() { "-".into() } else { row.patches.join(",") };
        table.row([&row.pid, &row.user, &row.threads, &patchable, &patches, &row.command]);
    }
    output.text(table)
}

impl Row {
    fn new(Surveyed { process, patches, obstacle }: Surveyed, users: &mut HashMap<u32, String>) -> Self {
        let user_name =
            |&uid: &u32| User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
        let error = obstacle.as_ref();
        Self {
            pid: process.pid,
            user: users.entry(process.uid).or_insert_with_key(user_name).clone(),
            threads: process.threads,
            command: match process.command.is_empty() {
                true => format!("[{}]", process.name),
                false => process.command.to_string_lossy().into_owned(),
            },
            patchable: error.is_none(),
            reason: error.map(|error| format!("{error:#}")),
            brief_reason: error.map(|error| error.downcast_ref().map_or("unreadable journal", Error::brief)),
            patches: patches.into_iter().map(|patch| patch.name).collect(),
        }
    }
}
