//! Memory of our own in the target: finding room for it, and mapping it under our name.

use crate::mapping::LABEL_PREFIX;
use crate::{Address, Error, Mapping, PAGE, Process, Protection, Results, Script, Step, Tracer};
use anyhow::{Context, Result};
use std::ops::Range;

/// How far a 32-bit displacement reaches, less a page for instruction lengths and addends.
const REACH: u64 = (1 << 31) - PAGE;
/// The usual `vm.mmap_min_addr`, and the end of the address space with four levels of page tables.
const USER_SPACE: Range<Address> = Address(1 << 16)..Address((1 << 47) - PAGE);
/// Left free above the program break and below the main stack, for them to grow into.
const GROWTH: u64 = 1 << 30;
/// A frame holds one step for each region, and frames must stay small.
const REGIONS_AT_ONCE: usize = 12;

/// Private, zeroed memory to be mapped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    /// `None` leaves the choice to the kernel. Nothing that is mapped already is ever replaced.
    pub start: Option<Address>,
    pub len: u64,
    pub protection: Protection,
}

/// The steps of a script that map some regions.
pub struct Mapped {
    regions: Vec<(Region, Step)>,
}

impl Script {
    /// Adds steps that map `regions` under `label`. The name comes from a memory file, closed at once.
    pub fn map(&mut self, process: &Process, label: &str, regions: &[Region]) -> Result<Mapped> {
        let size: u64 = regions.iter().map(|region| region.len.next_multiple_of(PAGE)).sum();
        if process.file_size_limit().is_some_and(|limit| limit < size) {
            return Err(Error::unsafe_to_enter(
                "its limit on file sizes would kill it for making the memory file that hotfix maps",
                &format!("raise the limit with `prlimit --pid {} --fsize={size}:`", process.pid()),
            ));
        }
        let name = self.string(format!("{LABEL_PREFIX}{}", &label[..label.floor_char_boundary(240)]).as_bytes());
        let file = self.syscall(libc::SYS_memfd_create, &[name, u64::from(libc::MFD_CLOEXEC).into()]);
        let sized = self.syscall(libc::SYS_ftruncate, &[file.into(), size.into()]);
        // Profilers tell the regions of one file apart by their offsets.
        let mut offset = 0;
        let map = |&region: &Region| {
            let flags = libc::MAP_PRIVATE | if region.start.is_some() { libc::MAP_FIXED_NOREPLACE } else { 0 };
            let (start, access) = (region.start.unwrap_or_default(), region.protection.bits());
            let arguments = [start.into(), region.len.into(), access.into(), flags.into(), file.into(), offset.into()];
            offset += region.len.next_multiple_of(PAGE);
            let step = self.syscall(libc::SYS_mmap, &arguments);
            self.require(step, sized);
            (region, step)
        };
        let regions = regions.iter().map(map).collect();
        self.syscall(libc::SYS_close, &[file.into()]);
        Ok(Mapped { regions })
    }
}

impl Mapped {
    /// The step whose result is the address of the `index`th region.
    pub fn step(&self, index: usize) -> Step {
        self.regions[index].1
    }

    /// Where the regions are. If any is missing, the others are unmapped.
    pub fn finish(&self, tracer: &Tracer, results: &Results) -> Result<Vec<Address>> {
        let placed = self.regions.iter().map(|&(region, step)| match results.check(step).map(Address) {
            // Kernels before 4.17 take the address as a hint.
            Ok(start) if region.start.is_some_and(|wanted| wanted != start) => {
                Err(std::io::ErrorKind::AlreadyExists.into())
            }
            other => other,
        });
        placed.collect::<std::io::Result<_>>().or_else(|error| {
            let made = self.regions.iter().filter_map(|&(region, step)| Some((results.check(step).ok()?, region.len)));
            tracer.unmap(&Vec::from_iter(made.map(|(start, len)| Address(start)..Address(start) + len)))?;
            if error.raw_os_error() == Some(libc::EMFILE) {
                return Err(Error::unsafe_to_enter(
                    "it has reached its limit on open files, and hotfix needs one for an instant",
                    "raise the limit with `prlimit --nofile`",
                ));
            }
            Err(error).with_context(|| format!("cannot map memory in process {}", tracer.process().pid()))
        })
    }
}

