// A debug build, whose fix brings new generic code, a new static and new strings.
//: flags -C opt-level=0
//: ask a => 1
//: attach
//: ask a => 2 a=1
//: ask a => 3 a=2
use std::sync::Mutex;

static LOG: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn answer(line: &str) -> String {
    let mut log = LOG.lock().unwrap();
    log.push(line.into());
    #[cfg(fix)]
    {
        use std::collections::BTreeMap;
        static COUNTS: Mutex<BTreeMap<String, u32>> = Mutex::new(BTreeMap::new());
        let mut counts = COUNTS.lock().unwrap();
        *counts.entry(line.into()).or_default() += 1;
        format!("{} {line}={}", log.len(), counts[line])
    }
    #[cfg(not(fix))]
    log.len().to_string()
}

fn main() {
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", answer(&line.unwrap()));
    }
}
