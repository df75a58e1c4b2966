// A type that had nothing to drop has an empty slot in its vtable, and live objects keep that vtable.
//: ask 1 => 1
//: refuse naming Session vtable --keep-values
use std::hint::black_box;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

static CLOSED: AtomicI64 = AtomicI64::new(0);

trait Job {
    fn id(&self) -> i64;
}

struct Session(i64);

impl Job for Session {
    fn id(&self) -> i64 {
        self.0
    }
}

#[cfg(fix)]
impl Drop for Session {
    fn drop(&mut self) {
        CLOSED.fetch_add(100, Relaxed);
    }
}

#[inline(never)]
fn open(id: i64) -> Box<dyn Job> {
    black_box(Box::new(Session(id)))
}

#[inline(never)]
fn answer(held: &mut Box<dyn Job>, x: i64) -> i64 {
    *held = open(x);
    held.id() + black_box(&CLOSED).load(Relaxed)
}

fn main() {
    let mut held = open(0);
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(&mut held, line.unwrap().parse().unwrap()));
    }
}
