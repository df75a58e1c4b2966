//! Seeing inside a process. docs/diagnosis.md is the user's view; the code that runs in the target is the agent's.
//!
//! | step | files |
//! |---|---|
//! | names to code | `source`, `listing` |
//! | types to values | `shape`, `decode`, `value`, with `expression` and `path` for parts of them |
//! | what a probe tests and copies | `arguments`, `prologue`, `result`, `condition`, `capture` |
//! | into the target and out | `plan`, `resident`, `install`, `session`, `clock` |
//! | the commands | `watch`, `trace`, `monitor`, `stack`, `variable`, `vitals` |

mod arguments;
mod capture;
mod clock;
mod condition;
mod decode;
mod expression;
mod install;
mod listing;
mod monitor;
mod path;
mod plan;
mod prologue;
mod resident;
mod result;
mod session;
mod shape;
mod source;
mod stack;
mod trace;
mod value;
mod variable;
mod vitals;
mod watch;

pub use decode::Limits;
pub use expression::{Condition, Path};
pub use listing::{Instruction, Listed, ProbeStatus, list, probes};
pub use monitor::{Bar, Monitor, Summary};
pub use plan::Plan;
pub use session::{Losses, Moment, Record, Session};
pub use source::{Lookup, Sources};
pub use stack::{Backtrace, Callers, Frame, ThreadStack, thread_stacks};
pub use trace::{Trace, Traced, Tree};
pub use value::{Fields, Value};
pub use variable::{Variable, get};
pub use vitals::{Sampler, ThreadVitals, Vitals};
pub use watch::{Call, Watch, Watching};
