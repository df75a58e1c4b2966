//! The program that the tests keep patched, and the store that they deploy to.

use crate::common::{Fixture, Hotfix, Outcome, Target, hotfix, wait_until};
use serde_json::Value;
use std::path::PathBuf;

/// Asked 0, it answers with its version. Version 9 crashes when asked 13, and any version when asked 66.
const SOURCE: &str = r#"
#include <stdlib.h>
#include <sys/resource.h>
const char unique[] = "UNIQUE";
void start(void) { setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); }
long answer(long x)
{
    if (x == 66 || (FIX == 9 && x == 13))
        abort();
    return x * 100 + FIX;
}
"#;

pub struct Shop {
    pub fixture: Fixture,
}

impl Shop {
    /// No other process on the machine has its build-id.
    pub fn new() -> Self {
        Self::with("")
    }

    pub fn with(header: &str) -> Self {
        Self {
            fixture: Fixture::c(&format!("{header}\n{}", SOURCE.replace("UNIQUE", &fastrand::u128(..).to_string()))),
        }
    }

    pub fn program(&self) -> PathBuf {
        self.fixture.home().join("target")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.fixture.folder().join(name)
    }

    /// A built patch to version `fix`.
    pub fn patch(&self, fix: u32, name: &str) -> PathBuf {
        let path = self.fixture.patch(fix).with_file_name(name);
        hotfix("build").arg(self.fixture.old()).arg(self.fixture.patch(fix)).arg("-o").arg(&path).run().ok();
        path
    }
}

pub fn versions<'a>(targets: impl IntoIterator<Item = &'a mut Target>) -> Vec<u32> {
    targets.into_iter().map(|target| target.ask(0).parse().unwrap()).collect()
}

#[track_caller]
pub fn await_version(target: &mut Target, version: u32) {
    wait_until(&format!("the target runs version {version}"), || versions([&mut *target]) == [version]);
}

/// The value of `--store`.
pub struct Store(pub String);

impl Store {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder.to_str().unwrap().into())
    }

    pub fn hotfix(&self, words: &str) -> Hotfix {
        hotfix(words).args(["--store", &self.0])
    }

    /// `fleet`, as "name phase: node state patched/matching, ..." for each record.
    pub fn fleet(&self) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let row =
            |it: &Value| format!("{} {} {}/{}", text(&it["node"]), text(&it["state"]), it["patched"], it["matching"]);
        let record = |it: &Value| {
            let rows: Vec<_> = it["nodes"].as_array().unwrap().iter().map(row).collect();
            format!("{} {}: {}", text(&it["patch"]), text(&it["phase"]), rows.join(", "))
        };
        self.show("--json").json().iter().map(record).collect()
    }

    pub fn show(&self, flags: &str) -> Outcome {
        self.hotfix(&format!("fleet {flags}")).run().ok()
    }

    /// Waits until the last record is shown as `expected`.
    #[track_caller]
    pub fn await_fleet(&self, expected: &str) {
        let mut last = Vec::new();
        wait_until(&format!("fleet shows {expected}"), || {
            let now = self.fleet();
            if now != last {
                println!("{now:?}");
            }
            last = now;
            std::thread::sleep(std::time::Duration::from_millis(20));
            last.last().is_some_and(|shown| shown == expected)
        });
    }
}
