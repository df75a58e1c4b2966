//! Which processes a command is about: by pid, by a pattern on the command line, or by descent.

use crate::live::{self, PatchStatus};
use crate::probe;
use crate::threads::spawn_aside;
use anyhow::Result;
use hotfix_injector::{Error, Listed, Pid, Process};
use regex::bytes::Regex;
use std::collections::{HashMap, HashSet, VecDeque};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

/// The processes whose command line matches `pattern`, as `pgrep -f` would find them, parents first.
///
/// It leaves out those that hold the pattern only because they pass it on: this process, its ancestors, and other
/// runs of this program.
pub fn matching(pattern: &Regex) -> Result<Vec<Listed>> {
    let all = hotfix_injector::list()?;
    let parents: HashMap<Pid, Pid> = all.iter().map(|process| (process.pid, process.parent)).collect();
    // A reused pid can make a listing show a cycle.
    let lineage = |pid| std::iter::successors(Some(pid), |pid| parents.get(pid).copied()).take(parents.len() + 1);
    let ours: HashSet<Pid> = lineage(own_pid()).collect();
    let own_program = program(own_pid());
    let mut found: Vec<_> = all
        .into_iter()
        .filter(|process| !process.kernel_thread && !process.zombie && pattern.is_match(process.command.as_bytes()))
        .filter(|process| !ours.contains(&process.pid) && program(process.pid).is_none_or(|it| Some(it) != own_program))
        .collect();
    found.sort_by_cached_key(|process| lineage(process.pid).count());
    Ok(found)
}

fn own_pid() -> Pid {
    std::process::id() as Pid
}

fn program(pid: Pid) -> Option<(u64, u64)> {
    std::fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()))
}

/// A process as anyone may see it, and what hotfix finds in it.
pub struct Surveyed {
    pub process: Listed,
    pub patches: Vec<PatchStatus>,
    /// Why it cannot be patched now.
    pub obstacle: Option<anyhow::Error>,
}

impl Surveyed {
    fn of(pid: Pid) -> Option<Self> {
        let (process, opened, obstacle) = Listed::read_and_check(pid).filter(|(process, ..)| !process.kernel_thread)?;
        Some(match opened.as_ref().map_or(Ok(Vec::new()), live::status) {
            Ok(patches) => Self { process, patches, obstacle: obstacle.map(Into::into) },
            Err(error) => Self { process, patches: Vec::new(), obstacle: Some(error) },
        })
    }

    /// A journal that cannot be read counts, so that it is reported rather than overlooked.
    pub fn is_patched(&self) -> bool {
        !self.patches.is_empty() || self.obstacle.as_ref().is_some_and(|error| !error.is::<Error>())
    }
}

/// Looks into each process without stopping it. Kernel threads, and processes that have gone, are left out.
pub fn survey(pids: &[Pid]) -> Vec<Surveyed> {
    let look = |share: &[Pid]| Vec::from_iter(share.iter().copied().filter_map(Surveyed::of));
    // The time goes to the kernel, which writes several files of /proc for each process.
    const LEAST_PER_THREAD: usize = 64;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut shares = pids.chunks(pids.len().div_ceil(cores).max(LEAST_PER_THREAD));
    let own_share = shares.next().unwrap_or_default();
    std::thread::scope(|scope| {
        let spawn = |share| spawn_aside(scope, move || look(share)).map_err(|_| share);
        let threads: Vec<_> = shares.map(spawn).collect();
        // A machine in trouble may have no thread to give.
        let others = threads.into_iter().flat_map(|it| it.map_or_else(look, |it| it.join().expect("no panic")));
        look(own_share).into_iter().chain(others).collect()
    })
}

/// Every process that the caller may read and that has a patch or a probe.
pub fn patched() -> Result<Vec<Surveyed>> {
    let is_probed = |pid| Process::observe(pid).is_ok_and(|it| probe::probes(&it).is_ok_and(|all| !all.is_empty()));
    let surveyed = survey(&hotfix_injector::pids()?).into_iter();
    Ok(surveyed.filter(|it| it.is_patched() || is_probed(it.process.pid)).collect())
}

/// Yields some processes and then their descendants, each once, and each after its parent.
///
/// A generation is listed only when the one before it has been taken. So a caller that patches each process as it
/// comes misses none: a child is either listed, or was forked from a patched parent.
pub struct Tree {
    waiting: VecDeque<Pid>,
    generation: HashSet<Pid>,
    /// Roots that lie below other roots, and wait for their turn as descendants.
    below: Vec<Pid>,
    seen: HashSet<Pid>,
}

impl Tree {
    pub fn of(roots: &[Pid]) -> Self {
        let given: HashSet<Pid> = roots.iter().copied().collect();
        let (below, top): (Vec<Pid>, _) = roots.iter().partition(|&&pid| ancestors(pid).any(|it| given.contains(&it)));
        let seen = top.iter().copied().chain([own_pid()]).collect();
        Self { waiting: top.into(), generation: HashSet::new(), below, seen }
    }

    fn list_children(&mut self) {
        let parents = std::mem::take(&mut self.generation);
        let processes = hotfix_injector::list().unwrap_or_default().into_iter();
        let children = processes.filter(|process| parents.contains(&process.parent) && !process.zombie);
        self.waiting.extend(children.map(|child| child.pid).filter(|&pid| self.seen.insert(pid)));
        if self.waiting.is_empty() {
            // A root is left over if the line of descent to it has broken meanwhile.
            self.waiting.extend(self.below.drain(..).filter(|&pid| self.seen.insert(pid)));
        }
    }
}

impl Iterator for Tree {
    type Item = Pid;

    fn next(&mut self) -> Option<Pid> {
        if self.waiting.is_empty() && !self.generation.is_empty() {
            self.list_children();
        }
        let pid = self.waiting.pop_front()?;
        self.generation.insert(pid);
        Some(pid)
    }
}

fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Listed::read(pid), |process| Listed::read(process.parent)).map(|process| process.parent)
}
