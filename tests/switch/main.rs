//! The switch itself, against live targets: who waits for whom, what survives a kill, and what the journal keeps.

#[path = "../common/mod.rs"]
mod common;
mod journal;
mod kills;
mod stacking;
mod waiting;

use common::{Target, hotfix};

/// The name and state of each patch, as `status --json` has them.
fn states(target: &Target) -> Vec<String> {
    let lines = hotfix("status --json").on(target).run().ok().json();
    let patches = lines.iter().flat_map(|line| line["patches"].as_array().cloned().unwrap_or_default());
    patches.map(|patch| format!("{} {}", patch["name"].as_str().unwrap(), patch["state"].as_str().unwrap())).collect()
}
