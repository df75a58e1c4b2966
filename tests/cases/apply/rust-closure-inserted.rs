// A new closure takes the number of the one that the process holds.
//: ask 5 => 1015
//: attach
//: ask 5 => 1115
use std::hint::black_box;

type Price = Box<dyn Fn(i64) -> i64>;

#[inline(never)]
fn pricing(base: i64) -> Vec<Price> {
    let mut all: Vec<Price> = Vec::new();
    #[cfg(fix)]
    all.push(Box::new(move |x| base * x));
    all.push(Box::new(move |x| base + 3 * x));
    all
}

#[inline(never)]
fn answer(held: &Price, x: i64) -> i64 {
    held(x) + if cfg!(fix) { pricing(black_box(20))[0](x) } else { 0 }
}

fn main() {
    let prices = pricing(black_box(1000));
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(black_box(&prices[0]), line.unwrap().parse().unwrap()));
    }
}
