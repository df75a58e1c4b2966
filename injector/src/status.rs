//! `/proc/<id>/status`. The `procfs` crate rejects the file when a thread's name is not UTF-8.

use crate::Tid;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;

pub(crate) struct Status(String);

impl Status {
    pub fn of(tid: Tid) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&read_proc(format!("/proc/{tid}/status"))?).into_owned()))
    }

    /// The kernel escapes newlines in names, so a thread cannot forge a field.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.split('\n').find_map(|line| line.strip_prefix(key)?.strip_prefix(":\t"))
    }

    /// The `index`th number of a field.
    pub fn nth<T: FromStr>(&self, key: &str, index: usize) -> Option<T> {
        self.text(key)?.split_ascii_whitespace().nth(index)?.parse().ok()
    }

    /// The first number of a field; zero if this kernel lacks it.
    pub fn number<T: FromStr + Default>(&self, key: &str) -> T {
        self.nth(key, 0).unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("Name").unwrap_or_default()
    }

    pub fn state(&self) -> char {
        self.text("State").and_then(|state| state.chars().next()).unwrap_or('X')
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.state(), 'Z' | 'X')
    }

    /// False for kernel threads, and for threads that are exiting.
    pub fn has_memory(&self) -> bool {
        self.text("VmSize").is_some()
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.text("x86_Thread_features").is_some_and(|features| features.contains("shstk"))
    }

    pub fn is_kernel_thread(&self) -> bool {
        // Before Linux 6.4 there is no such field, and kthreadd's family is all there is to go by.
        let family = [self.number::<Tid>("Pid"), self.number("PPid")];
        self.text("Kthread").map_or(!self.has_memory() && !self.has_exited() && family.contains(&2), |flag| flag == "1")
    }
}

/// Reads a file of `/proc`. These state no size, so `fs::read` would waste calls on them.
pub(crate) fn read_proc(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The entries of a folder whose names are numbers.
pub(crate) fn numbered_entries(folder: impl AsRef<Path>) -> io::Result<Vec<i32>> {
    let entries = std::fs::read_dir(folder)?.map_while(Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// The threads of `pid`, its main thread first even if that has exited.
pub(crate) fn tasks(pid: Tid) -> io::Result<Vec<Tid>> {
    numbered_entries(format!("/proc/{pid}/task"))
}

/// A thread through which `/proc` shows the process's memory: the main one, unless it has exited.
pub(crate) fn live_thread(pid: Tid) -> Option<(Tid, Status)> {
    let alive = |tid| Status::of(tid).ok().filter(Status::has_memory).map(|status| (tid, status));
    alive(pid).or_else(|| tasks(pid).ok()?.into_iter().find_map(alive))
}
