//! What the commands that put probes into a process share: their options, and the loop that reads and prints.

use super::interrupts::Interrupts;
use super::output::{ClosedPipe, Output, count, write_stdout};
use super::time;
use anyhow::Result;
use hotfix::probe::{Condition, Losses, Moment, Plan, Session, Sources};
use hotfix::text::Plain;
use hotfix_injector::{Error, Process};
use serde_json::json;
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

/// The results that one look at a session gives.
pub struct Batch {
    pub output: Output,
    text: String,
    /// How many more are wanted.
    pub wanted: u64,
    /// Whether the recording has stopped, so that this is the last.
    pub is_last: bool,
    /// The process's place among those that are being probed, and their number.
    pub place: (usize, usize),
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
        let records = if self.wanted > 0 { session.records()? } else { Vec::new() };
        for (index, record) in (1..).zip(records) {
            if self.wanted > 0 && print(self, session, record)? {
                self.wanted -= 1;
            }
            // On a busy machine, a full ring can take longer than the lease.
            if index % 1024 == 0 && !self.is_last {
                session.renew()?;
            }
        }
        Ok(())
    }
}

/// One process that is being probed, and what the command keeps for it.
struct Probed<T> {
    session: Session,
    state: T,
    reported: Losses,
}

/// Puts the probes that `plan` makes into each process, calls `collect` for each many times a second, and takes
/// them out whatever ends that.
pub fn run<'s, T>(
    (all, rate): (&'s [Sources], u32),
    calls: &Calls,
    output: Output,
    plan: impl Fn(&'s Sources) -> Result<(T, Plan<'s>)>,
    collect: impl FnMut(&mut T, &mut Session, &mut Batch) -> Result<()>,
) -> Result<()> {
    let plans = all.iter().map(plan).collect::<Result<Vec<_>>>()?;
    let interrupts = Interrupts::hold()?;
    let mut probed = start(plans, rate, output)?;
    // Output has a thread of its own, so that a pager holds up neither the lease nor Ctrl-C.
    let (sender, receiver) = mpsc::sync_channel::<String>(1);
    let printer = std::thread::spawn(move || receiver.into_iter().try_for_each(|text| write_stdout(text.as_bytes())));
    let wanted = calls.count.unwrap_or(u64::MAX);
    let mut batch = Batch { output, text: String::new(), wanted, is_last: false, place: (0, 0) };
    let deadline = calls.time.map(|time| Instant::now() + time);
    let should_end =
        || deadline.is_some_and(|it| Instant::now() >= it) || printer.is_finished() || interrupts.wait(POLL);
    let followed = follow(&mut probed, &mut batch, &sender, should_end, collect);
    // The tracing helper would take a pending one as a reason to give up.
    interrupts.clear();
    let removed = Vec::from_iter(probed.iter_mut().map(|it| it.session.remove()));
    drop(interrupts);
    _ = sender.send(batch.text);
    drop(sender);
    let printed = printer.join().unwrap_or(Err(ClosedPipe.into()));
    [followed].into_iter().chain(removed).chain([printed]).collect()
}

/// All or none, but for processes that exit meanwhile.
fn start<T>(plans: Vec<(T, Plan)>, rate: u32, output: Output) -> Result<Vec<Probed<T>>> {
    let mut probed = Vec::<Probed<T>>::new();
    for (state, plan) in plans {
        let process = plan.process().clone();
        let session = unless_exited(&process, Session::start(plan, rate), output)?;
        probed.extend(session.map(|session| Probed { session, state, reported: Losses::default() }));
        // What fails here fails again in the main loop.
        probed.iter_mut().for_each(|it| _ = it.session.renew());
    }
    probed.iter().for_each(|it| announce(&it.session, output));
    Ok(probed)
}

fn follow<T>(
    probed: &mut Vec<Probed<T>>,
    batch: &mut Batch,
    printer: &mpsc::SyncSender<String>,
    should_end: impl Fn() -> bool,
    mut collect: impl FnMut(&mut T, &mut Session, &mut Batch) -> Result<()>,
) -> Result<()> {
    let mut reported = Instant::now();
    while !batch.is_last && !probed.is_empty() {
        batch.is_last = batch.wanted == 0 || should_end();
        // While the printer is behind, records stay in the target, where the newest overwrite the oldest.
        let has_room = batch.text.is_empty() || batch.is_last;
        let should_report = batch.is_last || reported.elapsed() > LOSS_REPORTS;
        let count = probed.len();
        for (index, mut it) in std::mem::take(probed).into_iter().enumerate() {
            batch.place = (index, count);
            let kept = if batch.is_last { it.session.stop() } else { it.session.renew() };
            let read =
                kept.and_then(|()| if has_room { collect(&mut it.state, &mut it.session, batch) } else { Ok(()) });
            let told = read.and_then(|()| if should_report { it.report(batch.output) } else { Ok(()) });
            probed.extend(unless_exited(it.session.process(), told, batch.output)?.map(|()| it));
        }
        if should_report {
            reported = Instant::now();
        }
        if !batch.text.is_empty()
            && let Err(mpsc::TrySendError::Full(text)) = printer.try_send(std::mem::take(&mut batch.text))
        {
            batch.text = text;
        }
    }
    Ok(())
}

/// A process that exits is no failure.
fn unless_exited<T>(process: &Process, outcome: Result<T>, output: Output) -> Result<Option<T>> {
    if outcome.is_err() && !process.is_alive() {
        output.diagnostic(json!({"pid": process.pid(), "result": "exited"}), Error::Exited(process.pid()));
        return Ok(None);
    }
    outcome.map(Some)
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

impl<T> Probed<T> {
    /// Gives the totals of dropped calls, if they have changed.
    fn report(&mut self, output: Output) -> Result<()> {
        let (pid, losses) = (self.session.process().pid(), self.session.losses()?);
        if std::mem::replace(&mut self.reported, losses) == losses {
            return Ok(());
        }
        let parts = [
            (losses.over_rate, "call", "over the --rate"),
            (losses.overwritten, "call", "overwritten before being read"),
            (losses.no_room, "call", "with no room among those in progress"),
            (losses.not_returned, "call", "that had not returned"),
            (losses.silences, "spell", "of silence while hotfix was held up"),
        ];
        let parts = parts.into_iter().filter(|&(number, ..)| number > 0);
        let parts = Vec::from_iter(parts.map(|(number, noun, why)| format!("{} {why}", count(number as usize, noun))));
        let json = json!({"pid": pid, "result": "dropped", "dropped": losses});
        output.diagnostic(json, format_args!("dropped so far in process {pid}: {}", parts.join(", ")));
        Ok(())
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
