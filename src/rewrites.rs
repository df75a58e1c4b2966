//! Follows a file that a build writes again and again, and yields each version once it is whole.

use hotfix_injector::lease;
use nix::errno::Errno;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How often to call [`Rewrites::poll`]. Unlike inotify, polling follows links, network file systems, and folders
/// that a clean build deletes.
pub const INTERVAL: Duration = Duration::from_millis(20);
/// How long a file must rest where the kernel will not say whether it has a writer.
const REST: Duration = Duration::from_millis(500);

pub struct Rewrites {
    path: PathBuf,
    /// The version last seen, and since when.
    seen: Option<(Stamp, Instant)>,
    yielded: Option<Stamp>,
}

/// A version that no one is writing. While it lives, whoever opens the file to write it waits.
pub struct Version {
    file: File,
    stamp: Stamp,
    path: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    file: (u64, u64),
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Rewrites {
    pub fn of(path: &Path) -> Self {
        Self { path: path.into(), seen: None, yielded: None }
    }

    /// The file's present version, if it is whole and has not been yielded before.
    pub fn poll(&mut self) -> io::Result<Option<Version>> {
        let stamp = match fs::metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            found => Stamp::of(&found?),
        };
        let Some((_, since)) = self.seen.filter(|(seen, _)| *seen == stamp) else {
            self.seen = Some((stamp, Instant::now()));
            return Ok(None);
        };
        if self.yielded == Some(stamp) {
            return Ok(None);
        }
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let version = Version { file, stamp, path: self.path.clone() };
        // A linker may size its output first and fill it in later, so a file that parses may still be half written.
        let whole = match lease(&version.file, true) {
            Ok(()) => true,
            Err(error) => error != Errno::EWOULDBLOCK && since.elapsed() >= REST,
        };
        if !whole || Stamp::of(&version.file.metadata()?) != stamp {
            return Ok(None);
        }
        self.yielded = Some(stamp);
        Ok(Some(version))
    }
}

impl Version {
    /// Whether the path still leads to this version, and so did whatever was opened by that path meanwhile.
    pub fn is_current(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|now| Stamp::of(&now) == self.stamp)
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        // Closing would not do: a forked helper may share the descriptor.
        _ = lease(&self.file, false);
    }
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            file: (file.dev(), file.ino()),
            size: file.size(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}
