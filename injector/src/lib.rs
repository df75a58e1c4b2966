//! How to get into a process. Knows nothing of patches.

mod access;
mod address;
mod error;
mod listing;
mod mapping;
mod module;
mod process;
mod status;

pub use address::{Address, PAGE};
pub use error::{Denial, Error};
pub use listing::{Listed, list, pids};
pub use mapping::{Mapping, Protection};
pub use module::{Contents, Module, build_id_in};
pub use process::Process;

/// A process id, as this process's namespace numbers it.
pub type Pid = i32;
/// A thread id, likewise.
pub type Tid = i32;
