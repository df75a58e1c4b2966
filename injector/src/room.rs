//! Where on a stopped thread's stacks a frame of ours can go.

use crate::snapshot::{guarded, main_stack, own_stack};
use crate::{Address, Error, Mapping, Stopped};
use anyhow::Result;

/// Leaf functions keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
/// How much of an idle stack's far end a frame may use.
const SPARE_ROOM: u64 = 32 << 10;
/// As `xrstor` needs it.
const ALIGNMENT: u64 = 64;

impl Stopped<'_> {
    /// The start of `len` free bytes, with `below` more under them for calls to use.
    pub(crate) fn find_room(&self, len: u64, below: u64) -> Result<Address> {
        if let Some(start) = self.room_in(&self.tracer.known_mappings()?, len, below) {
            return Ok(start);
        }
        self.room_in(&self.tracer.mappings()?, len, below).ok_or_else(|| {
            Error::unsafe_to_enter("no thread has room left on its stack", "try again when it is less deep in calls")
        })
    }

    /// Frames go on the thread's own stack. Alternate and coroutine stacks are often carved from the
    /// heap, so that nothing tells where they end.
    fn room_in(&self, mappings: &[Mapping], len: u64, below: u64) -> Option<Address> {
        let process = self.tracer.process();
        let (is_main, tls) = (self.tid() == process.pid(), self.thread_pointer());
        let (stack, top) = match own_stack(mappings, is_main, self.sp(), tls) {
            Some(own) => (own, self.sp() - RED_ZONE),
            None => {
                Mapping::holding(mappings, self.sp())?;
                let idle = if is_main { main_stack(mappings) } else { guarded(mappings, tls) }?;
                // The far end is free if the thread has never come near it.
                let approach = process.read_vec(idle.start + SPARE_ROOM, SPARE_ROOM as usize).ok()?;
                let untouched = idle.end - idle.start > 2 * SPARE_ROOM && approach.iter().all(|&byte| byte == 0);
                untouched.then(|| (idle.clone(), idle.start + SPARE_ROOM))?
            }
        };
        let start = (top - len).align_down(ALIGNMENT);
        let lowest = start - below;
        // Reading below the main stack makes it grow, and reading a guard region fails.
        let fits = lowest >= stack.start || (is_main && Mapping::holding(mappings, lowest).is_none());
        (fits && process.read_u64(lowest).is_ok()).then_some(start)
    }
}
