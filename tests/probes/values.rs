//! What `watch` shows of each kind of value, and what `--when` makes of it.

use crate::common::{Fixture, Outcome, Target};
use crate::{column, during, run};
use serde_json::{Value, json};

const C: &str = include_str!("targets/values.c");
const CPP: &str = include_str!("targets/values.cc");
const RUST: &str = include_str!("targets/values.rs");

fn built(source: &str, extension: &str, settings: &str) -> (Fixture, Target) {
    let fixture = Fixture::new(&format!("{source}\n{settings}\n"), extension);
    let target = fixture.start();
    (fixture, target)
}

/// The arguments and the result of each call of `function`.
fn calls(outcome: &Outcome, function: &str) -> Vec<(Value, Value)> {
    let is_it = |line: &Value| line["function"].as_str().unwrap().contains(function);
    outcome.json().into_iter().filter(is_it).map(|line| (line["args"].clone(), line["return"].clone())).collect()
}

fn check_c(settings: &str) {
    let (_fixture, mut target) = built(C, "c", settings);
    let seen = during(&mut target, "watch --json --depth 2 scalars stacked mirror copy cost greet shrunk", 10);
    let ada = json!({"name": "Ada", "code": "ABCD", "vip": 1, "debt": -3});
    let order = |price| json!({"price": price, "side": "SELL", "customer": ada, "sizes": [1, 2, 3]});
    let scalars =
        json!({"tiny": -1, "small": 65535, "big": i64::MIN, "flag": true, "f": 1.5, "d": -2.25, "side": "SELL"});
    assert_eq!(calls(&seen, "scalars"), [(scalars, json!(-7))]);
    let stacked =
        json!({"a": 1, "b": 2, "c": 3, "d": 4, "e": 5, "f": 6, "g": 7, "h": 8.5, "order": order(120), "i": -9});
    assert_eq!(calls(&seen, "stacked"), [(stacked, json!(0.5))]);
    let point = |x| json!({"x": x, "y": 2.5, "z": 3.5});
    assert_eq!(calls(&seen, "mirror"), [(json!({"point": point(1)}), point(-1))]);
    assert_eq!(calls(&seen, "copy"), [(json!({"order": order(120), "price": 5}), order(5))]);

    let orders = Vec::from_iter(calls(&seen, "cost").into_iter().map(|(args, _)| args["order"].clone()));
    assert_eq!(orders[..2], [Value::Null, json!({"bad_pointer": "0x8"})]);
    let texts = Vec::from_iter(calls(&seen, "greet").into_iter().map(|(args, _)| args["text"].clone()));
    assert!(texts[0] == "edge" && texts[1]["bad_pointer"].is_string() && texts[2].is_null(), "{texts:?}");
    assert_eq!(texts[4..], [json!({"starts_with": "a".repeat(128)}), json!("before"), json!("after")]);

    // The optimiser may drop or fold any of these, but none may be wrong.
    let (args, result) = &calls(&seen, "shrunk")[0];
    let is = |value: &Value, truth: Value| *value == truth || *value == json!({"unknown": true});
    assert!(
        is(&args["unused"], json!(11)) && is(&args["factor"], json!(3)) && is(&args["order"], order(120)),
        "{args}"
    );
    assert!(args["x"] == 10 && is(result, json!(370)), "{args} {result}");
}

#[test]
fn c_values_from_gcc() {
    _ = ["-O0", "-O2", "-O3 -gsplit-dwarf", "-O2 -gdwarf-4 -no-pie -fno-pic", "-Os -static"]
        .map(|flags| check_c(&format!("//: flags {flags}")));
}

#[test]
#[ignore = "needs clang and musl-tools"]
fn c_values_from_clang_and_under_musl() {
    _ = [
        "//: cc clang\n//: flags -O0",
        "//: cc clang\n//: flags -O1",
        "//: cc clang\n//: flags -O2 -gdwarf-4",
        "//: cc musl-gcc",
    ]
    .map(check_c);
}

