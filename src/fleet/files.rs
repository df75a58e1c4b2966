//! Folders that only their owner can change, and files that are written whole or not at all.

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A write lock, for `fcntl`.
pub const WHOLE_FILE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };

/// Where the store and the daemon's own files are, unless the user says otherwise.
pub fn home() -> Result<PathBuf> {
    if geteuid().is_root() {
        return Ok("/var/lib/hotfix".into());
    }
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("there is no home folder for the store; name one with --store")?.join("hotfix"))
}

/// Creates `folder` if need be, and checks it as [`protected`] does.
pub fn own_folder(folder: &Path) -> Result<PathBuf> {
    let created = DirBuilder::new().recursive(true).mode(0o755).create(folder);
    created.with_context(|| format!("cannot create {}", folder.display()))?;
    protected(folder)
}

/// The real path of a file or folder, if nobody but us and root can change it or put another in its place.
pub fn protected(path: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(path).with_context(|| format!("cannot open {}", path.display()))?;
    for part in real.ancestors() {
        let metadata = fs::metadata(part)?;
        ensure!(
            [0, geteuid().as_raw()].contains(&metadata.uid()),
            "{} belongs to user {}, who could make hotfix run any code; use a place that belongs to you or to root",
            part.display(),
            metadata.uid()
        );
        // In a sticky folder such as /tmp, others can add entries but not replace ours.
        let sticky = part != real && metadata.mode() & libc::S_ISVTX != 0;
        ensure!(
            sticky || metadata.mode() & 0o022 == 0,
            "{0} is writable by others, who could make hotfix run any code; run `chmod go-w {0}`",
            part.display()
        );
    }
    Ok(real)
}

/// Opens a file for writing without truncating it. Whatever the umask, others cannot write a new one.
pub fn open(path: &Path, mode: u32) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).mode(mode).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces a file, so that a kill, a power cut or a full disk leaves the old contents or the new.
/// Writers of one folder must take turns.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    // A kill can leave a draft behind; the next write reuses it.
    let draft = path.with_file_name(".draft");
    let replace = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o644).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    replace().inspect_err(|_| _ = fs::remove_file(&draft)).with_context(|| format!("cannot write {}", path.display()))
}
