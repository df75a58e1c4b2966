// `total` only passes the table on, and the entry that changes lies beyond one whose address other code takes.
//: flags -O -C codegen-units=1
//: ask 0 => 3600
//: attach
//: ask 0 => 3601
use std::hint::black_box;

const PRICES: [u32; 8] = [100, 200, 300, 400, 500, 600, 700 + cfg!(fix) as u32, 800];

#[inline(never)]
fn total() -> u32 {
    black_box(&PRICES[..]).iter().sum()
}

#[inline(never)]
fn inside() {
    black_box(&PRICES[2..]);
}

fn main() {
    inside();
    println!("ready");
    for _ in std::io::stdin().lines() {
        println!("{}", black_box(total as fn() -> u32)());
    }
}
