//! How a system call that a stop has interrupted carries on.

use crate::{Address, Process, Syscall};
use libc::user_regs_struct;

// The kernel's own results for an interrupted call. No program ever sees them.
const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
/// Starts the call afresh, unless a signal handler runs first: then it fails with EINTR.
pub(crate) const ERESTARTNOHAND: i64 = -514;
/// Likewise, but through `restart_syscall`, which knows how much of a timeout is left.
pub(crate) const ERESTART_RESTARTBLOCK: i64 = -516;

const SYSCALL_LENGTH: u64 = 2;

/// What a stop costs a thread, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cost {
    /// It sleeps in a call that carries on as if nothing had happened.
    Nothing,
    /// It sleeps, but the stop may show: mostly as a timeout that begins again.
    Slight,
    /// It has work to do.
    Delay,
    /// It is in uninterruptible sleep, and would stop only later.
    Stuck,
}

impl Syscall {
    pub(crate) fn of(&user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. }: &user_regs_struct) -> Self {
        Self { number: orig_rax as i64, arguments: [rdi, rsi, rdx, r10, r8, r9] }
    }

    pub(crate) fn cost_of_stop(self) -> Cost {
        use libc::*;
        let [_, second, third, fourth, ..] = self.arguments;
        match self.number {
            _ if self.is_transfer() => Cost::Delay,
            SYS_epoll_wait | SYS_epoll_pwait if (fourth as i32) < 0 => Cost::Nothing,
            SYS_rt_sigtimedwait if third == 0 => Cost::Nothing,
            // A SIGCHLD that would be discarded is queued while its thread is traced, and wakes another.
            SYS_wait4 | SYS_waitid => Cost::Slight,
            SYS_futex if second & 0x7f == FUTEX_LOCK_PI as u64 => Cost::Delay,
            SYS_futex | SYS_read | SYS_readv | SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_nanosleep
            | SYS_clock_nanosleep | SYS_restart_syscall | SYS_pause | SYS_rt_sigsuspend => Cost::Nothing,
            SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_rt_sigtimedwait | SYS_accept | SYS_accept4
            | SYS_recvfrom | SYS_recvmsg | SYS_io_uring_enter | SYS_semop | SYS_semtimedop | SYS_msgrcv => Cost::Slight,
            _ => Cost::Delay,
        }
    }

    /// Whether it is a wait for something to do, as opposed to a step of some work or a wait for a lock.
    pub fn is_idle_wait(self) -> bool {
        let [_, operation, expected, ..] = self.arguments;
        // glibc's locks hold 2 while they are contended, and musl's a negative number.
        let lock = self.number == libc::SYS_futex
            && operation & 0x7f == libc::FUTEX_WAIT as u64
            && (expected as i32 == 2 || (expected as i32) < -1);
        self.cost_of_stop() < Cost::Delay && !lock
    }
}

/// The call that a stopped thread is in and will carry on with.
pub(crate) fn interrupted_call(registers: &user_regs_struct) -> Option<Syscall> {
    let restarts =
        matches!(registers.rax as i64, ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND | ERESTART_RESTARTBLOCK);
    Some(Syscall::of(registers)).filter(|call| call.number >= 0 && restarts)
}

/// Registers that restart a call which the stop made fail, if it did. Linux does not restart `epoll_wait`,
/// `sigtimedwait`, System V semaphores or sockets with a timeout, though they have done nothing yet. `close` has.
pub(crate) fn unfailed(registers: user_regs_struct) -> Option<user_regs_struct> {
    let number = registers.orig_rax as i64;
    let failed = number >= 0 && number != libc::SYS_close && registers.rax as i64 == -i64::from(libc::EINTR);
    failed.then_some(user_regs_struct { rax: ERESTARTNOHAND as u64, ..registers })
}

/// The registers with which the kernel would send the thread back, were no signal pending.
pub(crate) fn as_resumed(mut registers: user_regs_struct) -> user_regs_struct {
    if let Some(call) = interrupted_call(&registers) {
        let resumes = registers.rax as i64 == ERESTART_RESTARTBLOCK;
        registers.rax = if resumes { libc::SYS_restart_syscall } else { call.number } as u64;
        registers.rip -= SYSCALL_LENGTH;
    }
    registers
}

/// Registers that make the interrupted call again from its start, with no help from the kernel's
/// restart block. `None` if an earlier restart has hidden which call it is.
pub(crate) fn afresh(process: &Process, mut registers: user_regs_struct) -> Option<user_regs_struct> {
    if interrupted_call(&registers).is_none() || registers.rax as i64 != ERESTART_RESTARTBLOCK {
        return Some(registers);
    }
    if registers.orig_rax as i64 == libc::SYS_restart_syscall {
        // `mov eax, NUMBER; syscall`, for the only calls that use the restart block.
        let [0xb8, number, 0, 0, 0, 0x0f, 0x05] = process.read_array(Address(registers.rip) - 7).ok()? else {
            return None;
        };
        let timed = [libc::SYS_poll, libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_futex];
        registers.orig_rax = timed.contains(&number.into()).then_some(number.into())?;
    }
    registers.rax = ERESTARTNOHAND as u64;
    Some(registers)
}
