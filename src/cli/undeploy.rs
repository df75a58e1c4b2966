use super::deploy::Publishing;
use super::output::Output;
use anyhow::{Result, ensure};
use hotfix::fleet::overview::Overview;
use std::path::PathBuf;

/// Record that a deployed patch should come off every process
///
/// A patch of that name that was attached by hand, or by `hotfix run`, stays.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix undeploy fix-total.so --wait
  hotfix undeploy fix-total.so --store etcd://10.0.0.1:2379 --key ~/.ssh/id_ed25519")]
pub struct Arguments {
    /// The patch's name, as `hotfix fleet` shows it
    name: PathBuf,
    #[command(flatten)]
    publishing: Publishing,
}

pub fn run(Arguments { name, publishing }: Arguments, output: Output) -> Result<()> {
    let name = name.file_name().unwrap_or_default().to_string_lossy();
    let catalog = publishing.store.open()?;
    let overview = Overview::read(&catalog)?;
    let is_known = overview.deployments.iter().any(|deployment| deployment.record.name == name)
        || overview.nodes.iter().flat_map(|node| node.report.progress.values()).any(|progress| progress.name == name);
    ensure!(is_known, "no patch named {name:?} has been deployed; `hotfix fleet` shows those that have");
    publishing.publish(&catalog, &name, None, output)
}
