// Each build gets its own `-C metadata`, as after a change of the crate's version, and so its own TypeIds.
//: flags -O -C metadata=$OUT
//: ask 5 => 12
//: refuse --only case::answer naming TypeId Price
//: attach
//: ask 5 => 13
use std::any::Any;

struct Price(i64);
struct Count(i64);

#[inline(never)]
fn answer(values: &[Box<dyn Any>], x: i64) -> i64 {
    let price = values.iter().find_map(|value| value.downcast_ref::<Price>());
    price.map_or(-1, |price| price.0 + x + cfg!(fix) as i64)
}

fn main() {
    let values: Vec<Box<dyn Any>> = std::hint::black_box(vec![Box::new(Count(1)), Box::new(Price(7))]);
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(&values, line.unwrap().parse().unwrap()));
    }
}
