//! Patches on top of patches, and new versions of one.

use crate::common::{Fixture, Form, hotfix};
use crate::states;
use std::fmt::Write;
use std::path::PathBuf;

fn named(fixture: &Fixture, patch: PathBuf, name: &str) -> PathBuf {
    let copy = fixture.folder().join(name);
    std::fs::copy(patch, &copy).unwrap();
    copy
}

#[test]
fn a_patchs_variables_keep_their_values_from_version_to_version() {
    let fixture = Fixture::c(
        "#if FIX == 3
         static volatile double calls;
         #elif FIX
         static volatile long calls;
         #else
         #define calls x
         #endif
         long answer(long x) { return 100 * FIX + ++calls; }",
    );
    let mut target = fixture.start();
    target.attach(fixture.patch(1)).ok();
    assert_eq!([target.ask(0), target.ask(0)], ["101", "102"]);
    target.attach(fixture.patch(2)).ok();
    assert_eq!(target.ask(0), "203");
    target.attach(fixture.patch(3)).exits(3).says("`calls`");
    target.attach(fixture.patch(1)).ok();
    assert_eq!(target.ask(0), "104");
    assert_eq!(states(&target), ["patch.so in-force"]);
}

#[test]
fn a_constructor_does_not_run_again_for_an_inherited_variable() {
    let fixture = Fixture::new(
        r#"#include <cstdlib>
           #if FIX
           static long calls = std::atol(std::getenv("NOTHING") ?: "10");
           #else
           #define calls x
           #endif
           extern "C" long answer(long x) { return 100 * FIX + ++calls; }"#,
        "cc",
    );
    let mut target = fixture.start();
    target.attach(fixture.patch(1)).ok();
    assert_eq!(target.ask(0), "111");
    target.attach(fixture.patch(2)).ok();
    assert_eq!(target.ask(0), "212");
}

#[test]
fn a_function_that_an_earlier_patch_has_built_in_is_not_replaced_behind_its_back() {
    let fixture = Fixture::c(
        "#if FIX == 1
         static
         #elif FIX == 0
         __attribute__((noipa))
         #endif
         long rate(long x) { return x * (2 + FIX); }
         #if FIX != 2
         long answer(long x) { return rate(x) + 100 * FIX; }
         #endif",
    );
    let mut target = fixture.start();
    let [first, second] =
        [(1, "first.so"), (2, "second.so")].map(|(n, name)| named(&fixture, fixture.build(n, Form::Part), name));
    target.attach(first).ok();
    target.attach(&second).exits(3).says("`answer` of first.so");
    assert_eq!(target.ask(1), "103");
    target.detach().ok();
    target.attach(&second).ok();
    assert_eq!(target.ask(1), "4");
}

#[test]
fn a_later_patch_restores_the_original_until_it_comes_off() {
    let fixture = Fixture::c(
        "__attribute__((noipa)) long tens(void) { return FIX == 1 ? 20 : 10; }
         __attribute__((noipa)) long ones(void) { return FIX == 2 ? 2 : 1; }
         long answer(long x) { return x + tens() + ones(); }",
    );
    let mut target = fixture.start();
    target.attach(named(&fixture, fixture.patch(1), "monday.so")).ok();
    target.attach(named(&fixture, fixture.patch(2), "tuesday.so")).ok().says("tens");
    assert_eq!(target.ask(0), "12");
    target.attach(fixture.folder().join("monday.so")).ok();
    assert_eq!(target.ask(0), "12", "the same content again changes nothing");
    hotfix("detach tuesday.so").on(&target).run().ok();
    assert_eq!(target.ask(0), "21");
}

#[test]
fn a_thousand_functions_switch_at_once() {
    let mut source = String::from("static volatile long bias;\n");
    for n in 0..1000 {
        let body =
            ["x + N + FIX", "bias + x + N + FIX", "N + FIX + x * (bias + 1)"][n % 3].replace('N', &n.to_string());
        writeln!(source, "__attribute__((noipa)) long f{n}(long x) {{ return {body}; }}").unwrap();
    }
    let calls: String = (0..1000).map(|n| format!("x = f{n}(x) - {n}; ")).collect();
    let fixture = Fixture::c(&format!("{source} long answer(long x) {{ {calls} return x; }}"));
    let mut target = fixture.start();
    let before = target.footprint();
    target.attach(fixture.patch(1)).ok();
    assert_eq!(target.ask(0), "1000");
    target.detach().ok();
    assert_eq!(target.ask(0), "0");
    target.assert_footprint(&before);
}

#[test]
fn a_hundred_patches_stack_and_come_off_in_any_order() {
    let fixture = Fixture::c("long answer(long x) { return x + FIX; }");
    let mut target = fixture.start();
    let before = target.footprint();
    let mut stack: Vec<u32> = (0..100).collect();
    for &n in &stack {
        target.attach(named(&fixture, fixture.patch(n % 7 + 1), &format!("{n}.so"))).ok();
    }
    let mut random = fastrand::Rng::with_seed(1);
    while let Some(top) = stack.last() {
        assert_eq!(target.ask(0), (top % 7 + 1).to_string());
        let leaving = stack.remove(random.usize(..stack.len()));
        hotfix(&format!("detach {leaving}.so")).on(&target).run().ok();
    }
    target.assert_footprint(&before);
}
