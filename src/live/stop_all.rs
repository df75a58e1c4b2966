//! The fallback: writing from outside, with every thread stopped.

use super::lookout::{Lookout, Pace, Sight, Zones};
use super::store::Write;
use super::{Busy, Session};
use anyhow::{Context, Result};
use hotfix_injector::{Address, Stopped, fail_point};
use std::collections::HashMap;
use std::ops::Range;

impl Session<'_> {
    /// Makes the `whole` writes, which destroy no instruction boundary, and then the `covering` ones, each with the
    /// entry of its function. Threads in the way of those are moved to the trampoline first.
    pub(super) fn write_with_all_stopped(&mut self, whole: &[Write], covering: &[(Address, Write)]) -> Result<()> {
        let mut doomed: Vec<Range<Address>> = Vec::new();
        let mut copies = HashMap::new();
        for (entry, write) in covering {
            let redirect = &self.ledger().redirects[entry];
            if write.old == redirect.site.original {
                doomed.push(write.at + 1..if redirect.copies_all { redirect.spans[0].end } else { redirect.site_end });
                copies.extend(redirect.copies.iter().map(|&(copy, original)| (original, copy)));
            }
        }
        let writes = || whole.iter().chain(covering.iter().map(|(_, write)| write));
        let process = self.process();
        // So that the kernel copies the pages while the threads still run.
        for write in writes() {
            process.write(write.at, &process.read_array::<1>(write.at)?)?;
        }

        let must_look = !doomed.is_empty();
        let mut lookout = Lookout::new(self, Zones::passages(doomed));
        let mut pace = Pace::new(self.timeout);
        self.has_stopped_all = true;
        loop {
            if must_look {
                lookout.warm();
            }
            let mut threads = self.tracer.stop_all(self.timeout.max(Pace::STOP))?;
            let mut blocked = None;
            for thread in threads.iter_mut().filter(|_| must_look) {
                move_aside(thread, &lookout, &copies)?;
                let seen = lookout.look_at_stopped(thread)?;
                if seen.sight != Sight::Clear {
                    blocked = Some((thread.tid(), seen));
                    break;
                }
            }
            let Some(blocked) = blocked else {
                return writes().try_for_each(|write| {
                    process.write(write.at, &write.new).inspect(|()| fail_point("written-from-outside"))
                });
            };
            drop(threads);
            self.check_wanted()?;
            if !pace.wait(self.tracer) {
                return Err(Busy { threads: self.stragglers([blocked]), timeout: self.timeout }.into());
            }
        }
    }
}

/// The trampoline does what the original would, so this is harmless even if the write never follows.
fn move_aside(thread: &mut Stopped, lookout: &Lookout, copies: &HashMap<Address, Address>) -> Result<()> {
    if let Some(&copy) = copies.get(&thread.pc()).filter(|_| lookout.zones.is_passage(thread.pc())) {
        thread.set_pc(copy).context("cannot move a thread out of the way")?;
        fail_point("thread-moved");
    }
    Ok(())
}
