//! Threads for work that lasts only milliseconds.

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::thread::{Builder, Scope, ScopedJoinHandle};

/// Starts `work` on another core. In a virtual machine Linux often leaves a new thread on its parent's for some
/// milliseconds, since idle cores look taken.
pub fn spawn_aside<'s, T: Send + 's>(
    scope: &'s Scope<'s, '_>,
    work: impl FnOnce() -> T + Send + 's,
) -> std::io::Result<ScopedJoinHandle<'s, T>> {
    let parent = sched_getcpu();
    let thread = Builder::new().spawn_scoped(scope, move || {
        // With one core there is nowhere to go.
        let _ = parent.and_then(leave);
        work()
    });
    std::thread::yield_now();
    thread
}

fn leave(core: usize) -> nix::Result<()> {
    let own = Pid::from_raw(0);
    let all = sched_getaffinity(own)?;
    let mut others = all;
    others.unset(core)?;
    sched_setaffinity(own, &others)?;
    sched_setaffinity(own, &all)
}
