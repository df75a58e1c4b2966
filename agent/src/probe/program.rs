//! What one probe does with a call: which it picks, and what it copies.

use super::filter::Filter;

pub const STEPS: usize = 96;

/// The registers at a function's entry or return, just below its return address. A *place* is the index of
/// a word from the start of this, so the places of stack arguments follow [`RETURN_ADDRESS`].
#[repr(C)]
pub struct Frame {
    /// Only those that can hold arguments, or at a return the result, are sure to be filled in.
    pub vectors: [[u64; 2]; 16],
    /// By DWARF number, up to `r11`.
    pub general: [u64; 12],
    /// The address of the function's site; afterwards the address at which the call goes on.
    pub site: u64,
    pub return_address: u64,
}

pub const RETURN_ADDRESS: u32 = (core::mem::offset_of!(Frame, return_address) / 8) as u32;

/// At a return, the place of what the first step copied at the entry: the address of a result in memory.
pub const KEPT: u32 = 1 << 24;

/// The place of the register with this DWARF number, if a frame has it.
pub fn place_of(register: u16) -> Option<u32> {
    match u32::from(register) {
        general @ 0..12 => Some(32 + general),
        vector @ 17..25 => Some(2 * (vector - 17)),
        _ => None,
    }
}

/// What becomes of a call that passes the filter.
pub mod role {
    /// A record when it returns.
    pub const WATCH: u8 = 0;
    /// A record at once. The return is left alone.
    pub const ENTRY: u8 = 1;
    /// A count in the probe's histogram.
    pub const MONITOR: u8 = 2;
    /// As `WATCH`, and until then the thread's `BRANCH` calls are recorded.
    pub const ROOT: u8 = 3;
    pub const BRANCH: u8 = 4;
}

/// Fills some words of the record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Step {
    /// With no `length`, the place of a word to copy. Else the offset, in bytes, of a pointer in the record.
    pub from: u32,
    /// A word of the record. After a pointer, it gets the count of bytes that could be read, and they follow it.
    pub to: u32,
    /// Which bytes are read, from where the pointer points.
    pub offset: u32,
    pub length: u32,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Probe {
    pub role: u64,
    /// How many steps run at the entry, and how many in all. The rest run at the return.
    pub early: u32,
    pub count: u32,
    pub filter: Filter,
    pub steps: [Step; STEPS],
}

impl Probe {
    /// `None` if there are too many steps.
    pub fn new(role: u8, filter: Filter, steps: &[Step], early: usize) -> Option<Self> {
        let (early, count) = (early as u32, steps.len() as u32);
        let mut probe = Self { role: role.into(), early, count, filter, steps: [Step::default(); STEPS] };
        probe.steps.get_mut(..steps.len())?.copy_from_slice(steps);
        Some(probe)
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: it consists of integers alone, laid out with no padding.
        unsafe { core::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}
