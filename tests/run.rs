//! `hotfix run`: the program starts patched, and is otherwise as it would have been.

mod common;

use common::{Fixture, Outcome, Target, hotfix, hotfix_path, sh};
use nix::sys::signal::Signal;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Says what it finds first thing in `main`, and exits with 7.
const REPORTER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
long base;
__attribute__((constructor)) void construct(void) { base = 40; }
__attribute__((noipa)) long version(long x) { return base + x * FIX; }
int main(int count, char **words)
{
    printf("version %ld, child %d, first free file %d, word %s\n", version(count - 1), wait(NULL), dup(0), words[1]);
    fflush(stdout);
    return system("grep -E '^(SigIgn|TracerPid)' /proc/$PPID/status") ? 1 : 7;
}
"#;

fn built(fixture: &Fixture, fix: u32) -> PathBuf {
    let path = fixture.folder().join(format!("fix{fix}.so"));
    hotfix(if fixture.header.get("module").is_some() { "build" } else { "build --skip main" })
        .arg(fixture.old())
        .arg(fixture.patch(fix))
        .arg("-o")
        .arg(&path)
        .run()
        .ok();
    path
}

fn run(patch: &Path, program: &Path) -> Outcome {
    hotfix("run").arg(patch).arg("--").arg(program).arg("--word").run()
}

#[test]
fn the_patch_is_in_force_at_main_and_nothing_else_differs() {
    let fixture = Fixture::c(REPORTER);
    let patch = built(&fixture, 1);
    for prelude in ["", "trap '' PIPE HUP;"] {
        let start =
            |words: String| Outcome::of(Command::new("sh").args(["-c", &format!("{prelude} exec {words} --word")]));
        let program = fixture.old().display().to_string();
        let patched = start(format!("{} run {} -- {program}", hotfix_path().display(), patch.display())).exits(7);
        assert_eq!(patched.said(), start(program).exits(7).said().replace("version 40", "version 41"));
    }
}

fn starts_patched_even_when_stripped(header: &str) {
    let fixture = Fixture::c(&format!("{header}\n{REPORTER}"));
    let patch = built(&fixture, 1);
    run(&patch, &fixture.old()).exits(7).says("version 41");
    sh(fixture.home(), "strip target");
    run(&patch, &fixture.old()).exits(7).says("version 41");
}

#[test]
fn finds_main_in_each_kind_of_program() {
    ["", "//: link -no-pie", "//: link -static", "//: link -static-pie"]
        .into_iter()
        .for_each(starts_patched_even_when_stripped);
}

#[test]
#[ignore = "needs musl-gcc"]
fn finds_main_with_musl() {
    ["//: cc musl-gcc", "//: cc musl-gcc\n//: link -static"].into_iter().for_each(starts_patched_even_when_stripped);
}

#[test]
fn keeps_the_pid_and_takes_signals_and_later_commands() {
    let fixture = Fixture::c("//: module libcase.so\nlong answer(long x) { return x + FIX; }");
    let mut command = Command::new(hotfix_path());
    command.arg("run").arg(built(&fixture, 1)).arg(fixture.patch(2)).arg("--").arg(fixture.home().join("target"));
    let mut target = Target::spawn(&mut command);
    assert_eq!((target.ask(10), target.proc("comm")), ("12".into(), "target\n".into()));
    assert!(target.proc("status").contains("SigBlk:\t0000000000000000"));
    target.detach().ok();
    assert_eq!(target.ask(10), "10");
    target.signal(Signal::SIGTERM);
    common::wait_until("the signal has ended it", || target.proc("stat").trim_end().ends_with(" 15"));
}

#[test]
fn a_built_patch_for_another_build_is_left_out_with_a_warning() {
    let (old, upgraded) = (Fixture::c(REPORTER), Fixture::c(&REPORTER.replace("40", "50")));
    let outcome = run(&built(&old, 1), &upgraded.old()).exits(7).says("version 50");
    assert!(outcome.stderr.contains("another build; starting without it"), "{outcome:?}");
}

#[test]
fn a_refused_patch_keeps_the_program_from_starting() {
    let fixture = Fixture::c("struct order { long a[1 + FIX], b; } order;\nlong answer(long x) { return order.b; }");
    let outcome = run(&fixture.patch(1), &fixture.old()).exits(3).says("struct order");
    assert_eq!(outcome.stdout, "");
}

#[test]
fn a_program_that_cannot_start_fails_as_it_would_have() {
    let fixture = Fixture::c("//: module libcase.so\nlong answer(long x) { return x + FIX; }");
    let patch = fixture.patch(1);
    run(&patch, Path::new("/nonexistent")).exits(1).says("cannot run /nonexistent");
    std::fs::remove_file(fixture.old()).unwrap();
    run(&patch, &fixture.home().join("target")).exits(127).says("libcase.so");
}
