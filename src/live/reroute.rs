//! Brings the code in the target into line with the ledger. It compares what is with what should be, so it
//! serves equally to make a change, to undo one, and to complete one that was cut short.

use super::Session;
use super::ledger::{Redirect, Splice};
use super::lookout::{Lookout, Zones};
use super::store::Write;
use super::x86;
use anyhow::{Result, ensure};
use hotfix_agent::Route;
use hotfix_injector::{Address, Process, fail_point};
use std::mem::offset_of;
use std::time::Duration;

/// How long to wait for threads to be seen outside padding. A jump that stays there is never reached.
const VACANCY: Duration = Duration::from_millis(500);

/// In the order in which they are made: nothing leads to a place before that place is ready.
#[derive(Default)]
struct Writes {
    routes: Vec<Write>,
    stubs: Vec<Write>,
    padding: Vec<Write>,
    sites: Vec<Write>,
    /// Sites that no single store can change, and their functions.
    covering: Vec<(Address, Write)>,
}

/// Where one function's calls should go.
struct Course {
    before: Address,
    after: Address,
    next: Address,
    /// None if the function should not be redirected at all.
    first: Option<Address>,
}

impl Session<'_> {
    /// Makes every unsettled function's calls go where the ledger says. Padding stays until [`Self::tidy`].
    pub(super) fn reroute(&mut self) -> Result<()> {
        let mut writes = Writes::default();
        for (entry, course) in self.courses() {
            writes.add(self.process(), entry, &self.ledger().redirects[&entry], &course)?;
        }
        let Writes { routes, stubs, padding, sites, covering } = writes;
        let mut whole = vec![routes, stubs, padding, sites];
        if self.store(&mut whole)? {
            whole.clear();
        }
        if whole.iter().any(|stage| !stage.is_empty()) || !covering.is_empty() {
            self.write_with_all_stopped(&whole.concat(), &covering)?;
        }
        Ok(())
    }

    /// Restores the padding of functions that are no longer redirected, once no thread is on its way through,
    /// and records that they are settled. What cannot be done in time is left to the next command.
    pub(super) fn tidy(&mut self) -> Result<()> {
        let mut spent = Vec::new();
        for (entry, _) in self.courses().into_iter().filter(|(_, course)| course.first.is_none()) {
            if let Some(padding) = &self.ledger().redirects[&entry].padding
                && read(self.process(), padding)? != padding.original
            {
                spent.push((entry, padding.clone()));
            }
        }
        let zones = Zones::passages(spent.iter().map(|(_, padding)| padding.range()));
        if !spent.is_empty() && Lookout::new(self, zones).await_vacancy(self.timeout.min(VACANCY))? {
            for (_, padding) in spent.drain(..) {
                self.process().write(padding.at, &padding.original)?;
                fail_point("padding-restored");
            }
        }
        let gated = self.ledger().change.iter().flat_map(|change| change.gated.iter().copied());
        self.journal.ledger.unsettled = gated.chain(spent.iter().map(|&(entry, _)| entry)).collect();
        self.commit()
    }

    fn courses(&self) -> Vec<(Address, Course)> {
        let ledger = self.ledger();
        let now = ledger.code_in_force(&ledger.patches);
        let coming = ledger.change.as_ref().map(|change| ledger.code_in_force(&change.patches));
        let course = |&entry: &Address| {
            let redirect = &ledger.redirects[&entry];
            let code = |code: Option<&Address>| code.copied().unwrap_or(redirect.trampoline.start);
            let (before, after) = (code(now.get(&entry)), code(coming.as_ref().unwrap_or(&now).get(&entry)));
            let next = if ledger.is_gated(entry) { redirect.gate } else { before };
            let first = redirect.probe.or((next != redirect.trampoline.start).then_some(next));
            (entry, Course { before, after, next, first })
        };
        ledger.unsettled.iter().map(course).collect()
    }
}

impl Writes {
    fn add(&mut self, process: &Process, entry: Address, redirect: &Redirect, course: &Course) -> Result<()> {
        let route = process.read_array::<{ size_of::<Route>() }>(redirect.route)?;
        for (offset, code) in [
            (offset_of!(Route, before), course.before),
            (offset_of!(Route, after), course.after),
            (offset_of!(Route, next), course.next),
        ] {
            let at = redirect.route + offset as u64;
            self.routes.extend(Write::new(at, route[offset..][..8].into(), code.0.to_le_bytes().into()));
        }

        let steering = x86::jump(redirect.steer, course.first.unwrap_or(redirect.trampoline.start))?;
        if redirect.splices().all(|splice| splice.at != redirect.steer) {
            let now = process.read_vec(redirect.steer, steering.len())?;
            self.stubs.extend(Write::new(redirect.steer, now, steering.clone()));
        }
        // Returns what the module has there now, and the jump that belongs there while calls pass.
        let examine = |splice: &Splice| {
            let (now, steers) = (read(process, splice)?, splice.at == redirect.steer);
            ensure!(
                now == splice.original || now == splice.jump || steers && x86::is_jump(&now),
                "a breakpoint, a uprobe or another tool has changed `{}` at {}; remove that change, and try again",
                redirect.name,
                splice.at
            );
            Ok((now, if steers { steering.clone() } else { splice.jump.clone() }))
        };
        if let Some(padding) = &redirect.padding {
            let (now, jump) = examine(padding)?;
            if course.first.is_some() || now != padding.original {
                self.padding.extend(Write::new(padding.at, now, jump));
            }
        }

        let site = &redirect.site;
        let (now, jump) = examine(site)?;
        // Once the jump is there, no thread can be inside it.
        let is_whole = x86::in_one_line(site.at, now.len() as u64) && !(redirect.needs_stop && now == site.original);
        match Write::new(site.at, now, if course.first.is_some() { jump } else { site.original.clone() }) {
            Some(write) if is_whole => self.sites.push(write),
            write => self.covering.extend(write.map(|write| (entry, write))),
        }
        Ok(())
    }
}

fn read(process: &Process, splice: &Splice) -> Result<Vec<u8>> {
    process.read_vec(splice.at, splice.original.len())
}
