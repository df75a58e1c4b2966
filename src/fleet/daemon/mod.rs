//! Keeps this machine's processes as the roster says.
//!
//! One thread decides everything. It hears from the kernel (`events`), the store (`link`) and the `workers`, looks at
//! the processes concerned (`targets`), and compares them all with the roster (`survey`).

mod duty;
mod link;
mod look;
mod state;
mod steps;
mod survey;
mod targets;
mod workers;

use super::audit::{Audit, Entry};
use super::catalog::Catalog;
use super::deployment::Deployment;
use super::record::Record;
use super::report::Report;
use super::rollout::{Crash, Ending, Rollout};
use super::roster::Roster;
use super::store::{Holder, Location};
use super::trust::Trust;
use super::{files, metrics, spawn_vital};
use anyhow::{Result, ensure};
use duty::Duty;
use hotfix_injector::events::{Coverage, Event, Events};
use hotfix_injector::{CallFailure, Error, Pid};
use link::{Link, News};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use state::State;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use survey::{Survey, Task};
use targets::{Failure, Targets, Work};
use workers::{Job, WORKERS, Workers};

/// A failed attach or detach is tried again after the first of these pauses; each pause is four times the last.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(600));
/// After its rollout, a patch is blamed only for a crash that comes this soon.
const EARLY_CRASH: Duration = Duration::from_secs(60);
const LONGEST_PROBLEM: usize = 500;

pub struct Options {
    pub store: Location,
    pub node: String,
    /// A file of public keys. With none, whoever can write the store is obeyed.
    pub trust: Option<PathBuf>,
    /// Whether that will do for etcd too.
    pub allow_unsigned: bool,
    /// For the roster, the patches and the audit log.
    pub state: Option<PathBuf>,
    /// `HOST:PORT` to serve metrics at.
    pub metrics: Option<String>,
    /// How long etcd takes this node to be up after its last word.
    pub lease: Duration,
    /// How long each attach or detach waits for calls in progress.
    pub timeout: Duration,
    /// Print the audit log's entries as JSON.
    pub json: bool,
}

impl Options {
    /// Fails if a daemon could not run safely with these.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            matches!(self.store, Location::Directory(_)) || self.trust.is_some() || self.allow_unsigned,
            "anyone who can write to etcd could run code in every process here; \
             give --trust FILE with the SSH public keys that may deploy"
        );
        ensure!(self.lease >= Duration::from_secs(1), "give a --lease of at least 1s");
        Ok(())
    }
}

/// What the daemon's threads have in common.
struct Shared {
    options: Options,
    holder: Holder,
    state: State,
    audit: Audit,
    report: Mutex<Report>,
    store_up: AtomicBool,
}

enum Message {
    Events(Vec<Event>),
    /// With the reasons, by id, for which other records are refused.
    Orders(Roster, BTreeMap<String, String>),
    Done(Box<Job>, Result<()>),
}

struct Daemon {
    shared: Arc<Shared>,
    link: Sender<News>,
    workers: Arc<Workers>,
    duties: Vec<Duty>,
    refused: BTreeMap<String, String>,
    targets: Targets,
    /// Whether the roster on disk is behind.
    unsaved: bool,
}

/// Returns only if it cannot start. It may be killed at any instant: patches stay as they are.
pub fn run(options: Options) -> Result<Infallible> {
    options.validate()?;
    let catalog = Catalog::open(&options.store)?;
    let shared = Arc::new(Shared::new(options)?);
    let roster = shared.state.load()?;
    shared.exit_when_told()?;
    // Each target takes two descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let ((sender, inbox), (link, link_inbox)) = (channel(), channel());
    let ((events, listener), to_daemon) = (Events::open()?, sender.clone());
    spawn_vital(move || listener.run(|events| events.is_empty() || to_daemon.send(Message::Events(events)).is_ok()));
    shared.announce(events.coverage)?;
    let mut daemon = Daemon {
        workers: Workers::start(&shared, &sender),
        shared: shared.clone(),
        link: link.clone(),
        duties: roster.deployments.iter().map(|known| Duty::new(known.clone(), &shared.state)).collect(),
        refused: BTreeMap::new(),
        targets: Targets::new(events),
        unsaved: false,
    };
    daemon.start_afresh();
    // The first report must tell of the processes as they are.
    daemon.converge();
    spawn_vital(move || Link::new(shared, catalog, sender, roster).run(link_inbox, link));
    daemon.serve(&inbox)
}

