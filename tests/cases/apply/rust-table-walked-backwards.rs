// Loops start at a table's end, or at its second entry.
//: flags -O -C codegen-units=1
//: ask 1 => w1 w2
//: attach
//: ask 1 => w1 w2
//: ask 38 => w38 w39
use std::hint::black_box;

macro_rules! words { ($($n:literal)*) => { [$(($n, concat!("w", $n))),*] } }
const WORDS: &[(u64, &str)] = &words!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39
);

#[inline(never)]
fn from_the_end(x: u64) -> &'static str {
    let last = black_box(WORDS.as_ptr().wrapping_add(39));
    // SAFETY: the questions are below 40.
    unsafe { (*last.sub(39 - x as usize * if cfg!(fix) { black_box(1) } else { 1 })).1 }
}

#[inline(never)]
fn after(x: u64) -> String {
    let found = WORDS[1..].iter().find(|entry| black_box(entry).0 > x).unwrap().1;
    format!("{} {found}", black_box(from_the_end as fn(u64) -> &'static str)(x))
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", black_box(after as fn(u64) -> String)(line.unwrap().parse().unwrap()));
    }
}
