//! Calling code that uses the target's libraries. Such a call must not begin on a thread that is
//! inside the allocator, the loader or a signal handler: it would deadlock or corrupt their state.

use super::scope::{Member, Scope};
use crate::address::FileAddress;
use crate::elf::Symbols;
use anyhow::Result;
use hotfix_injector::{Address, Arg, Error, Frame, Library, Script, Stopped, Syscall, Tracer, Walker};
use std::cell::OnceCell;
use std::time::Duration;

/// For calls that are not the patch's own, such as `dlopen`.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// Entering one of these already does harm, by running the program's destructors.
const EXITS: [&str; 3] = ["exit", "quick_exit", "pthread_exit"];
/// Parts of the names of functions that may hold a lock of a statically linked allocator or C library.
const DELICATE_NAMES: [&str; 16] = [
    "alloc",
    "free",
    "memalign",
    "arena",
    "tcache",
    "je_",
    "mi_",
    "_dl_",
    "dl_iterate",
    "dlopen",
    "_Unwind_",
    "_IO_",
    "printf",
    "fork",
    "exit",
    "operator new",
];

pub struct Runtime<'r> {
    tracer: &'r Tracer,
    pub scope: &'r Scope,
    timeout: Duration,
    exits: &'static [&'static str],
    walker: OnceCell<Walker>,
    /// The symbols of the program, which may have an allocator or a whole C library linked in.
    program: OnceCell<Option<Symbols<'r>>>,
}

impl<'r> Runtime<'r> {
    pub fn new(tracer: &'r Tracer, scope: &'r Scope) -> Self {
        Self { tracer, scope, timeout: PATIENCE, exits: &[], walker: OnceCell::new(), program: OnceCell::new() }
    }

    /// For calls of the patch's own code, which may try to exit.
    pub fn for_patch_code(self, timeout: Duration) -> Self {
        Self { timeout, exits: &EXITS, ..self }
    }

    /// `script` holds the data that `arguments` point to.
    pub fn call(&self, script: Script, function: Address, arguments: &[Arg]) -> Result<u64> {
        Ok(self.call_all(script, &[(function, arguments.into())])?[0])
    }

    /// Makes the calls one after another on one thread, and returns their results.
    pub fn call_all(&self, mut script: Script, calls: &[(Address, Vec<Arg>)]) -> Result<Vec<u64>> {
        let system: Vec<_> = self.scope.members.iter().filter(|member| is_system(member)).collect();
        let library = Library {
            errno_location: self.function("__errno_location"),
            exits: self.exits.iter().filter_map(|name| self.function(name)).collect(),
            delicate: system.iter().map(|member| member.module().range.clone()).collect(),
            timeout: self.timeout,
        };
        let steps = script.library_calls(library, calls);
        let walker = self.walker()?;
        let vet = |thread: &Stopped| self.vet(walker, &system, thread);
        // Most programs have an idle thread, which spares us reading their symbols.
        let results = match self.tracer.run_where(&script, Duration::ZERO, vet) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsafe { .. } | Error::Stuck(_))) => {
                self.program_symbols();
                self.tracer.run_where(&script, self.timeout.max(PATIENCE / 5), vet)
            }
            outcome => outcome,
        }?;
        Ok(steps.into_iter().map(|step| results.value(step)).collect())
    }

    fn walker(&self) -> Result<&Walker> {
        if let Some(walker) = self.walker.get() {
            return Ok(walker);
        }
        let walker = Walker::with_mappings(self.tracer.process(), self.tracer.mappings()?.to_vec());
        walker.warm();
        Ok(self.walker.get_or_init(|| walker))
    }

    fn program_symbols(&self) -> Option<&Symbols<'r>> {
        let read = || self.scope.members.first()?.binary().map(Symbols::read).filter(Symbols::is_complete);
        self.program.get_or_init(read).as_ref()
    }

    /// A function of the C library, wherever that is.
    fn function(&self, name: &str) -> Option<Address> {
        if !self.scope.is_static() {
            return self.scope.libc()?.exports.address(name);
        }
        let symbol = self.program_symbols()?.all().iter().find(|symbol| symbol.name == name && symbol.is_code())?;
        Some(self.scope.members.first()?.module().bias + symbol.span.start.0)
    }

    fn vet(&self, walker: &Walker, system: &[&Member], thread: &Stopped) -> Result<()> {
        let stack = walker.walk(thread);
        let in_handler = match stack.complete {
            true => stack.frames.iter().any(|frame| frame.in_signal_handler),
            // As in musl, generated code and patches, which have no unwind tables that we know of.
            false => walker.snapshot_as_known(thread).may_be_in_signal_handler(),
        };
        let idle = thread.syscall().is_some_and(Syscall::is_idle_wait);
        let in_system = |frame: &Frame| system.iter().any(|member| member.module().range.contains(&frame.site()));
        let in_libc = |frame: &Frame| self.scope.libc().is_some_and(|libc| libc.module().range.contains(&frame.site()));
        // Every thread starts in the C library, and an idle one waits in it.
        let mut frames = &stack.frames[..stack.frames.len() - usize::from(stack.complete && stack.frames.len() > 1)];
        while let [inner @ .., outermost] = frames
            && !inner.is_empty()
            && in_libc(outermost)
        {
            frames = inner;
        }
        let mut frames = frames.iter().skip_while(|frame| idle && in_libc(frame));
        if !in_handler && frames.all(|frame| !in_system(frame) && (idle || self.is_plain_code(frame))) {
            return Ok(());
        }
        Err(Error::Unsafe {
            reason: "every thread stayed inside the C library, the allocator, the loader or a signal handler".into(),
            advice: "try again, or with a longer --timeout".into(),
        }
        .into())
    }

    /// Whether a frame of a busy thread is known to be in no library that is linked into the program.
    fn is_plain_code(&self, frame: &Frame) -> bool {
        let Some(program) = self.scope.members.first().map(Member::module) else { return false };
        match self.program.get() {
            _ if !program.range.contains(&frame.site()) => true,
            None => false,
            Some(None) => !self.scope.is_static(),
            Some(Some(symbols)) => {
                let name = symbols.name_at(FileAddress(frame.site() - program.bias)).unwrap_or_default();
                !DELICATE_NAMES.iter().any(|part| name.contains(part))
            }
        }
    }
}

/// Whether a library is the C library, the loader, an allocator or an unwinder.
fn is_system(member: &Member) -> bool {
    let marks = ["malloc", "_dl_allocate_tls", "_Unwind_RaiseException", "__libc_start_main"];
    !member.is_program() && marks.iter().any(|name| member.exports.address(name).is_some())
}

/// Says which call it was that did not return.
pub fn blame(what: &str, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::Call(_)) => error.context(format!("{what} was cut short, and the process runs on")),
        _ => error,
    }
}
