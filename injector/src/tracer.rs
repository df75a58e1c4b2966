//! Stopping threads: one at a time, or all at once.

use crate::ptrace::{self, Event, Tracee};

use crate::status::Status;

use crate::{Error, Mapping, Process, Stopped, Tid, access, fail_point, helper, stub::Stub};
use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, alarm};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;

use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long to poll before sleeping. Waking this process would add to the time that a thread is held.
const SPIN: Duration = Duration::from_micros(150);
/// How long other threads are kept waiting for one that has entered uninterruptible sleep.
const LAGGARD: Duration = Duration::from_millis(2);

/// The right to stop a target's threads. It exists only inside the helper: see [`crate::trace`].
pub struct Tracer {
    process: Process,
    command: Pid,
    longest_pause: Cell<Duration>,
    /// Threads that were asked to stop and have not yet. A running thread cannot be detached.
    late: RefCell<Vec<Tracee>>,
    mappings: RefCell<Option<Rc<[Mapping]>>>,
    pub(crate) stub: OnceCell<Stub>,
    pub(crate) last_borrowed: Cell<Option<Tid>>,
}

pub enum Stop<'t> {
    Stopped(Stopped<'t>),
    Gone,
    /// It stayed in uninterruptible sleep, or got no turn on a processor.
    Stuck,
}

/// A time limit that may be too long to add to an `Instant`.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Instant, Duration);

impl Deadline {
    pub fn after(time: Duration) -> Self {
        Self(Instant::now(), time)
    }

    pub fn left(self) -> Duration {
        self.1.saturating_sub(self.0.elapsed())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }
}

impl Tracer {
    pub(crate) fn new(process: Process, command: Pid) -> Self {
        // The default slack of 50 µs would double the naps that `wait_until` takes.
        let _ = nix::sys::prctl::set_timerslack(1000);
        Self {
            process,
            command,
            longest_pause: Cell::default(),
            late: RefCell::default(),
            mappings: RefCell::default(),
            stub: OnceCell::new(),
            last_borrowed: Cell::default(),
        }
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Whether the command has died or was interrupted, so that the work should be undone.
    pub fn abandoned(&self) -> bool {
        helper::abandoned(self.command)
    }

    /// The longest that any thread has been held so far.
    pub fn longest_pause(&self) -> Duration {
        self.longest_pause.get()
    }

    pub(crate) fn record_pause(&self, pause: Duration) {
        self.longest_pause.set(self.longest_pause().max(pause));
    }

    /// The mappings as last read, which is slow when there are many threads.
    pub fn known_mappings(&self) -> Result<Rc<[Mapping]>> {
        let known = self.mappings.borrow().clone();
        known.map_or_else(|| self.mappings(), Ok)
    }

    /// Adds mappings that we have made to those that are known, which spares a reading.
    pub(crate) fn note_mappings(&self, made: impl Iterator<Item = Mapping>) {
        if let Some(known) = self.mappings.borrow_mut().as_mut() {
            let mut all: Vec<_> = known.iter().cloned().chain(made).collect();
            all.sort_by_key(|mapping| mapping.range.start);
            *known = all.into();
        }
    }

    pub(crate) fn forget_mappings(&self) {
        self.mappings.take();
    }

    /// The target's mappings, read afresh. Asking here spares the tracer a reading of its own.
    pub fn mappings(&self) -> Result<Rc<[Mapping]>> {
        Ok(self.mappings.borrow_mut().insert(self.process.mappings()?.into()).clone())
    }

    /// Sleeps, but lets go at once of any thread that stops after we gave up waiting for it.
    pub fn sleep(&self, time: Duration) {
        let deadline = Deadline::after(time);
        while !deadline.has_passed() {
            self.release_late();
            ptrace::wait_for_news(deadline.left());
        }
    }

    /// Polls `ready`, busily at first.
    pub(crate) fn wait_until<T>(&self, deadline: Deadline, mut ready: impl FnMut() -> Option<T>) -> Option<T> {
        let began = Instant::now();
        loop {
            let expired = deadline.has_passed();
            let outcome = ready();
            if outcome.is_some() || expired {
                return outcome;
            }
            let waited = began.elapsed();
            if waited > SPIN {
                self.release_late();
                ptrace::wait_for_news((waited / 8).min(Duration::from_millis(1)).min(deadline.left()));
            }
        }
    }

    pub(crate) fn release_when_stopped(&self, tracee: Tracee) {
        self.late.borrow_mut().push(tracee);
    }

    fn release_late(&self) {
        for tracee in self.late.take() {
            if self.collect(tracee, Instant::now()).is_none() {
                self.release_when_stopped(tracee);
            }
        }
    }

    /// Stops one thread, and no other.
    pub fn stop(&self, tid: Tid, timeout: Duration) -> Result<Stop<'_>> {
        let deadline = Deadline::after(timeout);
        if !self.wait_until_stoppable(tid, deadline) {
            return Ok(Stop::Stuck);
        }
        let Some(tracee) = self.seize(tid, deadline)? else { return Ok(Stop::Gone) };
        fail_point("seized");
        let asked = Instant::now();
        tracee.interrupt();
        let Some(stop) = self.wait_until(deadline, || self.collect(tracee, asked)) else {
            self.release_when_stopped(tracee);
            return Ok(Stop::Stuck);
        };
        self.check_alive()?;
        fail_point("stopped");
        Ok(stop)
    }

