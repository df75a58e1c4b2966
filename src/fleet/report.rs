//! What a node says of itself.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// By record id: the records that the node obeys.
    pub progress: BTreeMap<String, Progress>,
    /// By record id: why it does not obey the others.
    pub refused: BTreeMap<String, String>,
}

/// One record on one node, in numbers of processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The patch's name.
    pub name: String,
    /// The phase of the rollout, as far as the node has heard.
    pub phase: String,
    /// They run the build, and match the pattern.
    pub matching: usize,
    /// They run the patch.
    pub patched: usize,
    /// They are about to get it, or to lose it.
    pub pending: usize,
    /// They should get it or lose it, and the attempt failed.
    pub failed: usize,
    /// The cause of one failure.
    pub problem: Option<String>,
    /// Whether the patch has been in force here for its baking time.
    pub baked: bool,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    /// If not, the report is the last that it made.
    pub up: bool,
    /// When it wrote the report, in milliseconds since 1970.
    pub reported: u64,
    pub report: Report,
}

impl Node {
    /// The age of its report.
    pub fn silence(&self) -> Duration {
        Duration::from_millis(super::record::now().saturating_sub(self.reported))
    }

    pub fn has_seen(&self, id: &str) -> bool {
        self.report.progress.contains_key(id) || self.report.refused.contains_key(id)
    }
}
