// A table's entries have the shape of a `Location`, and a format's text follows a NUL.
//: flags -O -C codegen-units=1
//: ask 1 => 20     1 is the number that was asked for
//: attach
//: ask 1 => 21     1 is the number that was asked for, at last
use std::hint::black_box;

const MARKS: [(&str, u32, u32); 2] = [("a.rs", 10, 5), ("b.rs", 20 + cfg!(fix) as u32, 5)];

#[inline(never)]
fn line(x: usize) -> u32 {
    black_box(&MARKS)[x % 2].1
}

#[inline(never)]
fn text(x: usize) -> String {
    #[cfg(not(fix))]
    return format!("{x:5} is the number that was asked for");
    #[cfg(fix)]
    return format!("{x:5} is the number that was asked for, at last");
}

fn main() {
    println!("ready");
    for question in std::io::stdin().lines() {
        let x = question.unwrap().parse().unwrap();
        println!("{} {}", black_box(line as fn(usize) -> u32)(x), black_box(text as fn(usize) -> String)(x));
    }
}