impl Shared {
    fn new(options: Options) -> Result<Self> {
        let node = &options.node;
        let is_plain = node.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) && !node.starts_with('.');
        ensure!(
            is_plain && (1..=200).contains(&node.len()),
            "{node:?} cannot name a node; use letters, digits and ._-"
        );
        Trust::read(options.trust.as_deref())?;
        let state = State::open(&match (&options.state, &options.store) {
            (Some(folder), _) => folder.clone(),
            (None, Location::Directory(store)) => store.join("nodes").join(node),
            (None, Location::Etcd(..)) => files::home()?.join("etcd").join(node),
        })?;
        // Only one daemon at a time has this folder in this boot, so the one that had this number before is dead.
        let (boot, roster) = (procfs::sys::kernel::random::boot_id()?, state.path("roster"));
        let identity = crate::plan::digest([boot.as_bytes(), roster.as_os_str().as_bytes(), node.as_bytes()]);
        let holder = Holder { id: u64::from_le_bytes(identity.as_chunks().0[0]), lease: options.lease };
        let audit = Audit::open(state.path("audit.log"), node, options.json)?;
        Ok(Self { options, holder, state, audit, report: Mutex::default(), store_up: AtomicBool::new(false) })
    }

    /// The first process of a container would otherwise ignore these signals. Later threads inherit the mask.
    fn exit_when_told(self: &Arc<Self>) -> Result<()> {
        let (signals, shared) = (SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]), self.clone());
        signals.thread_block()?;
        std::thread::spawn(move || {
            shared.audit.log(Entry::new("stop", None, signals.wait().map_or("", Signal::as_str)));
            std::process::exit(0)
        });
        Ok(())
    }

    fn announce(self: &Arc<Self>, coverage: Coverage) -> Result<()> {
        let mut words = String::from(match coverage {
            Coverage::ProgramsAndLibraries => "the kernel tells of new programs and libraries",
            Coverage::Programs => {
                "the kernel tells of new programs; without CAP_PERFMON, only scans find later libraries"
            }
            Coverage::Nothing => "without CAP_PERFMON, only scans find new programs",
        });
        if let Some(address) = &self.options.metrics {
            let shared = self.clone();
            let page = move || {
                metrics::page(&shared.report.lock().unwrap(), shared.store_up.load(Relaxed), &shared.audit.counts())
            };
            words += &format!("; metrics are at http://{}/metrics", metrics::serve(address, page)?);
        }
        self.audit.log(Entry::new("start", None, words));
        Ok(())
    }
}

impl Daemon {
    fn serve(mut self, inbox: &Receiver<Message>) -> ! {
        loop {
            let wake = self.converge();
            let patience = || wake.map_or(Duration::MAX, |wake| wake.saturating_duration_since(Instant::now()));
            // Most of a machine's events concern no target, and are not worth a survey.
            while !patience().is_zero()
                && let Ok(message) = inbox.recv_timeout(patience())
            {
                if self.handle(message) {
                    break;
                }
            }
            // While the workers have plenty to do, one survey can serve many of their results.
            if self.workers.backlog() > 4 * WORKERS {
                std::thread::sleep(Duration::from_millis(20));
            }
            inbox.try_iter().for_each(|message| _ = self.handle(message));
        }
    }

    /// Tells whether the message mattered.
    fn handle(&mut self, message: Message) -> bool {
        match message {
            Message::Events(events) => return events.iter().filter(|event| self.hear(event)).count() > 0,
            Message::Orders(roster, refused) => self.obey(roster, refused),
            Message::Done(job, result) => self.finish(&job, result),
        }
        true
    }

