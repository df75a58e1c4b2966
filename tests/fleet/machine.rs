//! A machine of its own for each daemon: a pid namespace, in which it sees only the processes of its test.

use crate::common::{Hotfix, Running, Target, hotfix_path};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// All its processes end when it is dropped.
pub struct Machine {
    init: Target,
}

/// The words that run the rest of a command line as the first process of new pid and mount namespaces.
pub const CONTAINER: [&str; 5] = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];

impl Machine {
    pub fn boot() -> Self {
        let mut command = Command::new(CONTAINER[0]);
        command.args(&CONTAINER[1..]).args(["sh", "-c", "echo ready; cat"]);
        Self { init: Target::spawn(&mut command).descend() }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--pid", "--mount", "--target", &self.init.pid().to_string()]).arg(program);
        command
    }

    pub fn start(&self, program: &Path, arguments: &[&str]) -> Target {
        Target::spawn(self.command(program).args(arguments)).descend()
    }

    pub fn hotfix(&self, words: &str) -> Hotfix {
        Hotfix(self.command(hotfix_path())).args(words.split_whitespace())
    }
}

pub struct Daemon(Running);

impl Daemon {
    /// Returns once it has started, with what it said then.
    pub fn start(command: Hotfix) -> (Self, String) {
        let daemon = Self(command.arg("--json").spawn());
        let words = daemon.wait_for("start")["detail"].as_str().unwrap().into();
        (daemon, words)
    }

    /// Reads its audit log up to the next entry of this action.
    #[track_caller]
    pub fn wait_for(&self, action: &str) -> Value {
        loop {
            let line = self.0.read_line();
            println!("{line}");
            let entry: Value = serde_json::from_str(&line).unwrap();
            if entry["action"] == action {
                return entry;
            }
        }
    }

    /// For one that runs in a [`Machine`], and so is a child of `nsenter`.
    pub fn kill(self) {
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0.pid())).unwrap();
        kill(Pid::from_raw(children.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
        self.0.finish();
    }
}
