use super::failure::Usage;
use super::fleet::StoreOptions;
use super::output::Output;
use super::time;
use anyhow::Result;
use hotfix::fleet::{catalog, daemon};
use std::path::PathBuf;
use std::time::Duration;

/// Keep this machine's processes patched as `deploy` has recorded
///
/// It patches running and newly started processes, in containers too, and libraries that are loaded later. It leaves
/// patches that were attached by hand alone. While the store cannot be reached it goes on with its last good copy.
/// Stopping it leaves every patch in force. It prints each entry of its audit log.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sudo hotfix daemon
  sudo hotfix daemon --store etcd://10.0.0.1:2379,10.0.0.2:2379,10.0.0.3:2379 --trust /etc/hotfix/trusted_keys")]
pub struct Arguments {
    /// Obey only records signed by one of these SSH public keys; needed with etcd
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
    /// Obey anyone who can write to etcd
    #[arg(long, conflicts_with = "trust")]
    allow_unsigned: bool,
    /// This machine's name in the fleet (its host name)
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Serve Prometheus metrics at this HOST:PORT
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Keep the last good copy and the audit log here
    #[arg(long, value_name = "FOLDER")]
    state: Option<PathBuf>,
    /// How long after its last word this node counts as down
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = time::parse)]
    lease: Duration,
    /// How long each attempt waits for calls in progress
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time::parse)]
    timeout: Duration,
    #[command(flatten)]
    store: StoreOptions,
}

pub fn run(arguments: Arguments, Output { json }: Output) -> Result<()> {
    let Arguments { trust, allow_unsigned, node, metrics, state, lease, timeout, store } = arguments;
    let (store, node) = (store.location()?, node.unwrap_or_else(catalog::host_name));
    let options = daemon::Options { store, node, trust, allow_unsigned, state, metrics, lease, timeout, json };
    options.validate().map_err(|error| Usage(error.to_string()))?;
    match daemon::run(options)? {}
}
