//! The store's contents, by meaning: records, rollouts, patch files and reports.

use super::deployment::{Deployment, in_play};
use super::record::{self, LARGEST_PATCH, Record, Release, Signed, decode, encode, sha256};
use super::report::{Node, Report};
use super::rollout::Rollout;
use super::store::{Holder, Location, Notify, Shelf, Store};
use super::trust;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::path::Path;

/// Well below etcd's limit of 1.5 MiB for a request.
const CHUNK: usize = 512 << 10;
const HOUR: u64 = 3600 * 1000;

/// The records of one name, oldest first.
#[derive(Default, Serialize, Deserialize)]
struct History {
    records: Vec<Signed>,
}

#[derive(Serialize, Deserialize)]
struct DatedReport {
    time: u64,
    report: Report,
}

/// All that the store tells daemons to do. None of it has been verified.
#[derive(Default)]
pub struct Orders {
    /// By key: the records of one name, oldest first, or why they cannot be read.
    pub histories: Vec<(String, Result<Vec<Signed>>)>,
    /// By record id.
    pub rollouts: HashMap<String, Rollout>,
}

impl Orders {
    fn deployment(&self, signed: &Signed) -> Option<Deployment> {
        let mut deployment = Deployment::new(signed).ok()?;
        deployment.learn(self.rollouts.get(&deployment.id));
        Some(deployment)
    }

    fn all(&self) -> Vec<Deployment> {
        let records = self.histories.iter().filter_map(|(_, records)| records.as_ref().ok()).flatten();
        records.filter_map(|signed| self.deployment(signed)).collect()
    }

    /// Those that can be read and still count.
    pub fn deployments(&self) -> Vec<Deployment> {
        in_play(&self.all())
    }

    /// The quarantine of the same file, under any name, unless it has been deployed by force since.
    pub fn quarantine_of(&self, release: &Release) -> Option<&Rollout> {
        self.rollouts
            .values()
            .find(|it| matches!(it, Rollout::Quarantined(crash) if crash.sha256 == release.sha256))
            .filter(|_| !self.deployments().iter().any(|it| it.stands_for(release)))
    }

    /// The last record of `name`, if it asks for just what `release` does and `key` signed it.
    pub fn standing(&self, name: &str, release: &Release, key: Option<&Path>) -> Option<Deployment> {
        let mut last_records = self.histories.iter().filter_map(|(_, records)| records.as_ref().ok()?.last());
        last_records.find_map(|signed| {
            let last = self.deployment(signed).filter(|last| last.record.name == name && last.stands_for(release))?;
            let asked = |it: &Release| (it.pattern.clone(), it.canary, it.bake);
            (last.record.release.as_ref().map(asked) == Some(asked(release)) && trust::is_by(signed, key))
                .then_some(last)
        })
    }
}

pub struct Catalog(Box<dyn Store>);

fn chunk_key(release: &Release, index: usize) -> String {
    format!("{}-{index}", upload_key(release))
}

fn upload_key(release: &Release) -> String {
    // Hashed again because the text comes from the store, and keys are file names.
    format!("{}-{:.16}", release.uploaded, sha256(&release.sha256))
}

impl Catalog {
    pub fn open(location: &Location) -> Result<Self> {
        location.open().map(Self)
    }

    pub fn orders(&self) -> Result<Orders> {
        let history = |(key, value): (String, Vec<u8>)| (key, decode::<History>(&value).map(|it| it.records));
        let rollout = |(id, value): (String, Vec<u8>)| Some((id, decode(&value).ok()?));
        Ok(Orders {
            histories: self.0.list(Shelf::Deployments)?.into_iter().map(history).collect(),
            rollouts: self.0.list(Shelf::Rollouts)?.into_iter().filter_map(rollout).collect(),
        })
    }

    /// Stores a patch's file, and fills in the fields of `release` that lead to it.
    pub fn upload(&self, file: &[u8], release: Release) -> Result<Release> {
        let size = file.len() as u64;
        ensure!(size <= LARGEST_PATCH, "a patch of more than {} MiB cannot be deployed", LARGEST_PATCH >> 20);
        let release = Release { sha256: sha256(file), size, uploaded: record::now(), ..release };
        for (index, chunk) in file.chunks(CHUNK).enumerate() {
            if let Err(error) = self.0.put(Shelf::Patches, &chunk_key(&release, index), chunk) {
                // On a full disk, the room is needed.
                _ = (0..index).try_for_each(|index| self.0.remove(Shelf::Patches, &chunk_key(&release, index)));
                return Err(error);
            }
        }
        Ok(release)
    }

