//! System calls on file descriptors that nix does not offer.

use crate::Pid;
use nix::errno::Errno;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

/// A descriptor that stands for the process, even once its id is given to another.
pub(crate) fn open_process(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes integers, and returns a descriptor that nothing else owns.
    unsafe { Errno::result(libc::syscall(libc::SYS_pidfd_open, pid, 0)).map(|new| OwnedFd::from_raw_fd(new as RawFd)) }
}

/// Our own copy of one of a process's descriptors (Linux 5.6).
pub(crate) fn borrow_descriptor(pid: Pid, theirs: RawFd) -> nix::Result<OwnedFd> {
    let process = open_process(pid)?;
    // SAFETY: as above.
    unsafe {
        let new = Errno::result(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), theirs, 0))?;
        Ok(OwnedFd::from_raw_fd(new as RawFd))
    }
}

/// The name of the protocol of the socket at `path`, such as "TCP".
pub(crate) fn socket_protocol(path: &str) -> Option<String> {
    let (path, mut name) = (CString::new(path).ok()?, [0u8; 32]);
    // SAFETY: both strings end in NUL, and the length is the buffer's.
    let len = unsafe {
        libc::getxattr(path.as_ptr(), c"system.sockprotoname".as_ptr(), name.as_mut_ptr().cast(), name.len())
    };
    Some(String::from_utf8_lossy(name.get(..usize::try_from(len).ok()?)?).into_owned())
}

/// Takes a read lease on a file, or gives it back. The kernel grants one only if no one has the file open, or
/// mapped, for writing.
pub fn lease(file: impl AsFd, take: bool) -> nix::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let kind = if take { libc::F_RDLCK } else { libc::F_UNLCK };
    // A waiting writer is announced by a signal. The default one, SIGIO, would kill us; SIGURG is ignored.
    [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, kind)].into_iter().try_for_each(|(command, argument)| {
        // SAFETY: both commands take an integer, and the descriptor is open.
        Errno::result(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, argument) }).map(drop)
    })
}
