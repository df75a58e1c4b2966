// LLVM splits a private static into `TOTALS.0` and `TOTALS.1`: the fields in use, which differ between the builds.
//: ask 5 => 1005
//: refuse naming TOTALS
static mut TOTALS: [i64; 3] = [0; 3];

#[inline(never)]
fn answer(x: i64) -> i64 {
    const OTHER: usize = if cfg!(fix) { 0 } else { 2 };
    unsafe {
        TOTALS[1] += 1;
        TOTALS[OTHER] += x;
        1000 * TOTALS[1] + TOTALS[OTHER]
    }
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(line.unwrap().parse().unwrap()));
    }
}
