//! The code that a borrowed thread runs, and the frame on its stack that drives it.
//!
//! The code never varies, so it is written once and is safe to leave. It runs a script's steps, says
//! that it has finished, and waits a moment for the tracer to restore the thread. If none does, it
//! restores the thread itself. It uses no `sigreturn`, which would discard a sleep's restart state.

use crate::script::{Action, Arg, CALL_STACK, FIRST_ERROR, Results, Script};
use crate::{Address, Error, Mapping, Module, PAGE, Process, restart};
use anyhow::Result;
use iced_x86::BlockEncoderOptions;
use iced_x86::code_asm::*;
use libc::user_regs_struct;
use std::ops::{Range, RangeInclusive};

/// The system calls that the stub makes of its own accord.
pub(crate) const WAIT: i64 = libc::SYS_ppoll;
pub(crate) const UNBLOCK: i64 = libc::SYS_rt_sigprocmask;

/// How long the stub waits for a tracer that may have died.
const WAIT_SECONDS: u64 = 1;

/// What [`header::STATE`] holds until the last step has run.
pub(crate) const RUNNING: u64 = u64::from_le_bytes(*b"hotfix..");

/// Offsets in the frame. The steps follow, then the script's data, then the extended state.
pub(crate) mod header {
    pub const STATE: u64 = 0;
    /// The step in progress.
    pub const STEP: u64 = 8;
    pub const STEPS_END: u64 = 16;
    /// Set by the tracer when a call has failed, so that no other is made.
    pub const CANCELLED: u64 = 24;
    pub const ERRNO_FUNCTION: u64 = 32;
    pub const ERRNO_ADDRESS: u64 = 40;
    pub const ERRNO: u64 = 48;
    pub const SIGNAL_MASK: u64 = 56;
    pub const XSTATE_ADDRESS: u64 = 64;
    pub const XSTATE_COMPONENTS: u64 = 72;
    pub const TIMESPEC: u64 = 80;
    /// In the order of [`super::SAVED`], then as `iretq` takes them.
    pub const REGISTERS: u64 = 96;
    pub const SIZE: u64 = REGISTERS + 20 * 8;
}

/// Offsets in a step, which starts with its six arguments and the result that it requires.
mod step {
    pub const STACK: u64 = 56;
    /// A system call's number, or a function's address.
    pub const ACTION: u64 = 64;
    /// A bit for each earlier word that is only a pointer to its value. The result takes its place.
    pub const LINKS: u64 = 72;
    pub const RESULT: u64 = LINKS;
    pub const SIZE: u64 = 80;
}

const SAVED: [AsmRegister64; 15] = [rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15];

/// The stub in a process. It is entered with the frame's address in `rbp` and `rsp`.
#[derive(Clone, Debug)]
pub(crate) struct Stub {
    pub code: Range<Address>,
    /// Where a call returns to, with its result in `rax`.
    pub returned: Address,
    /// Where the thread is when it has run every step, and has not begun to restore itself.
    pub waiting: RangeInclusive<Address>,
    /// Just past the system call that makes the rest of a transfer.
    pub transferred: Address,
}

impl Stub {
    /// Puts the stub into unused bytes of a page of code, unless it is there already.
    pub fn install(process: &Process, mappings: &[Mapping]) -> Result<Self> {
        let (code, [returned, finished, waited, transferred]) = assemble()?;
        let len = code.len() as u64;
        let vdso = mappings
            .iter()
            .filter(|mapping| mapping.is("[vdso]"))
            .filter_map(|vdso| Some(Module::at(process, vdso)?.code().next()?.end..vdso.range.end));
        let modules = std::iter::once_with(|| process.modules_in(mappings)).flatten().flatten();
        let tails = modules.filter_map(|module| module.code().last()).map(|code| code.end..code.end.align_up(PAGE));
        for slack in vdso.chain(tails) {
            let start = (slack.end - len).align_down(16);
            let Ok(present) = process.read_vec(start, code.len()) else { continue };
            let free = start >= slack.start && present.iter().all(|&byte| byte == 0);
            if present == code || (free && process.write(start, &code).is_ok()) {
                let waiting = start + finished..=start + waited;
                return Ok(Self {
                    code: start..start + len,
                    returned: start + returned,
                    waiting,
                    transferred: start + transferred,
                });
            }
        }
        Err(process.explain(Error::unsafe_to_enter(
            "none of its pages of code can be written, or has room for hotfix's entry code",
            "if the kernel was started with proc_mem.force_override, set that to `always`",
        )))
    }
}

