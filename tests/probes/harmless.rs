//! A probe changes nothing that the program can see.

use crate::common::{Fixture, Target};
use crate::{column, dropped, during, interrupt, run, shop, start};
use serde_json::json;

const HAZARDS: &str = include_str!("targets/hazards.cc");
/// In the order of the target's cases.
const ANSWERS: [(&str, &str); 10] = [
    ("exceptions", "10510"),
    ("longjmp", "150000"),
    ("cancellation", "21"),
    ("recursion and tail calls", "50001"),
    ("signal handlers", "0"),
    ("fork", "42"),
    ("parking a coroutine", "0"),
    ("resuming it on another thread", "77"),
    ("errno", "3433"),
    ("backtrace", "1"),
];

fn check_answers(target: &mut Target, under: &str) {
    for (question, (hazard, answer)) in ANSWERS.into_iter().enumerate() {
        assert_eq!(target.ask(question), answer, "{hazard}, under {under}");
    }
}

fn check_hazards(settings: &str) {
    let fixture = Fixture::new(&format!("{HAZARDS}\n{settings}\n"), "cc");
    let mut target = fixture.start();
    check_answers(&mut target, "no probe");
    let before = target.footprint();
    let commands = ["watch hit_* --rate 0 --length 8", "monitor hit_*", "trace hit_*", "stack hit_*"];
    for command in commands {
        let running = start(&target, command);
        check_answers(&mut target, command);
        interrupt(running).says("hit_");
    }
    let all = commands.map(|command| start(&target, command));
    run(&target, "watch hit_sum --for 1ms").exits(3).says("4 commands");
    check_answers(&mut target, "all at once");
    _ = all.map(interrupt);
    target.assert_footprint(&before);
}

#[test]
fn every_way_out_of_a_call_passes_a_probe() {
    check_hazards("");
}

#[test]
fn also_with_an_unwinder_that_is_linked_in() {
    check_hazards("//: link -static");
}

#[test]
#[ignore = "needs clang and libc++"]
fn exceptions_also_pass_with_llvms_unwinder() {
    let fixture = Fixture::new(
        &format!("{HAZARDS}\n//: cc clang++\n//: flags -O1 -Dnoipa=weak\n//: link -stdlib=libc++\n"),
        "cc",
    );
    let mut target = fixture.start();
    let running = start(&target, "monitor hit_*");
    assert_eq!(target.ask(0), ANSWERS[0].1);
    assert!(target.proc("maps").contains("libunwind"));
    interrupt(running).says("hit_guarded: 5 calls");
}

#[test]
fn cancellation_runs_the_handlers_of_a_c_program_with_no_unwinder() {
    let fixture = Fixture::c(
        "#include <pthread.h>
         #include <unistd.h>
         static volatile long cleaned, parked;
         static void clean(void *by) { cleaned += (long)by; }
         __attribute__((noipa)) void hit(void) {
             pthread_cleanup_push(clean, (void *)1); for (parked = 1;;) pause(); pthread_cleanup_pop(0); }
         static void *run(void *it) { pthread_cleanup_push(clean, (void *)10); hit(); pthread_cleanup_pop(0); return it; }
         long answer(long x) {
             pthread_t thread; pthread_create(&thread, 0, run, 0); while (!parked) usleep(100);
             pthread_cancel(thread); pthread_join(thread, 0); return cleaned; }",
    );
    let mut target = fixture.start();
    let running = start(&target, "watch hit --json");
    assert_eq!(target.ask(0), "11");
    assert_eq!(dropped(&interrupt(running), "not_returned"), 1);
}

#[test]
fn an_unwinder_that_is_loaded_between_two_commands_is_told_too() {
    let fixture = Fixture::c(
        r#"#include <dlfcn.h>
           static volatile long sink;
           __attribute__((noipa)) void hit(void (*call)(void)) { call(); sink++; }
           long answer(long x) {
               long (*through)(void (*)(void (*)(void))) = dlsym(dlopen("./plugin.so", RTLD_NOW), "through");
               return through(hit); }"#,
    );
    let plugin = r#"extern "C" long through(void (*hit)(void (*)())) {
                        try { hit([] { throw 7; }); } catch (int thrown) { return thrown; } return 0; }"#;
    std::fs::write(fixture.home().join("plugin.cc"), plugin).unwrap();
    crate::common::sh(fixture.home(), "g++ -shared -fPIC plugin.cc -o plugin.so");
    let mut target = fixture.start();
    run(&target, "monitor hit --for 1ms").ok();
    assert_eq!(target.ask(0), "7");
    let running = start(&target, "monitor hit");
    assert_eq!(target.ask(0), "7");
    interrupt(running);
}

#[test]
fn a_call_may_return_long_after_its_probe_has_gone() {
    let fixture = Fixture::new(HAZARDS, "cc");
    let mut target = fixture.start();
    assert_eq!(dropped(&during(&mut target, "watch hit_yield --json", 6), "not_returned"), 1);
    let other = start(&target, "watch hit_yield --json");
    assert_eq!(target.ask(7), "77");
    assert_eq!(interrupt(other).stdout, "");
}

#[test]
fn calls_that_are_left_by_exceptions_are_reported() {
    let fixture = Fixture::new(HAZARDS, "cc");
    let seen = during(&mut fixture.start(), "watch hit_guarded --json", 0);
    let unwound = Vec::from_iter(seen.json().into_iter().filter(|call| call["unwound"] == true));
    assert!(unwound.iter().all(|call| call["args"]["x"] == 1 && call.get("return").is_none()));
    assert_eq!((seen.json().len(), unwound.len(), dropped(&seen, "not_returned")), (9, 4, 1));
}

#[test]
fn a_function_that_reads_its_return_address_is_not_timed() {
    let fixture = Fixture::new(HAZARDS, "cc");
    let target = fixture.start();
    for function in ["own_caller", "dlopen"] {
        run(&target, &format!("monitor {function}")).exits(3).says("its own return address");
        run(&target, &format!("watch {function} --entry --for 1ms")).ok();
    }
}

#[test]
fn every_register_is_kept() {
    let fixture = Fixture::c(include_str!("targets/registers.c"));
    let mut target = fixture.start();
    for command in ["watch hit", "watch hit --entry", "monitor hit", "trace hit", "stack hit"] {
        let running = start(&target, command);
        assert_eq!([target.ask(1), target.ask(2)], ["0", "0"], "{command}");
        interrupt(running).says("hit");
    }
}

#[test]
fn a_child_that_forbids_the_probes_system_call_lives() {
    let (_fixture, mut target) = shop();
    let running = start(&target, "watch price --json");
    assert_eq!([target.ask(-7), target.ask(1)], ["0", "100"]);
    assert_eq!(column(&interrupt(running), "/args/note"), json!(["last"]));
}

#[test]
#[ignore = "needs root"]
fn no_pointer_is_followed_where_seccomp_would_kill_for_it() {
    let (_fixture, mut target) = shop();
    target.ask(-6);
    run(&target, r#"watch price --when 'note == "last"'"#).exits(3).says("seccomp");
    run(&target, "watch price --for 1ms").ok().says("nothing behind a pointer is shown");
    during(&mut target, "watch price", 1).says("price(n=0, note=0x");
}

#[test]
fn a_process_that_has_turned_the_counter_off_is_refused() {
    let (_fixture, mut target) = shop();
    assert_eq!(target.ask(-8), "0");
    run(&target, "monitor price").exits(3).says("time-stamp counter");
    assert_eq!(target.ask(1), "100");
}
