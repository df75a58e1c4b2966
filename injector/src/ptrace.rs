//! The raw requests. nix's wrappers lose real-time signals, and lack several of the requests.

use crate::{Address, Tid};
use libc::{c_uint, siginfo_t, sock_filter, user_regs_struct};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::time::TimeSpec;
use std::mem::{offset_of, zeroed};
use std::ptr::null_mut;
use std::time::Duration;

const PTRACE_SECCOMP_GET_FILTER: c_uint = 0x420c;
const NT_X86_XSTATE: usize = 0x202;

/// Without the first, a system-call stop becomes a SIGTRAP if we die. Without the second, a main
/// thread that exits before the others is never reported.
const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXIT;

/// What a traced thread has to report.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Event {
    /// It stopped for us, or for job control.
    Stop,
    /// It is about to take this signal.
    Signal(i32),
    /// It enters or leaves a system call.
    Syscall,
    /// It has exited, and is no longer traced.
    Gone,
}

/// A thread that this process traces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tracee(pub Tid);

impl Tracee {
    /// For requests that touch none of our memory.
    fn command(self, request: c_uint, address: usize, data: usize) -> nix::Result<()> {
        // SAFETY: the kernel takes both arguments as plain numbers.
        Errno::result(unsafe { libc::ptrace(request, self.0, address, data) }).map(drop)
    }

    /// # Safety
    /// `data` must be large enough for what `request` reads or writes there.
    unsafe fn transfer<T>(self, request: c_uint, address: usize, data: *mut T) -> nix::Result<usize> {
        // SAFETY: by the caller's promise.
        Errno::result(unsafe { libc::ptrace(request, self.0, address, data) }).map(|count| count as usize)
    }

    /// # Safety
    /// `T` must be the plain C structure that `request` fills in.
    unsafe fn get<T>(self, request: c_uint) -> nix::Result<T> {
        // SAFETY: by the caller's promise. Requests that take a size take it as their address.
        unsafe {
            let mut value = zeroed();
            self.transfer::<T>(request, size_of::<T>(), &mut value).map(|_| value)
        }
    }

    pub fn seize(tid: Tid) -> nix::Result<Self> {
        Self(tid).command(libc::PTRACE_SEIZE, 0, OPTIONS as usize).map(|()| Self(tid))
    }

    /// If this fails the thread is exiting, which `poll` will report.
    pub fn interrupt(self) {
        let _ = self.command(libc::PTRACE_INTERRUPT, 0, 0);
    }

    /// If this fails the thread has been killed, which `poll` will report.
    pub fn resume(self, signal: i32, stop_at_syscalls: bool) {
        let request = if stop_at_syscalls { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT };
        let _ = self.command(request, 0, signal as usize);
    }

    pub fn detach(self) -> nix::Result<()> {
        self.command(libc::PTRACE_DETACH, 0, 0)
    }

    /// Leaves a stop unconsumed: the kernel then still delivers its signal if we die.
    pub fn poll(self) -> Option<Event> {
        let Ok(info) = self.wait(libc::WNOWAIT) else { return Some(Event::Gone) };
        // SAFETY: `waitid` fills in these fields, or leaves them zero.
        let (reporter, status) = unsafe { (info.si_pid(), info.si_status()) };
        if reporter == 0 {
            return None;
        }
        if info.si_code != libc::CLD_TRAPPED {
            let _ = self.wait(0);
            return Some(Event::Gone);
        }
        match status >> 8 {
            libc::PTRACE_EVENT_STOP => Some(Event::Stop),
            libc::PTRACE_EVENT_EXIT => self.detach().ok().map(|()| Event::Gone),
            _ if status == libc::SIGTRAP | 0x80 => Some(Event::Syscall),
            _ => Some(Event::Signal(status)),
        }
    }

    fn wait(self, flags: i32) -> nix::Result<siginfo_t> {
        let flags = flags | libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::__WALL;
        // SAFETY: all zeros is a valid `siginfo_t`, which is all that the call writes.
        unsafe {
            let mut info = zeroed();
            Errno::result(libc::waitid(libc::P_PID, self.0 as libc::id_t, &mut info, flags)).map(|_| info)
        }
    }

    pub fn registers(self) -> nix::Result<user_regs_struct> {
        // SAFETY: the request's own structure.
        unsafe { self.get(libc::PTRACE_GETREGS) }
    }

    pub fn set_registers(self, mut registers: user_regs_struct) -> nix::Result<()> {
        // SAFETY: the request's own structure.
        unsafe { self.transfer(libc::PTRACE_SETREGS, 0, &mut registers) }.map(drop)
    }

