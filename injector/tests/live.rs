//! The injector against a real process, subject.c.

use hotfix_injector::*;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);

struct Subject {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    process: Process,
    /// main, computing, in `epoll_wait`, in `nanosleep`, and in a handler on an alternate stack.
    threads: Vec<Tid>,
    /// `add`, `misbehave`, `__errno_location` and `exit`.
    functions: Vec<Address>,
}

impl Subject {
    /// The program's file is gone by the time that this returns.
    fn start(flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (source, program) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/subject.c"), folder.path().join("subject"));
        assert!(
            Command::new("cc")
                .args(["-O2", "-pthread", source, "-o"])
                .arg(&program)
                .args(flags)
                .status()
                .unwrap()
                .success()
        );
        let mut child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let functions = lines.next().unwrap().unwrap().split(' ').map(|word| Address(word.parse().unwrap())).collect();
        let process = Process::open(child.id() as Pid).unwrap();
        let subject = Self { child, lines, threads: process.threads().unwrap(), process, functions };
        subject.sleepers();
        subject
    }

    /// Waits until all but the computing thread are back in their waits.
    fn sleepers(&self) -> Vec<Snapshot> {
        let (mut walker, began) = (Walker::new(&self.process).unwrap(), Instant::now());
        let mut settle = |index: usize| loop {
            match walker.look(self.threads[index]).unwrap() {
                Look::Asleep(seen) if seen.syscall.is_some_and(Syscall::is_idle_wait) => break seen,
                _ => assert!(began.elapsed() < PATIENCE),
            }
        };
        [0, 2, 3, 4].map(&mut settle).into()
    }

