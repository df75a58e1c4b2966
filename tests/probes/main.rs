//! The commands that look inside a process, against live C, C++ and Rust targets.

mod budgets;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod generated;
mod harmless;
mod lifetime;
mod values;

use common::{Fixture, Outcome, Running, Target, hotfix};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const SHOP: &str = include_str!("targets/shop.c");

fn shop() -> (Fixture, Target) {
    let fixture = Fixture::c(SHOP);
    let target = fixture.start();
    (fixture, target)
}

/// Starts a command, given as a shell would take it, and waits until its probes are in place.
#[track_caller]
fn start(target: &Target, command: &str) -> Running {
    let running = hotfix("").args(shlex::split(command).unwrap()).on(target).spawn();
    loop {
        let note = running.read_note();
        if note.contains("probing") {
            return running;
        }
        assert!(note.starts_with("note: "), "{command}: {note}");
    }
}

fn run(target: &Target, command: &str) -> Outcome {
    hotfix("").args(shlex::split(command).unwrap()).on(target).run()
}

fn signal(running: &Running, signal: Signal) {
    kill(Pid::from_raw(running.pid()), signal).unwrap();
}

#[track_caller]
fn interrupt(running: Running) -> Outcome {
    signal(&running, Signal::SIGINT);
    running.finish().ok()
}

/// What a command says of the calls that one question causes.
#[track_caller]
fn during(target: &mut Target, command: &str, question: i64) -> Outcome {
    let running = start(target, command);
    target.ask(question);
    interrupt(running)
}

/// One part of each result, by a JSON pointer.
fn column(outcome: &Outcome, pointer: &str) -> Value {
    outcome.json().iter().map(|line| line.pointer(pointer).cloned().unwrap_or("absent".into())).collect()
}

/// The last count that a command gave of one kind of dropped call.
fn dropped(outcome: &Outcome, kind: &str) -> u64 {
    let last = outcome.stderr.lines().last().map(|line| serde_json::from_str::<Value>(line).unwrap());
    last.map_or(0, |line| line["dropped"][kind].as_u64().unwrap())
}