/// The code, and the offsets of the places that the tracer needs to know.
fn assemble() -> Result<(Vec<u8>, [u64; 4])> {
    let mut a = CodeAssembler::new(64)?;
    let [mut returned, mut finished, mut waited, mut transferred] = [(); 4].map(|()| a.create_label());
    save_errno(&mut a)?;
    run_steps(&mut a, &mut returned)?;
    restore_errno(&mut a)?;
    a.set_label(&mut finished)?;
    a.zero_bytes()?;
    wait_for_tracer(&mut a)?;
    a.set_label(&mut waited)?;
    restore_thread(&mut a)?;
    finish_transfer(&mut a, &mut transferred)?;
    let result = a.assemble_options(0, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
    let [returned, finished, waited, transferred] =
        [returned, finished, waited, transferred].map(|label| result.label_ip(&label));
    Ok((result.inner.code_buffer, [returned?, finished?, waited?, transferred?]))
}

fn frame(offset: u64) -> AsmMemoryOperand {
    qword_ptr(rbp + offset)
}

fn save_errno(a: &mut CodeAssembler) -> Result<()> {
    let mut done = a.create_label();
    a.mov(rcx, frame(header::ERRNO_FUNCTION))?;
    a.jrcxz(done)?;
    // The thread may have been stopped with values on the x87 stack, which a callee expects empty.
    a.fninit()?;
    a.call(rcx)?;
    a.mov(ecx, dword_ptr(rax))?;
    a.mov(frame(header::ERRNO), rcx)?;
    a.mov(frame(header::ERRNO_ADDRESS), rax)?;
    a.set_label(&mut done)?;
    Ok(a.zero_bytes()?)
}

fn run_steps(a: &mut CodeAssembler, returned: &mut CodeLabel) -> Result<()> {
    let [mut next, mut link, mut ready, mut call, mut enter, mut done] = [(); 6].map(|()| a.create_label());
    a.set_label(&mut next)?;
    a.mov(rsp, rbp)?;
    a.mov(rbx, frame(header::STEP))?;
    a.cmp(rbx, frame(header::STEPS_END))?;
    a.jae(done)?;
    a.mov(edx, dword_ptr(rbx + step::LINKS))?;

    a.set_label(&mut link)?;
    a.bsf(ecx, edx)?;
    a.jz(ready)?;
    a.btr(edx, ecx)?;
    a.mov(rax, qword_ptr(rbx + rcx * 8))?;
    a.mov(rax, qword_ptr(rax))?;
    a.mov(qword_ptr(rbx + rcx * 8), rax)?;
    a.cmp(rax, FIRST_ERROR as i32)?;
    a.jb(link)?;
    a.jmp(*returned)?;

    a.set_label(&mut ready)?;
    for (index, register) in [rdi, rsi, rdx, r10, r8, r9].into_iter().enumerate() {
        a.mov(register, qword_ptr(rbx + 8 * index as u64))?;
    }
    a.mov(rax, qword_ptr(rbx + step::ACTION))?;
    a.cmp(rax, PAGE as i32)?;
    a.jae(call)?;
    a.syscall()?;
    a.jmp(*returned)?;

    a.set_label(&mut call)?;
    a.cmp(frame(header::CANCELLED), 0)?;
    a.jne(*returned)?;
    a.mov(rcx, qword_ptr(rbx + step::STACK))?;
    a.jrcxz(enter)?;
    a.lea(rsp, qword_ptr(rcx + CALL_STACK))?;
    a.set_label(&mut enter)?;
    a.mov(rcx, r10)?;
    a.call(rax)?;

    a.set_label(returned)?;
    a.mov(rbx, frame(header::STEP))?;
    a.mov(qword_ptr(rbx + step::RESULT), rax)?;
    a.add(frame(header::STEP), step::SIZE as i32)?;
    a.jmp(next)?;
    a.set_label(&mut done)?;
    Ok(a.zero_bytes()?)
}

fn restore_errno(a: &mut CodeAssembler) -> Result<()> {
    let mut done = a.create_label();
    a.mov(rcx, frame(header::ERRNO_ADDRESS))?;
    a.jrcxz(done)?;
    a.mov(rax, frame(header::ERRNO))?;
    a.mov(dword_ptr(rcx), eax)?;
    a.set_label(&mut done)?;
    Ok(a.zero_bytes()?)
}

/// Of the calls that sleep, `ppoll` leaves the restart state of the thread's own call alone.
fn wait_for_tracer(a: &mut CodeAssembler) -> Result<()> {
    for register in [edi, esi, r10d] {
        a.xor(register, register)?;
    }
    a.mov(frame(header::STATE), rdi)?;
    a.lea(rdx, frame(header::TIMESPEC))?;
    a.mov(eax, WAIT as u32)?;
    Ok(a.syscall()?)
}

fn restore_thread(a: &mut CodeAssembler) -> Result<()> {
    let mut unblock = a.create_label();
    a.mov(rcx, frame(header::XSTATE_ADDRESS))?;
    a.jrcxz(unblock)?;
    a.mov(eax, dword_ptr(rbp + header::XSTATE_COMPONENTS))?;
    a.mov(edx, dword_ptr(rbp + (header::XSTATE_COMPONENTS + 4)))?;
    a.xrstor64(ptr(rcx))?;
    a.set_label(&mut unblock)?;
    a.mov(edi, libc::SIG_SETMASK)?;
    a.lea(rsi, frame(header::SIGNAL_MASK))?;
    a.xor(edx, edx)?;
    a.mov(r10d, size_of::<u64>() as u32)?;
    a.mov(eax, UNBLOCK as u32)?;
    a.syscall()?;
    a.lea(rsp, frame(header::REGISTERS))?;
    for register in SAVED {
        a.pop(register)?;
    }
    // The one instruction that sets the pc, the flags and the stack pointer together.
    Ok(a.iretq()?)
}

/// The second way into the stub: see [`crate::transfer`], which lays out its frame.
fn finish_transfer(a: &mut CodeAssembler, transferred: &mut CodeLabel) -> Result<()> {
    a.syscall()?;
    a.set_label(transferred)?;
    // An error leaves the count as it was.
    a.xor(esi, esi)?;
    a.test(rax, rax)?;
    a.cmovns(rsi, rax)?;
    a.pop(rax)?;
    a.pop(rax)?;
    a.add(rax, rsi)?;
    a.pop(rsi)?;
    a.pop(rdx)?;
    Ok(a.iretq()?)
}

/// All that a borrowed thread gets back.
pub(crate) struct Saved {
    pub registers: user_regs_struct,
    pub signal_mask: u64,
    /// Empty if the script calls no function, since system calls leave it alone.
    pub extended_state: Vec<u8>,
}

/// Where the parts of a script's frame lie.
pub(crate) struct Frame<'s> {
    pub start: Address,
    script: &'s Script,
}

