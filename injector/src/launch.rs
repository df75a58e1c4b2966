//! Becomes another program, which is held at its `main` while work is done on it.
//!
//! A helper traces it that far, then parks it, untraced, in a `pause` at its entry point, whose code has done its job.
//! To the work it is thus a sleeping process like any other.

use crate::access::HELPER_NAME;
use crate::ptrace::{Event, Tracee, wait_for_news};
use crate::status::Status;
use crate::{Address, Pid, Process};
use anyhow::{Context, Result, anyhow, bail, ensure};
use iced_x86::code_asm::CodeAssembler;
use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, fork};
use std::convert::Infallible;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// systemd starts services with SIGPIPE ignored, and a shell does not. Rust's runtime ignores it before `main` and
/// restores the default at `exec`, so the program's own share is noted before either.
static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        IGNORED_SIGPIPE.store(crate::helper::is_ignored(Signal::SIGPIPE), Relaxed);
    }
    note
};

/// The caller must have only one thread. The closures run in other processes. If `find_main` or `work` fails, the
/// program exits, with the status that `fail` returns.
pub fn exec_and_hold(
    command: &mut Command,
    find_main: impl Fn(&Process) -> Result<Address>,
    work: impl FnOnce(&Process) -> Result<()>,
    fail: impl Fn(anyhow::Error) -> u8,
) -> Result<Infallible> {
    let (pid, (mut to_helper, to_program)) = (unistd::getpid().as_raw(), UnixStream::pair()?);
    let serve = || match seize(pid, to_program) {
        Ok(tracee) => hold(tracee, find_main, work, fail),
        Err(error) => _ = fail(error),
    };
    // The helper is a grandchild, so that the program finds no child that it did not start.
    _ = waitpid(spawn(|| spawn(|| (serve(), 0).1).map_or(1, |_| 0))?, None);
    let mut greet = || {
        let mut helper = [0; 4];
        to_helper.read_exact(&mut helper)?;
        // SAFETY: the call takes no pointer. It fails only where there is no Yama, and lapses when the helper exits.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, Pid::from_ne_bytes(helper), 0, 0, 0) };
        to_helper.write_all(&[0])?;
        to_helper.read_exact(&mut [0])
    };
    greet().ok().context("the program was not started, because it could not have been patched")?;
    let handler = if IGNORED_SIGPIPE.load(Relaxed) { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: nothing is forked, and no handler is installed.
    unsafe { command.pre_exec(move || Ok(signal(Signal::SIGPIPE, handler).map(drop)?)) };
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Runs `body` in a child, whose exit status it gives.
fn spawn(body: impl FnOnce() -> u8) -> Result<unistd::Pid> {
    // SAFETY: there is only one thread.
    match unsafe { fork() }.context("cannot start a helper")? {
        ForkResult::Parent { child } => Ok(child),
        // SAFETY: it never returns into frames that belong to the parent.
        ForkResult::Child => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(body)).unwrap_or(1).into()) },
    }
}

/// Begins to trace `pid` once it has allowed that, and before it calls `exec`.
fn seize(pid: Pid, mut program: UnixStream) -> Result<Tracee> {
    SigSet::all().thread_block()?;
    // SAFETY: installs no handler. A tracer that ignores SIGCHLD is not told of stops.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    prctl::set_name(HELPER_NAME)?;
    program.write_all(&unistd::getpid().as_raw().to_ne_bytes())?;
    program.read_exact(&mut [0])?;
    let tracee = stop(&Process::open(pid)?)?;
    tracee.resume(0, true);
    program.write_all(&[0])?;
    Ok(tracee)
}

