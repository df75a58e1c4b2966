// Closures that swap their bodies look just like closures that trade places, and the process holds them.
//: ask 5 => 15105
//: refuse naming closure position
use std::hint::black_box;

#[inline(never)]
fn steps() -> Vec<Box<dyn Fn(i64) -> i64>> {
    vec![Box::new(|x| if cfg!(fix) { x + 100 } else { x * 3 }), Box::new(|x| if cfg!(fix) { x * 3 } else { x + 100 })]
}

fn main() {
    let steps = black_box(steps());
    println!("ready");
    for line in std::io::stdin().lines() {
        let x = line.unwrap().parse().unwrap();
        println!("{}", 1000 * steps[0](x) + steps[1](x));
    }
}
