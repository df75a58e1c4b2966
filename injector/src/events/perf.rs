//! Forks and new code mappings, from a `perf_event_open` counter that counts nothing. See `linux/perf_event.h`.

use super::{Event, field};
use anyhow::{Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

const TYPE_SOFTWARE: u32 = 1;
const COUNT_DUMMY: u64 = 9;
const FD_CLOEXEC: u64 = 8;
const WANT_MMAP: u64 = 1 << 8 | 1 << 23;
const WANT_TASK: u64 = 1 << 13;
const USE_WATERMARK: u64 = 1 << 14;
const WANT_BUILD_ID: u64 = 1 << 34;

const RECORD_LOST: i32 = 2;
const RECORD_FORK: i32 = 7;
const RECORD_MMAP2: i32 = 10;
const MISC_BUILD_ID: i32 = 1 << 14;

const HEAD: usize = 1024;
const TAIL: usize = 1032;
const DATA: usize = 4096;
/// Room for about fifty programs to start on one processor before we have read any of them.
const DATA_SIZE: usize = 32 << 10;

/// The first version of `perf_event_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sampling: [u64; 3],
    flags: u64,
    wakeup_watermark: u32,
    breakpoint: [u32; 3],
}

/// The records of one processor.
pub struct Ring {
    counter: OwnedFd,
    memory: MmapRaw,
}

impl Ring {
    pub fn open_all() -> Result<Vec<Self>> {
        let mut rings = Vec::new();
        for processor in 0..sysconf(SysconfVar::_NPROCESSORS_CONF)?.unwrap_or(1) {
            // Records carry build-ids since Linux 5.12.
            let counter = match open(processor, WANT_BUILD_ID).or_else(|_| open(processor, 0)) {
                Err(Errno::ENODEV) => continue,
                counter => counter?,
            };
            rings.push(Self { memory: MmapOptions::new().len(DATA + DATA_SIZE).map_raw(&counter)?, counter });
        }
        ensure!(!rings.is_empty(), "no processor is online");
        Ok(rings)
    }

    /// Takes all the records that have been written, as one run of bytes.
    fn take(&mut self) -> Vec<u8> {
        let base = self.memory.as_mut_ptr();
        // SAFETY: both counters lie aligned in the first page, and the kernel too treats them as atomic.
        let [head, tail] = [HEAD, TAIL].map(|offset| unsafe { AtomicU64::from_ptr(base.add(offset).cast()) });
        let written = tail.load(Ordering::Relaxed)..head.load(Ordering::Acquire);
        // SAFETY: the offset is inside the mapping, and the kernel leaves these bytes alone until the tail has moved.
        let bytes = written.clone().map(|at| unsafe { base.add(DATA + at as usize % DATA_SIZE).read() }).collect();
        tail.store(written.end, Ordering::Release);
        bytes
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.counter.as_fd()
    }
}

fn open(processor: i64, flags: u64) -> nix::Result<OwnedFd> {
    let attributes = Attributes {
        kind: TYPE_SOFTWARE,
        size: size_of::<Attributes>() as u32,
        config: COUNT_DUMMY,
        flags: flags | WANT_MMAP | WANT_TASK | USE_WATERMARK,
        wakeup_watermark: 1,
        ..Attributes::default()
    };
    let (any_process, no_group) = (-1, -1);
    // SAFETY: the attributes state their own size, and the result is a descriptor that nothing else owns.
    unsafe {
        let fd = libc::syscall(libc::SYS_perf_event_open, &attributes, any_process, processor, no_group, FD_CLOEXEC);
        Errno::result(fd).map(|fd| OwnedFd::from_raw_fd(fd as i32))
    }
}

/// The events of all processors: forks last and in order of time, so that a parent is heard of before its child.
pub fn drain(rings: &mut [Ring]) -> Vec<Event> {
    let mut events = Vec::new();
    for bytes in rings.iter_mut().map(Ring::take) {
        let mut rest = &bytes[..];
        while let Some((record, after)) = rest.split_at_checked((field(rest, 4) as u32 >> 16).max(8) as usize) {
            events.extend(parse(record));
            rest = after;
        }
    }
    events.sort_by_key(|(time, _)| *time);
    events.into_iter().map(|(_, event)| event).collect()
}

fn parse(record: &[u8]) -> Option<(u64, Event)> {
    // A process outside our pid namespace has the number zero.
    match (field(record, 0), field(record, 8)) {
        (RECORD_LOST, _) => Some((0, Event::Lost)),
        (_, 0) => None,
        (RECORD_FORK, child) if field(record, 16) == child => {
            let time = u64::from_ne_bytes(*record.get(24..)?.first_chunk()?);
            Some((time, Event::Forked { parent: field(record, 12), child }))
        }
        (RECORD_MMAP2, pid) => {
            // Compilers in the process, and hotfix itself, map code all the time that is no module's.
            let path = record.get(72..)?;
            let is_file = path.starts_with(b"/") && !path.starts_with(b"//") && !path.starts_with(b"/memfd:hotfix:");
            let build_id =
                record.get(44..44 + usize::from(record[40])).filter(|_| field(record, 4) & MISC_BUILD_ID != 0);
            is_file.then(|| (0, Event::Loaded { pid, build_id: build_id.map(Vec::from) }))
        }
        _ => None,
    }
}
