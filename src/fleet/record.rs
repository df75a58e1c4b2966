//! Records: what `deploy` and `undeploy` write, and what a signature covers.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

/// The format of all that the store and the daemon's roster hold.
const VERSION: u64 = 1;
pub const LARGEST_PATCH: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    body: T,
}

pub fn encode(body: &impl Serialize) -> String {
    serde_json::to_string(&Versioned { version: VERSION, body }).expect("all our maps have strings for keys")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Versioned::<serde_json::Value> { version, body } = serde_json::from_slice(bytes).context("it is damaged")?;
    ensure!(version == VERSION, "it has format {version}, and this hotfix knows only {VERSION}; upgrade hotfix");
    serde_json::from_value(body).context("it is damaged")
}

/// SHA-256, in hexadecimal.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(crate::plan::digest([bytes.as_ref()]))
}

/// Milliseconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The patch's name.
    pub name: String,
    /// Grows with each record of this name. It follows the clock, so that it goes on growing after a store has been
    /// lost, and so that it puts patches of different names in one order.
    pub sequence: u64,
    pub author: String,
    /// None for `undeploy`, which ends all earlier records of this name.
    pub release: Option<Release>,
}

/// A patch, and which processes are to have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    /// Of the patch's file.
    pub sha256: String,
    pub size: u64,
    /// When the file was stored. Each upload has keys of its own, so removing one never takes from another.
    pub uploaded: u64,
    /// Of the module that the patch is for, in hexadecimal.
    pub build_id: String,
    /// A regular expression that the command line must match.
    pub pattern: Option<String>,
    /// The percentage of processes that get the patch first.
    pub canary: u8,
    /// How long those must run it before the rest get it.
    pub bake: Duration,
}

/// A record as it is stored: the very text that was signed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signed {
    pub text: String,
    /// As `ssh-keygen -Y sign` writes it.
    pub signature: Option<String>,
}

impl Signed {
    /// Names the record in rollouts and reports.
    pub fn id(&self) -> String {
        sha256(&self.text)[..32].into()
    }

    /// Does not check the signature.
    pub fn read(&self) -> Result<Record> {
        let record: Record = decode(self.text.as_bytes())?;
        // The daemon keeps the patch in a file of this name.
        let is_file_name = std::path::Path::new(&record.name).file_name() == Some(record.name.as_ref());
        ensure!(is_file_name, "its name is no file name");
        if let Some(release) = &record.release {
            ensure!(release.size <= LARGEST_PATCH, "its patch is larger than {} MiB", LARGEST_PATCH >> 20);
            ensure!((1..=100).contains(&release.canary), "its canary is no percentage");
            ensure!(!release.build_id.is_empty(), "it names no build");
            release.pattern.as_deref().map(regex::bytes::Regex::new).transpose()?;
        }
        Ok(record)
    }
}

/// The number for a record that follows those with the `earlier` numbers.
pub fn next_sequence(earlier: impl Iterator<Item = u64>, now: u64) -> u64 {
    // Anyone who can write the store could otherwise have us sign the last number that there is.
    const CENTURY: u64 = 100 * 365 * 24 * 3600 * 1000;
    earlier.filter(|&sequence| sequence < now + CENTURY).map(|sequence| sequence + 1).fold(now, u64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_named_rather_than_misread() {
        let error = decode::<Record>(br#"{"version":2,"name":[]}"#).unwrap_err();
        assert!(error.to_string().contains("format 2"), "{error}");
    }

    #[test]
    fn a_name_cannot_lead_out_of_a_folder() {
        for (name, good) in [("patch.so", true), ("../patch.so", false), ("a/", false), ("..", false), ("", false)] {
            let text = encode(&Record { name: name.into(), sequence: 1, author: "root".into(), release: None });
            assert_eq!(Signed { text, signature: None }.read().is_ok(), good, "{name}");
        }
    }

    #[test]
    fn sequences_grow_whatever_the_clock_and_the_store_say() {
        assert_eq!(next_sequence([].into_iter(), 500), 500);
        assert_eq!(next_sequence([900, 20].into_iter(), 500), 901);
        assert_eq!(next_sequence([900, u64::MAX].into_iter(), 500), 901);
    }
}
