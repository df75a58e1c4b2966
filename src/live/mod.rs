//! From a plan to a switched process, and back. docs/safety.md explains the protocol.
//!
//! | layer | files |
//! |---|---|
//! | commands | `attach`, `detach`, `status`, with `stack` and `succession` for the rules and `image` for a patch's memory |
//! | the switch | `switch`, `drain`, `records`, `old_code`, `lookout` |
//! | redirecting, shared with probes | `redirect`, `reroute`, `store`, `stop_all`, `x86` |
//! | the journal | `session`, `journal`, `ledger`, `heap`, `agent` |

mod agent;
mod attach;
mod detach;
mod drain;
#[cfg(test)]
mod every_function;
mod heap;
mod image;
mod journal;
pub(crate) mod ledger;
mod lookout;
mod old_code;
mod ranges;
mod records;
mod redirect;
mod report;
mod reroute;
mod session;
mod stack;
mod status;
mod stop_all;
mod store;
mod straggler;
mod succession;
mod switch;
mod x86;

pub(crate) use attach::user;
pub use attach::{AttachOptions, attach};
pub use detach::detach;
pub use report::{Attached, Busy, Call, Detached, Outcome, PatchState, PatchStatus, Straggler, Unfinished};
pub(crate) use session::{Session, enter};
pub use status::{ledger, status};
