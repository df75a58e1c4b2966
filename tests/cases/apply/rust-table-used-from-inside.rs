// Other code takes the addresses of entries, so the tables seem to end there.
//: flags -O -C codegen-units=1
//: ask 30 => 0 w30 30000
//: attach
//: ask 30 => 1 w30 30000
//: ask 39 => 1 w39 39000
//: ask 0 => 1 w0 0
use std::hint::black_box;

macro_rules! words { ($($n:literal)*) => { [$((concat!("w", $n), [$n, 1].as_slice())),*] } }
const WORDS: [(&str, &[u16]); 40] = words!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39
);
const NUMBERS: [u32; 4000] = {
    let (mut all, mut n) = ([0; 4000], 0);
    while n < 4000 {
        all[n] = 10 * n as u32;
        n += 1;
    }
    all
};

#[inline(never)]
fn answer(x: usize) -> String {
    let (word, numbers) = WORDS[x];
    format!("{} {word} {}", cfg!(fix) as u8, NUMBERS[100 * numbers[0] as usize])
}

#[inline(never)]
fn inside() {
    black_box((&WORDS[2], &WORDS[5..]));
    black_box(&NUMBERS[3..]);
}

fn main() {
    inside();
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", black_box(answer as fn(usize) -> String)(line.unwrap().parse().unwrap()));
    }
}
