// A second use of `insert` changes what is inlined in the static's initialiser, whose source is as it was.
//: ask 3 => 2
//: attach
//: ask 3 => 3
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

static SEEN: LazyLock<Mutex<HashMap<String, i64>>> =
    LazyLock::new(|| Mutex::new(HashMap::from([("a".to_string(), 1), ("b".to_string(), 2)])));

#[inline(never)]
fn answer(x: i64) -> usize {
    #[cfg(fix)]
    SEEN.lock().unwrap().insert(format!("k{x}"), x);
    SEEN.lock().unwrap().len() + usize::from(x < 0)
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(line.unwrap().parse().unwrap()));
    }
}
