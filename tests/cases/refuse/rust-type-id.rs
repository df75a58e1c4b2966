// Each build gets its own `-C metadata`, as after a change of the crate's version, and the map's keys are the old ids.
//: flags -O -C metadata=$OUT
//: refuse naming TypeId Price
//: ask 5 => 12
use std::any::{Any, TypeId};
use std::collections::HashMap;

struct Price(i64);

#[inline(never)]
fn answer(values: &HashMap<TypeId, Box<dyn Any>>, x: i64) -> i64 {
    let price = values.get(&TypeId::of::<Price>()).and_then(|value| value.downcast_ref::<Price>());
    price.map_or(-1, |price| price.0 + x + cfg!(fix) as i64)
}

#[inline(never)]
fn values() -> HashMap<TypeId, Box<dyn Any>> {
    HashMap::from([(TypeId::of::<Price>(), Box::new(Price(7)) as _)])
}

fn main() {
    let values = values();
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(&values, line.unwrap().parse().unwrap()));
    }
}
