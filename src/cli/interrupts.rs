//! Ctrl-C and its kin, for commands that must clean up before they end.

use anyhow::Result;
use hotfix_injector::is_ignored;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use std::os::fd::AsFd;
use std::time::Duration;

/// While this lives, the signals that would end the command wait to be asked for.
pub struct Interrupts(SignalFd);

impl Interrupts {
    fn all() -> SigSet {
        let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
        signals.into_iter().filter(|&signal| !is_ignored(signal)).collect()
    }

    pub fn hold() -> Result<Self> {
        Self::all().thread_block()?;
        Ok(Self(SignalFd::with_flags(&Self::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// Whether one comes within `time`, or standard output is closed.
    pub fn wait(&self, time: Duration) -> bool {
        let stdout = std::io::stdout();
        let mut files =
            [PollFd::new(self.0.as_fd(), PollFlags::POLLIN), PollFd::new(stdout.as_fd(), PollFlags::empty())];
        poll(&mut files, PollTimeout::try_from(time).unwrap_or(PollTimeout::ZERO)).is_ok_and(|ready| ready > 0)
    }

    /// Forgets those that have come.
    pub fn clear(&self) {
        while let Ok(Some(_)) = self.0.read_signal() {}
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.clear();
        _ = Self::all().thread_unblock();
    }
}
