//! The rules for types, through `hotfix check`, with each compiler and each form of DWARF.
//!
//! The files in tests/types hold the cases. Each begins `//= accept NAME` or `//= refuse NAME: WORDS`, where the
//! refusal must say each word, and goes on as any fixture does. `OLD(...)` is in the target only, and `NEW(...)` in
//! the patch only.

mod common;

use common::{Fixture, Form, hotfix};
use libtest_mimic::{Arguments, Trial};

const C_PRELUDE: &str = "
#if FIX
#define OLD(...)
#define NEW(...) __VA_ARGS__
#else
#define OLD(...) __VA_ARGS__
#define NEW(...)
#endif
#ifdef __clang__
#define KEEP __attribute__((noinline))
#else
#define KEEP __attribute__((noipa))
#endif
";

const RUST_PRELUDE: &str = "
#![allow(warnings)]
use std::hint::black_box;
const FIX: i64 = cfg!(fix) as i64;
fn main() { black_box(black_box(answer as fn(i64) -> i64)(1)); }
";

struct Language {
    extension: &'static str,
    cases: &'static str,
    prelude: &'static str,
    /// A name, and the settings of the fixture. Only the first needs no extra tool, and runs by default.
    toolchains: &'static [(&'static str, &'static str)],
}

const LANGUAGES: [Language; 3] = [
    Language {
        extension: "c",
        cases: include_str!("types/c.c"),
        prelude: C_PRELUDE,
        toolchains: &[
            ("gcc", ""),
            ("clang", "//: cc clang"),
            ("gcc4-clang5", "//: cc gcc -gdwarf-4\n//: patch-cc clang"),
            ("clang4-gcc5", "//: cc clang -gdwarf-4\n//: patch-cc gcc"),
            ("type-units", "//: cc gcc -fdebug-types-section"),
            ("lto", "//: cc gcc -flto -fno-inline -rdynamic"),
        ],
    },
    Language {
        extension: "cc",
        cases: include_str!("types/cpp.cc"),
        prelude: C_PRELUDE,
        toolchains: &[
            ("gcc", ""),
            ("clang", "//: cc clang++"),
            ("type-units", "//: cc g++ -gdwarf-4 -fdebug-types-section"),
        ],
    },
    Language {
        extension: "rs",
        cases: include_str!("types/rust.rs"),
        prelude: RUST_PRELUDE,
        toolchains: &[("rustc", "")],
    },
];

fn main() {
    let mut trials = Vec::new();
    for language in &LANGUAGES {
        for section in language.cases.split("\n//= ").skip(1) {
            let (title, source) = section.split_once('\n').unwrap();
            let (title, words) = title.split_once(':').unwrap_or((title, ""));
            let (verdict, name) = title.split_once(' ').unwrap();
            for (index, (toolchain, settings)) in language.toolchains.iter().enumerate() {
                let source = format!("{}{settings}\n{source}", language.prelude);
                let name = format!("{}/{verdict}/{name}/{toolchain}", language.extension);
                let trial = Trial::test(name, move || {
                    judge(&Fixture::new(&source, language.extension), language.extension, verdict, words);
                    Ok(())
                });
                trials.push(if index == 0 {
                    trial
                } else {
                    trial.with_kind("slow, or needs clang").with_ignored_flag(true)
                });
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn judge(fixture: &Fixture, extension: &str, verdict: &str, words: &str) {
    let forms = fixture.header.get("forms").unwrap_or(if extension == "rs" { "rebuild" } else { "unit rebuild" });
    for form in forms.split_whitespace() {
        let form = match form {
            "part" => Form::Part,
            "unit" => Form::Unit,
            _ => Form::Rebuild,
        };
        let outcome = hotfix("check").arg(fixture.old()).arg(fixture.build(1, form)).run();
        let outcome = outcome.exits(if verdict == "accept" { 0 } else { 3 });
        words.split_whitespace().fold(outcome, |outcome, word| outcome.says(word));
    }
}
