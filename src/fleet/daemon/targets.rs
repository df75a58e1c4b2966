//! The processes that concern the daemon, kept up to date by events and scans.

use super::duty::Duty;
use super::look::Look;
use hotfix_injector::Pid;
use hotfix_injector::events::{Coverage, Event, Events};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

pub struct Target {
    pub look: Look,
    /// What a worker is doing to it.
    pub work: Option<Work>,
    /// The id of the record whose patch a worker may have attached since the last look.
    pub unconfirmed: Option<String>,
    /// By patch name.
    pub failures: HashMap<String, Failure>,
    /// When it last loaded code, as far as we know.
    loaded: Instant,
    /// When its patches last changed.
    pub changed: Instant,
}

pub struct Work {
    /// The id of the record whose patch is being attached.
    pub attaching: Option<String>,
    pub is_retry: bool,
}

pub struct Failure {
    pub problem: String,
    pub pause: Duration,
    pub retry: Instant,
}

impl Target {
    pub fn pid(&self) -> Pid {
        self.look.process.pid()
    }

    pub fn is_loading(&self) -> bool {
        self.loaded.elapsed() < self.look.loading
    }

    /// Whether the duty's patch may have run in it.
    pub fn is_taking(&self, duty: &Duty) -> bool {
        let attaching = self.work.as_ref().map_or(&self.unconfirmed, |work| &work.attaching);
        attaching.as_ref() == Some(&duty.deployment.id) || self.look.patches.iter().any(|held| duty.is(held))
    }

    pub fn is_waiting_to_retry(&self, name: &str) -> bool {
        self.failures.get(name).is_some_and(|failure| failure.retry > Instant::now())
    }

    /// Why the duty's patch does not go on or come off.
    pub fn obstacle(&self, duty: &Duty) -> Option<&str> {
        let by_hand = self.look.patches.iter().any(|held| held.name == duty.name() && !held.deployed);
        match self.failures.get(duty.name()) {
            _ if by_hand => Some("a patch of this name was attached by hand"),
            Some(failure) => Some(&failure.problem),
            None => duty.is_held_back().then_some("held back, because processes here keep crashing with this patch"),
        }
    }
}

pub struct Targets {
    pub by_pid: BTreeMap<Pid, Target>,
    events: Events,
    /// The build-ids that records name, in hexadecimal.
    builds: HashSet<String>,
    /// Processes whose children may have such a build. It outlasts them, for a daemon that forks twice and exits.
    parents: HashSet<Pid>,
    /// When to look at which process.
    agenda: BTreeSet<(Instant, Pid)>,
    /// None while the roster is empty.
    next_scan: Option<Instant>,
}

impl Targets {
    pub fn new(events: Events) -> Self {
        let (builds, parents) = Default::default();
        Self { by_pid: BTreeMap::new(), events, builds, parents, agenda: BTreeSet::new(), next_scan: None }
    }

    /// Begins to seek these builds, with a scan.
    pub fn seek(&mut self, builds: HashSet<String>) {
        (self.builds, self.next_scan) = (builds, Some(Instant::now()));
    }

    pub fn look_in(&mut self, pid: Pid, delay: Duration) {
        self.agenda.insert((Instant::now() + delay, pid));
    }

    /// Tells whether the event calls for a look.
    pub fn hear(&mut self, event: &Event) -> bool {
        let sought = |id: &Option<Vec<u8>>| {
            id.as_ref().map_or(!self.builds.is_empty(), |id| self.builds.contains(&hex::encode(id)))
        };
        match *event {
            Event::Loaded { pid, ref build_id } if sought(build_id) || self.parents.contains(&pid) => {
                self.by_pid.entry(pid).and_modify(|target| target.loaded = Instant::now());
                self.parents.insert(pid);
                // With no word of libraries, the loader's work has to be awaited.
                let delays: &[_] = if self.events.coverage == Coverage::Programs { &[0, 10, 100] } else { &[0] };
                delays.iter().for_each(|&delay| self.look_in(pid, Duration::from_millis(delay)));
            }
            Event::Forked { parent, child } if self.parents.contains(&parent) => {
                self.parents.insert(child);
                self.look_in(child, Duration::ZERO);
            }
            Event::Lost => self.next_scan = self.next_scan.map(|due| due.min(Instant::now() + Duration::from_secs(1))),
            _ => return false,
        }
        true
    }

    /// Takes the looks that are due, and returns when the next one will be.
    pub fn refresh(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let later = self.agenda.split_off(&(now, Pid::MAX));
        let due: BTreeSet<_> = std::mem::replace(&mut self.agenda, later).into_iter().map(|(_, pid)| pid).collect();
        due.into_iter().for_each(|pid| self.look_at(pid));
        if self.next_scan.is_some_and(|due| due <= now) {
            self.scan();
        }
        self.agenda.first().map(|(due, _)| *due).into_iter().chain(self.next_scan).min()
    }

    fn scan(&mut self) {
        let began = Instant::now();
        hotfix_injector::pids().unwrap_or_default().into_iter().for_each(|pid| self.look_at(pid));
        self.parents = self.by_pid.keys().copied().collect();
        // However many processes there are, scans take a fixed share of a core.
        let (least, share) = match self.events.coverage {
            Coverage::ProgramsAndLibraries => (Duration::from_secs(10), 2000),
            Coverage::Programs => (Duration::from_secs(2), 2000),
            Coverage::Nothing => (Duration::from_millis(250), 100),
        };
        self.next_scan = Some(began + least.max(began.elapsed() * share).min(Duration::from_secs(300)));
    }

    pub fn look_at(&mut self, pid: Pid) {
        // It is looked at when the work is done.
        if self.by_pid.get(&pid).is_some_and(|target| target.work.is_some()) {
            return;
        }
        match Look::at(pid, &self.builds) {
            Ok(Some(look)) => self.keep(look),
            Ok(None) if self.by_pid.remove(&pid).is_some() => self.events.unfollow(pid),
            // A target that has exited stays until we hear how.
            Ok(None) | Err(_) => {}
        }
    }

    fn keep(&mut self, look: Look) {
        let (pid, now) = (look.process.pid(), Instant::now());
        if let Some(target) = self.by_pid.get_mut(&pid) {
            if target.look.patches != look.patches {
                target.changed = now;
            }
            if target.look.builds != look.builds || !target.look.process.is_alive() {
                (target.loaded, target.failures) = (now, HashMap::new());
            }
            (target.look, target.unconfirmed) = (look, None);
        } else if self.events.follow(pid).is_ok() {
            self.by_pid.insert(
                pid,
                Target { look, work: None, unconfirmed: None, failures: HashMap::new(), loaded: now, changed: now },
            );
        }
        if let Some(target) = self.by_pid.get(&pid).filter(|target| target.is_loading()) {
            let delay = Duration::from_micros(500) + target.loaded.elapsed() / 4;
            self.agenda.retain(|&(_, other)| other != pid);
            self.look_in(pid, delay);
        }
    }
}
