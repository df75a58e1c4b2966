//! How probes go: at Ctrl-C, a closed pipe or a kill, and in any order with patches and with each other.

use crate::common::{Fixture, Target, hotfix, hotfix_path, sh, wait_until};
use crate::{column, dropped, during, interrupt, run, shop, signal, start};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::process::{Command, Stdio};

fn probes(target: &Target) -> Value {
    run(target, "status --json").ok().json()[0]["probes"].clone()
}

#[test]
fn every_ordinary_end_removes_the_probes() {
    let (fixture, mut target) = shop();
    let before = target.footprint();
    for ending in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let running = start(&target, "watch price");
        assert_eq!(probes(&target), json!([{"function": "price", "has_reader": true}]));
        signal(&running, ending);
        running.finish().ok();
        target.assert_footprint(&before);
    }
    let counted = start(&target, "watch price -n 2 --json");
    target.ask(5);
    assert_eq!(column(&counted.finish().ok(), "/args/n"), json!([0, 1]));
    run(&target, "trace price --for 10ms").ok();
    // No call comes, so no write fails.
    sh(fixture.folder(), &format!("{} watch price --pid {} | true", hotfix_path().display(), target.pid()));
    target.assert_footprint(&before);
}

#[test]
fn ctrl_c_removes_them_even_while_nobody_reads_the_output() {
    let (_fixture, mut target) = shop();
    let before = target.footprint();
    let words = ["watch", "price", "--rate", "0", "--pid", &target.pid().to_string()];
    let mut child =
        Command::new(hotfix_path()).args(words).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("it is probed", || probes(&target)[0]["has_reader"] == true);
    (0..20).for_each(|_| _ = target.ask(10_000));
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    wait_until("the probe has gone", || probes(&target) == json!([]));
    drop(child.stdout.take());
    assert!(child.wait().unwrap().success());
    target.assert_footprint(&before);
}

#[test]
fn after_a_kill_they_fall_silent() {
    let (_fixture, mut target) = shop();
    start(&target, "watch price --rate 0").kill();
    wait_until("the lease has run out", || probes(&target)[0]["has_reader"] == false);
    // A probe that still followed `note` would get the target killed by its new seccomp filter.
    assert_eq!([target.ask(-6), target.ask(1000)], ["0", "100"]);
}

#[test]
fn detach_removes_those_of_a_killed_command() {
    let (_fixture, target) = shop();
    let before = target.footprint();
    start(&target, "monitor price").kill();
    target.detach().ok().says("detached 1 probe");
    target.assert_footprint(&before);
}

#[test]
fn the_next_command_clears_away_a_killed_one() {
    let (_fixture, mut target) = shop();
    let before = target.footprint();
    start(&target, "watch price fee").kill();
    wait_until("the lease has run out", || probes(&target)[0]["has_reader"] == false);
    assert_eq!(column(&during(&mut target, "watch fee --json", 2), "/function"), json!(["fee", "fee"]));
    target.assert_footprint(&before);
}

#[test]
fn a_kill_at_any_step_leaves_the_target_whole() {
    let (fixture, mut target) = shop();
    let (log, before) = (fixture.folder().join("points"), target.footprint());
    let watch = |target: &Target| hotfix("watch price --for 1ms").on(target);
    watch(&target).env("HOTFIX_FAIL_POINT_LOG", &log).run().ok();
    target.assert_footprint(&before);
    let mut points = Vec::from_iter(std::fs::read_to_string(log).unwrap().lines().map(String::from));
    points.sort();
    points.dedup();
    assert!(points.len() > 3, "{points:?}");
    for point in points {
        target = fixture.start();
        let before = target.footprint();
        assert_ne!(watch(&target).env("HOTFIX_FAIL_POINT", format!("{point}:both")).run().code, 0, "{point}");
        assert_eq!(target.ask(3), "100", "{point}");
        assert_eq!(during(&mut target, "watch price --json", 2).json().len(), 2, "{point}");
        target.detach().ok();
        target.assert_footprint(&before);
    }
}

#[test]
fn a_reader_that_was_stopped_goes_on_and_admits_the_gap() {
    let (_fixture, mut target) = shop();
    let running = start(&target, "watch price --json");
    signal(&running, Signal::SIGSTOP);
    wait_until("the lease has run out", || probes(&target)[0]["has_reader"] == false);
    target.ask(100);
    signal(&running, Signal::SIGCONT);
    assert!(running.read_note().contains(r#""silences":1"#));
    target.ask(1);
    let seen = interrupt(running);
    assert_eq!((seen.json().last().unwrap()["args"]["note"].as_str(), dropped(&seen, "silences")), (Some("last"), 1));
}

#[test]
fn a_command_ends_when_its_target_or_its_probes_go() {
    let (_fixture, target) = shop();
    let running = start(&target, "watch price");
    target.detach().ok();
    running.finish().exits(1).says("has removed the probes");
    let running = start(&target, "monitor price");
    drop(target);
    running.finish().ok().says("exited");
}

#[test]
fn probes_and_patches_come_and_go_in_any_order() {
    let (fixture, mut target) = shop();
    let (before, patch) = (target.footprint(), fixture.patch(1));
    let mut random = fastrand::Rng::with_seed(1);
    let (mut patched, mut watches) = (false, [None, None]);
    for _ in 0..30 {
        match watches.get_mut(random.usize(..3)) {
            Some(watch @ None) => *watch = Some(start(&target, "watch price --json")),
            Some(watch) => _ = watch.take().map(interrupt),
            None => {
                patched = !patched;
                if patched { target.attach(&patch) } else { run(&target, "detach patch.so") }.ok();
            }
        }
        let price = 100 + u64::from(patched);
        assert_eq!(target.ask(1), price.to_string());
        for watch in watches.iter().flatten() {
            assert_eq!(serde_json::from_str::<Value>(&watch.read_line()).unwrap()["return"], price);
        }
    }
    _ = watches.map(|watch| watch.map(interrupt));
    run(&target, "detach patch.so").ok();
    target.assert_footprint(&before);
}

#[test]
fn patches_drain_through_probes_under_load_and_never_mix() {
    let (fixture, mut target) = shop();
    let (before, patch) = (target.footprint(), fixture.patch(1));
    target.ask(-4);
    for _ in 0..3 {
        let monitor = start(&target, "monitor price fee");
        for _ in 0..5 {
            target.attach(&patch).ok();
            run(&target, "detach patch.so").ok();
        }
        interrupt(monitor);
    }
    assert_eq!(target.ask(-5), "0");
    target.assert_footprint(&before);
}

#[test]
fn a_drain_sees_a_sleeping_call_whose_return_is_diverted() {
    let fixture = Fixture::c(
        "#include <pthread.h>
         #include <unistd.h>
         static volatile long sink, parked;
         __attribute__((noipa)) void hit(void) { parked = 1; pause(); sink++; }
         __attribute__((noipa)) void *outer(void *it) { hit(); sink += FIX + 2; return it; }
         long answer(long x) { pthread_t thread; pthread_create(&thread, 0, outer, 0); while (!parked); return 0; }",
    );
    let mut target = fixture.start();
    during(&mut target, "monitor hit", 0);
    hotfix("attach --timeout 100ms").on(&target).arg(fixture.patch(1)).run().exits(4).says("outer");
}
