//! Changing bytes that running threads use, through the agent, on a borrowed thread.

use super::Session;
use super::journal::words;
use super::x86::CACHE_LINE;
use anyhow::{Result, bail};
use hotfix_agent::CHANGED;
use hotfix_injector::{Address, Arg, Error, Mapping, Script, Step, fail_point};
use std::ops::Range;

/// Code is made writable in aligned blocks of this size. Single pages would split a module's mapping many
/// times, and the kernel copies all that becomes writable if the target has locked its memory.
const BLOCK: u64 = 256 << 10;
/// Bounds the stack that a borrowed thread must spare, and the time for which it is held.
const STORES_AT_ONCE: usize = 48;
const BATCHES_AT_ONCE: usize = 6;

/// Up to eight bytes, within one cache line if the agent is to store them.
#[derive(Clone, Debug)]
pub struct Write {
    pub at: Address,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
}

impl Write {
    /// None if there is nothing to change.
    pub fn new(at: Address, old: Vec<u8>, new: Vec<u8>) -> Option<Self> {
        (old != new).then_some(Self { at, old, new })
    }

    /// As a [`hotfix_agent::Store`].
    fn fields(&self) -> [u64; 4] {
        let start = self.at.min(self.at.align_down(CACHE_LINE) + (CACHE_LINE - 8));
        let shifted =
            |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)) << (8 * (self.at - start));
        [start.0, shifted(&vec![0xff; self.old.len()]), shifted(&self.old), shifted(&self.new)]
    }
}

/// Stores for one call of the agent.
struct Batch<'w> {
    /// Empty if they are writable anyway.
    pages: Range<Address>,
    protection: i32,
    writes: &'w [Write],
}

impl Session<'_> {
    /// Makes the writes, one stage after the other. False if the target does not allow it; some may have been made.
    pub(super) fn store(&mut self, stages: &mut [Vec<Write>]) -> Result<bool> {
        stages.iter_mut().for_each(|stage| stage.sort_by_key(|write| write.at));
        let batches: Vec<_> = stages.iter().flat_map(|stage| self.batches(stage)).collect();
        let mut rest = batches.as_slice();
        while self.agent_can_store && !rest.is_empty() {
            let mut stores = 0;
            let fits = |batch: &&Batch| {
                stores += batch.writes.len();
                stores <= STORES_AT_ONCE
            };
            let now;
            (now, rest) = rest.split_at(rest.iter().take(BATCHES_AT_ONCE).take_while(fits).count());
            self.agent_can_store = self.run_batches(now)?;
            fail_point("stored");
        }
        Ok(self.agent_can_store)
    }

    /// Frees pages of ours, if the target allows it.
    pub(super) fn discard(&mut self, pages: Range<Address>) -> Result<()> {
        let mut script = Script::new();
        script.will_call(libc::SYS_madvise);
        let function = self.agent(None)?.function("hotfix_discard")?;
        self.call(&mut script, function, None, &Batch { pages, protection: 0, writes: &[] });
        self.try_run(&script).map(drop)
    }

    fn batches<'w>(&self, writes: &'w [Write]) -> Vec<Batch<'w>> {
        let block = |write: &Write| {
            let start = write.at.align_down(BLOCK);
            let mapping = Mapping::holding(&self.mappings, write.at).filter(|mapping| !mapping.protection.write);
            mapping.map_or((Range::default(), 0), |Mapping { range, protection, .. }| {
                (start.max(range.start)..(start + BLOCK).min(range.end), protection.bits())
            })
        };
        let groups = writes.chunk_by(|one, next| block(one) == block(next));
        let batch = |writes: &'w [Write]| {
            let (pages, protection) = block(&writes[0]);
            Batch { pages, protection, writes }
        };
        groups.flat_map(|group| group.chunks(STORES_AT_ONCE)).map(batch).collect()
    }

    fn run_batches(&mut self, batches: &[Batch]) -> Result<bool> {
        let function = self.agent(None)?.function("hotfix_store")?;
        let (mut script, mut last) = (Script::new(), None);
        for batch in batches {
            if !batch.pages.is_empty() {
                script.will_call(libc::SYS_mprotect);
                // So that the kernel copies the page now, on our time.
                batch.writes.iter().try_for_each(|write| self.process().write(write.at, &write.old[..1]))?;
            }
            last = Some(self.call(&mut script, function, last, batch));
        }
        match self.try_run(&script)?.zip(last).map(|(results, last)| results.value(last) as i64) {
            Some(CHANGED) => bail!("something else is changing the code of process {}", self.process().pid()),
            result => Ok(result == Some(0)),
        }
    }

    fn call(&self, script: &mut Script, function: Address, earlier: Option<Step>, batch: &Batch) -> Step {
        let Batch { pages, protection, writes } = batch;
        let (control, len) = (self.journal.control().0, pages.end - pages.start);
        let header = [control, self.id, pages.start.0, len, *protection as u64, writes.len() as u64];
        let data = script.data(&words(header.into_iter().chain(writes.iter().flat_map(Write::fields))));
        script.call(function, &[earlier.map_or(Arg::Value(0), Arg::from), data])
    }

    /// None if no thread may run it.
    fn try_run(&self, script: &Script) -> Result<Option<hotfix_injector::Results>> {
        match self.tracer.run(script) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Unsafe { .. })) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
