//! `trace`, `stack`, `monitor`, `symbols` and `top`.

use crate::common::{Fixture, Form, hotfix_path, sh, wait_until};
use crate::{SHOP, column, during, interrupt, run, shop, start};
use serde_json::{Value, json};

/// Such as `checkout(item*3(tax*3) nap*1)`. It also checks that the times add up.
fn outline(tree: &Value) -> String {
    let children = tree["children"].as_array().unwrap();
    let below: u64 = children.iter().map(|child| child["ns"].as_u64().unwrap()).sum();
    assert_eq!(tree["own_ns"].as_u64().unwrap(), tree["ns"].as_u64().unwrap().saturating_sub(below), "{tree}");
    let calls = tree.get("calls").map(|calls| format!("*{calls}")).unwrap_or_default();
    let children = Vec::from_iter(children.iter().map(outline)).join(" ");
    format!("{}{calls}({children})", tree["function"].as_str().unwrap()).replace("()", "")
}

fn functions(stack: &Value) -> Vec<&str> {
    stack["frames"].as_array().unwrap().iter().filter_map(|frame| frame["function"].as_str()).collect()
}

#[test]
fn trace_shows_the_calls_below_a_function_and_no_others() {
    let (_fixture, mut target) = shop();
    let mut outlines = |command: &str, question| {
        Vec::from_iter(during(&mut target, &format!("trace --json {command}"), question).json().iter().map(outline))
    };
    assert_eq!(outlines("checkout", -1), ["checkout(item*3(tax*3(nap*3) fee*3) nap*1)", "checkout(nap*1)"]);
    assert_eq!(outlines("checkout --depth 1 --when 'count > 0'", -1), ["checkout(item*3 nap*1)"]);
    assert_eq!(
        outlines("checkout --also receipt --also usleep --when '!count'", -1),
        ["checkout(nap*1(usleep*1) receipt*1)"]
    );
    assert_eq!(outlines("fib", -2), ["fib(fib*2(fib*4(fib*2)))"]);
    let slow = during(&mut target, "trace checkout --when 'ns > 25ms && count == 3'", -1).says("│  ├─ tax");
    assert_eq!(slow.stdout.matches("checkout").count(), 1);
}

#[test]
fn trace_and_stack_follow_a_patch() {
    let (fixture, mut target) = shop();
    target.attach(fixture.build(2, Form::Rebuild)).ok();
    assert_eq!(outline(&during(&mut target, "trace tax --json", -1).json()[0]), "tax(nap*1 receipt*1)");
    let stack = during(&mut target, "stack nap --json", -1).json().remove(0);
    assert_eq!((&functions(&stack)[..3], &stack["complete"]), (&["nap", "tax", "item"][..], &json!(true)));
}

#[test]
fn durations_are_real_time() {
    let (_fixture, mut target) = shop();
    let running = start(&target, "watch nap --json --when 'ns > 19ms && ms == 20'");
    let began = std::time::Instant::now();
    target.ask(-1);
    let whole = began.elapsed().as_nanos() as u64;
    let naps = Vec::from_iter(interrupt(running).json().iter().map(|call| call["ns"].as_u64().unwrap()));
    assert!(naps.len() == 2 && naps.iter().all(|&ns| ns > 19_900_000) && naps[0] + naps[1] < whole, "{naps:?}");
    let summary = during(&mut target, "monitor nap --json --when 'ms == 20'", -1).json().pop().unwrap();
    assert!(summary["calls"] == 2 && summary["p50_ns"].as_u64().unwrap() > 18_000_000, "{summary}");
    during(&mut target, "monitor nap", -1).says("nap: 6 calls in").says("█");
}

#[test]
fn stack_shows_callers_through_inlined_code_and_other_probes() {
    let (_fixture, mut target) = shop();
    let other = start(&target, "monitor checkout item");
    let seen = during(&mut target, "stack tax --json", -1);
    let stacks = seen.json();
    assert_eq!(functions(&stacks[0])[..6], ["tax", "item", "items", "checkout", "answer", "main"]);
    assert_eq!(functions(&stacks[3])[..3], ["tax", "answer", "main"]);
    let line = SHOP.lines().position(|line| line.contains("void checkout(")).unwrap() + 1;
    assert_eq!(
        (&stacks[0]["frames"][2]["inlined"], &stacks[0]["frames"][3]["place"]["line"]),
        (&json!(true), &json!(line))
    );
    assert_eq!(
        (column(&seen, "/complete"), column(&seen, "/tid")),
        (json!(vec![true; 4]), json!(vec![target.pid(); 4]))
    );
    during(&mut target, "stack tax", -1).says("items (inlined)  at case.c:").says("as in stack 1");
    interrupt(other);
}

