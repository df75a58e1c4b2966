//! The thread that talks to the store, so that a slow or absent store never delays a patch.

use super::{Message, Shared};
use crate::fleet::audit::Entry;
use crate::fleet::catalog::Catalog;
use crate::fleet::report::Report;
use crate::fleet::rollout::Rollout;
use crate::fleet::roster::{Refused, Roster};
use crate::fleet::store::Notify;
use crate::fleet::trust::Trust;
use anyhow::{Result, ensure};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

/// The least time between two reports, and between two looks of the leader's at all reports.
const REPORT_GAP: Duration = Duration::from_millis(100);
const LEAD_GAP: Duration = Duration::from_millis(250);
/// An unchanged report is written again this often, so that its date tells a node's last sign of life.
const REPORT_REFRESH: Duration = Duration::from_secs(3600);
const FORGET_AFTER: Duration = Duration::from_secs(24 * 3600);

pub enum News {
    OrdersChanged,
    ReportChanged,
    /// Of this record's id.
    Quarantine(String, Rollout),
}

pub struct Link {
    shared: Arc<Shared>,
    catalog: Catalog,
    daemon: Sender<Message>,
    roster: Roster,
    refusals: Vec<Refused>,
    /// Whether the orders must be read again.
    stale: bool,
    /// Whether the last reading left something undone that may work later.
    incomplete: bool,
    reported: Option<(Report, Instant)>,
    /// When this daemon first looked at each rollout as the leader.
    led_since: HashMap<String, Instant>,
    next_heartbeat: Instant,
    next_lead: Instant,
    in_trouble: bool,
}

impl Link {
    pub fn new(shared: Arc<Shared>, catalog: Catalog, daemon: Sender<Message>, roster: Roster) -> Self {
        Self {
            shared,
            catalog,
            daemon,
            roster,
            refusals: Vec::new(),
            stale: true,
            incomplete: false,
            reported: None,
            led_since: HashMap::new(),
            next_heartbeat: Instant::now(),
            next_lead: Instant::now(),
            in_trouble: false,
        }
    }

    pub fn run(mut self, inbox: Receiver<News>, own: Sender<News>) {
        let notify: Notify = Arc::new(move || _ = own.send(News::OrdersChanged));
        loop {
            let result = self.exchange(&notify);
            self.note(result.as_ref().err());
            let wake = result.unwrap_or_else(|_| {
                (self.stale, self.reported, self.next_heartbeat) = (true, None, Instant::now());
                Instant::now() + self.heartbeat()
            });
            let first = inbox.recv_timeout(wake.saturating_duration_since(Instant::now()));
            for news in first.into_iter().chain(inbox.try_iter()) {
                match news {
                    News::OrdersChanged => self.stale = true,
                    News::ReportChanged => {}
                    News::Quarantine(id, rollout) => self.stale |= self.roster.learn(&id, &rollout),
                }
            }
        }
    }

    fn heartbeat(&self) -> Duration {
        self.shared.holder.lease / 3
    }

    /// Does all that is due, and returns when more will be.
    fn exchange(&mut self, notify: &Notify) -> Result<Instant> {
        let beats = self.next_heartbeat <= Instant::now();
        if self.stale || beats && self.incomplete {
            self.read_orders()?;
        }
        if beats {
            self.catalog.watch(notify)?;
            let claimed = self.catalog.claim_node(&self.shared.options.node, self.shared.holder)?;
            ensure!(claimed, "another daemon has this node's name, so this one cannot report; give it another --node");
            self.next_heartbeat = Instant::now() + self.heartbeat();
        }
        Ok([self.report()?, self.lead()?].into_iter().flatten().fold(self.next_heartbeat, Instant::min))
    }

    fn note(&mut self, error: Option<&anyhow::Error>) {
        self.shared.store_up.store(error.is_none(), Relaxed);
        match (error, std::mem::replace(&mut self.in_trouble, error.is_some())) {
            (Some(error), false) => self.shared.audit.log(Entry::new("store-down", None, error)),
            (None, true) => self.shared.audit.log(Entry::new("store-up", None, "")),
            _ => {}
        }
    }