fn check_cpp(settings: &str) {
    let (_fixture, mut target) = built(CPP, "cc", settings);
    let name = "a name that is too long to be kept inside the string";
    let seen = during(&mut target, "watch --json Cart::label twice", 21);
    let args = json!({"this": {"name": name, "prices": [3, 4]}, "prefix": "dear ", "view": "view", "side": "Sell"});
    assert_eq!(calls(&seen, "shop::Cart::label"), [(args, json!(format!("dear {name}")))]);
    assert_eq!(calls(&seen, "twice"), [(json!({"value": 21}), json!(42)), (json!({"value": 0.25}), json!(0.5))]);
    let condition =
        format!(r#"prefix == "dear " && this.name != "a" && side == Side::Sell && return == "dear {name}""#);
    assert_eq!(during(&mut target, &format!("watch --json label --when '{condition}'"), 1).json().len(), 1);
    run(&target, "get shop::cart.name").ok().says(name);
}

#[test]
fn cpp_values_from_gcc() {
    _ = ["//: flags -O0", "//: flags -O2"].map(check_cpp);
}

#[test]
#[ignore = "needs clang"]
fn cpp_values_from_clang() {
    check_cpp("//: cc clang++\n//: flags -O0\n//: link -std=c++17");
}

#[test]
fn rust_values_with_and_without_optimisation() {
    for flags in ["-Copt-level=0", "-O"] {
        let (_fixture, mut target) = built(RUST, "rs", &format!("//: flags {flags}"));
        let seen = during(&mut target, "watch --json case::text options halve pair packed triple constant", 4);
        let text = json!({"name": "née", "owned": "own", "sizes": [1, 2], "list": ["p"], "letter": "修", "flag": true});
        assert_eq!(calls(&seen, "text"), [(text, json!("ownnée"))], "{flags}");
        let options = [json!("Dot"), json!({"Circle": {"radius": 2}}), json!({"Label": "tag"})].map(|shape| {
            let point = json!({"x": -1, "y": 2.5});
            let args =
                json!({"some": {"Some": 7}, "none": "None", "word": {"Some": "word"}, "point": point, "shape": shape});
            (args, json!({"Some": 2}))
        });
        assert_eq!(calls(&seen, "options"), options, "{flags}");
        let results = ["halve", "pair", "packed", "triple"].map(|function| calls(&seen, function).remove(0).1);
        assert_eq!(results, [json!({"Ok": [2, 0.5]}), json!([4, 1.5]), json!([4, 2, 3]), json!([4, 2, 3])], "{flags}");
        let (args, result) = calls(&seen, "constant").remove(0);
        let expected =
            if flags == "-O" { [json!({"unknown": true}), json!({"unknown": true})] } else { [json!(9), json!(42)] };
        assert_eq!((&args["n"], [args["unused"].clone(), result]), (&json!(4), expected));

        let odd = during(&mut target, "watch --json halve --when 'return == Err'", 5);
        assert_eq!(column(&odd, "/return"), json!([{"Err": "5 is odd"}]));
        let labels = "watch --json options --when 'shape == Label && none == None && point.y > 2'";
        assert_eq!(column(&during(&mut target, labels, 4), "/args/shape"), json!([{"Label": "tag"}]));
        let running = crate::start(&target, "watch halve");
        assert_eq!([target.ask(-1), target.ask(2)], ["None", "Some(Ok((1, 0.5)))"]);
        crate::interrupt(running)
            .says("case::halve(n=-1)  left by an exception")
            .says("case::halve(n=2) = Ok((1, 0.5))");
        run(&target, "get LIMITS").ok().says("case::LIMITS = [Some(3), None]");
    }
}

#[test]
fn conditions_pick_calls_by_arguments_fields_and_results() {
    let (_fixture, mut target) = built(C, "c", "");
    for (condition, quantities) in [
        ("quantity >= 4", json!([4, 5])),
        ("order.price > 150", json!([4, 5])),
        ("order->price != 200", json!([3, 5])),
        ("!order || order.side == BUY", json!([1, 4])),
        (r#"order.customer.name == "Ada" && order.customer.debt < -2"#, json!([3, 4])),
        (r#"order.customer.code == "ABCD" && order.sizes[2] == 0 && quantity != 3"#, json!([4])),
        ("return < 0 && quantity == 2 || return == 1250", json!([2, 5])),
        ("ns > 1h", json!([])),
    ] {
        let seen = during(&mut target, &format!("watch --json cost --when '{condition}'"), 0);
        assert_eq!(column(&seen, "/args/quantity"), quantities, "{condition}");
    }
    let seen =
        during(&mut target, "watch --json copy --when 'return.price == 5' --show order.customer.name,return.side", 0);
    assert_eq!(column(&seen, "/args"), json!([{"order.customer.name": "Ada", "return.side": "SELL"}]));
    assert_eq!(during(&mut target, "watch --json stacked --when 'order.price == 120 && i < 0'", 0).json().len(), 1);
}

#[test]
fn mistakes_are_named_and_touch_nothing() {
    let (_fixture, target) = built(C, "c", "");
    for (command, exit, message) in [
        ("watch cots", 1, "did you mean `cost`?"),
        ("watch always", 1, "is inlined into answer"),
        ("watch memcpy", 1, "*memcpy_*"),
        ("watch cost --when 'order.prise > 1'", 1, "did you mean `price`?"),
        ("watch cost --when 'amount > 1'", 1, "there are order, quantity, return, ns"),
        ("watch cost --when 'order.side == HOLD'", 1, "there are BUY, SELL"),
        ("watch cost --when 'quantity = 1'", 2, "write `==`"),
        ("watch shrunk --when 'unused > 1'", 1, "the optimiser"),
        ("stack cost --when 'ns > 1ms'", 1, "not known at a call's entry"),
        ("monitor '*' --module libc", 1, "narrow the pattern"),
        ("get mine", 1, "thread-local"),
        ("get frist", 1, "no variable called `frist`"),
        ("get 'grid[2]'", 1, "only 2 elements"),
    ] {
        run(&target, command).exits(exit).says(message);
    }
    assert!(!target.proc("maps").contains("hotfix:"));
    run(&target, "watch sometimes --for 1ms").ok().says("`sometimes` is inlined into answer");
}

#[test]
fn text_from_the_target_cannot_control_a_terminal() {
    let (_fixture, mut target) = built(C, "c", "");
    let text = during(&mut target, "watch greet", 0).says(r#"greet(text="\u{1b}[2J\u{9b}6n\n") = "bye""#);
    let json = during(&mut target, "watch greet --json", 0);
    assert_eq!(column(&json, "/args/text")[3], "\x1b[2J\u{9b}6n\n");
    assert!((text.stdout + &json.stdout).chars().all(|c| c == '\n' || !c.is_control()));
}

#[test]
fn get_reads_globals_statics_and_their_parts() {
    let (_fixture, mut target) = built(C, "c", "");
    (0..3).for_each(|_| _ = target.ask(0));
    let values = run(&target, "get --json asked grid 'orders[0].customer.debt' 'str(opaque)' 'orders[1].price'").ok();
    assert_eq!(column(&values, "/value"), json!([3, [[1, 2], [3, 4]], -3, "hidden", {"bad_pointer": "0x0"}]));
    run(&target, "get first").ok().says(r#"first = {price=120, side=SELL, customer=&{name="Ada", code="ABCD", vip=1"#);
    run(&target, "get first --depth 0").ok().says("customer=0x");
}