    /// Stops each of `tids`, and lets `visit` have it. That is one at a time, except that a thread which is
    /// waiting for a processor does not hold up the rest: with many such, the waits would add up to their square.
    /// `timeout` counts from the last thread that stopped.
    pub fn stop_each<'t>(
        &'t self,
        tids: &[Tid],
        timeout: Duration,
        mut visit: impl FnMut(Tid, Stop<'t>) -> Result<()>,
    ) -> Result<()> {
        let mut asked: Vec<(Tracee, Instant)> = Vec::new();
        let mut next = |asked: &mut Vec<(Tracee, Instant)>, wait| {
            let any = || asked.iter().enumerate().find_map(|(index, &(it, at))| Some((index, self.collect(it, at)?)));
            let Some((index, stop)) = self.wait_until(Deadline::after(wait), any) else { return Ok(None) };
            let tid = asked.swap_remove(index).0.0;
            self.check_alive()?;
            fail_point("stopped");
            visit(tid, stop).map(|()| Some(tid))
        };
        let mut missed = Vec::new();
        let mut ask_all = || -> Result<()> {
            for &tid in tids {
                let mut seized = Vec::new();
                if self.process.task(tid).state() == Some('D') {
                    missed.push((tid, Stop::Stuck));
                    continue;
                }
                self.seize_all(&[tid], Deadline::after(timeout), &mut seized)?;
                let Some(tracee) = seized.pop() else {
                    missed.push((tid, Stop::Gone));
                    continue;
                };
                fail_point("seized");
                asked.push((tracee, Instant::now()));
                tracee.interrupt();
                while next(&mut asked, SPIN)?.is_some_and(|stopped| stopped != tid) {}
            }
            while !asked.is_empty() && next(&mut asked, timeout)?.is_some() {}
            Ok(())
        };
        let outcome = ask_all();
        asked.iter().for_each(|&(tracee, _)| self.release_when_stopped(tracee));
        outcome?;
        missed
            .into_iter()
            .chain(asked.iter().map(|(it, _)| (it.0, Stop::Stuck)))
            .try_for_each(|(tid, why)| visit(tid, why))
    }

