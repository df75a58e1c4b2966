// The static is initialised already, so its new closure would never run.
//: ask 1 => 31
//: refuse naming --keep-values
use std::sync::OnceLock;

static LIMITS: OnceLock<Vec<i64>> = OnceLock::new();

#[inline(never)]
fn answer(x: i64) -> i64 {
    x + LIMITS.get_or_init(|| vec![if cfg!(fix) { 40 } else { 30 }; 3])[0]
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(line.unwrap().parse().unwrap()));
    }
}
