// Two types share one method's code, so live objects of both would get the fix that is meant for one.
//: refuse naming price
use std::hint::black_box;

trait Pricing {
    fn price(&self, x: i64) -> i64;
}

struct Retail(i64);
struct Wholesale(i64);

impl Pricing for Retail {
    fn price(&self, x: i64) -> i64 {
        self.0 * x + if cfg!(fix) { 7 } else { 5 }
    }
}

impl Pricing for Wholesale {
    fn price(&self, x: i64) -> i64 {
        self.0 * x + 5
    }
}

#[inline(never)]
fn all() -> Vec<Box<dyn Pricing>> {
    vec![Box::new(Retail(3)), Box::new(Wholesale(2))]
}

fn main() {
    let all = black_box(all());
    println!("ready");
    for line in std::io::stdin().lines() {
        let x = line.unwrap().parse().unwrap();
        println!("{} {}", all[0].price(x), all[1].price(x));
    }
}
