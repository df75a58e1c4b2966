//! Who had what done to which process, and when: one JSON object a line.

use super::deployment::Deployment;
use super::files;
use crate::text::Plain;
use anyhow::Result;
use hotfix_injector::Pid;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Entry {
    pub action: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Pid>,
    #[serde(flatten)]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

/// The record on whose account something was done.
#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    patch: String,
    sha256: Option<String>,
    record: String,
    who: String,
}

impl Entry {
    pub fn new(action: &'static str, cause: Option<&Deployment>, detail: impl fmt::Display) -> Self {
        let cause = cause.map(|deployment| Cause {
            patch: deployment.record.name.clone(),
            sha256: deployment.record.release.as_ref().map(|release| release.sha256.clone()),
            record: deployment.id.clone(),
            who: deployment.who(),
        });
        Self { action, pid: None, cause, detail: format!("{detail:#}") }
    }

    pub fn on(self, pid: Pid) -> Self {
        Self { pid: Some(pid), ..self }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.action)?;
        self.cause.iter().try_for_each(|cause| write!(f, " {} ({})", Plain(&cause.patch), Plain(&cause.who)))?;
        self.pid.iter().try_for_each(|pid| write!(f, ", process {pid}"))?;
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", Plain(&self.detail)) }
    }
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    node: &'a str,
    #[serde(flatten)]
    entry: &'a Entry,
}

pub struct Audit {
    path: PathBuf,
    node: String,
    /// Whether standard output gets the file's lines, rather than words.
    json: bool,
    counts: Mutex<BTreeMap<&'static str, u64>>,
}

impl Audit {
    pub fn open(path: PathBuf, node: &str, json: bool) -> Result<Self> {
        files::open(&path, 0o640)?;
        Ok(Self { path, node: node.into(), json, counts: Mutex::default() })
    }

    /// Writes to standard output too, so that a full disk stops no patch and loses no entry.
    pub fn log(&self, entry: Entry) {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let line = serde_json::to_string(&Line { time, node: &self.node, entry: &entry }).expect("it holds no map");
        let mut counts = self.counts.lock().unwrap();
        *counts.entry(entry.action).or_default() += 1;
        if let Err(error) = self.append(&line) {
            _ = writeln!(std::io::stderr(), "warning: an entry is missing from the audit log: {}", Plain(error));
        }
        _ = writeln!(std::io::stdout(), "{}", if self.json { line } else { entry.to_string() });
    }

    /// Opens the file each time, so that it can be rotated by renaming.
    fn append(&self, line: &str) -> Result<()> {
        let (mut file, mut last) = (files::open(&self.path, 0o640)?, [b'\n']);
        // A line that a full disk cut short must not swallow this one.
        file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
        Ok(file.write_all(format!("{}{line}\n", if last == [b'\n'] { "" } else { "\n" }).as_bytes())?)
    }

    /// How many entries of each action there have been.
    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        self.counts.lock().unwrap().clone()
    }
}
