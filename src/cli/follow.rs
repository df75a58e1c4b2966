//! What the commands that put probes into a process share: their options, and the loop that reads and prints.

use super::output::{ClosedPipe, Output, count, write_stdout};
use super::target::Target;
use super::time;
use anyhow::Result;
use hotfix::probe::{Condition, Lookup, Losses, Moment, Plan, Session, Sources};
use hotfix::text::Plain;
use hotfix_injector::Process;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde_json::json;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(5);
const LOSS_REPORTS: Duration = Duration::from_secs(1);
const MOST_NOTES: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Calls")]
pub struct Calls {
    /// Only those for which this holds, such as 'order.price > 100' or 'ns > 5ms'; it is tested in the target
    #[arg(long, value_name = "EXPR", value_parser = |text: &str| text.parse::<Condition>().map_err(|it| format!("{it:#}")))]
    pub when: Option<Condition>,
    /// Stop after this many results
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Stop after this long
    #[arg(long = "for", value_name = "TIME", value_parser = time::parse)]
    pub time: Option<Duration>,
}

/// For every command that looks up functions or variables.
#[derive(clap::Args)]
#[command(next_help_heading = "Names")]
pub struct Names {
    /// Look only in the module whose file name starts with this [default: the program, else its libraries]
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
    /// The DWARF of that module is here
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
    #[command(flatten)]
    pub target: Target,
}

impl Names {
    pub fn in_process(&self, process: &Process) -> Result<Sources> {
        Sources::open(process, Lookup { module: self.module.clone(), debug_file: self.debug_file.clone() })
    }

    pub fn in_one(&self) -> Result<Sources> {
        self.in_process(&self.target.one()?)
    }
}

/// The results that one look at a session gives.
pub struct Batch {
    pub output: Output,
    text: String,
    /// How many more are wanted.
    pub wanted: u64,
    /// Whether the recording has stopped, so that this is the last.
    pub is_last: bool,
}

impl Batch {
    /// Adds something to print. It is up to the caller to count it.
    pub fn print(&mut self, json: impl serde::Serialize, text: impl std::fmt::Display) -> Result<()> {
        self.text += &self.output.render(json, text)?;
        Ok(())
    }

    /// Adds a result for each new record, or for some of them.
    pub fn each_record(
        &mut self,
        session: &mut Session,
        mut print: impl FnMut(&mut Self, &mut Session, hotfix::probe::Record) -> Result<bool>,
    ) -> Result<()> {
        for record in if self.wanted > 0 { session.records()? } else { Vec::new() } {
            if self.wanted > 0 && print(self, session, record)? {
                self.wanted -= 1;
            }
        }
        Ok(())
    }
}

/// Puts the probes in, calls `collect` many times a second, and takes them out whatever ends that.
pub fn run(
    plan: Plan,
    rate: u32,
    calls: &Calls,
    output: Output,
    collect: impl FnMut(&mut Session, &mut Batch) -> Result<()>,
) -> Result<()> {
    let interrupts = Interrupts::hold()?;
    let mut session = Session::start(plan, rate)?;
    announce(&session, output);
    // Output has a thread of its own, so that a pager holds up neither the lease nor Ctrl-C.
    let (sender, receiver) = mpsc::sync_channel::<String>(1);
    let printer = std::thread::spawn(move || receiver.into_iter().try_for_each(|text| write_stdout(text.as_bytes())));
    let mut batch = Batch { output, text: String::new(), wanted: calls.count.unwrap_or(u64::MAX), is_last: false };
    let deadline = calls.time.map(|time| Instant::now() + time);
    let should_end =
        || deadline.is_some_and(|it| Instant::now() >= it) || printer.is_finished() || interrupts.wait(POLL);
    let followed = follow(&mut session, &mut batch, &sender, should_end, collect);
    // The tracing helper would take a pending one as a reason to give up.
    interrupts.clear();
    let removed = session.remove();
    drop(interrupts);
    _ = sender.send(batch.text);
    drop(sender);
    let printed = printer.join().unwrap_or(Err(ClosedPipe.into()));
    match followed {
        Ok(losses) => report(session.process(), losses, Losses::default(), output),
        Err(_) if !session.process().is_alive() => {
            let pid = session.process().pid();
            output.diagnostic(json!({"pid": pid, "result": "exited"}), hotfix_injector::Error::Exited(pid));
        }
        Err(error) => return Err(error),
    }
    removed.and(printed)
}

