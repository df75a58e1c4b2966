//! What a called function may not do to the process whose thread it runs on.

use crate::status::Status;
use crate::{Address, CallFailure, Process, Syscall, Tid};
use std::time::Duration;

/// If one of these is blocked when the thread causes it, the kernel resets the target's handler.
pub(crate) const FAULTS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

impl Syscall {
    /// How this call, which thread `tid` is about to make at `pc`, would end the process.
    pub(crate) fn fatality(self, tid: Tid, pc: Address) -> Option<CallFailure> {
        let [first, second, third, ..] = self.arguments.map(|word| word as i32);
        let (receiver, signal) = match self.number {
            libc::SYS_exit | libc::SYS_exit_group | libc::SYS_execve | libc::SYS_execveat => {
                return Some(CallFailure::Exited);
            }
            libc::SYS_kill | libc::SYS_tkill => (first, second),
            libc::SYS_tgkill => (first, third),
            _ => return None,
        };
        // The last of these ids is the one that the thread's own namespace uses.
        let status = Status::of(tid).ok()?;
        let own = |key| status.text(key).and_then(|ids| ids.rsplit('\t').next()?.parse().ok());
        [Some(0), own("NStgid"), own("NSpid")].contains(&Some(receiver)).then_some(())?;
        match signal {
            libc::SIGABRT => Some(CallFailure::Aborted),
            libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGQUIT => Some(CallFailure::Exited),
            _ => FAULTS.contains(&signal).then_some(CallFailure::Fault { signal, pc }),
        }
    }

    /// How long it sleeps, if it is a plain sleep for a length of time.
    pub(crate) fn sleep_time(self, process: &Process) -> Option<Duration> {
        let time = match (self.number, self.arguments) {
            (libc::SYS_nanosleep, [time, ..]) => Address(time),
            (libc::SYS_clock_nanosleep, [_, flags, time, ..]) if flags as i32 == 0 => Address(time),
            _ => return None,
        };
        let (seconds, nanoseconds) = (process.read_u64(time).ok()?, process.read_u64(time + 8).ok()?);
        Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))
    }
}