    fn read_orders(&mut self) -> Result<()> {
        let Shared { options, state, audit, .. } = &*self.shared;
        let (orders, trust) = (self.catalog.orders()?, Trust::read(options.trust.as_deref())?);
        (self.stale, self.incomplete, self.next_lead) = (false, false, Instant::now());
        let mut fetched = Vec::new();
        let refusals = self.roster.update(&orders, &trust, |new| {
            fetched.push(new.clone());
            state.fetch(new, &self.catalog).inspect_err(|_| self.incomplete = true)
        });
        fetched.retain(|new| self.roster.deployments.iter().all(|kept| kept.id != new.id));
        fetched.iter().for_each(|ended_at_once| state.discard(ended_at_once));
        for refusal in refusals.iter().filter(|refusal| !self.refusals.contains(refusal)) {
            audit.log(Entry::new("refuse-record", refusal.claimed.as_ref(), &refusal.reason));
        }
        self.refusals = refusals;
        // The daemon reports a file that has gone missing and cannot be had again.
        self.roster.deployments.iter().for_each(|deployment| _ = state.fetch(deployment, &self.catalog));
        let refused = self.refusals.iter().map(|refusal| (refusal.id.clone(), refusal.reason.clone()));
        _ = self.daemon.send(Message::Orders(self.roster.clone(), refused.collect()));
        for deployment in &self.roster.deployments {
            let is_quarantine = |rollout| matches!(rollout, &Rollout::Quarantined(_));
            if is_quarantine(&deployment.rollout) && !orders.rollouts.get(&deployment.id).is_some_and(is_quarantine) {
                self.catalog.advance(&deployment.id, &deployment.rollout)?;
            }
        }
        Ok(())
    }

    fn report(&mut self) -> Result<Option<Instant>> {
        let report = self.shared.report.lock().unwrap().clone();
        let gap = |last: &Report| if *last == report { REPORT_REFRESH } else { REPORT_GAP };
        let due = self.reported.as_ref().map(|(last, time)| *time + gap(last));
        if due.is_some_and(|due| due > Instant::now()) {
            return Ok(due);
        }
        self.catalog.report(&self.shared.options.node, &report)?;
        self.reported = Some((report, Instant::now()));
        Ok(None)
    }

    /// Only one daemon reads all the reports, and only while a rollout is under way.
    fn lead(&mut self) -> Result<Option<Instant>> {
        let under_way = || self.roster.deployments.iter().filter(|deployment| deployment.rollout.is_under_way());
        self.led_since.retain(|id, _| under_way().any(|deployment| deployment.id == *id));
        let began = Instant::now();
        if under_way().next().is_none() {
            // This daemon may refuse the next record, which another must then be free to lead.
            return self.catalog.release_lead(self.shared.holder).map(|()| None);
        }
        if self.next_lead > began {
            return Ok(Some(self.next_lead));
        }
        if !self.catalog.claim_lead(self.shared.holder)? {
            self.next_lead = began + self.shared.holder.lease;
            return Ok(Some(self.next_lead));
        }
        let nodes = self.catalog.nodes()?;
        for deployment in under_way() {
            let Some(release) = &deployment.record.release else { continue };
            let overdue =
                self.led_since.entry(deployment.id.clone()).or_insert(began).elapsed() > self.shared.holder.lease;
            if let Some(next) = deployment.rollout.advance(&deployment.id, release, &nodes, overdue) {
                self.catalog.advance(&deployment.id, &next)?;
            }
        }
        let mut lost = nodes.iter().filter(|node| !node.up && node.silence() > FORGET_AFTER);
        lost.try_for_each(|node| self.catalog.forget(node))?;
        self.next_lead = Instant::now() + LEAD_GAP.max(began.elapsed() * 4);
        Ok(Some(self.next_lead))
    }
}
