//! hotfix, its helper or both are killed after every step; and many cycles leave nothing behind.

use crate::common::{Fixture, Hotfix, Target, hotfix};
use crate::states;
use std::collections::BTreeSet;
use std::path::Path;

/// Busy threads in functions that change together. 0 counts mixed calls, and 1 says which version is in force.
const BUSY: &str = r#"
#include <pthread.h>
#include <unistd.h>

static _Atomic long mixed;

__attribute__((noipa)) long inner(void) { return 1 + FIX; }
__attribute__((noipa)) long relay(long x) { for (volatile int i = 0; i < 9; i++) {} return x + FIX ? inner() : inner(); }

__attribute__((noipa)) long outer(void)
{
    long sum = 0;
    for (int i = 0; i < 20; i++)
        sum += relay(i);
    return sum - 20 * (1 + FIX);
}

void *work(void *pause)
{
    for (;; usleep((long)pause))
        for (int i = 0; i < 200; i++)
            mixed += outer() != 0;
}

void start(void)
{
    for (long i = 0; i < 3; i++)
        pthread_create(&(pthread_t){0}, NULL, work, (void *)(300 * i));
}

long answer(long x) { return x ? inner() : mixed; }
"#;

/// Kills `victim` at the first fail point of `command`, then at the second, and so on until it ends by itself.
/// Each time there is a fresh target, with the `earlier` patch if there is one. Returns the names of the points.
fn kill_at_every_step(
    victim: &str,
    (fixture, earlier): (&Fixture, Option<&Path>),
    command: impl Fn() -> Hotfix,
    (old, new): (&str, &str),
) -> BTreeSet<String> {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("points");
    for step in 1.. {
        let mut target = fixture.start();
        let before = target.footprint();
        earlier.inspect(|patch| drop(target.attach(patch).ok()));
        let killed = command().on(&target).env("HOTFIX_FAIL_POINT", format!("*:{step}:{victim}"));
        if killed.env("HOTFIX_FAIL_POINT_LOG", &log).run().code == 0 {
            break;
        }
        let when = format!("after {victim} died at step {step}");
        assert!([old, new].contains(&&*target.ask(1)), "{when}");
        // Either way out must work from every state.
        if step % 2 == 0 {
            command().on(&target).run().ok();
            assert_eq!(target.ask(1), new, "{when}");
        }
        target.detach().ok();
        assert!(states(&target).is_empty(), "{when}");
        target.assert_footprint(&before);
        assert_eq!((target.ask(1), target.ask(0)), ("1".into(), "0".into()), "{when}");
    }
    std::fs::read_to_string(log).unwrap().lines().map(String::from).collect()
}

fn attach(patch: &Path) -> Hotfix {
    hotfix("attach").arg(patch)
}

fn kill_throughout(victim: &str, source: &str) -> BTreeSet<String> {
    let fixture = Fixture::c(source);
    let (first, second) = (fixture.patch(1), fixture.patch(2));
    let patched = (&fixture, Some(&*first));
    let mut points = kill_at_every_step(victim, (&fixture, None), || attach(&first), ("1", "2"));
    points.extend(kill_at_every_step(victim, patched, || attach(&second), ("2", "3")));
    points.extend(kill_at_every_step(victim, patched, || hotfix("detach"), ("2", "1")));
    for point in ["journal-made", "gates-open", "draining", "switched", "unpinned", "stored", "gates-closed"] {
        assert!(points.contains(point), "{point} was never reached");
    }
    points
}

#[test]
fn hotfix_is_killed_after_every_step() {
    kill_throughout("hotfix", BUSY);
}

#[test]
#[ignore = "takes minutes: a thread whose borrower dies waits a second before it goes on"]
fn its_helper_is_killed_too() {
    kill_throughout("both", BUSY);
}

#[test]
#[ignore = "takes minutes"]
fn both_are_killed_after_every_step_of_the_fallback() {
    // Small code has no padding, and low addresses leave no room for a punned jump.
    let points = kill_throughout("both", &format!("//: flags -Os\n//: link -no-pie{BUSY}"));
    assert!(points.contains("written-from-outside"), "{points:?}");
}

#[test]
fn both_are_killed_at_each_phase() {
    let fixture = Fixture::c(BUSY);
    let (mut target, patch) = (fixture.start(), fixture.patch(1));
    let before = target.footprint();
    for (point, version, state) in [
        ("gates-open", "1", "attaching"),
        ("draining", "1", "attaching"),
        ("switched", "2", "unfinished"),
        ("unpinned", "2", "unfinished"),
        ("gates-closed", "2", "in-force"),
    ] {
        attach(&patch).on(&target).env("HOTFIX_FAIL_POINT", format!("{point}:both")).run().exits(137);
        assert_eq!((target.ask(1), states(&target)), (version.into(), vec![format!("patch.so {state}")]), "{point}");
        target.detach().ok();
        target.assert_footprint(&before);
    }
    assert_eq!(target.ask(0), "0");
}

/// scripts/soak raises the number of cycles.
#[test]
fn cycles_mix_no_call_and_leave_nothing_behind() {
    let cycles = std::env::var("HOTFIX_SOAK_CYCLES").map_or(40, |cycles| cycles.parse().unwrap());
    let fixture = Fixture::c(BUSY);
    let (mut target, patch) = (fixture.start(), fixture.patch(1));
    let before = target.footprint();
    // Our own mappings' memory: the target's varies as it touches more of libc.
    let usage = |target: &Target| {
        let smaps = target.proc("smaps");
        let ours =
            smaps.split("/memfd:hotfix:").skip(1).map(|rest| rest.lines().find(|it| it.starts_with("Anonymous")));
        (target.proc("maps"), ours.map(|line| line.unwrap().to_owned()).collect::<Vec<_>>())
    };
    let mut first = None;
    for cycle in 0..cycles {
        target.attach(&patch).ok();
        assert_eq!(target.ask(1), "2");
        target.detach().ok();
        assert_eq!((target.ask(1), target.ask(0)), ("1".into(), "0".into()), "in cycle {cycle}");
        let now = usage(&target);
        assert_eq!(*first.get_or_insert_with(|| now.clone()), now, "in cycle {cycle}");
    }
    target.assert_footprint(&before);
}
