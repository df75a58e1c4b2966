//! Each record on each node, from the nodes' reports: what `fleet` shows, and what `--wait` waits for.

use super::catalog::Catalog;
use super::deployment::Deployment;
use super::report::{Node, Progress};
use super::rollout::Rollout;
use anyhow::Result;
use serde::Serialize;

pub struct Overview {
    pub deployments: Vec<Deployment>,
    pub nodes: Vec<Node>,
    /// The store's keys that hold no record that can be read, and why.
    pub unreadable: Vec<(String, anyhow::Error)>,
}

/// One record on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Its daemon is stopped or cut off. The numbers are the last that it gave.
    Down,
    /// It has not spoken of the record yet.
    Unheard,
    Refused,
    Changing,
    Failed,
    /// It has processes that are no canaries.
    Waiting,
    Baking,
    Patched,
    Unpatched,
    NoProcess,
}

/// How a record ends, as far as the nodes that are up go.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    NoDaemon,
    /// And it has come off.
    Quarantined,
    /// With one node's problem. Daemons go on trying.
    Failed(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct Row<'a> {
    pub node: &'a str,
    pub state: State,
    #[serde(flatten)]
    pub progress: Progress,
}

impl Overview {
    pub fn read(catalog: &Catalog) -> Result<Self> {
        let orders = catalog.orders()?;
        let deployments = orders.deployments();
        let unreadable = orders.histories.into_iter().filter_map(|(key, records)| {
            let error = records.and_then(|records| records.iter().try_for_each(|signed| signed.read().map(drop)));
            Some((key, error.err()?))
        });
        Ok(Self { deployments, unreadable: unreadable.collect(), nodes: catalog.nodes()? })
    }

    /// All records but an `undeploy` whose name has been deployed again.
    pub fn shown(&self) -> impl Iterator<Item = &Deployment> {
        let is_last =
            |it: &Deployment| self.deployments.iter().rfind(|last| last.record.name == it.record.name) == Some(it);
        self.deployments.iter().filter(move |it| it.record.release.is_some() || is_last(it))
    }

    pub fn rows(&self, deployment: &Deployment) -> Vec<Row<'_>> {
        self.nodes.iter().map(|node| Row::new(node, deployment)).collect()
    }

    /// None while there is more to wait for.
    pub fn outcome(&self, deployment: &Deployment) -> Option<Outcome> {
        let rows = self.rows(deployment);
        let any = |states: &[State]| rows.iter().any(|row| states.contains(&row.state));
        let failed = rows.iter().find(|row| matches!(row.state, State::Failed | State::Refused));
        let baking = |row: &Row| row.progress.patched > 0 || row.progress.baked;
        match &deployment.rollout {
            _ if self.nodes.iter().all(|node| !node.up) => Some(Outcome::NoDaemon),
            _ if any(&[State::Unheard, State::Changing]) => None,
            Rollout::Quarantined(_) => Some(Outcome::Quarantined),
            Rollout::Counting if any(&[State::Waiting, State::Baking]) => None,
            Rollout::Baking { .. } if rows.iter().any(baking) || failed.is_none() && any(&[State::Waiting]) => None,
            _ => Some(failed.map_or(Outcome::Done, |row| {
                Outcome::Failed(format!("{}: {}", row.node, row.progress.problem.as_deref().unwrap_or_default()))
            })),
        }
    }

    /// Patches that nodes still run on account of records that the store has dropped or ended.
    pub fn strays(&self) -> impl Iterator<Item = Row<'_>> {
        self.nodes.iter().flat_map(|node| {
            let in_store = |id: &String| self.deployments.iter().any(|deployment| deployment.id == *id);
            let strays =
                node.report.progress.iter().filter(move |(id, progress)| !in_store(id) && progress.patched > 0);
            let state = if node.up { State::Patched } else { State::Down };
            strays.map(move |(_, progress)| Row { node: &node.name, state, progress: progress.clone() })
        })
    }
}

impl<'a> Row<'a> {
    fn new(node: &'a Node, deployment: &Deployment) -> Self {
        let (reported, refusal) = (node.report.progress.get(&deployment.id), node.report.refused.get(&deployment.id));
        let unknown =
            || Progress { name: deployment.record.name.clone(), problem: refusal.cloned(), ..Progress::default() };
        let progress = reported.cloned().unwrap_or_else(unknown);
        let state = match reported {
            _ if !node.up => State::Down,
            None if refusal.is_some() => State::Refused,
            None => State::Unheard,
            Some(progress) => State::of(progress, deployment),
        };
        Self { node: &node.name, state, progress }
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl State {
    fn of(progress: &Progress, deployment: &Deployment) -> Self {
        let is_off = deployment.record.release.is_none() || matches!(deployment.rollout, Rollout::Quarantined(_));
        match () {
            // The numbers answer to an earlier phase.
            _ if progress.pending > 0 || progress.phase != deployment.rollout.phase() => Self::Changing,
            _ if progress.failed > 0 => Self::Failed,
            _ if progress.patched > 0 && deployment.rollout.is_under_way() => Self::Baking,
            _ if progress.patched > 0 => Self::Patched,
            _ if is_off => Self::Unpatched,
            _ if progress.matching == 0 => Self::NoProcess,
            _ if deployment.rollout.is_under_way() => Self::Waiting,
            _ => Self::Unpatched,
        }
    }
}
