//! What a change did, what is in force, and the two ways in which a thread can hold a change up.

use crate::text::Plain;
use serde::{Deserialize, Serialize, Serializer};
use std::fmt;
use std::time::{Duration, SystemTime};

/// The result of [`attach`](super::attach).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attached {
    pub outcome: Outcome,
    /// Functions that run the patch's code.
    pub replaced: Vec<String>,
    /// Functions that another patch, or an earlier version, had replaced and that run the original again.
    pub restored: Vec<String>,
    /// The longest time for which any thread was held.
    #[serde(rename = "longest_pause_ns", with = "nanoseconds")]
    pub longest_pause: Duration,
    /// Whether some entry could be rewritten only with all threads stopped.
    pub stopped_all: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    #[default]
    Attached,
    /// It took the place of an earlier version with the same name.
    Updated,
    /// The same content was in force already.
    AlreadyAttached,
    /// Nothing was changed, as the request asked.
    DryRun,
}

/// The result of [`detach`](super::detach).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Detached {
    /// The patches that came off, oldest first; empty if there was nothing to do.
    pub patches: Vec<String>,
    /// Functions that run other code than before.
    pub functions: Vec<String>,
    /// How many functions had a probe that was removed.
    pub probes: usize,
    /// The longest time for which any thread was held.
    #[serde(rename = "longest_pause_ns", with = "nanoseconds")]
    pub longest_pause: Duration,
}

/// One patch, as the journal records it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PatchStatus {
    pub name: String,
    /// [`Plan::digest`](crate::plan::Plan::digest), in hexadecimal.
    pub digest: String,
    /// When it was attached.
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    /// Who attached it: the login name, or else the user id.
    pub user: String,
    /// The path of the module that it fixes.
    pub module: String,
    /// The functions that it owns and that no later patch has taken.
    pub functions: Vec<String>,
    /// The functions that it owns and that a later patch has taken.
    pub overridden: Vec<String>,
    pub state: PatchState,
    /// Whether the daemon attached it, rather than someone by hand.
    pub deployed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PatchState {
    InForce,
    /// New calls run the patch; calls from before the switch may still be in the code that it replaced.
    Unfinished,
    /// An attach is under way or was interrupted, and has not switched: no call runs the patch.
    Attaching,
    /// A detach has switched, and is under way or was interrupted: no new call runs the patch.
    Detaching,
}

/// A thread that is in a call of a function that is being switched.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    pub tid: i32,
    /// The thread's name.
    pub thread: String,
    /// None if its stack could not be walked, so that it could not be shown to be outside.
    pub function: Option<String>,
    /// Innermost frame first.
    pub stack: Vec<Call>,
}

/// A frame of a stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Its address, if it has no name.
    pub function: String,
    pub module: Option<String>,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.function)?;
        self.module.iter().try_for_each(|module| write!(f, " ({module})"))
    }
}

/// A thread stayed in a replaced function, and no new code ran. Travels inside an `anyhow::Error`; exit 4.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Busy {
    pub threads: Vec<Straggler>,
    #[serde(rename = "timeout_ns", with = "nanoseconds")]
    pub timeout: Duration,
}

/// New calls run new code, but a thread is still in an old call. Travels inside an `anyhow::Error`; exit 5.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unfinished {
    pub threads: Vec<Straggler>,
}

impl std::error::Error for Busy {}
impl std::error::Error for Unfinished {}

impl fmt::Display for Busy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let timeout = humantime::format_duration(self.timeout);
        writeln!(f, "busy: a call did not return within {timeout}, so nothing was switched")?;
        list(f, &self.threads)?;
        write!(f, "  Wait longer with --timeout, or let calls in progress go on as they are with --allow-active.")?;
        let mut functions: Vec<_> = self.threads.iter().filter_map(|thread| thread.function.as_deref()).collect();
        functions.sort_unstable();
        functions.dedup();
        if !functions.is_empty() {
            let functions = Plain(functions.join(","));
            write!(f, "\n  To attach a patch without a function that never returns, add --skip '{functions}'.")?;
        }
        Ok(())
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "switched, unfinished: new calls run the new code, but a call from before has not returned")?;
        list(f, &self.threads)?;
        write!(f, "  That call ends in the code that it began in. Repeat the command to finish the change.")
    }
}

/// A pool of workers is usually stuck in one way, so a few stacks say it all.
fn list(f: &mut fmt::Formatter, threads: &[Straggler]) -> fmt::Result {
    const THREADS: usize = 3;
    const FRAMES: usize = 24;
    for Straggler { tid, thread, function, stack } in threads.iter().take(THREADS) {
        write!(f, "\n  thread {tid} ({}) ", Plain(thread))?;
        match function {
            Some(function) => writeln!(f, "is in {}", Plain(function))?,
            None => writeln!(f, "has a stack that cannot be walked to its end")?,
        }
        for frame in stack.iter().take(FRAMES) {
            writeln!(f, "      {}", Plain(frame))?;
        }
        if stack.len() > FRAMES {
            writeln!(f, "      and {} more frames", stack.len() - FRAMES)?;
        }
    }
    if threads.len() > THREADS {
        writeln!(f, "\n  and {} more threads", threads.len() - THREADS)?;
    }
    writeln!(f)
}

mod nanoseconds {
    use serde::{Deserialize, Deserializer, Serializer};
    use std::time::Duration;

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(duration.as_nanos() as u64)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_nanos)
    }
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}
