//! Seeded random functions, which optimisers are free to rearrange: every value is shown right, or as unknown.

use crate::common::Fixture;
use crate::during;
use serde_json::{Value, json};

const FUNCTIONS: usize = 40;

/// A type, and a value of it in which `#` stands for a small number: as source, and as JSON.
type Sample = [&'static str; 3];

struct Language {
    extension: &'static str,
    prelude: &'static str,
    samples: &'static [Sample],
    /// Templates, in which capitals stand for parts.
    function: &'static str,
    parameter: &'static str,
    /// What a body may do with its parameter P. Q is another of the same type, or P again.
    uses: &'static [&'static str],
    opaque: &'static str,
    main: &'static str,
}

const C: Language = Language {
    extension: "c",
    prelude: "struct ii { int a, b; }; struct lf { long a; float b; }; struct dd { double a, b; };
              struct big { long a, b, c; }; static volatile long sink;
              __attribute__((noinline)) void use(void *it) { __asm__ volatile(\"\" :: \"r\"(it) : \"memory\"); }
              static void *escape(void *it) { use(it); return it; }
              #define HIDE(T, ...) ({ T it = __VA_ARGS__; use(&it); it; })\n",
    samples: &[
        ["long", "#", "#"],
        ["short", "-#", "-#"],
        ["double", "#.5", "#.5"],
        ["float", "#.25", "#.25"],
        ["char *", "\"s#\"", "\"s#\""],
        ["struct ii", "(struct ii){#, -#}", r#"{"a":#,"b":-#}"#],
        ["struct lf", "(struct lf){#, #.5}", r#"{"a":#,"b":#.5}"#],
        ["struct dd", "(struct dd){#.5, 1.5}", r#"{"a":#.5,"b":1.5}"#],
        ["struct big", "(struct big){#, 2, 3}", r#"{"a":#,"b":2,"c":3}"#],
        ["struct ii *", "escape(&(struct ii){#, 7})", r#"{"a":#,"b":7}"#],
    ],
    function: "__attribute__((noinline)) SCOPE TYPE NAME(PARAMETERS) { sink++; BODY return RESULT; }\n",
    parameter: "TYPE NAME",
    uses: &[
        "",
        "use(&P);",
        "{ __auto_type c = P; use(&c); }",
        "if (sink == 1) use(&P);",
        "if (sink & 1) P = Q; use(&P);",
    ],
    opaque: "HIDE(TYPE, VALUE)",
    main: "long answer(long x) { CALLS return 0; }",
};

const RUST: Language = Language {
    extension: "rs",
    prelude: "#![allow(warnings)] use std::hint::black_box as hide;
              #[derive(Clone, Copy)] pub struct Mixed { a: u8, b: f32, c: u16 }\n",
    samples: &[
        ["i64", "-#", "-#"],
        ["u8", "#", "#"],
        ["u128", "#", "#"],
        ["f64", "#.5", "#.5"],
        ["bool", "true", "true"],
        ["&'static str", "\"s#\"", "\"s#\""],
        ["(i32, f32)", "(#, #.5)", "[#,#.5]"],
        ["(u8, u64)", "(#, 9)", "[#,9]"],
        ["(u16, u16, u16)", "(#, 2, 3)", "[#,2,3]"],
        ["(u64, u64, u64)", "(#, 2, 3)", "[#,2,3]"],
        ["[u32; 3]", "[#, 2, 3]", "[#,2,3]"],
        ["[u32; 1]", "[#]", "[#]"],
        ["Mixed", "Mixed { a: #, b: 1.5, c: 3 }", r#"{"a":#,"b":1.5,"c":3}"#],
        ["Option<u32>", "Some(#)", r#"{"Some":#}"#],
        ["Option<f64>", "Some(#.5)", r#"{"Some":#.5}"#],
        ["Option<&'static u16>", "Some(&#)", r#"{"Some":#}"#],
        ["Option<(u8, u8)>", "Some((#, 1))", r#"{"Some":[#,1]}"#],
        ["Result<u32, u32>", "Err(#)", r#"{"Err":#}"#],
        ["Result<u32, u8>", "Ok(#)", r#"{"Ok":#}"#],
        ["Result<u64, f64>", "Err(#.5)", r#"{"Err":#.5}"#],
        ["Result<i32, f32>", "Ok(#)", r#"{"Ok":#}"#],
        ["Result<&'static str, u64>", "Err(#)", r#"{"Err":#}"#],
    ],
    function: "#[inline(never)] fn NAME(PARAMETERS) -> TYPE { hide(0); BODY RESULT }\n",
    parameter: "mut NAME: TYPE",
    uses: &["", "hide(&mut P);", "hide(P);", "if hide(false) { hide(P); }", "if hide(true) { P = Q; } hide(P);"],
    opaque: "hide::<TYPE>(VALUE)",
    main: "fn main() { println!(\"ready\"); for _ in std::io::stdin().lines() { CALLS println!(\"0\"); } }",
};

/// A program, and for each function its arguments and result.
fn generate(language: &Language, random: &mut fastrand::Rng) -> (String, Vec<Value>) {
    let (mut source, mut calls, mut truths) = (language.prelude.to_string(), String::new(), Vec::new());
    for index in 0..FUNCTIONS {
        let count = random.usize(2..11);
        let mut pick = || {
            let (sample, number) = (language.samples[random.usize(..language.samples.len())], random.u8(1..100));
            let [ty, value, json] = sample.map(|text| text.replace('#', &number.to_string()));
            let hidden = language.opaque.replace("TYPE", &ty).replace("VALUE", &value);
            // The address of a literal inside a macro's block would not outlive it.
            let is_plain = random.u8(..5) == 0 || value.starts_with("escape");
            (ty, if is_plain { value } else { hidden }, serde_json::from_str::<Value>(&json).unwrap())
        };
        let (parameters, (ty, result, returned)) = (Vec::from_iter((1..count).map(|_| pick())), pick());
        let (mut declared, mut body, mut args) = (Vec::new(), String::new(), json!({}));
        for (place, (ty, _, truth)) in parameters.iter().enumerate() {
            let (name, twin) = (format!("p{place}"), parameters.iter().position(|other| other.0 == *ty).unwrap());
            declared.push(language.parameter.replace("TYPE", ty).replace("NAME", &name));
            body += &language.uses[random.usize(..language.uses.len())]
                .replace('P', &name)
                .replace('Q', &format!("p{twin}"));
            args[name] = truth.clone();
        }
        let (ty, result, returned) =
            if result.starts_with("escape") { ("long".into(), "1".into(), json!(1)) } else { (ty, result, returned) };
        let parts = [
            ("SCOPE", ["", "static"][index % 2]),
            ("NAME", &format!("made{index}")),
            ("PARAMETERS", &declared.join(", ")),
            ("TYPE", &ty),
            ("BODY", &body),
            ("RESULT", &result),
        ];
        source += &parts.iter().fold(language.function.into(), |text: String, (key, part)| text.replace(key, part));
        let call = format!("made{index}({})", Vec::from_iter(parameters.into_iter().map(|it| it.1)).join(", "));
        calls += &if random.u8(..4) == 0 { call } else { language.opaque.replace("TYPE", &ty).replace("VALUE", &call) };
        calls += ";\n";
        truths.push(json!({"args": args, "return": returned}));
    }
    (source + &language.main.replace("CALLS", &calls), truths)
}

/// Whether all that is `shown` agrees with `truth`. Counts the scalars that it knows, and those that there are.
fn agrees(shown: &Value, truth: &Value, counts: &mut [usize; 2]) -> bool {
    let is_unknown = *shown == json!({"unknown": true});
    let mut part = |shown_part, truth| agrees(if is_unknown { shown } else { shown_part }, truth, counts);
    match truth {
        Value::Object(fields) => fields.iter().all(|(name, truth)| part(&shown[name], truth)),
        Value::Array(items) => items.iter().enumerate().all(|(index, truth)| part(&shown[index], truth)),
        _ => {
            *counts = [counts[0] + usize::from(!is_unknown), counts[1] + 1];
            is_unknown || shown == truth
        }
    }
}

fn check(language: &Language, settings: &str, least_percent: usize) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (source, truths) = generate(language, &mut fastrand::Rng::with_seed(seed));
    let fixture = Fixture::new(&format!("{source}\n{settings}\n"), language.extension);
    let (calls, mut counts) = (during(&mut fixture.start(), "watch made* --json", 0).json(), [0; 2]);
    assert!(calls.len() > FUNCTIONS * 3 / 4, "{settings}: {} calls", calls.len());
    for call in &calls {
        let name = call["function"].as_str().unwrap().rsplit("::").next().unwrap();
        let truth = &truths[name["made".len()..].parse::<usize>().unwrap()];
        let definition = source.lines().find(|line| line.contains(&format!("{name}("))).unwrap();
        assert!(agrees(call, truth, &mut counts), "{settings}\n{definition}\nshown: {call}\ntruth: {truth}");
    }
    assert!(100 * counts[0] >= least_percent * counts[1], "{settings}: only {counts:?} are known");
}

#[test]
fn gcc() {
    check(&C, "//: flags -O0", 100);
    check(&C, "//: flags -O2", 70);
    check(&C, "//: flags -O3 -flto", 50);
}

#[test]
#[ignore = "needs clang"]
fn clang() {
    check(&C, "//: cc clang\n//: flags -O0", 100);
    check(&C, "//: cc clang\n//: flags -O2", 40);
}

#[test]
fn rustc() {
    check(&RUST, "//: flags -Copt-level=0", 80);
    check(&RUST, "//: flags -O", 40);
}