    fn on<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        tid: Tid,
        work: impl FnOnce(&mut Stopped) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        trace(&self.process, PATIENCE, |tracer| match tracer.stop(tid, PATIENCE)? {
            Stop::Stopped(mut thread) => work(&mut thread),
            _ => panic!("thread {tid} did not stop"),
        })
    }

    fn assert_unharmed(&mut self) {
        self.sleepers();
        writeln!(self.child.stdin.as_mut().unwrap()).unwrap();
        assert_eq!(self.lines.next().unwrap().unwrap(), "0");
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn every_kind_of_thread_comes_back_as_it_was() {
    let mut subject = Subject::start(&[]);
    let mut script = Script::new();
    let pid = script.syscall(libc::SYS_getpid, &[]);
    let sum = script.call(subject.functions[0], &[pid.into(), 5.into()]);
    let failed = script.syscall(libc::SYS_close, &[(-1).into()]);
    let skipped = script.call(subject.functions[0], &[failed.into()]);
    for &tid in subject.threads.iter().cycle().take(50) {
        let seen = subject.on(tid, |thread| thread.run(&script).map(|ran| [sum, skipped].map(|step| ran.value(step))));
        assert_eq!(seen.unwrap(), [subject.process.pid() as u64 + 5, -libc::EBADF as u64]);
    }
    subject.assert_unharmed();
}

#[test]
fn a_library_call_that_misbehaves_is_cut_short() {
    let mut subject = Subject::start(&[]);
    let [_, misbehave, errno_location, exit] = subject.functions[..] else { panic!() };
    let expected = ["returned", "SIGSEGV", "aborted", "tried to exit", "tried to exit", "overran", "overran"];
    for (how, expected) in (0..).zip(expected) {
        let timeout = if how < 5 { PATIENCE } else { Duration::from_millis(200) };
        let library =
            Library { errno_location: Some(errno_location), exits: vec![exit], timeout, ..Library::default() };
        let mut script = Script::new();
        script.library_calls(library, &[(misbehave, vec![how.into()])]);
        for &tid in &subject.threads[1..4] {
            let outcome = subject.on(tid, |thread| thread.run(&script).map(|_| "returned".to_owned()));
            let said = outcome.unwrap_or_else(|error| error.downcast::<Error>().unwrap().to_string());
            assert!(said.contains(expected), "{how}: {said}");
        }
        subject.assert_unharmed();
    }
}

#[test]
fn a_borrowed_thread_restores_itself_when_the_helper_is_killed() {
    let mut subject = Subject::start(&[]);
    let [add, _, errno_location, _] = subject.functions[..] else { panic!() };
    for &tid in &subject.threads {
        let outcome = subject.on(tid, |thread| {
            let mut script = Script::new();
            script.syscall(libc::SYS_kill, &[(std::process::id() as i32).into(), libc::SIGKILL.into()]);
            let library = Library { errno_location: Some(errno_location), timeout: PATIENCE, ..Library::default() };
            script.library_calls(library, &[(add, Vec::new())]);
            thread.run(&script).map(drop)
        });
        assert!(outcome.unwrap_err().to_string().contains("killed"));
    }
    let status = |tid| std::fs::read_to_string(format!("/proc/{tid}/status")).unwrap();
    let began = Instant::now();
    while !subject.threads.iter().all(|tid| status(tid).contains("SigBlk:\t0000000000000")) {
        assert!(began.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(10));
    }
    subject.assert_unharmed();
}

#[test]
fn no_blocking_transfer_comes_up_short() {
    let mut subject = Subject::start(&["-DSTREAMS"]);
    let walker = Walker::new(&subject.process).unwrap();
    let walked = trace(&subject.process, PATIENCE, |tracer| {
        let mut walked = 0;
        for (round, &tid) in subject.threads[5..].iter().cycle().take(600).enumerate() {
            let Stop::Stopped(mut thread) = tracer.stop(tid, PATIENCE)? else { panic!() };
            let is_whole = walker.walk(&thread).complete;
            if is_whole && round % 3 == 0 {
                thread.run(&Script::new())?;
            }
            walked += u32::from(is_whole);
            drop(thread);
            tracer.sleep(Duration::from_micros(100));
        }
        Ok(walked)
    });
    assert!(walked.unwrap() > 500);
    subject.assert_unharmed();
}

#[test]
fn mappings_carry_our_name_and_leave_no_open_file() {
    let subject = Subject::start(&[]);
    let process = &subject.process;
    let files = || std::fs::read_dir(process.proc_path("fd")).unwrap().count();
    let (before, module) = (files(), process.modules().unwrap().remove(0));
    let start = process.free_near(&module.range, 2 * PAGE).unwrap();
    let region = |start| Region { start: Some(start), len: PAGE, protection: Protection::READ_EXECUTE };
    let map = |label, regions: &[Region]| trace(process, PATIENCE, |tracer| tracer.map(label, regions));
    assert_eq!(map("one", &[region(start)]).unwrap(), [start]);
    assert!(map("clash", &[region(start + PAGE), region(start)]).is_err());
    let mappings = process.mappings().unwrap();
    assert_eq!(mappings.iter().filter_map(Mapping::label).collect::<Vec<_>>(), ["one"]);
    assert_eq!(files(), before);
}

#[test]
fn stacks_are_walked_to_their_base_through_signal_frames() {
    for flags in [&[][..], &["-static"], &["-O0"]] {
        let mut subject = Subject::start(flags);
        let walker = Walker::new(&subject.process).unwrap();
        let stacks = trace(&subject.process, PATIENCE, |tracer| {
            Ok(tracer.stop_all(PATIENCE)?.iter().map(|thread| walker.walk(thread)).collect::<Vec<_>>())
        });
        let stacks = stacks.unwrap();
        assert!(stacks.iter().all(|stack| stack.complete), "{flags:?}: {stacks:#?}");
        let handling: Vec<_> = stacks.iter().map(|stack| stack.frames[0].in_signal_handler).collect();
        assert_eq!(handling, [false, false, false, false, true]);
        for pair in stacks[0].frames.windows(2) {
            assert_eq!(subject.process.read_address(pair[0].return_slot.unwrap()).unwrap(), pair[1].pc);
        }
        let doubts: Vec<_> = subject.sleepers().iter().map(|sleeper| sleeper.may_be_in_signal_handler()).collect();
        assert_eq!(doubts, [false, false, false, true]);
        subject.assert_unharmed();
    }
}

#[test]
fn a_deleted_program_can_still_be_opened() {
    let subject = Subject::start(&["-Wl,--build-id=0x0102"]);
    let module = subject.process.modules().unwrap().remove(0);
    assert!(module.deleted && module.is_executable && module.range.contains(&subject.functions[0]));
    assert_eq!(module.build_id, [1, 2]);
    assert!(module.open().unwrap().metadata().unwrap().len() > 0);
}

#[test]
fn errors_name_their_cause() {
    let mut subject = Subject::start(&[]);
    let (pid, tid) = (subject.process.pid(), subject.threads[1]);
    assert_eq!(Process::open(tid).unwrap_err(), Error::Thread { tid, pid });
    subject.child.kill().unwrap();
    subject.child.wait().unwrap();
    assert_eq!(Process::open(pid).unwrap_err(), Error::NoSuchProcess(pid));
    assert_eq!(subject.process.mappings().unwrap_err().downcast::<Error>().unwrap(), Error::Exited(pid));
}
