//! The daemon's own folder: its roster, and the patch file of each record in it.

use crate::fleet::catalog::Catalog;
use crate::fleet::deployment::Deployment;
use crate::fleet::files;
use crate::fleet::record::{decode, encode};
use crate::fleet::roster::Roster;
use crate::{Patch, Rules};
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub struct State {
    folder: PathBuf,
    _lock: File,
}

impl State {
    pub fn open(folder: &Path) -> Result<Self> {
        let folder = files::own_folder(folder)?;
        let lock = files::open(&folder.join("lock"), 0o600)?;
        // Unlike `flock`'s, this lock does not pass to a tracing helper that outlives a killed daemon.
        let locked = nix::fcntl::fcntl(&lock, nix::fcntl::FcntlArg::F_SETLK(&files::WHOLE_FILE));
        ensure!(locked.is_ok(), "another daemon is running on {}", folder.display());
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn load(&self) -> Result<Roster> {
        let path = self.path("roster");
        let roster = files::read(&path)?.as_deref().map(decode).transpose();
        Ok(roster.with_context(|| format!("cannot use {}", path.display()))?.unwrap_or_default())
    }

    pub fn save(&self, roster: &Roster) -> Result<()> {
        files::write(&self.path("roster"), encode(roster).as_bytes())
    }

    /// A patch takes its name from its file, so each has a folder to itself.
    fn folder_of(&self, deployment: &Deployment) -> PathBuf {
        self.path("patches").join(&deployment.id)
    }

    /// Copies a record's patch from the store, unless it is here already.
    pub fn fetch(&self, deployment: &Deployment, catalog: &Catalog) -> Result<()> {
        let (folder, name) = (self.folder_of(deployment), &deployment.record.name);
        if let Some(release) = deployment.record.release.as_ref().filter(|_| !folder.join(name).exists()) {
            let file = catalog.download(release)?;
            files::write(&files::own_folder(&folder)?.join(name), &file)?;
        }
        Ok(())
    }

    pub fn patch(&self, deployment: &Deployment) -> Result<Patch> {
        Patch::open(&self.folder_of(deployment).join(&deployment.record.name), Rules::default())
    }

    pub fn discard(&self, deployment: &Deployment) {
        _ = fs::remove_dir_all(self.folder_of(deployment));
    }
}