impl Tracer {
    /// Maps all of `regions`, or none. [`Mapping::label`] gives `label` back.
    pub fn map(&self, label: &str, regions: &[Region]) -> Result<Vec<Address>> {
        let mut starts = Vec::new();
        for batch in regions.chunks(REGIONS_AT_ONCE) {
            let mut script = Script::new();
            let mapped = script.map(self.process(), label, batch);
            match mapped.and_then(|mapped| mapped.finish(self, &self.run(&script)?)) {
                Ok(more) => starts.extend(more),
                Err(error) => {
                    let made =
                        starts.iter().zip(regions).map(|(&start, region): (&Address, _)| start..start + region.len);
                    self.unmap(&Vec::from_iter(made))?;
                    return Err(error);
                }
            }
        }
        self.note_mappings(starts.iter().zip(regions).map(|(&start, &Region { len, protection, .. })| {
            let (range, path) = (start..(start + len).align_up(PAGE), format!("/memfd:{LABEL_PREFIX}{label}").into());
            Mapping { range, protection, shared: false, offset: 0, inode: 0, path, deleted: true }
        }));
        Ok(starts)
    }

    pub fn unmap(&self, ranges: &[Range<Address>]) -> Result<()> {
        self.forget_mappings();
        for batch in ranges.chunks(REGIONS_AT_ONCE) {
            let mut script = Script::new();
            let unmap = |range: &Range<Address>| {
                script.syscall(libc::SYS_munmap, &[range.start.into(), (range.end - range.start).into()])
            };
            let steps: Vec<_> = batch.iter().map(unmap).collect();
            let results = self.run(&script)?;
            steps.into_iter().try_for_each(|step| results.check(step).map(drop)).context("cannot unmap memory")?;
        }
        Ok(())
    }
}

impl Process {
    /// Where `len` bytes are free, all of them within 2 GiB of all of `near`.
    pub fn free_near(&self, near: &Range<Address>, len: u64) -> Result<Address> {
        free_near(&self.mappings()?, near, len)
            .with_context(|| format!("process {} has no {len} free bytes within 2 GiB of {}", self.pid(), near.start))
    }
}

/// The same, given the mappings. Below is better than above, where an executable's heap will grow.
pub fn free_near(mappings: &[Mapping], near: &Range<Address>, len: u64) -> Option<Address> {
    let len = len.checked_next_multiple_of(PAGE)?;
    let lowest = Address(near.end.0.saturating_sub(REACH)).align_up(PAGE).max(USER_SPACE.start);
    let highest = (near.start + REACH).align_down(PAGE).min(USER_SPACE.end);
    let ends = [Address(0)].into_iter().chain(mappings.iter().map(|mapping| mapping.range.end));
    let starts = mappings.iter().map(|next| next.range.start - if next.is("[stack]") { GROWTH } else { 0 });
    let after_heap = [false].into_iter().chain(mappings.iter().map(|mapping| mapping.is("[heap]")));
    let gaps = ends.zip(after_heap).zip(starts.chain([USER_SPACE.end]));
    let places = gaps.filter_map(|((start, after_heap), end)| {
        let (start, end) = ((start + if after_heap { GROWTH } else { 0 }).max(lowest), end.min(highest));
        // The top of a gap is next to a module above, and furthest from a heap below.
        (end >= start && end - start >= len).then(|| end - len)
    });
    places.min_by_key(|&place| (place > near.start, place.since(near.start).abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(maps: &str, near: Range<u64>, len: u64) -> Option<u64> {
        let mappings = Mapping::parse_all(maps.as_bytes());
        free_near(&mappings, &(Address(near.start)..Address(near.end)), len).map(|place| place.0)
    }

    #[test]
    fn goes_just_below_a_module_or_else_far_above_its_heap() {
        let maps = "400000-500000 r-xp 0 0:0 1 /a\n600000-700000 rw-p 0 0:0 0 [heap]\n";
        assert_eq!(place(maps, 0x400000..0x500000, 0x1001), Some(0x3fe000));
        assert_eq!(place(maps, 0x400000..0x500000, 0x400000), Some(0x7ffff000));
        assert_eq!(place(maps, 0x400000..0x500000, 1 << 31), None);
    }

    #[test]
    fn leaves_the_stack_room_to_grow() {
        let maps = "7e0000000000-7f0000001000 r-xp 0 0:0 1 /a\n7f0008000000-7f0008021000 rw-p 0 0:0 0 [stack]\n";
        assert_eq!(place(maps, 0x7f0000000000..0x7f0000001000, 0x1000), Some(0x7f007fffe000));
    }

    #[test]
    fn every_place_is_free_and_in_reach() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut bounds: Vec<_> = (0..12).map(|_| random.u64(16..1 << 21) * PAGE).collect();
            bounds.sort_unstable();
            let maps: String =
                bounds.chunks(2).map(|pair| format!("{:x}-{:x} r-xp 0 0:0 1 /a\n", pair[0], pair[1])).collect();
            let (near, len) = (bounds[4]..bounds[5], random.u64(1..1 << 29));
            let Some(start) = place(&maps, near.clone(), len) else { continue };
            assert!(bounds.chunks(2).all(|pair| start + len <= pair[0] || pair[1] <= start));
            assert!(near.end.max(start + len) - near.start.min(start) < 1 << 31 || near.end - near.start > REACH);
        }
    }
}