fn stop(process: &Process) -> Result<Tracee> {
    let began = Instant::now();
    let tracee = loop {
        match Tracee::seize(process.pid()) {
            // A daemon's helper may have it for a moment.
            Err(Errno::EPERM) if process.is_alive() && began.elapsed() < Duration::from_secs(10) => {}
            seized => break seized.context("cannot trace the program")?,
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    tracee.interrupt();
    loop {
        match next_event(tracee) {
            Event::Stop => return Ok(tracee),
            Event::Signal(number) => tracee.resume(number, false),
            Event::Syscall | Event::Gone => bail!(crate::Error::Exited(process.pid())),
        }
    }
}

fn next_event(tracee: Tracee) -> Event {
    loop {
        match tracee.poll() {
            Some(event) => return event,
            None => wait_for_news(Duration::from_secs(1)),
        }
    }
}

fn hold(
    tracee: Tracee,
    find_main: impl Fn(&Process) -> Result<Address>,
    work: impl FnOnce(&Process) -> Result<()>,
    fail: impl Fn(anyhow::Error) -> u8,
) {
    let held = || match run_to_main(tracee, find_main) {
        Ok(None) => Ok(()),
        Ok(Some(process)) => {
            let parked = Parked::new(tracee, &process)?;
            // Apart from us, so that the program is not left parked if the work runs out of memory.
            let status = match waitpid(spawn(|| work(&process).map_or_else(&fail, |()| 0))?, None)? {
                WaitStatus::Exited(_, status) => status as u8,
                _ => fail(anyhow!("hotfix was killed while it patched the program")),
            };
            let tracee = stop(&process)?;
            if status == 0 { parked.release(tracee, &process) } else { exit(tracee, status) }
        }
        Err(error) => exit(tracee, fail(error)),
    };
    // It must neither run unpatched nor hang.
    if let Err(error) = held()
        && Status::of(tracee.0).is_ok_and(|status| status.has_memory())
    {
        fail(error);
        _ = kill(unistd::Pid::from_raw(tracee.0), Signal::SIGKILL);
    }
}

/// None if the program ends first. The breakpoint is the processor's, which no child of a constructor inherits.
fn run_to_main(tracee: Tracee, find_main: impl Fn(&Process) -> Result<Address>) -> Result<Option<Process>> {
    let mut goal: Option<(Process, Address)> = None;
    loop {
        let (event, Ok(registers)) = (next_event(tracee), tracee.registers()) else { return Ok(None) };
        match event {
            Event::Syscall if registers.orig_rax == libc::SYS_execve as u64 && registers.rax == 0 => {
                let process = Process::open(tracee.0)?;
                ensure!(
                    unistd::geteuid().is_root() || process.auxiliary(libc::AT_SECURE)? != Some(1),
                    "the program is setuid or has capabilities, which it would lose; run hotfix as root"
                );
                let main = find_main(&process)?;
                tracee.set_breakpoints(&[main]).context("cannot set a hardware breakpoint")?;
                goal = Some((process, main));
                tracee.resume(0, true);
            }
            Event::Signal(libc::SIGTRAP) if goal.as_ref().is_some_and(|(_, main)| main.0 == registers.rip) => {
                tracee.set_breakpoints(&[])?;
                return Ok(goal.map(|(process, _)| process));
            }
            Event::Signal(number) => tracee.resume(number, true),
            Event::Syscall | Event::Stop => tracee.resume(0, true),
            Event::Gone => return Ok(None),
        }
    }
}

/// What parking displaces.
struct Parked {
    registers: user_regs_struct,
    signal_mask: u64,
    entry: Address,
    code: Vec<u8>,
}

impl Parked {
    fn new(tracee: Tracee, process: &Process) -> Result<Self> {
        let (entry, call) = (entry(process)?, system_call(libc::SYS_pause)?);
        let code = process.read_vec(entry, call.len())?;
        let parked = Self { registers: tracee.registers()?, signal_mask: tracee.signal_mask()?, entry, code };
        // Handlers wait until it is released; a signal that would end it does so at once.
        let handled = Status::of(tracee.0)?.text("SigCgt").and_then(|bits| u64::from_str_radix(bits, 16).ok());
        tracee.set_signal_mask(parked.signal_mask | handled.unwrap_or(!0))?;
        divert(tracee, process, &call, 0)?;
        Ok(parked)
    }

    fn release(&self, tracee: Tracee, process: &Process) -> Result<()> {
        process.write(self.entry, &self.code)?;
        tracee.set_registers(self.registers)?;
        tracee.set_signal_mask(self.signal_mask)?;
        Ok(tracee.detach()?)
    }
}

fn exit(tracee: Tracee, status: u8) -> Result<()> {
    divert(tracee, &Process::open(tracee.0)?, &system_call(libc::SYS_exit_group)?, status.into())
}

fn entry(process: &Process) -> Result<Address> {
    process.auxiliary(libc::AT_ENTRY)?.map(Address).context("the program has no entry point")
}

/// Code that makes one system call for ever.
fn system_call(number: i64) -> Result<Vec<u8>> {
    let mut code = CodeAssembler::new(64)?;
    let mut again = code.create_label();
    code.set_label(&mut again)?;
    code.mov(iced_x86::code_asm::eax, number as u32)?;
    code.syscall()?;
    code.jmp(again)?;
    Ok(code.assemble(0)?)
}

/// Lets the thread go, to run `code` at the entry point.
fn divert(tracee: Tracee, process: &Process, code: &[u8], argument: u64) -> Result<()> {
    let entry = entry(process)?;
    process.write(entry, code)?;
    // With no call's number in `orig_rax`, the kernel restarts none. With no frame pointer, a stack walk ends here.
    tracee.set_registers(user_regs_struct {
        rip: entry.0,
        rdi: argument,
        rbp: 0,
        orig_rax: !0,
        ..tracee.registers()?
    })?;
    Ok(tracee.detach()?)
}
