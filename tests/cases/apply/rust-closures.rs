// A live boxed closure gets its new body, and a panic's backtrace passes through new code.
//: flags -O -C codegen-units=1
//: ask 5 => 1015 twice
//: attach
//: ask 5 => 1020 double
//: ask 0 => traced
use std::hint::black_box;

#[inline(never)]
fn pricing(base: i64) -> Vec<Box<dyn Fn(i64) -> i64>> {
    vec![Box::new(move |x| base - x), Box::new(move |x| base + x * if cfg!(fix) { 4 } else { 3 })]
}

#[inline(never)]
fn answer(prices: &[Box<dyn Fn(i64) -> i64>], x: i64) -> String {
    if cfg!(fix) && x == 0 {
        let trace = std::backtrace::Backtrace::force_capture().to_string();
        return if trace.contains("case::main") { "traced".into() } else { trace.replace('\n', " ") };
    }
    let words = ["never", "once", if cfg!(fix) { "double" } else { "twice" }];
    format!("{} {}", prices[1](x), words[x as usize % 3])
}

fn main() {
    let prices = black_box(pricing as fn(i64) -> Vec<Box<dyn Fn(i64) -> i64>>)(1000);
    let answer = black_box(answer as fn(&[Box<dyn Fn(i64) -> i64>], i64) -> String);
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(&prices, line.unwrap().parse().unwrap()));
    }
}
