//! The failures that callers tell apart. They travel inside `anyhow::Error`.

use crate::{Address, Pid, Tid};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Error {
    NoSuchProcess(Pid),
    Zombie(Pid),
    /// It exited, or began another program, after it was opened.
    Exited(Pid),
    KernelThread(Pid),
    Thread {
        tid: Tid,
        pid: Pid,
    },
    Denied {
        pid: Pid,
        cause: Denial,
    },
    Traced {
        pid: Pid,
        tracer: Pid,
        name: String,
    },
    Architecture {
        pid: Pid,
        bits: u8,
        machine: String,
    },
    /// Another command kept the target for too long.
    Locked(Pid),
    /// The thread would not stop in time.
    Stuck(Tid),
    /// No thread can be borrowed without risk, and none was. Both texts are whole clauses.
    Unsafe {
        reason: String,
        advice: String,
    },
    /// A called function did not return. Its thread has been given back.
    Call(CallFailure),
}

/// Why a function that a borrowed thread called was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallFailure {
    Fault {
        signal: i32,
        pc: Address,
    },
    Aborted,
    /// It tried to end the process or the thread, or to run another program.
    Exited,
    TimedOut(Duration),
}

/// Why the kernel does not let us trace a process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Denial {
    OtherUser(String),
    NotDumpable,
    /// The value of `kernel.yama.ptrace_scope`.
    Yama(u8),
    Policy,
}

impl Error {
    pub(crate) fn unsafe_to_enter(reason: impl Into<String>, advice: &str) -> anyhow::Error {
        Self::Unsafe { reason: reason.into(), advice: advice.into() }.into()
    }

    /// Whether the process is no longer there to be patched.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::NoSuchProcess(_) | Self::Zombie(_) | Self::Exited(_))
    }

    /// The cause in a word or two, for a table.
    pub fn brief(&self) -> &'static str {
        match self {
            Self::NoSuchProcess(_) | Self::Exited(_) => "exited",
            Self::Zombie(_) => "zombie",
            Self::KernelThread(_) => "kernel thread",
            Self::Thread { .. } => "a thread",
            Self::Denied { cause: Denial::OtherUser(_), .. } => "another user's",
            Self::Denied { cause: Denial::NotDumpable, .. } => "not dumpable",
            Self::Denied { cause: Denial::Yama(_), .. } => "Yama forbids",
            Self::Denied { cause: Denial::Policy, .. } => "no permission",
            Self::Traced { .. } => "already traced",
            Self::Architecture { bits: 32, .. } => "32-bit",
            Self::Architecture { .. } => "not x86-64",
            Self::Locked(_) | Self::Stuck(_) => "busy",
            Self::Unsafe { .. } => "unsafe to enter",
            Self::Call(_) => "call failed",
        }
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoSuchProcess(pid) => write!(f, "no such process: {pid}; `hotfix list` shows the running ones"),
            Self::Zombie(pid) => write!(f, "process {pid} has exited, and is a zombie until its parent reaps it"),
            Self::Exited(pid) => write!(f, "process {pid} exited or began another program meanwhile"),
            Self::KernelThread(pid) => write!(f, "{pid} is a kernel thread; hotfix patches only user programs"),
            Self::Thread { tid, pid } => write!(f, "{tid} is a thread of process {pid}; use --pid {pid}"),
            Self::Denied { pid, cause } => write!(f, "no permission to trace process {pid}: {cause}"),
            Self::Traced { pid, tracer, name } => write!(
                f,
                "process {pid} is already traced by {} (pid {tracer}); detach that tracer first",
                name.escape_debug()
            ),
            Self::Architecture { pid, bits, machine } => {
                write!(f, "process {pid} runs {bits}-bit code for {machine}, and hotfix handles only 64-bit x86-64")
            }
            Self::Locked(pid) => {
                write!(f, "another hotfix command is still working on process {pid}; try again when it has ended")
            }
            Self::Stuck(tid) => write!(
                f,
                "thread {tid} cannot be stopped: it is frozen or in uninterruptible sleep; try again when it has woken"
            ),
            Self::Unsafe { reason, advice } => write!(f, "{reason}; {advice}"),
            Self::Call(failure) => write!(f, "the call {failure}"),
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::OtherUser(user) => {
                write!(f, "it belongs to another user ({user}); run hotfix as that user, or with sudo")
            }
            Self::NotDumpable => f.write_str(
                "it is not dumpable (it changed its user, is setuid or cleared PR_SET_DUMPABLE); run hotfix with sudo",
            ),
            Self::Yama(3) => f.write_str(
                "Yama's kernel.yama.ptrace_scope is 3, which forbids all tracing; \
                 lower it in /etc/sysctl.d and reboot",
            ),
            Self::Yama(scope) => write!(
                f,
                "Yama's kernel.yama.ptrace_scope is {scope}; \
                 run hotfix with sudo, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`"
            ),
            Self::Policy => f.write_str(
                "it has a group or capabilities that you lack, or a security policy forbids it; \
                 run hotfix with sudo, and in a container add CAP_SYS_PTRACE",
            ),
        }
    }
}

impl fmt::Display for CallFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fault { signal, pc } => {
                write!(f, "faulted ({} at {pc})", Signal::try_from(*signal).map_or("a signal", Signal::as_str))
            }
            Self::Aborted => f.write_str("aborted"),
            Self::Exited => f.write_str("tried to exit"),
            Self::TimedOut(limit) => write!(f, "overran the timeout of {limit:?}"),
        }
    }
}