    pub fn signal_info(self) -> nix::Result<siginfo_t> {
        // SAFETY: the request's own structure.
        unsafe { self.get(libc::PTRACE_GETSIGINFO) }
    }

    pub fn signal_mask(self) -> nix::Result<u64> {
        // SAFETY: the kernel's signal set is one word.
        unsafe { self.get(libc::PTRACE_GETSIGMASK) }
    }

    pub fn set_signal_mask(self, mut mask: u64) -> nix::Result<()> {
        // SAFETY: the kernel's signal set is one word.
        unsafe { self.transfer(libc::PTRACE_SETSIGMASK, size_of::<u64>(), &mut mask) }.map(drop)
    }

    /// The floating-point and vector registers, as `xrstor` takes them.
    pub fn extended_state(self) -> nix::Result<Vec<u8>> {
        let mut state = vec![0; 16 << 10];
        let len = self.transfer_extended_state(libc::PTRACE_GETREGSET, &mut state)?;
        state.truncate(len);
        Ok(state)
    }

    pub fn set_extended_state(self, state: &mut [u8]) -> nix::Result<()> {
        self.transfer_extended_state(libc::PTRACE_SETREGSET, state).map(drop)
    }

    fn transfer_extended_state(self, request: c_uint, state: &mut [u8]) -> nix::Result<usize> {
        let mut vector = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        // SAFETY: the kernel stays within the buffer that the vector describes.
        unsafe { self.transfer(request, NT_X86_XSTATE, &mut vector) }.map(|_| vector.iov_len)
    }

    /// Where the thread's `struct rseq` is, if it has one and the kernel (5.13 or later) tells.
    pub fn rseq_area(self) -> Option<Address> {
        // SAFETY: the request's own structure.
        let found = unsafe { self.get::<libc::ptrace_rseq_configuration>(libc::PTRACE_GET_RSEQ_CONFIGURATION) };
        Some(Address(found.ok()?.rseq_abi_pointer)).filter(|area| !area.is_null())
    }

    /// Fails with `ENOENT` past the last filter.
    pub fn seccomp_filter(self, index: usize) -> nix::Result<Vec<sock_filter>> {
        let mut program = Vec::with_capacity(libc::BPF_MAXINSNS as usize);
        // SAFETY: no filter is longer than `BPF_MAXINSNS`, and the result counts what was written.
        unsafe {
            let len = self.transfer(PTRACE_SECCOMP_GET_FILTER, index, program.as_mut_ptr())?;
            program.set_len(len);
        }
        Ok(program)
    }

    /// Lasts until the thread is detached.
    pub fn suspend_seccomp(self) -> nix::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS, 0, (OPTIONS | libc::PTRACE_O_SUSPEND_SECCOMP) as usize)
    }

    /// Makes the thread trap when it reaches one of the first four `places`, and nowhere else.
    pub fn set_breakpoints(self, places: &[Address]) -> nix::Result<()> {
        let set = |register: usize, value| {
            self.command(libc::PTRACE_POKEUSER, offset_of!(libc::user, u_debugreg) + 8 * register, value)
        };
        let mut control = 0;
        for (register, place) in places.iter().take(4).enumerate() {
            set(register, place.0 as usize)?;
            control |= 1 << (2 * register);
        }
        set(7, control)
    }
}

/// Sleeps until some traced thread has news, or for `time`. SIGCHLD must be blocked.
pub(crate) fn wait_for_news(time: Duration) {
    let news = SigSet::from(Signal::SIGCHLD);
    // SAFETY: both pointers are valid for the call, and no details are asked for.
    unsafe { libc::sigtimedwait(news.as_ref(), null_mut(), TimeSpec::from(time).as_ref()) };
}

/// The head of a thread's list of robust futexes.
pub(crate) fn robust_list(tid: Tid) -> Option<Address> {
    let (mut head, mut len) = (0u64, 0usize);
    // SAFETY: the call writes one word through each pointer.
    (unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &mut head, &mut len) } == 0).then_some(Address(head))
}

/// Whether `tid` is a thread of `pid`; an id that has been freed may be given to any process.
pub(crate) fn is_thread_of(pid: Tid, tid: Tid) -> bool {
    // SAFETY: signal zero is never sent.
    Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, 0) }) != Err(Errno::ESRCH)
}

/// Makes a system call with arguments that no call accepts, to see what our own seccomp filter does.
pub(crate) fn rehearse(number: i64) {
    // SAFETY: all ones is no valid pointer, descriptor, length or set of flags.
    unsafe { libc::syscall(number, -1i64, -1i64, -1i64, -1i64, -1i64, -1i64) };
}
