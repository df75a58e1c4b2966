//! Patches that outlive restarts and reach many machines. docs/fleet.md is the manual.
//!
//! `deploy` writes a signed record to a store. Each daemon copies the records that it trusts into its ledger, keeps
//! its machine's processes as the ledger says, and writes a report. One daemon moves rollouts on by those reports.

pub mod catalog;
pub mod deployment;
pub mod events;
mod files;
pub mod ledger;
pub mod record;
pub mod report;
pub mod rollout;
pub mod store;
pub mod trust;
