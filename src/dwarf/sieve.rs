//! Rules units out of a search without parsing them.
//!
//! An entry with some name or address leaves its bytes in the unit, or in the unit's share of a table,
//! and looking for bytes is over ten times as fast as indexing.

use super::unit::UnitRef;
use super::{DebugInfo, Storage, UnitId};
use anyhow::Result;
use gimli::constants as dw;
use memchr::memmem::Finder;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// After this many searches, indexing every unit would have been cheaper than sifting.
const MAX_SEARCHES: usize = 12;
/// A short name is the tail of many strings, and each of them takes a pass.
const MAX_NEEDLES: usize = 8;
/// How much DWARF is worth a thread.
const BYTES_PER_THREAD: usize = 1 << 19;

/// Byte strings of which a unit must hold one; with none, every unit passes.
#[derive(Default)]
pub(super) struct Sieve {
    needles: Vec<Finder<'static>>,
    /// Whether an entry may inherit what is sought from another unit.
    may_inherit: bool,
}

impl DebugInfo {
    fn is_worth_sifting(&self) -> bool {
        self.searches.fetch_add(1, Relaxed) < MAX_SEARCHES
            && self.supplement.is_empty()
            && self.common_strings.is_empty()
    }

    pub(super) fn sieve_for_name(&self, name: &str) -> Sieve {
        let Some(slot) = self.slots.first().filter(|_| self.is_worth_sifting()) else { return Sieve::default() };
        let inline = Finder::new(&[name.as_bytes(), b"\0"].concat()).into_owned();
        let offsets = inline.find_iter(&slot.sections.str).take(MAX_NEEDLES);
        let mut needles: Vec<_> = offsets.map(|at| Finder::new(&(at as u32).to_le_bytes()).into_owned()).collect();
        needles.push(inline);
        if needles.len() > MAX_NEEDLES { Sieve::default() } else { Sieve { needles, may_inherit: true } }
    }

    /// The last one passes every unit that may have the variable. Any before it is likely to, and passes fewer.
    pub(super) fn sieves_for_storage(&self, storage: Storage) -> Vec<Sieve> {
        let sieve = |bytes: &[u8]| Sieve { needles: vec![Finder::new(bytes).into_owned()], may_inherit: false };
        match storage {
            Storage::Static(address) if self.is_worth_sifting() => {
                // The address is also in each unit that passes it on; a definition has it as a whole expression.
                let expression = [&[9, dw::DW_OP_addr.0][..], &address.0.to_le_bytes()].concat();
                vec![sieve(&expression), sieve(&expression[2..])]
            }
            _ => vec![Sieve::default()],
        }
    }

    /// Those of `units` that pass the sieve, indexed. `prepare` is more work to do on each, in parallel too.
    pub(super) fn sift(
        &self,
        units: impl Iterator<Item = UnitId>,
        sieve: &Sieve,
        prepare: impl Fn(UnitRef) + Sync,
    ) -> Result<Vec<UnitRef<'_>>> {
        let mut passed = Vec::new();
        for id in units {
            passed.extend(Some(self.open(id)?).filter(|&unit| sieve.passes(unit)));
        }
        let unread: Vec<_> = passed.iter().filter(|unit| !unit.unit.index.is_known()).collect();
        let threads = unread.iter().map(|unit| unit.slot.bytes.len()).sum::<usize>() / BYTES_PER_THREAD;
        if threads > 1 {
            let next = AtomicUsize::new(0);
            // Failures are remembered, and come out when the caller asks the unit.
            let work = || {
                while let Some(&&unit) = unread.get(next.fetch_add(1, Relaxed)) {
                    prepare(unit);
                }
            };
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            std::thread::scope(|scope| {
                (1..threads.min(cores)).for_each(|_| _ = crate::threads::spawn_aside(scope, work));
                work();
            });
        }
        Ok(passed)
    }
}

impl Sieve {
    fn passes(&self, unit: UnitRef) -> bool {
        let (sections, bases) = (&unit.slot.sections, unit.unit.bases);
        let is_opaque = sections.split || unit.slot.encoding.format == gimli::Format::Dwarf64;
        if self.needles.is_empty() || is_opaque || unit.unit.index.is_known() {
            return true;
        }
        let haystacks =
            [&unit.slot.bytes, share(&sections.str_offsets, bases.str_offsets), share(&sections.addr, bases.addr)];
        haystacks.iter().any(|haystack| self.needles.iter().any(|needle| needle.find(haystack).is_some()))
            || self.may_inherit && unit.refers_to_others()
    }
}

/// In DWARF 5, a unit's share of a table has its length eight bytes before its base.
fn share(table: &[u8], base: usize) -> &[u8] {
    let length = || Some(u32::from_le_bytes(*table.get(base.checked_sub(8)?..)?.first_chunk()?) as usize);
    let rest = table.get(base..).unwrap_or_default();
    &rest[..length().unwrap_or(0).min(rest.len())]
}

impl UnitRef<'_> {
    /// Whether some entries take their attributes from other units, as after LTO or dwz.
    pub fn refers_to_others(self) -> bool {
        let abbreviations = (1..).map_while(|code| self.unit.abbreviations.get(code));
        abbreviations.flat_map(|abbreviation| abbreviation.attributes()).any(|spec| {
            matches!(spec.name(), dw::DW_AT_abstract_origin | dw::DW_AT_specification)
                && matches!(
                    spec.form(),
                    dw::DW_FORM_ref_addr | dw::DW_FORM_GNU_ref_alt | dw::DW_FORM_ref_sup4 | dw::DW_FORM_ref_sup8
                )
        })
    }
}
