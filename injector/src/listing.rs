//! All the processes of the machine.

use crate::status::{Status, live_thread, numbered_entries, read_proc};
use crate::{Error, Pid, access};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// What anyone may know of a process.
#[derive(Clone, Debug)]
pub struct Listed {
    pub pid: Pid,
    pub parent: Pid,
    /// The effective user.
    pub uid: u32,
    pub threads: u32,
    /// The kernel's short name for it.
    pub name: String,
    /// The arguments, joined by spaces; empty for kernel threads and zombies.
    pub command: OsString,
    pub kernel_thread: bool,
    /// Whether every thread has exited.
    pub zombie: bool,
}

impl Listed {
    /// `None` if there is no such process.
    pub fn read(pid: Pid) -> Option<Self> {
        Self::with_status(pid, &Status::of(pid).ok()?)
    }

    /// Also gives what `Process::observe` would, and the error that `Process::open` would, for less than they cost.
    pub fn read_and_check(pid: Pid) -> Option<(Self, Option<crate::Process>, Option<Error>)> {
        let status = Status::of(pid).ok()?;
        let listed = Self::with_status(pid, &status)?;
        Some(match access::open(pid, status) {
            Ok((process, traced)) => (listed, Some(process), traced),
            Err(error) => (listed, None, Some(error)),
        })
    }

    fn with_status(pid: Pid, status: &Status) -> Option<Self> {
        let kernel_thread = status.is_kernel_thread();
        let thread = match status.has_memory() {
            true => Some(pid),
            false if kernel_thread => None,
            false => live_thread(pid).map(|(tid, _)| tid),
        };
        let mut command = match thread {
            Some(tid) => read_proc(format!("/proc/{tid}/cmdline")).ok()?,
            None => Vec::new(),
        };
        command.truncate(command.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        command.shrink_to_fit();
        command.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        Some(Self {
            pid,
            parent: status.number("PPid"),
            uid: status.nth("Uid", 1)?,
            threads: status.number("Threads"),
            name: status.name().into(),
            command: OsString::from_vec(command),
            kernel_thread,
            zombie: thread.is_none() && !kernel_thread,
        })
    }
}

/// The id of every process, in ascending order.
pub fn pids() -> Result<Vec<Pid>> {
    numbered_entries("/proc").context("cannot read /proc; is it mounted?")
}

/// Every process, by ascending pid.
pub fn list() -> Result<Vec<Listed>> {
    Ok(pids()?.into_iter().filter_map(Listed::read).collect())
}