impl<'s> Frame<'s> {
    /// `start` is aligned to 64 bytes.
    pub fn at(start: Address, script: &'s Script) -> Self {
        Self { start, script }
    }

    pub fn len(script: &Script, saved: &Saved) -> u64 {
        Frame::at(Address(0), script).extended_state().0 + saved.extended_state.len() as u64
    }

    fn step(&self, index: usize) -> Address {
        self.start + header::SIZE + step::SIZE * index as u64
    }

    fn data(&self) -> Address {
        self.step(self.script.steps.len())
    }

    fn extended_state(&self) -> Address {
        (self.data() + self.script.data.len() as u64).align_up(64)
    }

    /// Whether the step at `address` is a call.
    pub fn is_call(&self, address: Address) -> bool {
        let step = self.script.steps.get(((address - self.step(0)) / step::SIZE) as usize);
        step.is_some_and(|step| matches!(step.action, Action::Call(_)))
    }

    pub fn encode(&self, saved: &Saved) -> Vec<u8> {
        let mut words = self.header(saved).to_vec();
        for step in &self.script.steps {
            let linked = [step.after, step.stack].map(|step| step.map_or(Arg::Value(0), Arg::Result));
            let mut links = 0;
            for (index, argument) in step.arguments.into_iter().chain(linked).enumerate() {
                links |= u64::from(matches!(argument, Arg::Result(_))) << index;
                words.push(match argument {
                    Arg::Value(value) => value,
                    Arg::Result(step) => (self.step(step.0) + step::RESULT).0,
                    Arg::Data(offset) => (self.data() + offset as u64).0,
                });
            }
            words.push(match step.action {
                Action::Syscall(number) => number as u64,
                Action::Call(function) => function.0.max(PAGE),
            });
            words.push(links);
        }
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(&self.script.data);
        bytes.resize((self.extended_state() - self.start) as usize, 0);
        bytes.extend(&saved.extended_state);
        bytes
    }

    fn header(&self, saved: &Saved) -> [u64; header::SIZE as usize / 8] {
        // The kernel notes which components the processor has in a spare field of the legacy area.
        const ENABLED_COMPONENTS: usize = 464;
        let mut words = [0; header::SIZE as usize / 8];
        let mut set = |offset: u64, value| words[offset as usize / 8] = value;
        set(header::STATE, RUNNING);
        set(header::STEP, self.step(0).0);
        set(header::STEPS_END, self.data().0);
        let errno_location = self.script.library.as_ref().and_then(|library| library.errno_location);
        set(header::ERRNO_FUNCTION, errno_location.unwrap_or_default().0);
        set(header::SIGNAL_MASK, saved.signal_mask);
        if let Some(components) = saved.extended_state.get(ENABLED_COMPONENTS..).and_then(<[u8]>::first_chunk) {
            set(header::XSTATE_ADDRESS, self.extended_state().0);
            set(header::XSTATE_COMPONENTS, u64::from_le_bytes(*components));
        }
        set(header::TIMESPEC, WAIT_SECONDS);
        let r = restart::as_resumed(saved.registers);
        words[header::REGISTERS as usize / 8..].copy_from_slice(&[
            r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
            r.rip, r.cs, r.eflags, r.rsp, r.ss,
        ]);
        words
    }

    pub fn read_results(&self, process: &Process) -> Result<Results> {
        let steps_len = (self.data() - self.step(0)) as usize;
        let mut steps = process.read_vec(self.step(0), steps_len + self.script.data.len())?;
        let data = steps.split_off(steps_len);
        let results = steps.as_chunks::<8>().0.iter().skip(step::RESULT as usize / 8).step_by(step::SIZE as usize / 8);
        Ok(Results { values: results.copied().map(u64::from_le_bytes).collect(), data })
    }
}
