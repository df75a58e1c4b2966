//! How a patch spreads: first to canaries, then, if none of them crashes, to all. Pure logic.

use super::record::{Record, Release};
use super::report::{Node, Progress};
use crate::plan::{Digest, digest};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Rollout {
    /// Nodes say how many processes they have, so that canaries can be chosen.
    Counting,
    /// The canaries run the patch. With no cutoff, every process is one.
    Baking {
        cutoff: Option<Cutoff>,
    },
    Complete,
    Quarantined(Crash),
}

/// Names the canaries of any fleet in a few bytes. Each record puts the nodes in an order of its own; the canaries
/// are all processes of the nodes before `node`, and some of that one's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cutoff {
    pub node: String,
    pub processes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    pub node: String,
    pub pid: i32,
    /// Continues "process 12 ...".
    pub ending: String,
    /// Of the patch's file, which `deploy` refuses from now on.
    pub sha256: String,
}

impl fmt::Display for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Quarantined(Crash { node, pid, ending, .. }) => {
                write!(f, "quarantined: process {pid} on {node} {ending}")
            }
            _ => f.write_str(self.phase()),
        }
    }
}

fn rank(id: &str, node: &str) -> Digest {
    digest([id.as_bytes(), node.as_bytes()])
}

impl Rollout {
    pub fn start(record: &Record) -> Self {
        match &record.release {
            Some(release) if release.canary < 100 => Self::Counting,
            Some(release) if !release.bake.is_zero() => Self::Baking { cutoff: None },
            _ => Self::Complete,
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Counting | Self::Baking { .. })
    }

    pub fn phase(&self) -> &'static str {
        match self {
            Self::Counting => "counting",
            Self::Baking { .. } => "baking",
            Self::Complete => "complete",
            Self::Quarantined(_) => "quarantined",
        }
    }

    /// Whether `next` may take its place. A quarantine is final, and nothing else undoes a completion.
    pub fn yields_to(&self, next: &Self) -> bool {
        self.is_under_way() || matches!((self, next), (Self::Complete, Self::Quarantined(_)))
    }

    /// How many of a node's processes may have the patch of record `id`.
    pub fn quota(&self, id: &str, node: &str) -> usize {
        match self {
            Self::Counting | Self::Quarantined(_) => 0,
            Self::Baking { cutoff: Some(cutoff) } if cutoff.node == node => cutoff.processes,
            Self::Baking { cutoff: Some(cutoff) } if rank(id, node) > rank(id, &cutoff.node) => 0,
            Self::Baking { .. } | Self::Complete => usize::MAX,
        }
    }

    /// The next state, if the reports call for one. `overdue` says that silent nodes have had time to speak.
    pub fn advance(&self, id: &str, release: &Release, nodes: &[Node], overdue: bool) -> Option<Self> {
        let reports = || nodes.iter().filter_map(|node| Some((node, node.report.progress.get(id)?)));
        let canaries = || reports().filter(|(node, _)| self.quota(id, &node.name) > 0);
        let all_counted = overdue || nodes.iter().all(|node| !node.up || node.has_seen(id));
        match self {
            Self::Complete | Self::Quarantined(_) => None,
            _ if !all_counted => None,
            // A node that is cut off may be watching its canaries crash, so it holds the rollout up.
            _ if canaries().any(|(node, progress)| is_baking(node, progress)) => None,
            _ if canaries().any(|(_, progress)| progress.baked) => Some(Self::Complete),
            Self::Baking { cutoff: None } => None,
            _ if canaries().any(|(node, progress)| node.up && progress.matching > 0) => None,
            // There are no canaries yet, or they have all been stopped.
            _ => choose(id, release.canary, reports()).map(|cutoff| Self::Baking { cutoff: Some(cutoff) }),
        }
    }
}

/// A node on which every attempt failed has nothing to bake; one that has made none has yet to hear of its turn.
fn is_baking(node: &Node, progress: &Progress) -> bool {
    let untried = node.up && progress.matching > 0 && progress.failed == 0;
    !progress.baked && (progress.patched > 0 || progress.pending > 0 || untried)
}

fn choose<'a>(id: &str, percent: u8, reports: impl Iterator<Item = (&'a Node, &'a Progress)>) -> Option<Cutoff> {
    let reports = reports.filter(|(node, progress)| node.up && progress.matching > 0);
    let mut counts: Vec<_> = reports.map(|(node, progress)| (&node.name, progress.matching)).collect();
    counts.sort_by_cached_key(|(node, _)| rank(id, node));
    let total = counts.iter().fold(0usize, |total, (_, count)| total.saturating_add(*count));
    let mut wanted = total.saturating_mul(percent.into()).div_ceil(100);
    for (node, count) in counts {
        if wanted <= count {
            return Some(Cutoff { node: node.clone(), processes: wanted });
        }
        wanted -= count;
    }
    None
}

/// How a patched process ended, by what that says of the patch.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Ending {
    /// It finished, or was told to stop.
    Clean,
    /// It gave an error status, or we cannot tell. That is enough to halt a rollout.
    Failed,
    Crashed,
}

