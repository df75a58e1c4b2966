//! Getting a borrowed thread's system calls past its seccomp filters: prove that they pass, else
//! suspend the filters, else refuse.

use crate::ptrace::{self, Tracee};
use crate::status::Status;
use crate::{Error, Stop, Tid, Tracer, restart};
use anyhow::Result;
use libc::{sock_filter, user_regs_struct};
use nix::errno::Errno;
use std::fs;
use std::time::Duration;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// A system call that will be made. `None` stands for an argument that is not known beforehand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Planned {
    pub number: i64,
    pub arguments: [Option<u64>; 6],
}

impl Planned {
    pub fn any(number: i64) -> Self {
        Self { number, arguments: [None; 6] }
    }

    /// The 32 bits at `offset` in `struct seccomp_data`.
    fn field(&self, offset: u32) -> Option<u32> {
        match offset {
            0 => Some(self.number as u32),
            4 => Some(AUDIT_ARCH_X86_64),
            _ => {
                self.arguments.get(offset.checked_sub(16)? as usize / 8)?.map(|word| (word >> (offset % 8 * 8)) as u32)
            }
        }
    }
}

/// Makes sure that `calls` cannot harm the thread. `open_ended` says that it may make others too.
pub(crate) fn clear(tracee: Tracee, calls: &[Planned], open_ended: bool) -> Result<()> {
    let status = Status::of(tracee.0)?;
    if !is_filtered(&status) || (!open_ended && proves(tracee, calls)) || tracee.suspend_seccomp().is_ok() {
        return Ok(());
    }
    if has_only_our_filters(tracee.0, &status) {
        // If the filter kills for one of these, it kills this helper, before the thread is changed.
        calls.iter().for_each(|call| ptrace::rehearse(call.number));
        return Ok(());
    }
    Err(Error::unsafe_to_enter(
        "its seccomp filter might kill it for the system calls that hotfix needs",
        "run hotfix as root, outside any container or sandbox, so that it can read or suspend the filter",
    ))
}

impl Tracer {
    /// Whether every thread may make this system call, with any arguments, long after we have gone.
    pub fn allows(&self, number: i64, timeout: Duration) -> Result<bool> {
        for tid in self.process().threads()? {
            let Some(status) = Status::of(tid).ok().filter(is_filtered) else { continue };
            if has_only_our_filters(tid, &status) {
                ptrace::rehearse(number);
                continue;
            }
            match self.stop(tid, timeout)? {
                Stop::Stopped(thread) if proves(thread.tracee, &[Planned::any(number)]) => {}
                Stop::Gone => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

/// Whether the thread may call `restart_syscall`, which few hand-written filters think of.
pub(crate) fn allows_restart(tracee: Tracee, registers: &user_regs_struct) -> bool {
    let arguments = restart::interrupted_call(registers).map_or([None; 6], |call| call.arguments.map(Some));
    Status::of(tracee.0).is_ok_and(|status| {
        !is_filtered(&status)
            || proves(tracee, &[Planned { number: libc::SYS_restart_syscall, arguments }])
            || has_only_our_filters(tracee.0, &status)
    })
}

fn is_filtered(status: &Status) -> bool {
    status.number::<u32>("Seccomp") != 0
}

/// A container's runtime puts one profile on every process that it starts, and there no filter can
/// be read. A thread of our container with as many filters as we and its first process has no other.
fn has_only_our_filters(tid: Tid, status: &Status) -> bool {
    let count = |status: &Status| status.nth::<u32>("Seccomp_filters", 0).filter(|&count| count > 0);
    let same_count = |pid| Status::of(pid).is_ok_and(|other| count(&other).is_some_and(|n| Some(n) == count(status)));
    let namespace = |who: &str| fs::read_link(format!("/proc/{who}/ns/pid")).ok();
    same_count(std::process::id() as Tid) && same_count(1) && namespace("self") == namespace(&tid.to_string())
}

fn proves(tracee: Tracee, calls: &[Planned]) -> bool {
    let mut index = 0;
    loop {
        match tracee.seccomp_filter(index) {
            Ok(filter) if calls.iter().all(|call| passes(&filter, call)) => index += 1,
            Ok(_) => return false,
            Err(errno) => return errno == Errno::ENOENT && index > 0,
        }
    }
}

fn passes(filter: &[sock_filter], call: &Planned) -> bool {
    let action = evaluate(filter, call).map(|verdict| verdict & libc::SECCOMP_RET_ACTION_FULL);
    matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG))
}

/// Runs a classic BPF program, as far as the instructions that filter generators emit. `None` if it
/// uses another, or reads what is not known.
fn evaluate(filter: &[sock_filter], call: &Planned) -> Option<u32> {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};
    let (mut next, mut accumulator) = (0, 0);
    loop {
        let &sock_filter { code, jt, jf, k } = filter.get(next)?;
        let branch = |taken| usize::from(if taken { jt } else { jf });
        next += 1;
        match (u32::from(code) & 7, u32::from(code) & !7) {
            (BPF_LD, BPF_ABS) => accumulator = call.field(k)?,
            (BPF_ALU, BPF_AND) => accumulator &= k,
            (BPF_JMP, BPF_JA) => next += k as usize,
            (BPF_JMP, BPF_JEQ) => next += branch(accumulator == k),
            (BPF_JMP, BPF_JGT) => next += branch(accumulator > k),
            (BPF_JMP, BPF_JGE) => next += branch(accumulator >= k),
            (BPF_JMP, BPF_JSET) => next += branch(accumulator & k != 0),
            (BPF_RET, libc::BPF_K) => return Some(k),
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use libc::*;

    #[test]
    fn proves_only_what_the_known_arguments_decide() {
        let op = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
        let no_executable_mappings = [
            op(BPF_LD | BPF_ABS, 0, 0, 0),
            op(BPF_JMP | BPF_JEQ, SYS_mmap as u32, 0, 2),
            op(BPF_LD | BPF_ABS, 32, 0, 0),
            op(BPF_JMP | BPF_JSET, PROT_EXEC as u32, 1, 0),
            op(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
            op(BPF_RET, SECCOMP_RET_ERRNO | 1, 0, 0),
        ];
        let mmap = |protection| Planned { number: SYS_mmap, arguments: [None, None, protection, None, None, None] };
        assert!(passes(&no_executable_mappings, &Planned::any(SYS_close)));
        assert!(passes(&no_executable_mappings, &mmap(Some(PROT_READ as u64))));
        assert!(!passes(&no_executable_mappings, &mmap(Some(PROT_EXEC as u64))));
        assert!(!passes(&no_executable_mappings, &mmap(None)));
    }
}
