//! The short-lived process that does all the tracing, so that no step is left half done when the
//! command that asked for it is killed.

use crate::access::HELPER_NAME;
use crate::status::Status;
use crate::{Error, Process, Tracer, fail, fail_point};
use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::{prctl, wait::waitpid};
use nix::unistd::{ForkResult, Pid, fork, getppid, setpgid};
use serde::{Serialize, de::DeserializeOwned};
use std::env;
use std::fs::{File, TryLockError};
use std::io::{PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// What is left of an error when it has crossed to the command: its messages, outermost first, and
/// its cause if that is one of ours.
type Failure = (Vec<String>, Option<Error>);

/// Runs `work` in a forked helper that holds the target's lock, waiting up to `patience` for that.
///
/// The helper outlives a killed caller; `work` should then undo or finish its step, as it should
/// after Ctrl-C (see [`Tracer::abandoned`]). It has only the calling thread, so `work` must not
/// wait for a lock that another thread of the caller may hold, such as that of standard output.
pub fn trace<T: Serialize + DeserializeOwned>(
    process: &Process,
    patience: Duration,
    work: impl FnOnce(&Tracer) -> Result<T>,
) -> Result<T> {
    fail::prepare();
    let (reader, mut writer) = std::io::pipe()?;
    let command = Pid::this();
    let interrupts = HeldInterrupts::new()?;
    // SAFETY: libc keeps its allocator usable across a fork, the child takes no other lock, and it
    // leaves through `_exit`, never returning into frames that belong to the parent.
    let ForkResult::Parent { child } = unsafe { fork() }.context("cannot start the tracing helper")? else {
        drop(reader);
        let outcome = catch_unwind(AssertUnwindSafe(|| serve(process, command, patience, work)));
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the tracing helper panicked")));
        if let Ok(message) = postcard::to_stdvec(&outcome.map_err(flatten)) {
            let _ = writer.write_all(&[&message.len().to_le_bytes()[..], &message].concat());
        }
        // SAFETY: as above.
        unsafe { libc::_exit(0) }
    };
    drop(writer);
    let message = receive(reader, &interrupts, child);
    while waitpid(child, None) == Err(Errno::EINTR) {}
    let Ok(message) = message else {
        let error = anyhow!("the tracing helper was killed; run the command again to finish or undo its work");
        return Err(process.explain(error));
    };
    let outcome: Result<T, Failure> = postcard::from_bytes(&message).context("cannot read the helper's result")?;
    outcome.map_err(rebuild)
}

/// With RUST_BACKTRACE set, making an error takes a global lock, and a helper that was forked while another thread
/// held it would hang. A program that traces from one of several threads calls this before it starts the others.
pub fn keep_backtraces_out_of_errors() {
    const SETTING: &str = "RUST_LIB_BACKTRACE";
    let is_alone = || Status::of(Pid::this().as_raw()).is_ok_and(|status| status.number::<u32>("Threads") == 1);
    if env::var_os(SETTING).is_none() && env::var_os("RUST_BACKTRACE").is_some() && is_alone() {
        // SAFETY: there is no other thread. The setting is read once, so children need not inherit it.
        unsafe {
            env::set_var(SETTING, "0");
            drop(std::backtrace::Backtrace::capture());
            env::remove_var(SETTING);
        }
    }
}

fn serve<T>(process: &Process, command: Pid, patience: Duration, work: impl FnOnce(&Tracer) -> Result<T>) -> Result<T> {
    SigSet::all().thread_block()?;
    // SAFETY: installs no handler. A tracer that ignores SIGCHLD is not told of stops.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    // Out of reach of whatever kills the command's whole process group.
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    prctl::set_name(HELPER_NAME)?;
    let _lock = lock(process, command, patience)?;
    fail_point("locked");
    work(&Tracer::new(process.clone(), command))
}

/// Whether the command that forked this helper has died or was interrupted.
pub(crate) fn abandoned(command: Pid) -> bool {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: `pending` is a valid signal set.
    let told = unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGTERM) == 1 };
    told || getppid() != command
}

/// Locks the target's own entry in `/proc`, which leaves no file behind and ends with its holder.
fn lock(process: &Process, command: Pid, patience: Duration) -> Result<File> {
    let pid = process.pid();
    // Strangers cannot open `fd`, and so cannot hold us up; nor can the owner once the main thread has exited.
    let entry = if Status::of(pid).is_ok_and(|status| status.has_memory()) { "fd" } else { "" };
    let file = File::open(format!("/proc/{pid}/{entry}")).map_err(|error| process.explain(error.into()))?;
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) if process.is_alive() => return Ok(file),
            Ok(()) => bail!(Error::Exited(pid)),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the target"),
            Err(_) if began.elapsed() > patience || abandoned(command) => bail!(Error::Locked(pid)),
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// The message has its length in front: a helper that another thread forks may keep the pipe open.
fn receive(mut pipe: PipeReader, interrupts: &HeldInterrupts, helper: Pid) -> Result<Vec<u8>> {
    let mut ready = [pipe.as_fd(), interrupts.pending.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    while poll(&mut ready, PollTimeout::NONE) == Err(Errno::EINTR) {}
    if ready[1].any() == Some(true) {
        kill(helper, Signal::SIGTERM)?;
    }
    let mut length = [0; 8];
    pipe.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_le_bytes(length)];
    pipe.read_exact(&mut message)?;
    Ok(message)
}

fn flatten(error: anyhow::Error) -> Failure {
    (error.chain().map(ToString::to_string).collect(), error.root_cause().downcast_ref().cloned())
}

fn rebuild((mut messages, cause): Failure) -> anyhow::Error {
    let innermost = messages.pop().unwrap_or_default();
    let cause = cause.map_or_else(|| anyhow!(innermost), anyhow::Error::new);
    messages.into_iter().rev().fold(cause, anyhow::Error::context)
}

/// Holds back the signals that ask a command to end, until its helper has rolled back.
struct HeldInterrupts {
    mask: SigSet,
    pending: SignalFd,
}

impl HeldInterrupts {
    fn new() -> Result<Self> {
        let mask = SigSet::thread_get_mask()?;
        let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter();
        let held: SigSet = signals.filter(|&signal| !mask.contains(signal) && !is_ignored(signal)).collect();
        let pending = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC)?;
        held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { mask, pending })
    }
}

impl Drop for HeldInterrupts {
    fn drop(&mut self) {
        let _ = self.mask.thread_set_mask();
    }
}

/// A blocked signal is queued even if it is ignored, as SIGHUP is under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and a null action changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
