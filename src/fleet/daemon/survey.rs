//! Compares every target with the roster: what to do next to each, and what to report. Changes nothing.

use super::duty::Duty;
use super::steps::{self, Step, Version};
use super::targets::Target;
use crate::fleet::report::Progress;
use crate::live::{PatchState, PatchStatus};
use hotfix_injector::Pid;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Survey {
    /// By duty.
    pub progress: Vec<Progress>,
    pub tasks: Vec<Task>,
}

pub struct Task {
    pub pid: Pid,
    /// An index of the duties.
    pub duty: usize,
    pub attach: bool,
}

impl Survey {
    pub fn of(duties: &[Duty], targets: &BTreeMap<Pid, Target>, node: &str) -> Self {
        let targets: Vec<_> = targets.values().collect();
        let mut survey = Self::default();
        // For each target, the duties whose patches it should have, in their order.
        let mut wanted = vec![Vec::<usize>::new(); targets.len()];
        for (index, duty) in duties.iter().enumerate() {
            let mut selected: Vec<_> = (0..targets.len()).filter(|&at| duty.selects(&targets[at].look)).collect();
            let patched = targets.iter().filter(|target| duty.runs_in(&target.look)).count();
            let (name, phase, matching) = (duty.name().into(), duty.deployment.rollout.phase().into(), selected.len());
            survey.progress.push(Progress { name, phase, matching, patched, ..Progress::default() });
            // Canaries stay canaries, and one that cannot be patched makes way for another.
            selected.sort_by_key(|&at| (!targets[at].is_taking(duty), targets[at].obstacle(duty).is_some()));
            for &at in selected.iter().take(duty.deployment.rollout.quota(&duty.deployment.id, node)) {
                wanted[at].retain(|&earlier| duties[earlier].name() != duty.name());
                wanted[at].push(index);
            }
        }
        for (target, wanted) in targets.iter().zip(&wanted) {
            survey.count(duties, target, wanted);
            survey.tasks.extend(next_task(duties, target, wanted));
        }
        survey
    }

    fn count(&mut self, duties: &[Duty], target: &Target, wanted: &[usize]) {
        let missing = wanted.iter().copied().filter(|&index| !duties[index].runs_in(&target.look));
        let unwanted = target.look.patches.iter().filter(|held| held.deployed);
        let unwanted = unwanted.filter(|held| wanted.iter().all(|&index| !duties[index].is(held)));
        // An old version that a new one is about to replace is the new one's business.
        for index in missing
            .chain(unwanted.filter(|held| !is_superseded(duties, wanted, held)).filter_map(|held| owner(duties, held)))
        {
            let progress = &mut self.progress[index];
            match target.obstacle(&duties[index]) {
                Some(problem) => {
                    progress.failed += 1;
                    progress.problem.get_or_insert_with(|| format!("process {}: {problem}", target.pid()));
                }
                None => progress.pending += 1,
            }
        }
    }
}

/// Whether a wanted patch is a later version of `held`.
fn is_superseded(duties: &[Duty], wanted: &[usize], held: &PatchStatus) -> bool {
    let own = duties.iter().rposition(|duty| duty.is(held));
    wanted.iter().any(|&index| duties[index].name() == held.name && Some(index) > own)
}

/// The record on whose account a patch comes off. None if it is another store's.
fn owner(duties: &[Duty], held: &PatchStatus) -> Option<usize> {
    let own = duties.iter().rposition(|duty| duty.is(held));
    let undeploy = || duties.iter().rposition(|duty| duty.name() == held.name && duty.patch.is_none());
    own.or_else(undeploy).or_else(|| duties.iter().rposition(|duty| duty.name() == held.name))
}

fn next_task(duties: &[Duty], target: &Target, wanted: &[usize]) -> Option<Task> {
    // A patch that cannot be changed now stays as it is, and the others go on without it.
    let is_free = |name: &str| {
        !target.is_waiting_to_retry(name)
            && target.look.patches.iter().all(|held| held.name != name || held.deployed)
            && duties.iter().all(|duty| duty.name() != name || !matches!(duty.patch, Some(Err(_))))
    };
    let is_due = |duty: &Duty| is_free(duty.name()) && (!duty.is_held_back() || duty.runs_in(&target.look));
    let wanted: Vec<_> = wanted.iter().copied().filter(|&index| is_due(&duties[index])).collect();
    let version =
        |&index: &usize| Some(Version { name: duties[index].name(), digest: &duties[index].loaded()?.digest });
    let versions: Vec<_> = wanted.iter().map(version).collect::<Option<_>>()?;
    let held = || target.look.patches.iter().filter(|held| is_free(&held.name) && owner(duties, held).is_some());
    let held_versions: Vec<_> =
        held().map(|it| (Version { name: &it.name, digest: &it.digest }, it.state == PatchState::InForce)).collect();
    let (duty, attach) = match steps::next(&versions, &held_versions)? {
        Step::Attach(index) => (wanted[index], true),
        Step::Detach(name) => (owner(duties, held().find(|held| held.name == name)?)?, false),
    };
    Some(Task { pid: target.pid(), duty, attach })
}