impl Ending {
    /// Also returns words that continue "process 12 ...".
    pub fn of(status: Option<ExitStatus>) -> (Self, String) {
        use Signal::*;
        const RUST_PANIC: i32 = 101;
        let Some(status) = status else { return (Self::Failed, "ended, and the kernel did not say how".into()) };
        // Many programs catch a signal and exit with 128 plus its number.
        let number = status.signal().or(status.code().map(|code| code - 128));
        let signal = number.and_then(|number| Signal::try_from(number).ok());
        let ending = match signal {
            Some(SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGABRT | SIGTRAP | SIGSYS) => Self::Crashed,
            None if status.code() == Some(RUST_PANIC) => Self::Crashed,
            None if status.code().is_some_and(|code| code != 0) => Self::Failed,
            _ => Self::Clean,
        };
        match (status.code(), signal) {
            (Some(code), _) => (ending, format!("exited with status {code}")),
            (None, signal) => (ending, format!("was killed by {}", signal.map_or("a signal", Signal::as_str))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::report::Report;
    use fastrand::Rng;

    const ID: &str = "record";

    fn fleet(rng: &mut Rng) -> Vec<Node> {
        let count = rng.usize(1..16);
        let node = |index| {
            let progress = Progress { matching: rng.usize(..20), ..Progress::default() };
            let report = Report { progress: [(ID.into(), progress)].into(), ..Report::default() };
            Node { name: format!("node{index}"), up: true, reported: 0, report }
        };
        (0..count).map(node).collect()
    }

    fn progress(node: &mut Node) -> &mut Progress {
        node.report.progress.get_mut(ID).unwrap()
    }

    #[test]
    fn canaries_are_the_percentage_of_the_whole_fleet_rounded_up() {
        for seed in 0..500 {
            let rng = &mut Rng::with_seed(seed);
            let (mut nodes, release) = (fleet(rng), Release { canary: rng.u8(1..100), ..Release::default() });
            nodes.iter_mut().for_each(|node| node.up = rng.u8(..8) > 0);
            let next = Rollout::Counting.advance(ID, &release, &nodes, false).unwrap_or(Rollout::Counting);
            let counts = || nodes.iter().filter(|node| node.up).map(|node| (node, node.report.progress[ID].matching));
            let total: usize = counts().map(|(_, count)| count).sum();
            let chosen: usize = counts().map(|(node, count)| count.min(next.quota(ID, &node.name))).sum();
            assert_eq!(chosen, (total * usize::from(release.canary)).div_ceil(100), "seed {seed}");
        }
    }

    /// Nodes act, go down and come back in any order, and the leader looks at any time.
    #[test]
    fn a_rollout_completes_when_and_only_when_its_canaries_have_baked() {
        for seed in 0..200 {
            let rng = &mut Rng::with_seed(seed);
            let (mut nodes, release) = (fleet(rng), Release { canary: rng.u8(1..100), ..Release::default() });
            progress(&mut nodes[0]).matching += 1;
            let mut rollout = Rollout::Counting;
            for step in 0.. {
                assert!(step < 2000, "seed {seed} is stuck at {rollout:?}");
                let node = rng.choice(&mut nodes).unwrap();
                node.up = step > 200 || rng.u8(..4) > 0;
                if node.up {
                    let (quota, progress) = (rollout.quota(ID, &node.name), progress(node));
                    progress.baked |= progress.patched > 0 && rng.bool();
                    progress.patched = progress.matching.min(quota);
                }
                let next = rollout.advance(ID, &release, &nodes, rng.bool());
                if next == Some(Rollout::Complete) {
                    let canaries = nodes.iter().filter(|node| rollout.quota(ID, &node.name) > 0);
                    let patched: Vec<_> =
                        canaries.map(|node| &node.report.progress[ID]).filter(|it| it.patched > 0).collect();
                    assert!(!patched.is_empty() && patched.iter().all(|progress| progress.baked), "seed {seed}");
                    break;
                }
                rollout = next.unwrap_or(rollout);
            }
        }
    }

    #[test]
    fn canaries_that_all_refuse_the_patch_prove_nothing() {
        let mut nodes = fleet(&mut Rng::with_seed(1));
        nodes.iter_mut().map(progress).for_each(|progress| progress.failed = progress.matching);
        assert_eq!(Rollout::Baking { cutoff: None }.advance(ID, &Release::default(), &nodes, true), None);
    }

    #[test]
    fn a_stop_is_no_crash() {
        let ending = |raw| Ending::of(Some(ExitStatus::from_raw(raw))).0;
        assert_eq!([0, libc::SIGTERM, libc::SIGKILL, 143 << 8].map(ending), [Ending::Clean; 4]);
        assert_eq!([1 << 8, 255 << 8].map(ending), [Ending::Failed; 2]);
        assert_eq!([libc::SIGSEGV | 0x80, libc::SIGABRT, 139 << 8, 101 << 8].map(ending), [Ending::Crashed; 4]);
    }
}
