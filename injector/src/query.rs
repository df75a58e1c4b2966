//! `PROCMAP_QUERY` (Linux 6.11), which finds a mapping without the kernel writing out all of `/proc/<id>/maps`.

use crate::Pid;
use linux_raw_sys::general::{procmap_query, procmap_query_flags::*};
use nix::errno::Errno;
use std::fs::File;
use std::os::fd::AsRawFd;

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<procmap_query>(b'f' as u32, 17);
const WRITABLE_FILES: u64 = PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64
    | PROCMAP_QUERY_FILE_BACKED_VMA as u64
    | PROCMAP_QUERY_VMA_WRITABLE as u64;

/// True only if the process has no writable mapping of a file whose name begins with `prefix`.
/// False also where the kernel cannot tell.
pub(crate) fn lacks_writable(pid: Pid, prefix: &str) -> bool {
    let Ok(maps) = File::open(format!("/proc/{pid}/maps")) else { return false };
    let mut name = [0_u8; libc::PATH_MAX as usize];
    let mut next = 0;
    loop {
        let mut query = procmap_query {
            size: size_of::<procmap_query>() as u64,
            query_flags: WRITABLE_FILES,
            query_addr: next,
            vma_name_size: name.len() as u32,
            vma_name_addr: name.as_mut_ptr() as u64,
            // SAFETY: every field is an integer.
            ..unsafe { std::mem::zeroed() }
        };
        // SAFETY: the kernel writes only to `query`, and to `name` within the size that it was given.
        match Errno::result(unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) }) {
            Ok(_) if name.starts_with(prefix.as_bytes()) => return false,
            Ok(_) => next = query.vma_end,
            Err(error) => return error == Errno::ENOENT,
        }
    }
}