#[test]
fn stack_with_no_function_shows_sleeping_and_running_threads() {
    let (_fixture, mut target) = shop();
    target.ask(-4);
    wait_until("the threads are at work", || run(&target, "stack").ok().stdout.matches("burst").count() > 0);
    let stacks = run(&target, "stack --json").ok().json();
    assert!(stacks.len() == 3 && stacks.iter().all(|stack| stack["complete"] == true), "{stacks:?}");
    assert!(functions(&stacks[0]).contains(&"main") && stacks[0]["tid"] == target.pid());
    assert!(!target.proc("maps").contains("hotfix:"));
}

#[test]
#[ignore = "needs root"]
fn thread_ids_are_ours_even_in_another_pid_namespace() {
    let fixture = Fixture::c(&format!("{SHOP}\n//: launch unshare --pid --fork --kill-child ./target\n"));
    let mut target = fixture.start();
    let seen = during(&mut target, "watch price --json", 1);
    assert_eq!((column(&seen, "/tid"), column(&seen, "/args/note")), (json!([target.pid()]), json!(["last"])));
}

#[test]
fn symbols_shows_signatures_states_and_the_code_in_force() {
    let (fixture, target) = shop();
    run(&target, "symbols ^price$")
        .ok()
        .says("original")
        .says("long price(long n, const char *note)")
        .says("case.c:16");
    run(&target, "symbols ^fee$ --disassemble").ok().says("xor eax, eax");
    target.attach(fixture.patch(1)).ok();
    let running = start(&target, "watch fee tax");
    let listed = run(&target, "symbols --json '^(fee|nap|tax)$'").ok();
    assert_eq!(column(&listed, "/patch"), json!(["patch.so", null, null]));
    assert_eq!(column(&listed, "/probed"), json!([true, false, true]));
    run(&target, "symbols ^fee$ --disassemble").ok().says("patched by patch.so, probed").says("mov eax, 1");
    run(&target, "symbols ^usleep$").ok().says("usleep");
    run(&target, "symbols nothing_at_all").exits(1);
    interrupt(running);
}

#[test]
fn top_samples_threads_patches_and_probes() {
    let (fixture, mut target) = shop();
    target.attach(fixture.patch(1)).ok();
    target.ask(-4);
    let running = start(&target, "monitor tax");
    let sample = run(&target, "top --json -n 2 --interval 500ms").ok().json().remove(1);
    assert_eq!((&sample["patches"][0]["name"], &sample["probes"][0]["function"]), (&json!("patch.so"), &json!("tax")));
    assert_eq!(
        (&sample["threads"][0]["state"], &sample["threads"][2]["tid"]),
        (&json!("running"), &json!(target.pid()))
    );
    assert!(sample["cpu_percent"].as_f64().unwrap() > 0.0 && sample["resident_bytes"].as_u64().unwrap() > 0);
    run(&target, "top").ok().says("3 threads").says("probe on tax");
    interrupt(running);
}

#[test]
#[ignore = "needs tmux"]
fn top_draws_a_screen_and_gives_the_terminal_back() {
    let (fixture, target) = shop();
    let tmux = |words: &str| sh(fixture.folder(), &format!("tmux -u -S socket -f /dev/null {words}"));
    let top = format!("{} top --pid {}", hotfix_path().display(), target.pid());
    tmux(&format!("new -d -x 80 -y 24 '{top}; echo exit $?; timeout 60 head -1'"));
    wait_until("it is drawn", || tmux("capture-pane -p").contains("sleeping"));
    assert!(tmux("capture-pane -p").contains("Probes: 0"));
    tmux("send-keys q");
    wait_until("it has ended", || tmux("capture-pane -p").trim() == "exit 0");
    tmux("send-keys Enter");
}

#[test]
fn one_command_follows_several_processes_and_outlives_one() {
    let (fixture, mut first) = shop();
    let (mut second, before) = (fixture.start(), first.footprint());
    let (pids, running) =
        (json!([second.pid(), first.pid()]), start(&first, &format!("watch price --json -p {}", second.pid())));
    second.ask(1);
    let early: Value = serde_json::from_str(&running.read_line()).unwrap();
    drop(second);
    first.ask(1);
    let seen = interrupt(running).says("exited");
    assert_eq!(json!([early["pid"], column(&seen, "/pid")[0]]), pids);
    first.assert_footprint(&before);
}
