//! The records that a daemon has accepted: its last good copy of the store, and its guard against replays.
//!
//! Only a newer record ends an older one. One that merely vanishes from the store stays in force, because anyone
//! who can write the store can delete from it.

use super::catalog::Orders;
use super::deployment::{Deployment, in_play};
use super::record::Signed;
use super::rollout::Rollout;
use super::trust::Trust;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// In the order in which patches apply.
    pub deployments: Vec<Deployment>,
}

/// A record that is not obeyed.
#[derive(Clone, Debug, PartialEq)]
pub struct Refused {
    /// The record's id, or the store's key if there is no telling.
    pub id: String,
    /// What the record says of itself, if it can be read.
    pub claimed: Option<Deployment>,
    pub reason: String,
}

impl Roster {
    /// Takes in news of one record's rollout, and tells whether that changed anything.
    pub fn learn(&mut self, id: &str, news: &Rollout) -> bool {
        self.deployments.iter_mut().any(|deployment| deployment.id == id && deployment.learn(Some(news)))
    }

    /// Takes in what is new and trusted in `orders`. `fetch` gets hold of a new record's patch.
    pub fn update(
        &mut self,
        orders: &Orders,
        trust: &Trust,
        mut fetch: impl FnMut(&Deployment) -> Result<()>,
    ) -> Vec<Refused> {
        let mut refusals = Vec::new();
        for (key, records) in &orders.histories {
            let mut reject = |id, claimed, error: &anyhow::Error| {
                refusals.push(Refused { id, claimed, reason: format!("{error:#}") });
            };
            let records = records.as_deref().inspect_err(|error| reject(key.clone(), None, error)).unwrap_or_default();
            for (index, signed) in records.iter().enumerate() {
                let is_last = index + 1 == records.len();
                if let Err(error) = self.accept(signed, is_last, orders, trust, &mut fetch) {
                    reject(signed.id(), Deployment::new(signed).ok(), &error);
                }
            }
        }
        for deployment in &mut self.deployments {
            deployment.learn(orders.rollouts.get(&deployment.id));
        }
        self.deployments = in_play(&self.deployments);
        refusals
    }

