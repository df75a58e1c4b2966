//! The threads' records, from outside.

use super::Session;
use super::journal::{Header, words};
use anyhow::{Result, ensure};
use hotfix_agent::{Pin, Record, Word};
use hotfix_injector::{Address, PAGE, Process, Stop};
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::time::Duration;

const RECORD: u64 = size_of::<Record>() as u64;
const FEWEST: u64 = PAGE / RECORD;
const MOST: u64 = 1 << 23;
/// In `AT_HWCAP2`.
const HWCAP2_FSGSBASE: u64 = 2;

pub struct Records<'t> {
    process: &'t Process,
    at: Address,
    capacity: u64,
}

impl<'t> Session<'t> {
    pub(super) fn records(&self) -> Result<Records<'t>> {
        let range = &self.ledger().records;
        let capacity = (range.end - range.start) / RECORD;
        ensure!(capacity.is_power_of_two() && capacity <= MOST, "the journal's table of threads is malformed");
        Ok(Records { process: self.process(), at: range.start, capacity })
    }

    /// Sees to it that the ledger has room for the records of so many threads, and of as many again.
    pub(super) fn reserve_records(&mut self, threads: usize) -> Result<()> {
        let len = (2 * threads as u64 + FEWEST / 2).next_power_of_two().clamp(FEWEST, MOST) * RECORD;
        if self.ledger().records.end - self.ledger().records.start < len {
            let start = self.allocate_data(len, PAGE)?;
            self.ledger_mut().records = start..start + len;
        }
        Ok(())
    }

    /// Empties the table and shows it to the gates. That also spares the target's threads the page faults.
    pub(super) fn reset_records(&self) -> Result<()> {
        let Records { process, at, capacity } = self.records()?;
        let has_fsgsbase = process.auxiliary(libc::AT_HWCAP2)?.unwrap_or(0) & HWCAP2_FSGSBASE;
        if has_fsgsbase == 0
            && let Some(&tid) = process.threads()?.first()
            && let Stop::Stopped(thread) = self.tracer.stop(tid, Duration::from_secs(1))?
        {
            let pointer = thread.thread_pointer();
            ensure!(
                process.read_address(pointer).is_ok_and(|first| first == pointer),
                "process {} has no thread-local storage, which hotfix needs before Linux 5.9",
                process.pid()
            );
        }
        process.write(at, &vec![0; (capacity * RECORD) as usize])?;
        process.write(self.journal.field(offset_of!(Header, control.records)), &words([at.0, capacity, has_fsgsbase]))
    }
}

impl Records<'_> {
    /// The index of the record that a gate would use for the thread, if it has one yet.
    pub fn find(&self, thread_pointer: Address) -> Result<Option<u64>> {
        let key = Record::key(thread_pointer.0);
        for index in Record::places(key, self.capacity) {
            match self.process.read_u64(self.at + index * RECORD)? {
                0 => return Ok(None),
                owner if owner == key => return Ok(Some(index)),
                _ => {}
            }
        }
        Ok(Some(Record::CROWD))
    }

    /// The index and pin of the thread's record, unless it has none or is in the crowd.
    pub fn own(&self, thread_pointer: Address) -> Result<Option<(u64, Pin)>> {
        let index = self.find(thread_pointer)?.filter(|&index| index != Record::CROWD);
        index.map(|index| Ok((index, self.pin(index)?))).transpose()
    }

    pub fn pin(&self, index: u64) -> Result<Pin> {
        Ok(Word(self.process.read_u64(self.word(index))?).pin())
    }

    /// Only while the record's one thread is stopped.
    pub fn set_pin(&self, index: u64, pin: Pin) -> Result<()> {
        self.process.write(self.word(index), &Word::from(pin).0.to_le_bytes())
    }

    /// The records that hold a pin, by index.
    pub fn pinned(&self) -> Result<BTreeMap<u64, Word>> {
        let table = self.process.read_vec(self.at, (self.capacity * RECORD) as usize)?;
        let words = table.as_chunks::<8>().0.iter().skip(1).step_by(2).map(|&word| Word(u64::from_le_bytes(word)));
        Ok((0..).zip(words).filter(|(_, word)| word.pin() != Pin::Clear).collect())
    }

    /// Writes `tag` to [`Word::WATCH`] or [`Word::RELEASE`].
    pub fn mark(&self, index: u64, byte: u64, tag: u8) -> Result<()> {
        self.process.write(self.word(index) + byte, &[tag])
    }

    fn word(&self, index: u64) -> Address {
        self.at + index * RECORD + offset_of!(Record, word) as u64
    }
}
