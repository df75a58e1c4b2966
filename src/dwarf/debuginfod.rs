//! Debug files from the servers that `DEBUGINFOD_URLS` names, kept in the cache that gdb uses.

use crate::elf::Binary;
use anyhow::{Context, Result, ensure};
use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_DOWNLOAD: u64 = 8 << 30;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// As in elfutils. A server may have to unpack a package before it answers.
const ANSWER_TIMEOUT_S: u64 = 90;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// The cached file with this build-id, then what each server has. Nothing is fetched until it is asked for.
pub(super) fn candidates(id: &[u8]) -> impl Iterator<Item = Result<Binary>> {
    let urls = env::var("DEBUGINFOD_URLS").ok().filter(|_| !id.is_empty()).unwrap_or_default();
    let servers: Vec<String> = urls.split_whitespace().map(String::from).collect();
    let entry = cache_folder().map(|folder| folder.join(hex::encode(id)).join("debuginfo"));
    // elfutils leaves an empty file to record a miss.
    let is_cached = |path: &PathBuf| !servers.is_empty() && path.metadata().is_ok_and(|file| file.len() > 0);
    let cached = entry.clone().filter(is_cached).map(|path| Binary::open_debug(&path));
    cached.into_iter().chain(servers.into_iter().map(move |server| {
        fetch(&server, id, entry.as_deref()).with_context(|| format!("the debuginfod server {server} gave nothing"))
    }))
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches()?.join("debuginfod_client")))
}

fn fetch(server: &str, id: &[u8], entry: Option<&Path>) -> Result<Binary> {
    let patience = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse::<u32>().ok());
    let patience = patience.filter(|&seconds| seconds > 0).map_or(ANSWER_TIMEOUT_S, u64::from);
    let url = format!("{}/buildid/{}/debuginfo", server.trim_end_matches('/'), hex::encode(id));
    let request = ureq::get(&url)
        .config()
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(Duration::from_secs(patience)))
        .timeout_recv_body(Some(DOWNLOAD_TIMEOUT));
    let mut response = request.build().call()?;

    // A home folder that cannot be written to only costs the cache.
    let folder = entry.and_then(Path::parent).filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let in_cache = folder.and_then(|folder| tempfile::NamedTempFile::new_in(folder).ok());
    let mut file = in_cache.map_or_else(tempfile::NamedTempFile::new, Ok)?;
    std::io::copy(&mut response.body_mut().with_config().limit(MAX_DOWNLOAD).reader(), &mut file)?;
    let binary = Binary::open_debug(file.path())?;
    ensure!(binary.build_id() == id, "it sent a file for another build");
    match entry.filter(|entry| file.persist(entry).is_ok()) {
        Some(entry) => Binary::open_debug(entry),
        None => Ok(binary),
    }
}
