//! The journal is the only record, and nothing in the target is taken on trust.

use crate::common::{Fixture, Target, hotfix, sh};
use crate::states;
use std::fs::File;
use std::os::unix::fs::FileExt;

const PLAIN: &str = "long answer(long x) { return x + FIX; }";

fn memory(target: &Target) -> File {
    File::options().read(true).write(true).open(format!("/proc/{}/mem", target.pid())).unwrap()
}

fn start_of(target: &Target, name: &str) -> u64 {
    let maps = target.proc("maps");
    let line = maps.lines().find(|line| line.contains(name)).unwrap();
    u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap()
}

/// Runs `check` while one byte of the target has some bits flipped.
fn with_flipped(memory: &File, at: u64, bits: u8, check: impl FnOnce()) {
    let mut byte = [0];
    memory.read_exact_at(&mut byte, at).unwrap();
    memory.write_all_at(&[byte[0] ^ bits], at).unwrap();
    check();
    memory.write_all_at(&byte, at).unwrap();
}

#[test]
fn detach_needs_neither_the_patch_nor_the_program_on_disk() {
    let fixture = Fixture::c(PLAIN);
    let mut target = fixture.start();
    let before = target.footprint();
    target.attach(fixture.patch(1)).ok();
    [fixture.patch(1), fixture.old()].iter().for_each(|file| std::fs::remove_file(file).unwrap());
    target.detach().ok().says("answer");
    assert_eq!(target.ask(5), "5");
    target.assert_footprint(&before);
}

#[test]
fn a_damaged_or_newer_journal_is_an_error_and_never_a_crash() {
    let fixture = Fixture::c(PLAIN);
    let mut target = fixture.start();
    let before = target.footprint();
    target.attach(fixture.patch(1)).ok();
    let (memory, journal) = (memory(&target), start_of(&target, "hotfix:journal"));
    with_flipped(&memory, journal, 1, || drop(target.detach().exits(1).says("damaged")));
    with_flipped(&memory, journal + 8, 0x40, || drop(target.detach().exits(1).says("format 65")));
    for offset in (0..96).step_by(3) {
        let status = || assert!([0, 1].contains(&hotfix("status").on(&target).run().code), "at {offset}");
        with_flipped(&memory, journal + offset, 0xff, status);
    }
    assert_eq!(target.ask(5), "6");
    target.detach().ok();
    target.assert_footprint(&before);
}

#[test]
fn code_that_another_tool_has_changed_is_left_alone() {
    let fixture = Fixture::c(PLAIN);
    let mut target = fixture.start();
    let before = target.footprint();
    let symbol = sh(fixture.home(), "nm target | grep ' answer$' | cut -d ' ' -f 1");
    let entry = start_of(&target, "/target") + u64::from_str_radix(symbol.trim(), 16).unwrap();
    let memory = memory(&target);
    with_flipped(&memory, entry, 0x84, || drop(target.attach(fixture.patch(1)).exits(3).says("breakpoint")));
    assert!(!target.proc("maps").contains("hotfix"), "a refusal leaves no trace");
    target.attach(fixture.patch(1)).ok();
    with_flipped(&memory, entry, 0x84, || drop(target.detach().exits(1).says("breakpoint")));
    target.detach().ok();
    assert_eq!(target.ask(5), "5");
    target.assert_footprint(&before);
}

#[test]
fn a_library_that_is_unloaded_takes_its_patches_with_it() {
    let fixture = Fixture::c(
        r#"//: prepare cc -g -O2 -shared -fPIC -DFIX=0 -DPLUGIN ../src/case.c -o plugin.so
           #if FIX || defined PLUGIN
           long version(void) { return 1 + FIX; }
           #else
           #include <dlfcn.h>
           static void *plugin;
           long answer(long x)
           {
               if (x && plugin)
                   dlclose(plugin), plugin = 0;
               if (x == 1)
                   plugin = dlopen("./plugin.so", RTLD_NOW);
               return plugin ? ((long (*)(void))dlsym(plugin, "version"))() : 0;
           }
           #endif"#,
    );
    let mut target = fixture.start();
    assert_eq!(target.ask(1), "1");
    for reload in [1, 2] {
        target.attach(fixture.patch(1)).ok();
        assert_eq!(target.ask(0), "2");
        assert_eq!(target.ask(reload), (2 - reload).to_string());
        assert!(states(&target).is_empty());
    }
    target.detach().ok();
}