    /// Starts the work that is due and brings the report up to date. Returns when to do so again.
    fn converge(&mut self) -> Option<Instant> {
        let mut wake = Vec::from_iter(self.targets.refresh());
        let survey = Survey::of(&self.duties, &self.targets.by_pid, &self.shared.options.node);
        survey.tasks.iter().for_each(|task| self.begin(task));
        let mut report = Report { refused: self.refused.clone(), ..Report::default() };
        for (duty, mut progress) in self.duties.iter_mut().zip(survey.progress) {
            let left = duty.bake(progress.patched > 0);
            progress.baked = left == Some(Duration::ZERO);
            let ticking = left.filter(|_| !progress.baked && progress.patched > 0);
            wake.extend(ticking.and_then(|left| Instant::now().checked_add(left)));
            match &duty.patch {
                Some(Err(error)) => _ = report.refused.insert(duty.deployment.id.clone(), format!("{error:#}")),
                _ => _ = report.progress.insert(duty.deployment.id.clone(), progress),
            }
        }
        if std::mem::replace(&mut *self.shared.report.lock().unwrap(), report.clone()) != report {
            _ = self.link.send(News::ReportChanged);
        }
        if self.unsaved && self.save().is_err() {
            wake.push(Instant::now() + Duration::from_secs(5));
        }
        wake.into_iter().min()
    }

    fn begin(&mut self, task: &Task) {
        let (duty, targets) = (&self.duties[task.duty], &mut self.targets.by_pid);
        let is_retry = targets[&task.pid].failures.contains_key(duty.name());
        // Processes that stay busy must leave workers for those that have just started.
        let retrying = || targets.values().filter(|target| target.work.as_ref().is_some_and(|work| work.is_retry));
        if is_retry && retrying().count() >= WORKERS / 2 {
            return;
        }
        let target = targets.get_mut(&task.pid).expect("the survey saw it");
        if target.work.is_some() || target.is_loading() || !target.look.process.is_alive() {
            return;
        }
        target.work = Some(Work { attaching: task.attach.then(|| duty.deployment.id.clone()), is_retry });
        self.workers.add(Job {
            process: target.look.process.clone(),
            expected: target.look.patches.clone(),
            cause: duty.deployment.clone(),
            patch: duty.loaded().filter(|_| task.attach).map(|loaded| loaded.patch.clone()),
        });
    }

