//! Running hotfix, and judging what it said.

use super::Target;
use super::lines::Lines;
use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

/// The binary that cargo built, unless `HOTFIX` gives the absolute path of another.
pub fn hotfix_path() -> PathBuf {
    std::env::var_os("HOTFIX").unwrap_or(env!("CARGO_BIN_EXE_hotfix").into()).into()
}

/// Begins a command from space-separated words: `hotfix("attach --dry-run").on(&target).arg(&patch).run().ok()`.
pub fn hotfix(words: &str) -> Hotfix {
    // A shell's `&` and `nohup` start the tests with these ignored, which hotfix would inherit and respect.
    for ending in [libc::SIGINT, libc::SIGHUP] {
        // SAFETY: installs no handler.
        unsafe { libc::signal(ending, libc::SIG_DFL) };
    }
    let mut command = Command::new(hotfix_path());
    // The user's debuginfod servers must not decide a test.
    command.args(words.split_whitespace()).env_remove("DEBUGINFOD_URLS");
    Hotfix(command)
}

pub struct Hotfix(pub Command);

impl Hotfix {
    pub fn on(self, target: &Target) -> Self {
        self.arg("--pid").arg(target.pid().to_string())
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn spawn(mut self) -> Running {
        self.0.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.0.spawn().expect("start hotfix");
        let (stdout, stderr) = (Lines::of(child.stdout.take().unwrap()), Lines::of(child.stderr.take().unwrap()));
        Running { command: format!("{:?}", self.0), child, stdout, stderr }
    }

    pub fn run(self) -> Outcome {
        self.spawn().finish()
    }
}

/// A hotfix in the background, killed when dropped.
pub struct Running {
    command: String,
    child: Child,
    stdout: Lines,
    stderr: Lines,
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    #[track_caller]
    pub fn read_line(&self) -> String {
        self.stdout.next("hotfix").unwrap_or_else(|| panic!("hotfix ended: {}", self.stderr.rest("hotfix")))
    }

    /// The next line of standard error.
    #[track_caller]
    pub fn read_note(&self) -> String {
        self.stderr.next("hotfix").unwrap_or_else(|| panic!("hotfix ended: {}", self.stdout.rest("hotfix")))
    }

    /// Waits until hotfix, and every helper that shares its output, has ended.
    pub fn finish(mut self) -> Outcome {
        let (stdout, stderr) = (self.stdout.rest("hotfix"), self.stderr.rest("hotfix"));
        Outcome { command: self.command.clone(), code: code(self.child.wait().unwrap()), stdout, stderr }
    }

    pub fn kill(mut self) -> Outcome {
        self.child.kill().unwrap();
        self.finish()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// As a shell reports it: 128 plus the signal for a process that was killed.
fn code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap())
}

#[derive(Debug)]
pub struct Outcome {
    command: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs any program to its end.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { command: format!("{command:?}"), code: code(output.status), stdout, stderr }
    }

    /// Both streams.
    pub fn said(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "wanted exit {code}, got {} from {}\n{}", self.code, self.command, self.said());
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.said().contains(text), "{} did not say {text:?}:\n{}", self.command, self.said());
        self
    }

    /// One value for each line of standard output.
    #[track_caller]
    pub fn json(&self) -> Vec<serde_json::Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        self.stdout.lines().map(parse).collect()
    }
}