    fn accept(
        &mut self,
        signed: &Signed,
        is_last: bool,
        orders: &Orders,
        trust: &Trust,
        fetch: &mut impl FnMut(&Deployment) -> Result<()>,
    ) -> Result<()> {
        let mut new = Deployment::new(signed)?;
        let same_name = self.deployments.iter().filter(|known| known.record.name == new.record.name);
        if let Some(latest) = same_name.max_by_key(|known| known.record.sequence)
            && latest.record.sequence >= new.record.sequence
        {
            // A history rightly holds old records, but it ends in the newest.
            let (offered, latest_seen) = (new.record.sequence, latest.record.sequence);
            ensure!(!is_last || latest.id == new.id, "it is replayed: its number is {offered}, after {latest_seen}");
            return Ok(());
        }
        new.signer = trust.verify(signed)?;
        new.learn(orders.rollouts.get(&new.id));
        fetch(&new).context("its patch cannot be had")?;
        self.deployments.push(new);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::catalog::Catalog;
    use crate::fleet::record::{Record, Release, decode, encode, sha256};
    use crate::fleet::rollout::Crash;
    use crate::fleet::store::{Location, Shelf};
    use fastrand::Rng;
    use ssh_key::private::Ed25519Keypair;
    use ssh_key::{HashAlg, LineEnding, PrivateKey};

    fn key(seed: u8) -> PrivateKey {
        Ed25519Keypair::from_seed(&[seed; 32]).into()
    }

    fn sign(sequence: u64, build: Option<&str>, canary: u8, key: &PrivateKey, namespace: &str) -> Signed {
        let release = build.map(|build| Release { build_id: build.into(), canary, ..Release::default() });
        let text = encode(&Record { name: "patch.so".into(), sequence, author: "root".into(), release });
        let signature = key.sign(namespace, HashAlg::Sha512, text.as_bytes()).unwrap();
        Signed { text, signature: signature.to_pem(LineEnding::LF).ok() }
    }

    fn record(sequence: u64, build: Option<&str>, canary: u8) -> Signed {
        sign(sequence, build, canary, &key(1), "hotfix")
    }

    fn offer(roster: &mut Roster, records: &[Signed], rollouts: &[(&Signed, Rollout)]) -> Vec<String> {
        let rollouts = rollouts.iter().map(|(signed, rollout)| (signed.id(), rollout.clone())).collect();
        let orders = Orders { histories: vec![("key".into(), Ok(records.to_vec()))], rollouts };
        let refusals = roster.update(&orders, &Trust::Keys(vec![key(1).public_key().clone()]), |_| Ok(()));
        refusals.into_iter().map(|refusal| refusal.reason).collect()
    }

    fn sequences(roster: &Roster) -> Vec<u64> {
        roster.deployments.iter().map(|deployment| deployment.record.sequence).collect()
    }

    /// Stores and rosters outlive upgrades, so these bytes must stay readable.
    #[test]
    fn reads_all_that_format_1_stored() {
        const RECORD: &str = r#""name":"fix.so","sequence":7,"author":"root@web1","release":{"sha256":"5d","size":544,
        "uploaded":6,"build_id":"f1ee","pattern":"shop","canary":10,"bake":{"secs":60,"nanos":0}}"#;
        const BAKING: &str = r#""phase":"baking","cutoff":{"node":"web1","processes":2}"#;
        const QUARANTINED: &str = r#""phase":"quarantined","node":"web1","pid":9,"ending":"exited","sha256":"5d""#;
        let stored = |fields: &str| format!(r#"{{"version":1,{fields}}}"#);
        let folder = tempfile::tempdir().unwrap();
        let location = Location::Directory(folder.path().join("store"));
        let (store, catalog) = (location.open().unwrap(), Catalog::open(&location).unwrap());
        let put = |shelf, key: &str, fields: &str| store.put(shelf, key, stored(fields).as_bytes()).unwrap();
        let text = serde_json::json!(stored(RECORD));
        put(Shelf::Deployments, "key", &format!(r#""records":[{{"text":{text},"signature":null}}]"#));
        let id = &sha256(stored(RECORD))[..32];
        for (rollout, quota) in [(BAKING, 2), (QUARANTINED, 0), (r#""phase":"complete""#, usize::MAX)] {
            put(Shelf::Rollouts, id, rollout);
            let known = format!(r#"{{"id":"{id}","record":{{{RECORD}}},"rollout":{{{rollout}}},"signer":null}}"#);
            let roster: Roster = decode(stored(&format!(r#""deployments":[{known}]"#)).as_bytes()).unwrap();
            assert_eq!(catalog.orders().unwrap().deployments(), roster.deployments);
            assert_eq!(roster.deployments[0].rollout.quota(id, "web1"), quota);
            assert_eq!(roster.deployments[0].record.release.as_ref().unwrap().pattern.as_deref(), Some("shop"));
        }
        let progress =
            r#"{"name":"fix.so","phase":"baking","matching":4,"patched":2,"pending":0,"failed":0,"baked":true}"#;
        put(Shelf::Reports, "web1", &format!(r#""time":8,"report":{{"progress":{{"id":{progress}}},"refused":{{}}}}"#));
        assert_eq!(catalog.nodes().unwrap()[0].report.progress["id"].patched, 2);
    }

    #[test]
    fn each_kind_of_bad_record_is_refused_and_changes_nothing() {
        let mut roster = Roster::default();
        assert!(offer(&mut roster, &[record(5, Some("aa"), 100)], &[]).is_empty());
        let good = record(6, Some("aa"), 100);
        for (bad, reason) in [
            (Signed { signature: None, ..good.clone() }, "not signed"),
            (Signed { signature: Some("-----".into()), ..good.clone() }, "damaged"),
            (Signed { text: good.text.replace("aa", "bb"), ..good.clone() }, "altered"),
            (sign(6, None, 100, &key(2), "hotfix"), "not trusted"),
            (sign(6, None, 100, &key(1), "git"), "altered"),
            (record(4, None, 100), "replayed"),
            (record(5, None, 100), "replayed"),
        ] {
            let reasons = offer(&mut roster, &[bad], &[]);
            assert!(reasons[0].contains(reason), "{reasons:?} should say {reason}");
            assert_eq!(sequences(&roster), [5]);
        }
    }

    #[test]
    fn the_last_complete_version_outlives_a_quarantine_which_is_final() {
        let records = [record(1, Some("aa"), 100), record(2, Some("aa"), 10)];
        let crash = Rollout::Quarantined(Crash { node: "a".into(), pid: 1, ending: "".into(), sha256: "".into() });
        let mut roster = Roster::default();
        for news in [crash.clone(), Rollout::Complete, Rollout::Counting] {
            offer(&mut roster, &records, &[(&records[1], news)]);
            assert_eq!(sequences(&roster), [1, 2]);
            assert_eq!(roster.deployments[1].rollout, crash);
        }
    }

    #[test]
    fn replays_and_deletions_in_any_order_never_take_a_roster_back() {
        for seed in 0..20 {
            let rng = &mut Rng::with_seed(seed);
            let builds: Vec<_> = (0..8).map(|_| rng.choice([None, Some("aa"), Some("bb")]).unwrap()).collect();
            let history: Vec<_> = builds.iter().zip(0..).map(|(build, index)| record(index, *build, 100)).collect();
            let mut roster = Roster::default();
            for end in 1..=history.len() {
                assert!(offer(&mut roster, &history[..end], &[]).is_empty(), "seed {seed}");
                let mut replayed = history[..end].to_vec();
                rng.shuffle(&mut replayed);
                offer(&mut roster, &replayed[..rng.usize(..=end)], &[]);
                let stands =
                    |&index: &usize| builds[index + 1..end].iter().all(|it| it.is_some() && *it != builds[index]);
                let expected: Vec<_> = (0..end).filter(stands).map(|index| index as u64).collect();
                assert_eq!(sequences(&roster), expected, "seed {seed}");
            }
        }
    }
}
