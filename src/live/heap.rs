//! Room in the target for hotfix's own code and data. None is ever given back.
//!
//! What a killed command had taken but not committed is handed out again, so it may not be zero.

use super::Session;
use super::journal::{self, Header, Journal};
use super::ledger::{Purpose, Region};
use super::x86::JUMP;
use anyhow::{Context, Result};
use hotfix_injector::{Address, Mapping, PAGE, Protection, fail_point, free_near};
use std::ops::Range;

/// Untouched pages cost nothing, unless the target locks its memory.
const DATA_REGION: u64 = 256 << 10;
const CODE_REGION: u64 = 64 << 10;
/// How far a jump reaches, less a page.
const REACH: u64 = (1 << 31) - PAGE;
/// The usual `vm.mmap_min_addr`.
const LOWEST: Address = Address(1 << 16);

impl Session<'_> {
    /// Readable and writable memory. `alignment` is at most a page.
    pub fn allocate_data(&mut self, len: u64, alignment: u64) -> Result<Address> {
        self.allocate(Purpose::Data, None, len, alignment)
    }

    /// Executable memory, to be written with `Process::write`; within a jump of all of `near`, if that is given.
    pub fn allocate_code(&mut self, near: Option<&Range<Address>>, len: u64, alignment: u64) -> Result<Address> {
        self.allocate(Purpose::Code, near, len, alignment)
    }

    fn allocate(&mut self, purpose: Purpose, near: Option<&Range<Address>>, len: u64, align: u64) -> Result<Address> {
        if self.journal.at.is_null() {
            self.create_journal()?;
        }
        let suits = |region: &Region| {
            region.purpose == purpose
                && region.free.align_up(align) + len <= region.range.end
                && near.is_none_or(|near| region.range.end.max(near.end) - region.range.start.min(near.start) < REACH)
        };
        let index = match self.ledger().regions.iter().position(suits) {
            Some(index) => index,
            None => self.grow(purpose, near, len)?,
        };
        let region = &mut self.ledger_mut().regions[index];
        let start = region.free.align_up(align);
        region.free = start + len;
        Ok(start)
    }

    /// Adds a region as large as all earlier ones of its kind, so that there are never many.
    fn grow(&mut self, purpose: Purpose, near: Option<&Range<Address>>, len: u64) -> Result<usize> {
        let (label, least) = if purpose == Purpose::Data { ("data", DATA_REGION) } else { ("gates", CODE_REGION) };
        let earlier = self.ledger().regions.iter().filter(|region| region.purpose == purpose).count();
        let len = len.next_multiple_of(PAGE).max(least << earlier.min(6));
        let attempt = |session: &mut Self| {
            let place = |near| free_near(&session.mappings, near, len).context("there is no room near the module");
            let start = near.map(place).transpose()?;
            session.map(label, start, len, purpose)
        };
        // The target may have taken the place since its mappings were read.
        (0..3)
            .fold(attempt(self), |outcome, _| outcome.or_else(|_| self.refresh_mappings().and_then(|()| attempt(self))))
    }

    fn map(&mut self, label: &str, start: Option<Address>, len: u64, purpose: Purpose) -> Result<usize> {
        let protection = if purpose == Purpose::Data { Protection::READ_WRITE } else { Protection::READ_EXECUTE };
        let start = self.tracer.map(label, &[hotfix_injector::Region { start, len, protection }])?[0];
        fail_point("region-mapped");
        self.mappings = self.tracer.known_mappings()?;
        Ok(self.adopt(start..start + len, purpose))
    }

    fn adopt(&mut self, range: Range<Address>, purpose: Purpose) -> usize {
        let regions = &mut self.ledger_mut().regions;
        regions.push(Region { free: range.start, range, purpose });
        regions.len() - 1
    }

    fn create_journal(&mut self) -> Result<()> {
        let index = match Journal::mapping(&self.mappings) {
            Some(unused) => self.adopt(unused.range.clone(), Purpose::Data),
            None => self.map(journal::LABEL, None, DATA_REGION, Purpose::Data)?,
        };
        let region = &mut self.journal.ledger.regions[index];
        region.free = region.free + size_of::<Header>() as u64;
        self.journal.at = region.range.start;
        self.take_over()?;
        self.commit()?;
        self.journal.publish(self.process())?;
        fail_point("journal-made");
        Ok(())
    }

    /// A place in `window` for one jump to `onward`, on a page that is mapped for the purpose if need be.
    pub(super) fn find_island(
        &mut self,
        window: &Range<Address>,
        onward: Address,
        heap_room: u64,
    ) -> Result<Option<Address>> {
        let window = window.start.max(Address(onward.0.saturating_sub(REACH)))..window.end.min(onward + REACH);
        let place_in = |session: &Self, page: Address| {
            let starts = window.start.max(page).0..window.end.min(page + PAGE - (JUMP - 1)).0;
            starts.map(Address).find(|&start| session.claims.is_free(start..start + JUMP))
        };
        let islands = self.ledger().regions.iter().filter(|region| region.purpose == Purpose::Island);
        if let Some(place) = islands.map(|region| region.range.start).find_map(|page| place_in(self, page)) {
            return Ok(Some(place));
        }
        let pages = self.vacant(heap_room)?.into_iter().filter_map(|gap| {
            // The top of a window is likelier to lie in others than any place that is chosen at random.
            Some((gap.end.min(window.end) - 1).align_down(PAGE)).filter(|&page| page >= gap.start)
        });
        let Some((page, place)) = pages.into_iter().find_map(|page| Some((page, place_in(self, page)?))) else {
            return Ok(None);
        };
        // If the target has taken the page meanwhile, there are other sites to try.
        Ok(self.map("gates", Some(page), PAGE, Purpose::Island).ok().map(|_| place))
    }

    /// The gaps between mappings, less the one into which the main stack grows, and `heap_room` above the heap.
    fn vacant(&self, heap_room: u64) -> Result<Vec<Range<Address>>> {
        let heap = self.mappings.iter().rfind(|mapping| mapping.is("[heap]"));
        let program_break = heap.map_or_else(|| self.process().first_break(), |heap| Ok(heap.range.end))?;
        let starts = [LOWEST].into_iter().chain(self.mappings.iter().map(|mapping| mapping.range.end));
        let gaps = starts.zip(&*self.mappings).take_while(|(_, next)| !next.is("[stack]"));
        let gaps =
            gaps.map(|(start, Mapping { range: next, .. })| match (start..next.start).contains(&program_break) {
                true => (program_break + heap_room).align_up(PAGE)..next.start,
                false => start..next.start,
            });
        Ok(gaps.collect())
    }
}
