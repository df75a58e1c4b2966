//! The store of one machine: a folder for each shelf, a file for each key, and file locks for claims.

use super::{Holder, Notify, Shelf, Store};
use crate::fleet::files::{self, WHOLE_FILE};
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

pub struct Directory {
    root: PathBuf,
    claims: HashMap<String, File>,
    watch: Option<JoinHandle<()>>,
}

impl Directory {
    pub fn open(root: &Path) -> Result<Self> {
        let directory = Self { root: files::own_folder(root)?, claims: HashMap::new(), watch: None };
        Shelf::ALL.into_iter().try_for_each(|shelf| directory.folder(shelf).map(drop))?;
        Ok(directory)
    }

    /// Checked at every use: a daemon outlives any `chmod`.
    fn folder(&self, shelf: Shelf) -> Result<PathBuf> {
        files::own_folder(&self.root.join(shelf.name()))
    }

    /// Runs `change` on a key's path while other writers of the shelf wait.
    fn change<T>(&self, shelf: Shelf, key: &str, change: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let folder = self.folder(shelf)?;
        let lock = files::open(&folder.join(".lock"), 0o600)?;
        lock.lock()?;
        let result = change(&folder.join(key));
        // A helper that another thread forked meanwhile may share the descriptor.
        lock.unlock()?;
        result
    }
}

/// Locks of this kind can be tested without being taken, so that a reader never makes a claim fail.
fn is_claimed(path: &Path) -> bool {
    let mut lock = WHOLE_FILE;
    File::open(path).is_ok_and(|file| fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok())
        && lock.l_type == WHOLE_FILE.l_type
}

impl Store for Directory {
    fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>> {
        let path = self.folder(shelf)?.join(key);
        if path.exists() {
            files::protected(&path)?;
        }
        files::read(&path)
    }

    fn list(&self, shelf: Shelf) -> Result<Vec<(String, Vec<u8>)>> {
        let entries = self.keys(shelf)?.into_iter().map(|key| Ok(self.get(shelf, &key)?.map(|value| (key, value))));
        entries.filter_map(Result::transpose).collect()
    }

    fn keys(&self, shelf: Shelf) -> Result<Vec<String>> {
        let folder = self.folder(shelf)?;
        let mut keys = Vec::new();
        for entry in fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))? {
            keys.extend(entry?.file_name().into_string());
        }
        keys.retain(|key| !key.starts_with('.') && (shelf != Shelf::Claims || is_claimed(&folder.join(key))));
        keys.sort();
        Ok(keys)
    }

    fn put(&self, shelf: Shelf, key: &str, value: &[u8]) -> Result<()> {
        self.change(shelf, key, |path| files::write(path, value))
    }

    fn swap(&self, shelf: Shelf, key: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        self.change(shelf, key, |path| match files::read(path)?.as_deref() == old {
            true => files::write(path, new).map(|()| true),
            false => Ok(false),
        })
    }

    fn remove(&self, shelf: Shelf, key: &str) -> Result<()> {
        self.change(shelf, key, |path| {
            if path.exists() {
                fs::remove_file(path)?;
            }
            Ok(())
        })
    }

    fn claim(&mut self, key: &str, _: Holder) -> Result<bool> {
        // A lock on a file that has been deleted tells nobody anything.
        self.claims.retain(|_, file| file.metadata().is_ok_and(|metadata| metadata.nlink() > 0));
        if !self.claims.contains_key(key) {
            let file = files::open(&self.folder(Shelf::Claims)?.join(key), 0o644)?;
            if fcntl(&file, FcntlArg::F_OFD_SETLK(&WHOLE_FILE)).is_err() {
                return Ok(false);
            }
            self.claims.insert(key.into(), file);
        }
        Ok(true)
    }

    fn release(&mut self, key: &str, _: Holder) -> Result<()> {
        self.claims.remove(key);
        Ok(())
    }

    fn watch(&mut self, notify: &Notify) -> Result<()> {
        if self.watch.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(());
        }
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).context("cannot watch the store")?;
        let gone = AddWatchFlags::IN_DELETE_SELF | AddWatchFlags::IN_MOVE_SELF;
        for shelf in Shelf::ORDERS {
            let changes = AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_ATTRIB;
            inotify.add_watch(&self.folder(shelf)?, changes | gone).context("cannot watch the store")?;
        }
        let notify = notify.clone();
        self.watch = Some(std::thread::spawn(move || {
            notify();
            while inotify.read_events().is_ok_and(|events| events.iter().all(|event| !event.mask.intersects(gone))) {
                notify();
            }
        }));
        Ok(())
    }
}
