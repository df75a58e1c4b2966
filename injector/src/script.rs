//! What a borrowed thread is to do, and what came of it.

use crate::Address;
use crate::seccomp::Planned;
use anyhow::Context;
use std::io;
use std::ops::Range;
use std::time::Duration;

/// The stack that library functions run on, and the part of it that catches an overflow.
pub(crate) const CALL_STACK: u64 = 8 << 20;
const CALL_STACK_GUARD: u64 = 64 << 10;

/// Results from here up are negated error numbers.
pub(crate) const FIRST_ERROR: i64 = -4095;

/// System calls and function calls, which a borrowed thread runs to the end even if we die.
///
/// A step that takes the result of a failed step is skipped, and fails with the same error.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub(crate) steps: Vec<Instruction>,
    pub(crate) data: Vec<u8>,
    pub(crate) library: Option<Library>,
    declared: Vec<i64>,
    pub(crate) stack_room: u64,
}

/// One step of a script; as an argument, its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arg {
    Value(u64),
    Result(Step),
    /// A pointer to this offset in the script's data.
    Data(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub action: Action,
    pub arguments: [Arg; 6],
    /// A further step that must have succeeded.
    pub after: Option<Step>,
    /// The step that mapped the stack for this call.
    pub stack: Option<Step>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Syscall(i64),
    Call(Address),
}

/// What it takes to call code that may use the C library, and may misbehave.
#[derive(Clone, Debug, Default)]
pub struct Library {
    /// `__errno_location`, through which `errno` is saved and restored.
    pub errno_location: Option<Address>,
    /// Up to four functions, such as `exit`, whose mere entry fails the call.
    pub exits: Vec<Address>,
    /// Code that takes locks, in which an overdue call is not cut short while it still makes headway.
    pub delicate: Vec<Range<Address>>,
    pub timeout: Duration,
}

impl Script {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds calls into the target's libraries, which run on a stack of their own.
    pub fn library_calls(&mut self, library: Library, calls: &[(Address, Vec<Arg>)]) -> Vec<Step> {
        self.library = Some(library);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let arguments = [0.into(), CALL_STACK.into(), access.into(), flags.into(), (-1).into()];
        let stack = self.syscall(libc::SYS_mmap, &arguments);
        self.syscall(libc::SYS_mprotect, &[stack.into(), CALL_STACK_GUARD.into(), libc::PROT_NONE.into()]);
        let steps: Vec<_> = calls.iter().map(|(function, arguments)| self.call(*function, arguments)).collect();
        steps.iter().for_each(|step| self.steps[step.0].stack = Some(stack));
        self.syscall(libc::SYS_munmap, &[stack.into(), CALL_STACK.into()]);
        steps
    }

    /// A pointer to a copy of `bytes` on the borrowed thread's stack, so keep them few.
    pub fn data(&mut self, bytes: &[u8]) -> Arg {
        let offset = self.data.len();
        self.data.extend(bytes);
        self.data.resize(self.data.len().next_multiple_of(16), 0);
        Arg::Data(offset)
    }

    /// A pointer to a copy of `text` with a NUL after it.
    pub fn string(&mut self, text: &[u8]) -> Arg {
        self.data(&[text, b"\0"].concat())
    }

    pub fn syscall(&mut self, number: i64, arguments: &[Arg]) -> Step {
        self.push(Action::Syscall(number), arguments)
    }

    /// Calls code that takes no lock and uses little stack. A fault in it is caught.
    pub fn call(&mut self, function: Address, arguments: &[Arg]) -> Step {
        self.needs_stack(2048);
        self.push(Action::Call(function), arguments)
    }

    /// Declares that a call may use this much of the borrowed thread's stack.
    pub fn needs_stack(&mut self, bytes: u64) {
        self.stack_room = self.stack_room.max(bytes);
    }

    /// Skips `step` if `earlier` fails.
    pub fn require(&mut self, step: Step, earlier: Step) {
        self.steps[step.0].after = Some(earlier);
    }

    /// Declares a system call that called code makes, so that a seccomp filter can be checked for it.
    pub fn will_call(&mut self, number: i64) {
        self.declared.push(number);
    }

    fn push(&mut self, action: Action, given: &[Arg]) -> Step {
        let mut arguments = [Arg::Value(0); 6];
        arguments[..given.len()].copy_from_slice(given);
        self.steps.push(Instruction { action, arguments, after: None, stack: None });
        Step(self.steps.len() - 1)
    }

    /// Calls that got no stack were skipped, and their results must not pass for real ones.
    pub(crate) fn check_stack(&self, results: Results) -> anyhow::Result<Results> {
        let stack = self.steps.iter().find_map(|step| step.stack);
        stack.map(|stack| results.check(stack)).transpose().context("the process has no memory for a stack")?;
        Ok(results)
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.action, Action::Call(_)))
    }

    pub(crate) fn syscalls(&self) -> impl Iterator<Item = Planned> {
        let known = |argument| if let Arg::Value(value) = argument { Some(value) } else { None };
        let own = self.steps.iter().filter_map(move |step| match step.action {
            Action::Syscall(number) => Some(Planned { number, arguments: step.arguments.map(known) }),
            Action::Call(_) => None,
        });
        own.chain(self.declared.iter().copied().map(Planned::any))
    }
}

#[derive(Clone, Debug)]
pub struct Results {
    pub(crate) values: Vec<u64>,
    pub(crate) data: Vec<u8>,
}

impl Results {
    pub fn value(&self, step: Step) -> u64 {
        self.values[step.0]
    }

    /// The result of a step that fails as system calls do.
    pub fn check(&self, step: Step) -> io::Result<u64> {
        match self.value(step) as i64 {
            error @ FIRST_ERROR..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            value => Ok(value as u64),
        }
    }

    /// The script's data from `pointer` on, as the steps left it.
    pub fn data(&self, pointer: Arg) -> &[u8] {
        if let Arg::Data(offset) = pointer { &self.data[offset..] } else { &[] }
    }
}

impl From<u64> for Arg {
    fn from(value: u64) -> Self {
        Self::Value(value)
    }
}

impl From<i32> for Arg {
    fn from(value: i32) -> Self {
        Self::Value(i64::from(value) as u64)
    }
}

impl From<Address> for Arg {
    fn from(address: Address) -> Self {
        Self::Value(address.0)
    }
}

impl From<Step> for Arg {
    fn from(step: Step) -> Self {
        Self::Result(step)
    }
}
