//! Threads that hold a change up, and threads that must not notice one.

use crate::common::{Fixture, Footprint, Form, Running, Target, hotfix, wait_until};
use crate::states;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// 1 parks a thread in `encode`, 2 lets it go and answers with its error, and 0 says which `decode` is in force.
/// 3 forks, and hands the conversation to the child. In version 2, the hook parks the thread.
const PARKING: &str = r#"
#include <pthread.h>
#include <semaphore.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

sem_t begin, inside, go, done;
long error;

__attribute__((noipa)) long decode(long x) { return x - 1 - FIX; }

__attribute__((noipa)) long encode(long x)
{
    volatile long coded = x + 1 + FIX;
    sem_post(&inside);
    while (sem_wait(&go)) {}
    return decode(coded) - x;
}

void *round_trips(void *unused)
{
    for (prctl(PR_SET_NAME, "parker");; sem_post(&done)) {
        while (sem_wait(&begin)) {}
        error = encode(5);
    }
    return unused;
}

// Two, since the hook may run on one of them.
void start(void)
{
    for (int i = 0; i < 2; i++)
        pthread_create(&(pthread_t){0}, NULL, round_trips, NULL);
}

long answer(long x)
{
    if (x == 1 && !sem_post(&begin))
        while (sem_wait(&inside)) {}
    if (x == 2 && !sem_post(&go)) {
        while (sem_wait(&done)) {}
        return error;
    }
    if (x == 3 && fork())
        _exit(wait(NULL));
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    return -decode(0);
}

#if FIX == 2
int hotfix_on_attach(const char *arg)
{
    sem_post(&begin);
    while (sem_wait(&inside)) {}
    return 0;
}
#endif
"#;

/// A target with a thread parked in `encode`.
fn parked() -> (Fixture, Target, Footprint) {
    let fixture = Fixture::c(PARKING);
    let mut target = fixture.start();
    let before = target.footprint();
    target.ask(1);
    (fixture, target, before)
}

/// An attach that is waiting for the parked thread.
fn begin_attach(fixture: &Fixture, target: &Target) -> Running {
    let attach = hotfix("attach --timeout 10m").on(target).arg(fixture.patch(1)).spawn();
    wait_until("the change to begin", || states(target) == ["patch.so attaching"]);
    attach
}

#[test]
fn a_parked_call_is_named_with_its_stack_and_nothing_changes() {
    let (fixture, mut target, before) = parked();
    let outcome = hotfix("attach --timeout 50ms").on(&target).arg(fixture.patch(1)).run().exits(4);
    outcome.says("(parker) is in encode").says("round_trips (target)").says("--allow-active");
    target.assert_footprint(&before);
    assert!(states(&target).is_empty());
    assert_eq!((target.ask(2), target.ask(0)), ("0".into(), "1".into()));
}

#[test]
fn allow_active_lets_the_parked_call_go_on_into_new_code() {
    let (fixture, mut target, before) = parked();
    hotfix("attach --allow-active").on(&target).arg(fixture.patch(1)).run().ok();
    assert_eq!(target.ask(2), "-1");
    target.ask(1);
    hotfix("detach --timeout 50ms").on(&target).run().exits(4).says("encode (patch.so)");
    hotfix("detach --allow-active").on(&target).run().ok();
    assert_eq!(target.ask(2), "1");
    target.assert_footprint(&before);
}

#[test]
fn a_call_that_parks_after_the_drain_ends_in_old_code_and_the_next_command_finishes() {
    let fixture = Fixture::c(PARKING);
    let (mut target, patch) = (fixture.start(), fixture.patch(2));
    let before = target.footprint();
    hotfix("attach --timeout 500ms").on(&target).arg(&patch).run().exits(5).says("(parker) is in encode");
    assert_eq!(states(&target), ["patch.so unfinished"]);
    assert_eq!(target.ask(0), "3", "other threads run new code");
    hotfix("detach --timeout 50ms").on(&target).run().exits(5);
    assert_eq!(target.ask(2), "0", "the parked call has met the old decode");
    target.attach(&patch).ok();
    assert_eq!(states(&target), ["patch.so in-force"]);
    target.detach().ok();
    target.assert_footprint(&before);
}

#[test]
fn ctrl_c_rolls_back() {
    let (fixture, target, before) = parked();
    let attach = begin_attach(&fixture, &target);
    kill(Pid::from_raw(attach.pid()), Signal::SIGINT).unwrap();
    assert_ne!(attach.finish().code, 0);
    target.assert_footprint(&before);
    assert!(states(&target).is_empty());
}

#[test]
fn a_child_that_is_forked_in_mid_change_recovers_from_its_own_journal() {
    let (fixture, mut target, before) = parked();
    let attach = begin_attach(&fixture, &target);
    assert_eq!(target.ask(3), "1");
    attach.kill();

    let mut child = target.descend();
    assert_eq!(states(&child), ["patch.so attaching"]);
    child.attach(fixture.patch(1)).ok();
    assert_eq!(child.ask(0), "2");
    child.detach().ok();
    assert_eq!(child.ask(0), "1");
    child.assert_footprint(&before);
}

#[test]
fn two_commands_take_turns() {
    let (fixture, mut target, before) = parked();
    let attach = begin_attach(&fixture, &target);
    let detach = hotfix("detach").on(&target).spawn();
    assert_eq!(target.ask(2), "0");
    attach.finish().ok();
    detach.finish().ok().says("patch.so");
    target.assert_footprint(&before);
}

#[test]
fn sleepers_are_left_asleep_and_status_wakes_nobody() {
    let fixture = Fixture::c(
        "#include <pthread.h>
         #include <unistd.h>
         static void *doze(void *unused) { for (;;) pause(); }
         void start(void) { for (int i = 0; i < 50; i++) pthread_create(&(pthread_t){0}, NULL, doze, NULL); }
         long answer(long x) { return x + FIX; }",
    );
    let target = fixture.start();
    let wakings = || -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap();
        let statuses = threads.map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        statuses
            .map(|status| status.lines().filter(|it| it.contains("ctxt") || it.contains("State")).collect())
            .collect()
    };
    let settled = || {
        wait_until("all threads to sleep", || wakings().iter().all(|thread| thread.contains("sleeping")));
        wakings()
    };
    let before = settled();
    target.attach(fixture.patch(1)).ok();
    let attached = settled();
    assert_eq!(before.iter().zip(&attached).filter(|(one, other)| one != other).count(), 1, "one is borrowed");
    assert_eq!(states(&target), ["patch.so in-force"]);
    assert_eq!(wakings(), attached);
}

/// No stack can be walked through musl, so these tickets come from scans.
#[test]
#[ignore = "needs musl-gcc"]
fn threads_that_are_always_asleep_inside_switch_without_unwind_tables() {
    let fixture = Fixture::c(&format!("//: cc musl-gcc\n{}", include_str!("../cases/survive/asleep-inside.c")));
    let mut target = fixture.start();
    for _ in 0..5 {
        target.attach(fixture.build(1, Form::Rebuild)).ok();
        assert_eq!(target.ask(1), "2");
        target.detach().ok();
    }
    assert_eq!(target.ask(0), "0");
}
