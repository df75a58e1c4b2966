//! Running a script on a stopped thread, and giving the thread back exactly as it was.

use crate::conduct::FAULTS;
use crate::ptrace::{Event, Tracee};
use crate::seccomp::{self, Planned};
use crate::status::Status;
use crate::stub::{self, Frame, Saved, Stub, header};
use crate::tracer::Deadline;
use crate::{Address, CallFailure, Error, Results, Script, Stopped, Syscall, Tracer, fail_point, restart};
use anyhow::{Result, bail};
use libc::user_regs_struct;
use std::time::Duration;

/// Only a frozen or starved thread takes this long over a script that calls no library.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often an overdue call is given a little longer to leave code that takes locks.
const REPRIEVES: u32 = 200;
const USER_CODE_SEGMENT: u64 = 0x33;

impl Tracer {
    /// Does the slow part of a first borrow, so that no thread is held meanwhile.
    pub fn prepare_to_borrow(&self) -> Result<()> {
        self.stub().map(drop)
    }

    pub(crate) fn stub(&self) -> Result<&Stub> {
        if let Some(stub) = self.stub.get() {
            return Ok(stub);
        }
        // The stub and the trampolines return to places that no call has come from.
        if Status::of(self.process().pid()).is_ok_and(|status| status.has_shadow_stack()) {
            return Err(Error::unsafe_to_enter("it runs with a shadow stack (CET)", "restart it with the fix"));
        }
        let stub = Stub::install(self.process(), &self.known_mappings()?)?;
        fail_point("stub-written");
        Ok(self.stub.get_or_init(|| stub))
    }
}

impl Stopped<'_> {
    /// Runs `script` on this thread, which is then stopped as before.
    pub fn run(&mut self, script: &Script) -> Result<Results> {
        let process = self.tracer.process();
        self.borrow(script).and_then(|borrowed| borrowed.finish()).map_err(|error| process.explain(error))
    }

    fn borrow<'b>(&'b mut self, script: &'b Script) -> Result<Borrowed<'b>> {
        let (tracer, tracee) = (self.tracer, self.tracee);
        let stub = tracer.stub()?;
        // A thread that is in the stub belongs to a helper that died, and will soon have restored itself.
        if self.registers.cs != USER_CODE_SEGMENT || stub.code.contains(&self.pc()) {
            return Err(Error::unsafe_to_enter("its threads are not in ordinary 64-bit code", "try again"));
        }
        let calls: Vec<_> = script.syscalls().chain([stub::WAIT, stub::UNBLOCK].map(Planned::any)).collect();
        seccomp::clear(tracee, &calls, script.library.is_some())?;
        self.abort_restartable_sequence()?;
        let saved = Saved {
            registers: *self.registers,
            signal_mask: tracee.signal_mask()?,
            extended_state: if script.has_calls() { tracee.extended_state()? } else { Vec::new() },
        };
        let frame = Frame::at(self.find_room(Frame::len(script, &saved), script.stack_room)?, script);
        tracer.process().write(frame.start, &frame.encode(&saved))?;
        fail_point("frame-written");
        let registers = &mut *self.registers;
        Ok(Borrowed { tracer, tracee, stub, script, frame, saved, registers, failure: None, restart_lost: false })
    }

    /// The kernel aborts a critical section only if it finds the pc inside, and we are about to move that.
    fn abort_restartable_sequence(&mut self) -> Result<()> {
        let process = self.tracer.process();
        let section = self.tracee.rseq_area().and_then(|area| process.read_address(area + 8).ok());
        let Some(section) = section.filter(|section| !section.is_null()) else { return Ok(()) };
        let (start, len) = (process.read_address(section + 8)?, process.read_u64(section + 16)?);
        if self.pc() - start < len { self.set_pc(process.read_address(section + 24)?) } else { Ok(()) }
    }
}

/// A thread whose frame is written. From its first change on, the stub can restore it unaided.
struct Borrowed<'b> {
    tracer: &'b Tracer,
    tracee: Tracee,
    stub: &'b Stub,
    script: &'b Script,
    frame: Frame<'b>,
    saved: Saved,
    /// The [`Stopped`]'s record of the registers.
    registers: &'b mut user_regs_struct,
    failure: Option<CallFailure>,
    /// Whether a library call has overwritten the kernel's note of how to resume the thread's sleep.
    restart_lost: bool,
}

