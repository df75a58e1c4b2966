//! A live process that announces `ready`, then answers each line with one line.

use super::lines::Lines;
use super::{Outcome, hotfix};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Killed when dropped, with all that it started.
pub struct Target {
    child: Child,
    pid: i32,
    stdout: Lines,
    /// Where the code of the program and its libraries was when it became ready.
    code: Vec<Range<u64>>,
}

/// What hotfix must leave as it found it after a refusal or a full detach.
pub struct Footprint {
    code: Vec<Vec<u8>>,
    open_files: BTreeSet<OsString>,
    tracer: String,
}

impl Target {
    /// Starts a program in its own folder.
    #[track_caller]
    pub fn start(program: &Path) -> Self {
        Self::spawn(Command::new(program).current_dir(program.parent().unwrap()))
    }

    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let opt_in = || {
            // SAFETY: the call takes no pointer. It fails only where there is no Yama to opt in to.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
            Ok(())
        };
        // SAFETY: `opt_in` makes one system call, which is safe after a fork. Its effect outlives the exec.
        unsafe { command.pre_exec(opt_in) };
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = Lines::of(child.stdout.take().unwrap());
        let mut target = Self { pid: child.id() as i32, child, stdout, code: Vec::new() };
        assert_eq!(target.read_line(), "ready", "the target does not start");
        target.code = target.code_ranges();
        target
    }

    /// For a launcher: its first child is the target from now on.
    pub fn descend(mut self) -> Self {
        self.pid = self.children()[0];
        self.code = self.code_ranges();
        self
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn children(&self) -> Vec<i32> {
        let children = self.proc(&format!("task/{}/children", self.pid));
        children.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    }

    /// A file under /proc/PID.
    #[track_caller]
    pub fn proc(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/{name}", self.pid)).unwrap()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid), signal).unwrap();
    }

    #[track_caller]
    pub fn send(&mut self, line: impl std::fmt::Display) {
        if self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).is_err() {
            self.died();
        }
    }

    #[track_caller]
    pub fn read_line(&mut self) -> String {
        match self.stdout.next("the target") {
            Some(line) => line.trim().to_owned(),
            None => self.died(),
        }
    }

    #[track_caller]
    pub fn ask(&mut self, question: impl std::fmt::Display) -> String {
        self.send(question);
        self.read_line()
    }

    pub fn attach(&self, patch: impl AsRef<Path>) -> Outcome {
        hotfix("attach").on(self).arg(patch.as_ref()).run()
    }

    pub fn detach(&self) -> Outcome {
        hotfix("detach").on(self).run()
    }

    #[track_caller]
    pub fn footprint(&self) -> Footprint {
        let read = || -> io::Result<Footprint> {
            let thread = self.live_thread()?;
            let memory = File::open(thread.join("mem"))?;
            let code = self.code.iter().map(|range| {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                memory.read_exact_at(&mut bytes, range.start).map(|()| bytes)
            });
            let open_files = fs::read_dir(thread.join("fd"))?.map(|entry| Ok(entry?.file_name()));
            let status = fs::read(thread.join("status"))?;
            Ok(Footprint {
                code: code.collect::<io::Result<_>>()?,
                open_files: open_files.collect::<io::Result<_>>()?,
                tracer: String::from_utf8_lossy(&status).lines().filter(|line| line.starts_with("TracerPid")).collect(),
            })
        };
        read().expect("the target died")
    }

    #[track_caller]
    pub fn assert_footprint(&self, before: &Footprint) {
        let now = self.footprint();
        assert!(now.code.concat() == before.code.concat(), "the target's code is not as it was");
        assert_eq!(now.open_files, before.open_files, "the target's open files are not as they were");
        assert_eq!(now.tracer, before.tracer, "the target's tracer is not as it was");
    }

    /// The oldest thread that still runs: the main one may have exited.
    fn live_thread(&self) -> io::Result<PathBuf> {
        let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid))?.flatten().map(|entry| entry.path());
        threads.find(|thread| thread.join("exe").exists()).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Empty for a target that we may not read, which some tests start on purpose.
    fn code_ranges(&self) -> Vec<Range<u64>> {
        let maps = self.live_thread().and_then(|thread| fs::read(thread.join("maps"))).unwrap_or_default();
        let range = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        };
        let is_code = |line: &&str| line.contains(" r-xp ") && line.contains(" /") && !line.contains(" /memfd:");
        String::from_utf8_lossy(&maps).lines().filter(is_code).filter_map(range).collect()
    }

    #[track_caller]
    fn died(&mut self) -> ! {
        panic!("the target died ({})", self.child.wait().unwrap())
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
        _ = self.child.wait();
    }
}
