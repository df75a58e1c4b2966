//! A thread that is held still.

use crate::ptrace::Tracee;
use crate::restart::{self, ERESTART_RESTARTBLOCK};
use crate::{Address, Syscall, Tid, Tracer, seccomp, transfer};
use anyhow::Result;
use libc::user_regs_struct;
use std::time::Instant;

/// Dropping it lets the thread go on, with the system call that it was in.
pub struct Stopped<'t> {
    pub(crate) tracer: &'t Tracer,
    pub(crate) tracee: Tracee,
    /// What the thread will go on with. Boxed, as thousands of threads may be moved about.
    pub(crate) registers: Box<user_regs_struct>,
    /// Whether the stop has cut short a transfer, which the thread is to finish.
    cut_short: bool,
    since: Instant,
}

impl<'t> Stopped<'t> {
    /// `None` if the thread has just been killed.
    pub(crate) fn new(tracer: &'t Tracer, tracee: Tracee, asked: Instant) -> Option<Self> {
        let mut registers = tracee.registers().ok()?;
        // A running thread loses no time until it stops; a sleeper cannot answer from when it is woken.
        let mut since = Instant::now();
        // Both changes are made at once, so that they hold if we are killed.
        if let Some(restarting) = restart::unfailed(registers) {
            registers = restarting;
            tracee.set_registers(registers).ok()?;
        }
        if restart::interrupted_call(&registers).is_some() {
            since = asked;
            if registers.rax as i64 == ERESTART_RESTARTBLOCK && !seccomp::allows_restart(tracee, &registers) {
                registers = restart::afresh(tracer.process(), registers).unwrap_or(registers);
                tracee.set_registers(registers).ok()?;
            }
        }
        transfer::clear_interruption(tracer.process(), &registers);
        let mut has_ended = false;
        if let Some(unwrapped) = transfer::unwrapped(tracer, &registers) {
            (registers, has_ended) = unwrapped;
            tracee.set_registers(registers).ok()?;
        }
        let cut_short = !has_ended && transfer::is_cut_short(tracer.process(), tracee.0, &registers);
        Some(Self { tracer, tracee, registers: Box::new(registers), cut_short, since })
    }

    pub fn tid(&self) -> Tid {
        self.tracee.0
    }

    pub fn registers(&self) -> &user_regs_struct {
        &self.registers
    }

    /// In a system call, this is just past the `syscall` instruction, which the thread will run again.
    pub fn pc(&self) -> Address {
        Address(self.registers.rip)
    }

    pub fn sp(&self) -> Address {
        Address(self.registers.rsp)
    }

    pub fn thread_pointer(&self) -> Address {
        Address(self.registers.fs_base)
    }

    /// The system call that the thread was waiting in.
    pub fn syscall(&self) -> Option<Syscall> {
        restart::interrupted_call(&self.registers)
    }

    pub fn set_pc(&mut self, pc: Address) -> Result<()> {
        self.registers.rip = pc.0;
        self.tracee.set_registers(*self.registers).map_err(|error| self.tracer.process().explain(error.into()))
    }
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        if self.cut_short {
            // Without room for that, the short count is at least a true one.
            let _ = self.continue_transfer();
        }
        if self.tracee.detach().is_err() {
            // It is being killed, or never came back from a script.
            self.tracer.release_when_stopped(self.tracee);
        }
        self.tracer.record_pause(self.since.elapsed());
    }
}
