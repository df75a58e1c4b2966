//! Patches that outlive restarts and reach many machines. docs/fleet.md is the manual.
//!
//! `deploy` writes a signed record to a store. Each daemon copies the records that it trusts into its ledger, keeps
//! its machine's processes as the ledger says, and writes a report. One daemon moves rollouts on by those reports.

mod audit;
pub mod catalog;
pub mod daemon;
pub mod deployment;
mod events;
mod files;
mod ledger;
mod metrics;
pub mod overview;
pub mod record;
pub mod report;
pub mod rollout;
pub mod store;
mod trust;

/// Starts a thread without which the daemon would go on deaf. If it panics the process ends, and can be restarted.
fn spawn_vital(body: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
            std::process::exit(1);
        }
    });
}