    /// Stops every thread, even those that start meanwhile.
    pub fn stop_all(&self, timeout: Duration) -> Result<Vec<Stopped<'_>>> {
        let deadline = Deadline::after(timeout);
        loop {
            let tids = self.process.threads()?;
            if let Some(&tid) = tids.iter().find(|&&tid| !self.wait_until_stoppable(tid, deadline)) {
                bail!(Error::Stuck(tid));
            }
            let outcome = self.try_stop_all(tids, deadline);
            let stuck = outcome.as_ref().is_err_and(|error| matches!(error.downcast_ref(), Some(Error::Stuck(_))));
            if !stuck || deadline.has_passed() {
                return outcome;
            }
            self.sleep(LAGGARD * 5);
        }
    }

    fn try_stop_all(&self, mut tids: Vec<Tid>, deadline: Deadline) -> Result<Vec<Stopped<'_>>> {
        let mut all: Vec<Stopped> = Vec::with_capacity(tids.len());
        while !tids.is_empty() {
            let mut seized = Vec::with_capacity(tids.len());
            let seizing = self.seize_all(&tids, deadline, &mut seized);
            let asked = Instant::now();
            seized.iter().for_each(|tracee| tracee.interrupt());
            let mut waiting = seized.into_iter();
            let stopping = seizing.and_then(|()| {
                waiting
                    .try_for_each(|tracee| self.await_with_others(tracee, asked, deadline).map(|one| all.extend(one)))
            });
            waiting.for_each(|tracee| self.release_when_stopped(tracee));
            stopping?;
            tids = self.threads_other_than(&all)?;
            if let Some(&tid) = tids.first().filter(|_| deadline.has_passed()) {
                bail!(Error::Stuck(tid));
            }
        }
        self.check_alive()?;
        fail_point("all-stopped");
        Ok(all)
    }

    /// A seized thread runs on, so this half of the work adds nothing to the pause.
    fn seize_all(&self, tids: &[Tid], deadline: Deadline, seized: &mut Vec<Tracee>) -> Result<()> {
        // Seizing waits for an `exec` to end, and an `exec` waits for us to reap the threads that we
        // have seized already. Only our death breaks that circle.
        SigSet::from(Signal::SIGALRM).thread_unblock()?;
        alarm::set(deadline.left().as_secs().min(60) as u32 + 2);
        let outcome = tids.iter().try_for_each(|&tid| self.seize(tid, deadline).map(|tracee| seized.extend(tracee)));
        alarm::cancel();
        outcome
    }

    fn await_with_others(&self, tracee: Tracee, asked: Instant, deadline: Deadline) -> Result<Option<Stopped<'_>>> {
        loop {
            match self.wait_until(Deadline::after(LAGGARD), || self.collect(tracee, asked)) {
                Some(Stop::Stopped(thread)) => return Ok(Some(thread)),
                Some(_) => return Ok(None),
                None => match self.process.task(tracee.0).state() {
                    // A main thread that was seized too late to report its exit.
                    Some('Z') if tracee.0 == self.process.pid() => return Ok(None),
                    state if state == Some('D') || deadline.has_passed() => {
                        self.release_when_stopped(tracee);
                        bail!(Error::Stuck(tracee.0));
                    }
                    _ => {}
                },
            }
        }
    }

    fn threads_other_than(&self, held: &[Stopped]) -> Result<Vec<Tid>> {
        if self.process.thread_count() == Some(held.len()) {
            return Ok(Vec::new());
        }
        let held: HashSet<_> = held.iter().map(Stopped::tid).collect();
        Ok(self.process.threads()?.into_iter().filter(|tid| !held.contains(tid)).collect())
    }

    fn wait_until_stoppable(&self, tid: Tid, deadline: Deadline) -> bool {
        let task = self.process.task(tid);
        self.wait_until(deadline, || (task.state() != Some('D')).then_some(())).is_some()
    }

    /// `None` if the thread has exited.
    fn seize(&self, tid: Tid, deadline: Deadline) -> Result<Option<Tracee>> {
        let pid = self.process.pid();
        let late = self.late.borrow().iter().position(|tracee| tracee.0 == tid);
        if let Some(index) = late {
            return Ok(Some(self.late.borrow_mut().swap_remove(index)));
        }
        let mut suspected = false;
        while ptrace::is_thread_of(pid, tid) {
            if let Ok(tracee) = Tracee::seize(tid) {
                return Ok(Some(tracee));
            }
            let Some(status) = Status::of(tid).ok().filter(Status::has_memory) else { break };
            if let Some(error) = access::foreign_tracer(pid, &status) {
                bail!(error);
            }
            // Another command's helper, killed a moment ago, lets go of the lock before its threads.
            match status.number::<Tid>("TracerPid") {
                0 if suspected => bail!(access::denied(pid, tid, &status)),
                0 => suspected = true,
                _ if deadline.has_passed() => bail!(Error::Locked(pid)),
                _ => self.sleep(Duration::from_millis(1)),
            }
        }
        Ok(None)
    }

    /// The outcome of asking `tracee` to stop, if there is one yet.
    fn collect(&self, tracee: Tracee, asked: Instant) -> Option<Stop<'_>> {
        let signal = match tracee.poll()? {
            Event::Stop => return Stopped::new(self, tracee, asked).map(Stop::Stopped),
            Event::Gone => return Some(Stop::Gone),
            Event::Signal(signal) => signal,
            Event::Syscall => 0,
        };
        // Any stop cancels our request. The thread takes its signal, and stops at the handler's door.
        tracee.interrupt();
        tracee.resume(signal, false);
        None
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.process.is_alive() { Ok(()) } else { Err(Error::Exited(self.process.pid()).into()) }
    }
}

impl Drop for Tracer {
    /// Our exit lets go of the rest, but cannot restart their system calls.
    fn drop(&mut self) {
        let may_stop = |tracee: &Tracee| matches!(self.process.task(tracee.0).state(), Some('R' | 'S' | 't'));
        self.wait_until(Deadline::after(Duration::from_secs(1)), || {
            self.release_late();
            (!self.late.borrow().iter().any(may_stop)).then_some(())
        });
    }
}
