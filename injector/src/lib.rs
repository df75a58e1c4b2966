//! How to get into a process. Knows nothing of patches.
//!
//! [`Process`] and [`Walker`] look at a target without disturbing it. [`trace`] starts the helper
//! process that may stop its threads, and borrow one to run a [`Script`].

#![allow(non_upper_case_globals, reason = "libc spells system call numbers as C does")]

mod access;
mod address;
mod borrow;
mod choose;
mod conduct;
mod descriptor;
mod error;
pub mod events;
mod fail;
mod helper;
mod launch;
mod listing;
mod mapping;
mod module;
mod process;
mod ptrace;
mod query;
mod region;
mod restart;
mod room;
mod script;
mod seccomp;
mod snapshot;
mod status;
mod stopped;
mod stub;
mod task;
mod tracer;
mod transfer;
mod unwind;
mod walker;

pub use address::{Address, PAGE};
pub use descriptor::lease;
pub use error::{CallFailure, Denial, Error};
pub use fail::fail_point;
pub use helper::{is_ignored, keep_backtraces_out_of_errors, trace};
pub use launch::exec_and_hold;
pub use listing::{Listed, list, pids};
pub use mapping::{Mapping, Protection};
pub use module::{Contents, Module, build_id_in};
pub use process::Process;
pub use region::{Mapped, Region, free_near};
pub use script::{Arg, Library, Results, Script, Step};
pub use snapshot::{Look, Snapshot};
pub use stopped::Stopped;
pub use task::Syscall;
pub use tracer::{Stop, Tracer};
pub use unwind::{Frame, Stack};
pub use walker::Walker;

/// A process id, as this process's namespace numbers it.
pub type Pid = i32;
/// A thread id, likewise.
pub type Tid = i32;