fn follow(
    session: &mut Session,
    batch: &mut Batch,
    printer: &mpsc::SyncSender<String>,
    should_end: impl Fn() -> bool,
    mut collect: impl FnMut(&mut Session, &mut Batch) -> Result<()>,
) -> Result<Losses> {
    let (mut reported, mut losses) = (Instant::now(), Losses::default());
    while batch.wanted > 0 && !should_end() {
        session.renew()?;
        // While the printer is behind, records stay in the target, where the newest overwrite the oldest.
        if batch.text.is_empty() {
            collect(session, batch)?;
        }
        if !batch.text.is_empty()
            && let Err(mpsc::TrySendError::Full(text)) = printer.try_send(std::mem::take(&mut batch.text))
        {
            batch.text = text;
        }
        if reported.elapsed() > LOSS_REPORTS {
            let before = std::mem::replace(&mut losses, session.losses()?);
            report(session.process(), losses, before, batch.output);
            reported = Instant::now();
        }
    }
    session.stop()?;
    batch.is_last = true;
    collect(session, batch)?;
    session.losses()
}

/// While this lives, the signals that would end the command wait to be asked for.
pub struct Interrupts(SignalFd);

impl Interrupts {
    fn all() -> SigSet {
        SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT])
    }

    pub fn hold() -> Result<Self> {
        Self::all().thread_block()?;
        Ok(Self(SignalFd::with_flags(&Self::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// Whether one comes within `time`, or standard output is closed.
    pub fn wait(&self, time: Duration) -> bool {
        let stdout = std::io::stdout();
        let mut files =
            [PollFd::new(self.0.as_fd(), PollFlags::POLLIN), PollFd::new(stdout.as_fd(), PollFlags::empty())];
        poll(&mut files, PollTimeout::try_from(time).unwrap_or(PollTimeout::ZERO)).is_ok_and(|ready| ready > 0)
    }

    /// Forgets those that have come.
    fn clear(&self) {
        while let Ok(Some(_)) = self.0.read_signal() {}
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.clear();
        _ = Self::all().thread_unblock();
    }
}

fn announce(session: &Session, output: Output) {
    let (pid, functions, notes) = (session.process().pid(), session.functions(), &session.notes);
    let mut text: String = notes.iter().take(MOST_NOTES).map(|note| format!("note: {}\n", Plain(note))).collect();
    if notes.len() > MOST_NOTES {
        text += &format!("note: and {} more, which --json shows\n", notes.len() - MOST_NOTES);
    }
    let what = if functions.len() > 3 {
        count(functions.len(), "function")
    } else {
        Vec::from_iter(functions.clone()).join(", ")
    };
    output.diagnostic(
        json!({"pid": pid, "result": "probing", "functions": functions, "notes": notes}),
        format_args!("{text}probing {} in process {pid}; Ctrl-C ends it", Plain(what)),
    );
}

/// Gives the totals, if they are no longer as `before`.
fn report(process: &Process, losses: Losses, before: Losses, output: Output) {
    let Losses { over_rate, overwritten, no_room, not_returned, silences } = losses;
    let parts = [
        (over_rate, "call", "over the --rate"),
        (overwritten, "call", "overwritten before being read"),
        (no_room, "call", "with no room among those in progress"),
        (not_returned, "call", "that had not returned"),
        (silences, "spell", "of silence while hotfix was held up"),
    ];
    let parts = parts
        .iter()
        .filter(|part| part.0 > 0)
        .map(|&(number, noun, why)| format!("{} {why}", count(number as usize, noun)));
    if losses != before {
        let json = json!({"pid": process.pid(), "result": "dropped", "dropped": losses});
        output.diagnostic(json, format_args!("dropped so far: {}", Vec::from_iter(parts).join(", ")));
    }
}

/// The time of day, in UTC, and the thread.
pub fn stamp(moment: &Moment) -> String {
    let time = humantime::format_rfc3339_millis(moment.time).to_string();
    format!("{} [{}]", time.split_once('T').map_or(&*time, |(_, day)| day.trim_end_matches('Z')), moment.tid)
}

pub fn brief(nanoseconds: u64) -> String {
    time::brief(Duration::from_nanos(nanoseconds))
}
