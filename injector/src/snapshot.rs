//! A copy of a thread's stack, taken without waking it.

use crate::task::Activity;
use crate::{Address, Mapping, Stopped, Syscall, Tid, Walker};
use anyhow::Result;
use std::ops::Range;

/// A deeper stack is not copied whole, and so cannot be cleared by a scan.
const LONGEST: u64 = 1 << 20;
/// The segment selectors that the kernel saves in every signal frame, as one word: `cs` and `ss`.
const SIGNAL_FRAME_SELECTORS: u64 = 0x002b_0000_0000_0033;

pub enum Look {
    Gone,
    /// It is running, or ran while we looked.
    Running,
    Asleep(Snapshot),
}

/// A thread's pc and stack at one instant.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub pc: Address,
    pub sp: Address,
    pub syscall: Option<Syscall>,
    pub(crate) stack: Vec<u8>,
    /// Whether the copy reaches the base of the thread's own stack.
    whole: bool,
}

impl Snapshot {
    /// Every word on the stack, innermost first. Stale ones lie among the live.
    pub fn words(&self) -> impl Iterator<Item = Address> {
        let skip = (self.sp.align_up(8) - self.sp) as usize;
        self.stack.get(skip..).unwrap_or_default().as_chunks().0.iter().map(|&word| Address(u64::from_le_bytes(word)))
    }

    /// Each pc at which a signal may have interrupted the thread; `None` if some frames may not be in the copy.
    pub fn interruptions(&self) -> Option<Vec<Address>> {
        let words: Vec<_> = self.words().collect();
        let end = self.sp + self.stack.len() as u64;
        // A signal frame has the stack pointer, the pc and the flags just before the selectors.
        let frames = words.windows(4).enumerate().filter(|(_, saved)| saved[3].0 == SIGNAL_FRAME_SELECTORS);
        let pcs =
            frames.map(|(index, saved)| (self.sp + 8 * index as u64..end).contains(&saved[0]).then_some(saved[1]));
        pcs.collect::<Option<_>>().filter(|_| self.whole)
    }

    /// False only if the thread is certainly in no signal handler.
    pub fn may_be_in_signal_handler(&self) -> bool {
        !self.whole || self.words().any(|word| word.0 == SIGNAL_FRAME_SELECTORS)
    }
}

/// The main thread's stack.
pub(crate) fn main_stack(mappings: &[Mapping]) -> Option<Range<Address>> {
    mappings.iter().rev().find(|mapping| mapping.is("[stack]")).map(|stack| stack.range.clone())
}

/// The mapping that holds `address`, if a guard lies just below it, as below most threads' stacks.
pub(crate) fn guarded(mappings: &[Mapping], address: Address) -> Option<Range<Address>> {
    let stack = Mapping::holding(mappings, address)?.range.clone();
    Mapping::holding(mappings, stack.start - 1).filter(|guard| !guard.protection.read).map(|_| stack)
}

/// The thread's own stack, if `sp` is on it. Thread libraries put that just below the thread's TLS.
pub(crate) fn own_stack(mappings: &[Mapping], is_main: bool, sp: Address, tls: Address) -> Option<Range<Address>> {
    let mapping = Mapping::holding(mappings, sp)?;
    if mapping.is("[stack]") {
        return Some(mapping.range.clone());
    }
    // The main thread's TLS is on the heap, unless it is what remains of another thread after a fork.
    let is_own = (sp..mapping.range.end).contains(&tls) && (!is_main || guarded(mappings, sp).is_some());
    is_own.then_some(mapping.range.start..tls)
}

impl Walker {
    /// Copies a thread's stack if it is asleep, and leaves it so.
    pub fn look(&mut self, tid: Tid) -> Result<Look> {
        let task = self.process.task(tid);
        let look = task.while_idle(|| match task.activity() {
            Activity::Gone => Ok(Look::Gone),
            Activity::Running => Ok(Look::Running),
            Activity::Asleep { syscall, sp, pc } => {
                self.learn_of(sp)?;
                Ok(Look::Asleep(self.copy(tid, pc, sp, syscall, None)))
            }
        });
        look.unwrap_or_else(|| Ok(if matches!(task.activity(), Activity::Gone) { Look::Gone } else { Look::Running }))
    }

    /// The same for a stopped thread, to be scanned when its stack cannot be walked.
    pub fn snapshot(&mut self, thread: &Stopped) -> Result<Snapshot> {
        self.learn_of(thread.sp())?;
        Ok(self.snapshot_as_known(thread))
    }

    /// The same, but a stack that is newer than the walker's mappings is left in doubt.
    pub fn snapshot_as_known(&self, thread: &Stopped) -> Snapshot {
        self.copy(thread.tid(), thread.pc(), thread.sp(), thread.syscall(), Some(thread.thread_pointer()))
    }

    fn learn_of(&mut self, sp: Address) -> Result<()> {
        if Mapping::holding(&self.mappings, sp).is_none() { self.refresh() } else { Ok(()) }
    }

    fn copy(
        &self,
        tid: Tid,
        pc: Address,
        sp: Address,
        syscall: Option<Syscall>,
        thread_pointer: Option<Address>,
    ) -> Snapshot {
        let own = |tls| own_stack(&self.mappings, tid == self.process.pid(), sp, tls);
        let stack = match thread_pointer.or_else(|| self.process.thread_pointer(tid)) {
            Some(tls) => own(tls),
            None => own(Address(0)).or_else(|| guarded(&self.mappings, sp)),
        };
        let base = stack.map(|stack| stack.end);
        let len = base.map_or(LONGEST / 32, |base| (base - sp).min(LONGEST));
        let mut stack = vec![0; len as usize];
        let read = self.process.read_some(sp, &mut stack);
        stack.truncate(read);
        Snapshot { pc, sp, syscall, whole: base == Some(sp + read as u64), stack }
    }
}