    fn finish(&mut self, job: &Job, result: Result<()>) {
        let (pid, name) = (job.process.pid(), &job.cause.record.name);
        let Some(target) = self.targets.by_pid.get_mut(&pid) else { return };
        // If it has crashed, the look fails and the word of its end is still to come.
        target.unconfirmed = target.work.take().and_then(|work| work.attaching);
        let earlier = target.failures.remove(name);
        self.targets.look_at(pid);
        let Some(target) = self.targets.by_pid.get_mut(&pid).filter(|_| job.process.is_alive()) else { return };
        let cause = result.as_ref().err().and_then(anyhow::Error::downcast_ref);
        let hook_crashed = matches!(cause, Some(Error::Call(failure)) if !matches!(failure, CallFailure::TimedOut(_)));
        let problem = match result {
            Ok(()) if target.look.patches != job.expected => return,
            Ok(()) => "its patches do not change".into(),
            Err(error) => format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" "),
        };
        let brief: String = problem.chars().take(LONGEST_PROBLEM).collect();
        if earlier.as_ref().is_none_or(|earlier| earlier.problem != brief) {
            let action = if job.patch.is_some() { "attach-failed" } else { "detach-failed" };
            self.shared.audit.log(Entry::new(action, Some(&job.cause), problem).on(pid));
        }
        let pause = earlier.map_or(RETRY_PAUSES.0, |earlier| RETRY_PAUSES.1.min(earlier.pause * 4));
        let words = format!("was spared a crash: {brief}");
        target.failures.insert(name.clone(), Failure { problem: brief, pause, retry: Instant::now() + pause });
        self.targets.look_in(pid, pause);
        if hook_crashed {
            self.blame(|duty| duty.deployment.id == job.cause.id, pid, Ending::Crashed, &words, true);
        }
    }

    fn hear(&mut self, event: &Event) -> bool {
        let Event::Ended { pid, status } = *event else { return self.targets.hear(event) };
        if let Some(target) = self.targets.by_pid.remove(&pid) {
            let (ending, words) = Ending::of(status);
            self.blame(|duty| target.is_taking(duty), pid, ending, &words, target.changed.elapsed() < EARLY_CRASH);
        }
        true
    }

    /// Decides what the way in which a process ended says of the patches that are `suspect`.
    fn blame(&mut self, suspect: impl Fn(&Duty) -> bool, pid: Pid, ending: Ending, words: &str, is_early: bool) {
        let mut halted = false;
        for duty in self.duties.iter_mut().filter(|duty| ending != Ending::Clean && suspect(duty)) {
            let Deployment { id, record: Record { release: Some(release), .. }, rollout, .. } = &mut duty.deployment
            else {
                continue;
            };
            let action = if matches!(rollout, Rollout::Baking { .. }) {
                let (node, sha256) = (self.shared.options.node.clone(), release.sha256.clone());
                *rollout = Rollout::Quarantined(Crash { node, pid, ending: words.into(), sha256 });
                _ = self.link.send(News::Quarantine(id.clone(), rollout.clone()));
                halted = true;
                "quarantine"
            } else if ending == Ending::Crashed {
                halted |= is_early && duty.count_crash();
                "crash"
            } else {
                continue;
            };
            self.shared.audit.log(Entry::new(action, Some(&duty.deployment), words).on(pid));
        }
        if halted {
            self.commit();
        }
    }

    fn obey(&mut self, roster: Roster, refused: BTreeMap<String, String>) {
        self.refused = refused;
        let (mut old, mut changed) = (std::mem::take(&mut self.duties), false);
        for deployment in roster.deployments {
            let known = old.iter().position(|duty| duty.deployment.id == deployment.id).map(|at| old.remove(at));
            let mut duty = match known {
                Some(duty) if !matches!(duty.patch, Some(Err(_))) => duty,
                known => {
                    if known.is_none() {
                        let action = if deployment.record.release.is_some() { "deploy" } else { "undeploy" };
                        self.shared.audit.log(Entry::new(action, Some(&deployment), ""));
                    }
                    changed = true;
                    Duty::new(known.map_or(deployment.clone(), |duty| duty.deployment), &self.shared.state)
                }
            };
            // A quarantine of our own may be newer than what the link had.
            if duty.deployment.learn(Some(&deployment.rollout)) {
                self.shared.audit.log(Entry::new("rollout", Some(&duty.deployment), &deployment.rollout));
                changed = true;
            }
            self.duties.push(duty);
        }
        if changed || !old.is_empty() {
            self.commit();
            old.iter().for_each(|duty| self.shared.state.discard(&duty.deployment));
        }
    }

    /// Puts a change of the roster on disk and into effect. A full disk must not keep a patch from coming off.
    fn commit(&mut self) {
        if let Err(error) = self.save() {
            self.shared.audit.log(Entry::new("roster-unsaved", None, error));
        }
        self.start_afresh();
    }

    fn save(&mut self) -> Result<()> {
        let roster = Roster { deployments: self.duties.iter().map(|duty| duty.deployment.clone()).collect() };
        let saved = self.shared.state.save(&roster);
        self.unsaved = saved.is_err();
        saved
    }

    /// Drops all that was decided under an earlier roster.
    fn start_afresh(&mut self) {
        for job in self.workers.cancel() {
            self.targets.by_pid.entry(job.process.pid()).and_modify(|target| target.work = None);
        }
        self.targets.by_pid.values_mut().for_each(|target| target.failures.clear());
        let releases = self.duties.iter().filter_map(|duty| duty.deployment.record.release.as_ref());
        if !self.duties.is_empty() {
            self.targets.seek(releases.map(|release| release.build_id.clone()).collect());
        }
    }
}