impl Borrowed<'_> {
    fn finish(mut self) -> Result<Results> {
        self.start()?;
        let outcome = self.supervise();
        if !self.exits().is_empty() {
            let _ = self.tracee.set_breakpoints(&[]);
        }
        let completed = outcome?;
        fail_point("script-ran");
        let results = self.frame.read_results(self.tracer.process());
        self.restore()?;
        match self.failure {
            Some(failure) => bail!(Error::Call(failure)),
            None if completed => self.script.check_stack(results?),
            None => bail!(Error::Stuck(self.tracee.0)),
        }
    }

    fn start(&mut self) -> Result<()> {
        self.jump(self.stub.code.start, 0)?;
        fail_point("registers-set");
        let faults = FAULTS.iter().filter(|_| self.script.has_calls());
        self.tracee.set_signal_mask(faults.fold(!0, |mask, signal| mask & !(1 << (signal - 1))))?;
        fail_point("signals-blocked");
        if !self.exits().is_empty() {
            // `exit` runs destructors long before its system call. Where there are no debug
            // registers, catching that call still keeps the process.
            let _ = self.tracee.set_breakpoints(self.exits());
        }
        self.resume(0);
        fail_point("script-started");
        Ok(())
    }

    fn jump(&self, to: Address, rax: u64) -> Result<()> {
        // The trap, direction, nested-task and alignment-check flags.
        const ODD_FLAGS: u64 = 1 << 8 | 1 << 10 | 1 << 14 | 1 << 18;
        let (frame, original) = (self.frame.start.0, self.saved.registers);
        let eflags = original.eflags & !ODD_FLAGS;
        // With no call number in `orig_rax`, the kernel neither makes nor restarts one.
        let registers = user_regs_struct { rip: to.0, rsp: frame, rbp: frame, rax, orig_rax: !0, eflags, ..original };
        Ok(self.tracee.set_registers(registers)?)
    }

    /// Only library code is watched call by call: each stop may cost the thread its turn on a processor.
    fn resume(&self, signal: i32) {
        self.tracee.resume(signal, self.script.library.is_some() && self.is_running());
    }

    fn is_running(&self) -> bool {
        self.tracer.process().read_u64(self.frame.start + header::STATE).is_ok_and(|state| state == stub::RUNNING)
    }

    /// Follows the thread until it is stopped where it can be restored. False if it never started.
    fn supervise(&mut self) -> Result<bool> {
        let (mut deadline, mut reprieves) = (Deadline::after(self.timeout()), REPRIEVES);
        loop {
            let (event, overdue) = (self.next_event(deadline)?, deadline.has_passed());
            if event == Event::Gone {
                bail!(Error::Exited(self.tracer.process().pid()));
            }
            let now = self.tracee.registers()?;
            let pc = Address(now.rip);
            let mut signal = if let Event::Signal(signal) = event { signal } else { 0 };
            match event {
                Event::Stop if self.stub.waiting.contains(&pc) => return Ok(true),
                Event::Stop if !self.is_running() => {
                    *self.registers = restart::unfailed(now).unwrap_or(now);
                    self.tracee.set_registers(*self.registers)?;
                    bail!("thread {} went on by itself, because hotfix was held up; try again", self.tracee.0);
                }
                Event::Stop if overdue && pc == self.stub.code.start => return Ok(false),
                Event::Stop if overdue && (!self.is_in_call(&now) || reprieves > 0 && !self.may_cut_short(&now)) => {
                    reprieves = reprieves.saturating_sub(1);
                    deadline = Deadline::after(Duration::from_micros(200));
                }
                _ if self.is_running() => {
                    if let Some(failure) = self.judge(event, &now, deadline)? {
                        self.cancel_call(failure)?;
                        (signal, deadline) = (0, Deadline::after(PATIENCE));
                    }
                }
                _ => self.tracee.interrupt(),
            }
            self.resume(signal);
        }
    }

    /// Waits for the thread to stop, and makes it when it has finished or is overdue.
    fn next_event(&self, deadline: Deadline) -> Result<Event> {
        let news = || self.tracee.poll().map(Some).or_else(|| (!self.is_running()).then_some(None));
        if let Some(event) = self.tracer.wait_until(deadline, news).flatten().filter(|_| !deadline.has_passed()) {
            return Ok(event);
        }
        self.tracee.interrupt();
        let event = self.tracer.wait_until(Deadline::after(PATIENCE), || self.tracee.poll());
        Ok(event.ok_or(Error::Stuck(self.tracee.0))?)
    }

    fn is_in_call(&self, now: &user_regs_struct) -> bool {
        let step = self.tracer.process().read_address(self.frame.start + header::STEP);
        !self.stub.code.contains(&Address(now.rip)) && step.is_ok_and(|step| self.frame.is_call(step))
    }

    fn may_cut_short(&self, now: &user_regs_struct) -> bool {
        let mut delicate = self.script.library.iter().flat_map(|library| &library.delicate);
        let waits = restart::interrupted_call(now).is_some() || restart::unfailed(*now).is_some();
        waits || !delicate.any(|code| code.contains(&Address(now.rip)))
    }

    /// Whether what has stopped the thread means that the call in progress has failed.
    fn judge(&mut self, event: Event, now: &user_regs_struct, deadline: Deadline) -> Result<Option<CallFailure>> {
        let pc = Address(now.rip);

        self.restart_lost |= now.rax as i64 == restart::ERESTART_RESTARTBLOCK;
        Ok(match event {
            Event::Signal(libc::SIGTRAP) if self.exits().contains(&pc) => Some(CallFailure::Exited),
            Event::Signal(libc::SIGABRT) => Some(CallFailure::Aborted),
            // A code that is not positive means that some process sent it.
            Event::Signal(signal) if FAULTS.contains(&signal) && self.tracee.signal_info()?.si_code > 0 => {
                Some(CallFailure::Fault { signal, pc })
            }
            // This is how a stop at the entry differs from one at the exit.
            Event::Syscall if now.rax as i64 == -i64::from(libc::ENOSYS) => self.judge_syscall(now, deadline)?,
            Event::Stop if self.is_in_call(now) && deadline.has_passed() => Some(CallFailure::TimedOut(self.timeout())),
            _ => None,
        })
    }

    fn judge_syscall(&mut self, now: &user_regs_struct, deadline: Deadline) -> Result<Option<CallFailure>> {
        let call = Syscall::of(now);
        // The kernel would forget how to resume the thread's own sleep, so we do the sleeping.
        if let Some(time) = call.sleep_time(self.tracer.process()) {
            self.tracer.sleep(time.min(deadline.left()));
            self.tracee.set_registers(user_regs_struct { orig_rax: !0, rax: 0, ..*now })?;
            return Ok(deadline.has_passed().then_some(CallFailure::TimedOut(self.timeout())));
        }
        self.restart_lost |= call.number == libc::SYS_clock_nanosleep;
        Ok(call.fatality(self.tracee.0, Address(now.rip)))
    }

    fn exits(&self) -> &[Address] {
        self.script.library.as_ref().map_or(&[], |library| &library.exits)
    }

    fn timeout(&self) -> Duration {
        self.script.library.as_ref().map_or(PATIENCE, |library| library.timeout)
    }

    /// Makes the call return at once. The script's later system calls still run, to clean up.
    fn cancel_call(&mut self, failure: CallFailure) -> Result<()> {
        self.failure.get_or_insert(failure);
        self.tracer.process().write(self.frame.start + header::CANCELLED, &[1])?;
        self.jump(self.stub.returned, -i64::from(libc::ECANCELED) as u64)
    }

    /// The registers come last: until then, the stub can do it all again.
    fn restore(&mut self) -> Result<()> {
        if !self.saved.extended_state.is_empty() {
            self.tracee.set_extended_state(&mut self.saved.extended_state)?;
        }
        self.tracee.set_signal_mask(self.saved.signal_mask)?;
        fail_point("signals-unblocked");
        if self.restart_lost {
            let interrupted = user_regs_struct { rax: -libc::EINTR as u64, ..*self.registers };
            *self.registers = restart::afresh(self.tracer.process(), *self.registers).unwrap_or(interrupted);
        }
        self.tracee.set_registers(*self.registers)?;
        fail_point("registers-restored");
        Ok(())
    }
}
