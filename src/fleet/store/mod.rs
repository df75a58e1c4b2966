//! Where deployments and reports are kept: a few operations on keys, over a directory or etcd.

mod directory;
mod etcd;

pub use etcd::Credentials;

use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The first part of every key. etcd's roles can grant each one apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shelf {
    /// The records of each patch name.
    Deployments,
    /// How far each record has got.
    Rollouts,
    /// Patch files, in chunks.
    Patches,
    /// What each node last said.
    Reports,
    /// Claims that last only as long as the daemon that made them.
    Claims,
}

impl Shelf {
    const ALL: [Self; 5] = [Self::Deployments, Self::Rollouts, Self::Patches, Self::Reports, Self::Claims];
    /// Those that tell a daemon what to do.
    const ORDERS: [Self; 2] = [Self::Deployments, Self::Rollouts];

    /// The orders have a prefix in common, so that one watch covers them.
    fn name(self) -> &'static str {
        match self {
            Self::Deployments => "orders.deployments",
            Self::Rollouts => "orders.rollouts",
            Self::Patches => "patches",
            Self::Reports => "reports",
            Self::Claims => "claims",
        }
    }
}

/// The daemon that makes a claim.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// A restarted daemon that has the same number takes over its own claims.
    pub id: u64,
    /// How long claims in etcd outlive the last call of [`Store::claim`].
    pub lease: Duration,
}

pub type Notify = Arc<dyn Fn() + Send + Sync>;

/// A key is a file name that does not begin with a dot. Every write is atomic and durable.
pub trait Store: Send {
    fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>>;

    /// Sorted by key.
    fn list(&self, shelf: Shelf) -> Result<Vec<(String, Vec<u8>)>>;

    /// Sorted.
    fn keys(&self, shelf: Shelf) -> Result<Vec<String>>;

    fn put(&self, shelf: Shelf, key: &str, value: &[u8]) -> Result<()>;

    /// Writes `new` only if the key still holds `old`, and tells whether it did.
    fn swap(&self, shelf: Shelf, key: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool>;

    fn remove(&self, shelf: Shelf, key: &str) -> Result<()>;

    /// Takes or renews a key of [`Shelf::Claims`]; false if another daemon has it.
    fn claim(&mut self, key: &str, holder: Holder) -> Result<bool>;

    /// Gives up a claim, if this store has made it.
    fn release(&mut self, key: &str, holder: Holder) -> Result<()>;

    /// Makes sure that a watch is running. It notifies when it starts, and whenever the orders may have changed.
    /// A watch ends with its connection, so call this from time to time.
    fn watch(&mut self, notify: &Notify) -> Result<()>;
}

/// Which store to use.
#[derive(Clone, Debug)]
pub enum Location {
    Directory(PathBuf),
    /// `etcd://HOST:PORT[,HOST:PORT...][/PREFIX]`, or `etcds://` for TLS.
    Etcd(String, Credentials),
}

impl Location {
    pub fn new(store: Option<&Path>, credentials: Credentials) -> Result<Self> {
        if let Some(url) = store.and_then(Path::to_str).filter(|text| text.contains("://")) {
            return Ok(Self::Etcd(url.into(), credentials));
        }
        ensure!(credentials == Credentials::default(), "certificates and users are only for --store etcd://HOST:PORT");
        Ok(Self::Directory(store.map_or_else(super::files::home, |folder| Ok(folder.into()))?))
    }

    /// Does not need etcd to be up.
    pub fn open(&self) -> Result<Box<dyn Store>> {
        Ok(match self {
            Self::Directory(folder) => Box::new(directory::Directory::open(folder)?),
            Self::Etcd(url, credentials) => Box::new(etcd::Etcd::new(url, credentials)?),
        })
    }
}
