//! Libraries inside a built patch, and names that one patch offers to others.

mod common;

use common::{Fixture, Form, Target, hotfix, sh};
use std::path::{Path, PathBuf};

/// The target has version 1 of this library. Each version counts its own calls.
const LIBRARY: &str = r#"#define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdlib.h>
    #include <unistd.h>
    STORAGE long calls;
    static long base;
    __attribute__((constructor)) static void prepare(void) { base = atol("100"); }
    long version(void) { return VERSION; }
    long count(void) { return base * version() + ++calls; }
    long has_file(void) { Dl_info own; return dladdr(&base, &own) && access(own.dli_fname, R_OK) == 0; }"#;

struct Setting {
    fixture: Fixture,
    libraries: tempfile::TempDir,
}

impl Setting {
    fn new(storage: &str) -> Self {
        let libraries = tempfile::tempdir().unwrap();
        std::fs::write(libraries.path().join("count.c"), LIBRARY).unwrap();
        let build = "cc -O2 -shared -fPIC -Wl,-soname,libcount.so count.c -DVERSION=$v -o $v/libcount.so";
        sh(&libraries, &format!("for v in 1 2; do mkdir $v; {build} -DSTORAGE={storage}; done"));
        let fixture = Fixture::c(&format!(
            "//: libs -L{0}/1 -lcount -Wl,-rpath,{0}/1
            long count(void), has_file(void);
            #ifndef PART
            __attribute__((noipa)) long old_count(void) {{ return count(); }}
            #endif
            long old_count(void);
            long answer(long x) {{ return x == 0 ? old_count() : x == 1 ? count() + 1000 * FIX : has_file(); }}",
            libraries.path().display()
        ));
        Self { fixture, libraries }
    }

    fn build(&self, option: &str) -> (common::Outcome, PathBuf) {
        let (fixture, built) = (&self.fixture, self.fixture.folder().join("built.so"));
        let command = hotfix("build").arg(fixture.old()).arg(fixture.build(1, Form::Part)).arg("-o").arg(&built);
        (command.arg(option).arg(self.libraries.path().join("2/libcount.so")).run(), built)
    }

    /// Attaches with the library's file gone, and sees that the two versions stay apart.
    fn attach(&self, option: &str) -> (Target, PathBuf) {
        let (outcome, built) = self.build(option);
        outcome.ok();
        sh(&self.libraries, "rm -r 2");
        let mut target = self.fixture.start();
        assert_eq!(target.ask(1), "101");
        target.attach(&built).ok();
        assert_eq!([1, 1, 0].map(|x| target.ask(x)), ["1201", "1202", "102"]);
        (target, built)
    }
}

fn unpacked_file(target: &Target) -> Option<PathBuf> {
    target.proc("maps").split_whitespace().find(|word| word.contains("hotfix-unpacked")).map(Into::into)
}

#[test]
fn a_bundled_library_loads_from_memory_beside_another_version() {
    let setting = Setting::new("");
    let (mut target, _) = setting.attach("--bundle");
    assert_eq!(unpacked_file(&target), None);
    target.detach().ok();
    assert_eq!(target.ask(1), "103");
}

#[test]
fn an_unpacked_library_has_a_file_for_as_long_as_the_patch_is_attached() {
    let setting = Setting::new("__thread");
    let (mut target, built) = setting.attach("--unpack");
    let folder = unpacked_file(&target).unwrap().parent().unwrap().to_owned();
    for _ in 0..2 {
        assert_eq!(target.ask(2), "1");
        target.detach().ok();
        assert!(!folder.exists());
        target.attach(&built).ok();
    }
    target.detach().ok();
    assert_eq!(target.ask(1), "103");
}

#[test]
fn a_library_that_needs_the_systems_loader_is_not_bundled() {
    Setting::new("__thread").build("--bundle").0.exits(1).says("thread-local").says("--unpack");
}

#[test]
fn an_exception_leaves_a_bundled_library() {
    let library = tempfile::tempdir().unwrap();
    sh(&library, r#"echo 'void fail(long x) { throw x + 1; }' | g++ -shared -fPIC -xc++ - -o libfail.so"#);
    let source = r#"void fail(long x);
        extern "C" long answer(long x) { try { if (FIX) fail(x); throw x; } catch (long caught) { return caught; } }"#;
    let fixture = Fixture::new(source, "cc");
    let built = build(&fixture, 1, "built.so", &["--bundle", library.path().join("libfail.so").to_str().unwrap()]);
    let mut target = fixture.start();
    target.attach(built).ok();
    assert_eq!(target.ask(5), "6");
}

#[test]
fn a_bundled_library_uses_the_c_library_of_a_static_program() {
    let library = tempfile::tempdir().unwrap();
    let source =
        "long digits(long x) { char text[32]; __builtin_sprintf(text, \"%ld\", x); return __builtin_strlen(text); }";
    sh(&library, &format!("echo '{source}' | cc -shared -fPIC -xc - -o libdigits.so"));
    let fixture = Fixture::c(
        "//: link -static
        #include <stdio.h>
        long digits(long x);
        char text[32];
        long answer(long x) { return FIX ? digits(x) : -sprintf(text, \"%ld\", x); }",
    );
    let built = build(&fixture, 1, "built.so", &["--bundle", library.path().join("libdigits.so").to_str().unwrap()]);
    let mut target = fixture.start();
    target.attach(built).ok();
    assert_eq!(target.ask(1234), "4");
}

fn build(fixture: &Fixture, fix: u32, name: &str, options: &[&str]) -> PathBuf {
    let built = fixture.folder().join(name);
    hotfix("build")
        .arg(fixture.old())
        .arg(fixture.build(fix, Form::Part))
        .arg("-o")
        .arg(&built)
        .args(options)
        .run()
        .ok();
    built
}

#[test]
fn only_exported_names_are_seen_and_their_patch_stays_while_they_are_used() {
    let fixture = Fixture::c(
        "long helper(void), first(void), second(void);
        #if FIX == 1
        __attribute__((noipa)) long helper(void) { return 7; }
        long first(void) { return helper(); }
        #elif FIX == 2
        long second(void) { return 10 * helper(); }
        #else
        volatile long zero;
        __attribute__((noipa)) long first(void) { return zero; }
        __attribute__((noipa)) long second(void) { return zero; }
        long answer(long x) { return first() + second(); }
        #endif",
    );
    let (mut target, user) = (fixture.start(), fixture.build(2, Form::Part));
    let detach = |target: &Target, patch: &Path| hotfix("detach").on(target).arg(patch.file_name().unwrap()).run();
    target.attach(build(&fixture, 1, "provider.so", &[])).ok();
    target.attach(&user).exits(3).says("helper");
    let provider = build(&fixture, 1, "provider.so", &["--export", "helper"]);
    target.attach(&provider).ok();
    target.attach(&user).ok();
    assert_eq!(target.ask(0), "77");
    detach(&target, &provider).exits(3).says("patch.so");
    detach(&target, &user).ok();
    detach(&target, &provider).ok();
    assert_eq!(target.ask(0), "0");
}
