//! One record of the roster, made ready to apply, and what this node has seen of its patch.

use super::look::Look;
use super::state::State;
use crate::Patch;
use crate::fleet::deployment::Deployment;
use crate::live::{PatchState, PatchStatus};
use anyhow::{Context, Result};
use regex::bytes::Regex;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After its rollout, a patch is held back from new processes once this many have crashed with it in this time.
/// That is this node's own affair: one machine with bad memory must not take a fix from all the others.
const CRASH_LOOP: (usize, Duration) = (3, Duration::from_secs(600));

pub struct Duty {
    pub deployment: Deployment,
    /// None for an `undeploy`.
    pub patch: Option<Result<Loaded>>,
    /// For how long some process here has run the patch, before `running_since`.
    exposure: Duration,
    running_since: Option<Instant>,
    crashes: Vec<Instant>,
}

pub struct Loaded {
    pub patch: Arc<Patch>,
    /// As the journal shows it.
    pub digest: String,
    pattern: Option<Regex>,
}

impl Duty {
    pub fn new(deployment: Deployment, state: &State) -> Self {
        let patch = deployment.record.release.as_ref().map(|release| {
            let patch = state.patch(&deployment)?;
            let digest = hex::encode(patch.digest().context("it is not a built patch")?);
            let pattern = release.pattern.as_deref().map(Regex::new).transpose()?;
            Ok(Loaded { patch: Arc::new(patch), digest, pattern })
        });
        Self { deployment, patch, exposure: Duration::ZERO, running_since: None, crashes: Vec::new() }
    }

    pub fn name(&self) -> &str {
        &self.deployment.record.name
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.patch.as_ref()?.as_ref().ok()
    }

    pub fn selects(&self, look: &Look) -> bool {
        self.deployment.record.release.as_ref().is_some_and(|release| look.builds.contains(&release.build_id))
            && self.loaded().is_some_and(|loaded| loaded.pattern.as_ref().is_none_or(|it| it.is_match(&look.command)))
    }

    /// Whether `held` is this record's patch, whoever attached it.
    pub fn is(&self, held: &PatchStatus) -> bool {
        held.name == self.name() && self.loaded().is_some_and(|loaded| loaded.digest == held.digest)
    }

    pub fn runs_in(&self, look: &Look) -> bool {
        look.patches
            .iter()
            .any(|held| self.is(held) && matches!(held.state, PatchState::InForce | PatchState::Unfinished))
    }

    /// Keeps the baking clock going while the patch runs here, and returns the time that is left on it.
    pub fn bake(&mut self, running: bool) -> Option<Duration> {
        let release = self.deployment.record.release.as_ref().filter(|_| self.deployment.rollout.is_under_way())?;
        let now = Instant::now();
        let since = std::mem::replace(&mut self.running_since, running.then_some(now));
        self.exposure += since.map_or(Duration::ZERO, |since| now - since);
        (running || !self.exposure.is_zero()).then(|| release.bake.saturating_sub(self.exposure))
    }

    /// Tells whether this is the crash that suspends the patch.
    pub fn count_crash(&mut self) -> bool {
        if self.is_held_back() {
            return false;
        }
        self.crashes.retain(|crash| crash.elapsed() < CRASH_LOOP.1);
        self.crashes.push(Instant::now());
        self.is_held_back()
    }

    pub fn is_held_back(&self) -> bool {
        self.crashes.len() >= CRASH_LOOP.0
    }
}
