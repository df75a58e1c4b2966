//! What the end-to-end tests share: build a fixture, start it as a target, ask it, and run hotfix on it.
//! Every helper panics with the evidence when something goes wrong.
//!
//! A test that needs root or an extra tool never checks and returns. It is marked `#[ignore = "needs root"]`, so that
//! `cargo test` lists it with the reason, and CI, which passes `--include-ignored`, fails if the need is not met.

#![allow(dead_code, unused_imports, reason = "each test program uses its own share of the helpers")]

mod command;
mod fixture;
mod lines;
mod target;

pub use command::{Hotfix, Outcome, Running, hotfix, hotfix_path};
pub use fixture::{Fixture, Form, Header, cases_folder};
pub use target::{Footprint, Target};

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// Only a hang takes this long, however loaded the machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a shell command that must succeed, and returns its standard output.
#[track_caller]
pub fn sh(folder: impl AsRef<Path>, script: &str) -> String {
    Outcome::of(Command::new("sh").args(["-c", script]).current_dir(folder)).ok().stdout
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