    pub fn download(&self, release: &Release) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        for index in 0..(release.size as usize).div_ceil(CHUNK) {
            let chunk = self.0.get(Shelf::Patches, &chunk_key(release, index))?;
            file.extend(chunk.context("part of its patch is missing from the store")?);
        }
        ensure!(sha256(&file) == release.sha256, "its patch was altered in the store");
        Ok(file)
    }

    /// Adds a record, in one transaction. Until then no daemon looks at what was uploaded for it.
    pub fn publish(&self, name: &str, release: Option<Release>, key: Option<&Path>) -> Result<Deployment> {
        let added = self.add(name, &release, key);
        let earlier = added.as_ref().map_or(&[][..], |(_, earlier)| earlier);
        // The outcome stands even if this fails, and the next record sweeps again.
        _ = self.sweep(earlier, release.as_ref());
        added.map(|(deployment, _)| deployment)
    }

    /// Also returns the records that were there before.
    fn add(&self, name: &str, release: &Option<Release>, key: Option<&Path>) -> Result<(Deployment, Vec<Deployment>)> {
        let store_key = &sha256(name)[..32];
        loop {
            let old = self.0.get(Shelf::Deployments, store_key)?;
            let history = old.as_deref().map(decode::<History>).transpose();
            let mut history = match history {
                Err(error) if error.is::<serde_json::Error>() => History::default(),
                history => history.with_context(|| format!("cannot add to the record of {name}"))?.unwrap_or_default(),
            };
            let orders = self.orders()?;
            let earlier: Vec<_> = history.records.iter().filter_map(|signed| orders.deployment(signed)).collect();
            let sequence = record::next_sequence(earlier.iter().map(|old| old.record.sequence), record::now());
            let signed =
                trust::sign(&Record { name: name.into(), sequence, author: author(), release: release.clone() }, key)?;
            let deployment = Deployment::new(&signed)?;
            // What the new record ends stays until the next one: daemons may yet refuse this one.
            let earlier: Vec<_> = earlier.into_iter().filter(|old| old.record.sequence < sequence).collect();
            let kept: HashSet<_> = in_play(&earlier).into_iter().map(|kept| kept.id).collect();
            history.records.retain(|old| kept.contains(&old.id()));
            history.records.push(signed);
            if self.0.swap(Shelf::Deployments, store_key, old.as_deref(), encode(&history).as_bytes())? {
                return Ok((deployment, earlier));
            }
        }
    }

    /// Removes the files and rollouts that no record leads to. Quarantines stay.
    fn sweep(&self, earlier: &[Deployment], uploaded: Option<&Release>) -> Result<()> {
        let uploads = |deployments: &[Deployment]| -> HashSet<_> {
            deployments.iter().filter_map(|deployment| deployment.record.release.as_ref()).map(upload_key).collect()
        };
        let orders = self.orders()?;
        ensure!(orders.histories.iter().all(|(_, records)| records.is_ok()), "a record cannot be read");
        let all = orders.all();
        let (needed, mut finished) = (uploads(&all), uploads(earlier));
        finished.extend(uploaded.map(upload_key));
        for key in self.0.keys(Shelf::Patches)? {
            let upload = key.rsplit_once('-').unwrap_or_default().0;
            let began: u64 = key.split_once('-').and_then(|(time, _)| time.parse().ok()).unwrap_or_default();
            // A recent upload with no record may be another `deploy` at work.
            if !needed.contains(upload) && (finished.contains(upload) || record::now().saturating_sub(began) > HOUR) {
                self.0.remove(Shelf::Patches, &key)?;
            }
        }
        let ended = earlier.iter().filter(|old| all.iter().all(|kept| kept.id != old.id));
        let mut ended = ended.filter(|old| !matches!(old.rollout, Rollout::Quarantined(_)));
        ended.try_for_each(|old| self.0.remove(Shelf::Rollouts, &old.id))
    }

    /// Moves a rollout on, unless it has gone where `next` cannot follow.
    pub fn advance(&self, id: &str, next: &Rollout) -> Result<()> {
        loop {
            let old = self.0.get(Shelf::Rollouts, id)?;
            let now = old.as_deref().and_then(|old| decode::<Rollout>(old).ok());
            if now.is_some_and(|now| !now.yields_to(next))
                || self.0.swap(Shelf::Rollouts, id, old.as_deref(), encode(next).as_bytes())?
            {
                return Ok(());
            }
        }
    }

    /// Every node that has ever reported and has not been forgotten, by name.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        let claims: HashSet<_> = self.0.keys(Shelf::Claims)?.into_iter().collect();
        let node = |(name, value): (String, Vec<u8>)| {
            // A node whose report cannot be read is there all the same, and has seen nothing that we know of.
            let (reported, report) = decode(&value).map(|it: DatedReport| (it.time, it.report)).unwrap_or_default();
            Node { up: claims.contains(&format!("node.{name}")), name, reported, report }
        };
        Ok(self.0.list(Shelf::Reports)?.into_iter().map(node).collect())
    }

    pub fn has_live_node(&self) -> Result<bool> {
        Ok(!self.0.keys(Shelf::Claims)?.is_empty())
    }

    pub fn report(&self, node: &str, report: &Report) -> Result<()> {
        let dated = DatedReport { time: record::now(), report: report.clone() };
        self.0.put(Shelf::Reports, node, encode(&dated).as_bytes())
    }

    /// Removes a node's report, so that it is not shown and holds no rollout up.
    pub fn forget(&self, node: &Node) -> Result<()> {
        self.0.remove(Shelf::Reports, &node.name)
    }

    /// Says that a node is up; false if another daemon has its name.
    pub fn claim_node(&mut self, node: &str, holder: Holder) -> Result<bool> {
        self.0.claim(&format!("node.{node}"), holder)
    }

    /// Whether this daemon is the one that moves rollouts on.
    pub fn claim_lead(&mut self, holder: Holder) -> Result<bool> {
        self.0.claim("leader", holder)
    }

    pub fn release_lead(&mut self, holder: Holder) -> Result<()> {
        self.0.release("leader", holder)
    }

    pub fn watch(&mut self, notify: &Notify) -> Result<()> {
        self.0.watch(notify)
    }
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

fn author() -> String {
    format!("{}@{}", crate::live::user(), host_name())
}
