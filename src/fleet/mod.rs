//! Patches that outlive restarts and reach many machines. docs/fleet.md is the manual.
//!
//! `deploy` writes a signed record to a store. Each daemon copies the records that it trusts into its roster, keeps
//! its machine's processes as the roster says, and writes a report. One daemon moves rollouts on by those reports.

mod audit;
pub mod catalog;
pub mod daemon;
pub mod deployment;
mod files;
mod metrics;
pub mod overview;
pub mod record;
pub mod report;
pub mod rollout;
mod roster;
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
