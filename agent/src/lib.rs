//! The part of hotfix that lives in the target.
//!
//! It is compiled twice. As a plain library it gives hotfix the layouts that both sides share, and the
//! decisions that both must make alike. With `--cfg in_target` it is a shared object that needs no libc,
//! has no mutable statics, and starts no thread.
#![no_std]

mod control;
mod pin;
#[cfg(not(in_target))]
pub mod probe;
mod store;

#[cfg(in_target)]
mod gate;
#[cfg(in_target)]
mod runtime;

pub use control::{Control, Phase, Record, Route};
pub use pin::{Class, Entry, Pin, Slot, Stage, Ticket, Version, Word};
pub use store::{Batch, CHANGED, Store};
