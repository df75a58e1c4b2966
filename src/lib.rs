//! Fix a running Linux x86-64 process without a restart.

#![deny(unsafe_code)]
// A DWARF entry hashes by its place, which the lazy tables that it points to never change.
#![allow(clippy::mutable_key_type)]

pub mod address;
pub mod analysis;
mod api;
mod built;
pub mod bundle;
pub mod dwarf;
pub mod elf;
pub mod fleet;
pub mod launch;
pub mod live;
pub mod loader;
mod locate;
pub mod plan;
pub mod probe;
pub mod program;
pub mod refusal;
pub mod rewrites;
pub mod select;
pub mod symfiles;
pub mod text;
mod threads;
pub mod types;

pub use analysis::{Replaced, Rules, Verdict};
pub use api::{BuildOptions, Patch, build, check};
pub use hotfix_injector::{Process, keep_backtraces_out_of_errors};
pub use live::{AttachOptions, Attached, Busy, Detached, PatchStatus, Unfinished, detach, status};
pub use refusal::Refusal;
