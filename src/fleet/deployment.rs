//! A record together with its rollout, and which records still count.

use super::record::{Record, Release, Signed};
use super::rollout::Rollout;
use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    pub id: String,
    pub record: Record,
    pub rollout: Rollout,
    /// The trusted key that signed it, where a daemon has checked.
    pub signer: Option<String>,
}

impl Deployment {
    pub fn new(signed: &Signed) -> Result<Self> {
        let record = signed.read()?;
        Ok(Self { id: signed.id(), rollout: Rollout::start(&record), record, signer: None })
    }

    /// Takes in news of its rollout, and tells whether that changed anything.
    pub fn learn(&mut self, news: Option<&Rollout>) -> bool {
        let news = news.filter(|news| **news != self.rollout && self.rollout.yields_to(news));
        news.map(|news| self.rollout = news.clone()).is_some()
    }

    /// Whether it deploys the same file, and has not been quarantined.
    pub fn stands_for(&self, release: &Release) -> bool {
        self.record.release.as_ref().is_some_and(|own| own.sha256 == release.sha256)
            && !matches!(self.rollout, Rollout::Quarantined(_))
    }

    /// Who is answerable for it.
    pub fn who(&self) -> String {
        match &self.signer {
            Some(signer) => format!("{}, signed by {signer}", self.record.author),
            None => self.record.author.clone(),
        }
    }

    /// A complete release stays until the next one for its build is complete too: it covers the processes that are
    /// no canaries, and comes back after a quarantine. The last `undeploy` stays for nodes that have not heard of it.
    fn is_ended_by(&self, later: &Self) -> bool {
        later.record.name == self.record.name
            && later.record.sequence > self.record.sequence
            && match (&self.record.release, &later.record.release) {
                (_, None) => true,
                (None, Some(_)) => false,
                (Some(old), Some(new)) => {
                    old.build_id == new.build_id
                        && (self.rollout != Rollout::Complete || later.rollout == Rollout::Complete)
                }
            }
    }
}

/// Drops the records that later ones have ended, and puts the rest in the order in which patches apply.
pub fn in_play(all: &[Deployment]) -> Vec<Deployment> {
    let kept = all.iter().filter(|old| !all.iter().any(|later| old.is_ended_by(later)));
    let mut kept: Vec<_> = kept.cloned().collect();
    kept.sort_by(|a, b| (a.record.sequence, &a.record.name).cmp(&(b.record.sequence, &b.record.name)));
    kept
}
