// The entry that changes lies beyond one whose address other code takes.
//: flags -O -C codegen-units=1
//: ask 6 => 700 g
//: attach
//: ask 6 => 701 G
use std::hint::black_box;

const PRICES: [u32; 8] = [100, 200, 300, 400, 500, 600, 700 + cfg!(fix) as u32, 800];
const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", if cfg!(fix) { "G" } else { "g" }, "h"];

#[inline(never)]
fn price(x: usize) -> u32 {
    PRICES[x % 8]
}

#[inline(never)]
fn name(x: usize) -> &'static str {
    NAMES[x % 8]
}

#[inline(never)]
fn inside() {
    black_box(&PRICES[2..]);
    black_box(&NAMES[1..]);
}

fn main() {
    inside();
    println!("ready");
    for line in std::io::stdin().lines() {
        let x = line.unwrap().parse().unwrap();
        println!("{} {}", black_box(price as fn(usize) -> u32)(x), black_box(name as fn(usize) -> &'static str)(x));
    }
}
