// The static is initialised already, so its new closure would never run.
//: ask 1 => 31
//: refuse naming --keep-values
use std::sync::LazyLock;

static LIMITS: LazyLock<Vec<i64>> = LazyLock::new(|| vec![if cfg!(fix) { 40 } else { 30 }; 3]);

#[inline(never)]
fn answer(x: i64) -> i64 {
    x + LIMITS[0]
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(line.unwrap().parse().unwrap()));
    }
}
